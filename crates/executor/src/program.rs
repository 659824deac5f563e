//! Starts a user's program with its privileges dropped.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use fork::Fork;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, setpgid};
use serde::{Deserialize, Serialize};

use crate::{Cgroup, Namespace, User, limits, script};

/// The exit code for a program that exists and could not be run, as in a shell.
pub const CANNOT_RUN: i32 = 126;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Program {
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub folder: PathBuf,
}

/// The user, cgroup, mount namespace and limits with which a program runs.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Confinement {
    pub user: Option<User>,
    pub cgroup: Option<Cgroup>,
    pub namespace: Option<Namespace>,
    /// The soft limit on open files, or `None` to keep the inherited one. The agent's own limit is too high for
    /// programs that use `select`, or that close every possible descriptor.
    #[serde(default)]
    pub descriptor_limit: Option<u64>,
}

/// Whether a program is the job itself, or a command that `sunward exec` starts beside it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Job,
    Exec,
}

impl Confinement {
    fn apply(&self, role: Role) -> io::Result<()> {
        self.cgroup.iter().try_for_each(Cgroup::join)?;
        // When memory runs out, the kernel should kill the program, and not its supervisor or the agent.
        _ = std::fs::write("/proc/self/oom_score_adj", "1000");
        if let Some(namespace) = &self.namespace {
            let entered =
                if role == Role::Job { namespace.enter(self.user.as_ref()) } else { namespace.join() };
            entered
                .map_err(|error| io::Error::other(format!("the job's folders cannot be mounted: {error}")))?;
        } else if self.user.is_some() {
            // Without a namespace, the job shares /tmp and /dev/shm with other teams' jobs.
            umask(Mode::from_bits_truncate(0o077));
        }
        self.descriptor_limit.into_iter().try_for_each(limits::set_descriptor_limit)?;
        self.user.iter().try_for_each(User::assume)
    }
}

impl Program {
    /// Starts the program with `streams` as its stdin, stdout and stderr. This forks, so the caller must have
    /// only one thread.
    ///
    /// If the program cannot be run, the child prints the reason to stderr and exits with 126 or 127, as a
    /// shell would.
    pub(crate) fn start(
        &self,
        confinement: &Confinement,
        streams: [BorrowedFd; 3],
        role: Role,
    ) -> io::Result<Pid> {
        if let Fork::Parent(child) = fork::fork()? {
            return Ok(Pid::from_raw(child));
        }
        let Err(error) = self.replace_this_process(confinement, streams, role);
        let (message, code) = self.failure(&error);
        _ = io::stderr().write_all(message.as_bytes());
        std::process::exit(code.into())
    }

    fn replace_this_process(
        &self,
        confinement: &Confinement,
        [input, output, errors]: [BorrowedFd; 3],
        role: Role,
    ) -> io::Result<Infallible> {
        dup2_stdin(input).and_then(|()| dup2_stdout(output)).and_then(|()| dup2_stderr(errors))?;
        if role == Role::Job {
            setpgid(Pid::this(), Pid::this())?;
        }
        confinement.apply(role)?;
        if let Some(warning) = script::crlf_complaint(&self.command, &self.folder) {
            writeln!(io::stderr(), "sunward: {warning}")?;
        }
        let mut command = Command::new(&self.command[0]);
        Err(command.args(&self.command[1..]).env_clear().envs(&self.env).current_dir(&self.folder).exec())
    }

    /// Applies the container image's defaults. Call it inside the container.
    ///
    /// The image's variables apply unless the job overrides them. The image's working directory applies if it
    /// has one and the job uploaded no folder.
    pub(crate) fn within_image(mut self) -> Self {
        self.env = own_variables().chain(self.env).collect();
        self.folder =
            std::env::current_dir().ok().filter(|folder| folder.parent().is_some()).unwrap_or(self.folder);
        self
    }

    /// Explains why the program could not be run. Returns a line for the user, and the exit code that a shell
    /// would give.
    fn failure(&self, error: &io::Error) -> (String, u8) {
        // A search of `PATH` fails with "permission denied" if one folder is unreadable, even when the
        // program does not exist.
        let folders = self.env.get("PATH").into_iter().flat_map(std::env::split_paths);
        let is_absent = error.kind() == io::ErrorKind::NotFound
            || (error.kind() == io::ErrorKind::PermissionDenied
                && !self.command[0].contains('/')
                && !folders.map(|folder| folder.join(&self.command[0])).any(|path| path.exists()));
        let program = &self.command[0];
        let interpreter = program.contains('/').then(|| script::interpreter_of(&self.folder.join(program)));
        let (problem, code) = match interpreter.flatten() {
            _ if !is_absent => (error.to_string(), CANNOT_RUN as u8),
            Some(_) if script::crlf_complaint(&self.command[..1], &self.folder).is_some() => {
                ("its #! line ends in CRLF".into(), CANNOT_RUN as u8)
            }
            Some(interpreter) => (format!("there is no {interpreter:?}, which its #! line names"), 127),
            None => ("there is no such program".into(), 127),
        };
        (format!("sunward: cannot run {program:?}: {problem}\n"), code)
    }
}

/// This process's variables, except those that are not Unicode.
pub(crate) fn own_variables() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
}
