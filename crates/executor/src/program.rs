//! Starts a user's program, with no more rights than it should have.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use serde::{Deserialize, Serialize};

use crate::{COMMAND, Cgroup, User};

/// A job's variables, such as `LD_PRELOAD`, must mean nothing to the process that is still root.
const PASSED_ON: &str = "SUNWARD_PASS_";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Program {
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub folder: PathBuf,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Confinement {
    pub user: Option<User>,
    pub cgroup: Option<Cgroup>,
}

impl Program {
    pub(crate) fn command(&self, confinement: &Confinement) -> io::Result<Command> {
        if confinement.user.is_none() && confinement.cgroup.is_none() {
            let mut command = Command::new(&self.command[0]);
            command.args(&self.command[1..]).env_clear().envs(&self.env).current_dir(&self.folder);
            return Ok(command);
        }
        let mut command = Command::new("/proc/self/exe");
        command
            .args([COMMAND, "become", &serde_json::to_string(confinement)?])
            .arg(&self.folder)
            .args(&self.command);
        command.env_clear().envs(self.env.iter().map(|(name, value)| (format!("{PASSED_ON}{name}"), value)));
        Ok(command)
    }

    /// Inside a container, the image's variables hold unless the job has its own. So does the image's
    /// folder, if it has one and nothing was uploaded.
    pub(crate) fn within_image(mut self) -> Self {
        let of_image = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        self.env = of_image.chain(self.env).collect();
        self.folder =
            std::env::current_dir().ok().filter(|folder| folder.parent().is_some()).unwrap_or(self.folder);
        self
    }

    /// A line for the user, and the code that a shell would give.
    pub(crate) fn failure(&self, error: &io::Error) -> (String, u8) {
        // Looking for a program in a folder that is closed to us says "denied", though there is none.
        let folders = self.env.get("PATH").into_iter().flat_map(std::env::split_paths);
        let is_absent = error.kind() == io::ErrorKind::NotFound
            || (error.kind() == io::ErrorKind::PermissionDenied
                && !self.command[0].contains('/')
                && !folders.map(|folder| folder.join(&self.command[0])).any(|path| path.exists()));
        match is_absent {
            true => (format!("sunward: cannot run {:?}: there is no such program\n", self.command[0]), 127),
            false => (format!("sunward: cannot run {:?}: {error}\n", self.command[0]), 126),
        }
    }
}

pub(crate) fn variables_under(prefix: &str) -> BTreeMap<String, String> {
    let variables = std::env::vars_os().filter_map(|(name, value)| {
        Some((name.to_str()?.strip_prefix(prefix)?.to_owned(), value.into_string().ok()?))
    });
    variables.collect()
}

/// Confines this process, and turns it into the program. It returns only if that fails.
pub(crate) fn become_it(confinement: &str, folder: &str, command: &[String]) -> io::Result<u8> {
    let Confinement { user, cgroup } = serde_json::from_str(confinement)?;
    cgroup.iter().try_for_each(Cgroup::join)?;
    user.iter().try_for_each(User::assume)?;
    let program = Program { command: command.into(), env: variables_under(PASSED_ON), folder: folder.into() };
    let (message, code) = program.failure(&program.command(&Confinement::default())?.exec());
    eprint!("{message}");
    Ok(code)
}
