//! A job in a container of Docker's or Podman's.
//!
//! The container's first process is a second supervisor, so signals and saves work as they do outside. It
//! is this very binary, mounted with its loader and libraries, and so runs in any image. The launch comes
//! on its standard input, which keeps the job's secrets out of the engine's records.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::fchown;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::unistd::{Gid, Uid};
use serde::{Deserialize, Serialize};
use sunward_domain::Bytes;
use sunward_domain::topology::Engine;
use sunward_protocol::agent::{Exit, RunOrder};

use crate::ears::{Ears, Requests, Wish};
use crate::folders::output_of;
use crate::supervisor::{self, KILLED, since};
use crate::{AttemptFolder, COMMAND, Confinement, JobPaths, Launch, User, find_program};

/// Where our own files are in the container.
const OURS: &str = "/.sunward";
const RDMA_DEVICES: &str = "/dev/infiniband";
const SHARED_MEMORY: Bytes = Bytes(8 << 30);
/// After the grace period, or a kill, the supervisor inside has this long to say so itself.
const LAST_WORDS: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ContainerEngine {
    program: PathBuf,
    is_podman: bool,
}

pub struct Volume {
    pub source: PathBuf,
    pub target: PathBuf,
    pub is_writable: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Container {
    engine: ContainerEngine,
    name: String,
    options: Vec<String>,
    image: String,
    /// What starts this binary inside.
    sunward: Vec<String>,
}

impl ContainerEngine {
    pub fn find(wanted: Engine) -> io::Result<Self> {
        let names: &[&str] = match wanted {
            Engine::Auto => &["docker", "podman"],
            Engine::Docker => &["docker"],
            Engine::Podman => &["podman"],
            Engine::None => &[],
        };
        let found = names
            .iter()
            .find_map(|name| Some(Self { program: find_program(name)?, is_podman: *name == "podman" }));
        found.ok_or_else(|| io::Error::other("the node has no container engine; an operator installs Docker or Podman, or sets `containers`"))
    }

    /// What an engine needs of the agent's environment.
    pub(crate) fn environment() -> impl Iterator<Item = (OsString, OsString)> {
        let prefixes = ["PATH", "HOME", "TMPDIR", "XDG_", "DBUS_", "DOCKER_", "CONTAINER", "REGISTRY_"];
        std::env::vars_os()
            .filter(move |(name, _)| prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)))
    }

    pub fn run(&self, arguments: &[&str]) -> io::Result<String> {
        output_of(Command::new(&self.program).args(arguments))
    }

    pub fn pull_if_absent(&self, image: &str) -> io::Result<()> {
        self.run(&["image", "inspect", image]).or_else(|_| self.run(&["pull", "--quiet", image])).map(drop)
    }

    fn gpu_options(&self, gpus: &[String]) -> Vec<String> {
        match gpus {
            // NVIDIA's images ask for every GPU unless they are told otherwise.
            [] => vec!["--env=NVIDIA_VISIBLE_DEVICES=void".into()],
            _ if self.is_podman => {
                let devices = gpus.iter().map(|gpu| format!("--device=nvidia.com/gpu={gpu}"));
                devices.chain(self.gpu_options(&[])).collect()
            }
            // The quotes are for Docker, which reads the value as CSV.
            _ => vec![format!("--gpus=\"device={}\"", gpus.join(","))],
        }
    }

    fn user_options(&self, user: Option<&User>) -> Vec<String> {
        let (uid, gid) =
            user.map_or((Uid::effective().as_raw(), Gid::effective().as_raw()), |user| (user.uid, user.gid));
        let groups = user.iter().flat_map(|user| &user.groups).map(|group| format!("--group-add={group}"));
        let rootless = (self.is_podman && user.is_none()).then(|| "--userns=keep-id".into());
        groups.chain(rootless).chain([format!("--user={uid}:{gid}")]).collect()
    }
}

fn resource_options(run: &RunOrder) -> Vec<String> {
    let (cpus, memory) = (run.shape.cpus, run.shape.memory.0);
    let shared = run.spec.shared_memory.unwrap_or(if memory > 0 { Bytes(memory / 2) } else { SHARED_MEMORY });
    let mut options = vec![format!("--shm-size={}", shared.0)];
    // An engine refuses more CPUs than the machine has, which an emulated node may well promise.
    let most = std::thread::available_parallelism().map_or(f64::MAX, |count| count.get() as f64);
    options.extend((cpus.milli() > 0).then(|| format!("--cpus={}", cpus.as_f64().clamp(0.01, most))));
    options.extend(
        ["memory", "memory-swap"].iter().filter(|_| memory > 0).map(|flag| format!("--{flag}={memory}")),
    );
    if run.shape.nodes > 1 {
        options.push("--network=host".into());
        if Path::new(RDMA_DEVICES).exists() {
            options.extend([format!("--device={RDMA_DEVICES}"), "--ulimit=memlock=-1:-1".into()]);
        }
    }
    options
}

/// The files that `sunward` needs, and the words that start it where they are mounted.
fn own_files(sunward: &Path) -> io::Result<(Vec<Volume>, Vec<String>)> {
    let listing = Command::new(sunward).arg("--version").env("LD_TRACE_LOADED_OBJECTS", "1").output()?.stdout;
    let volume = |source: &Path, name: &str| Volume {
        source: source.into(),
        target: Path::new(OURS).join(name),
        is_writable: false,
    };
    let (mut volumes, mut words) = (vec![volume(sunward, "sunward")], Vec::new());
    for line in String::from_utf8_lossy(&listing).lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [name, "=>", path, _] if !name.contains('/') => volumes.push(volume(Path::new(path), name)),
            [path, ..] if path.starts_with('/') => {
                volumes.push(volume(Path::new(path), "loader"));
                words = vec![format!("{OURS}/loader"), "--library-path".into(), OURS.into()];
            }
            _ => {}
        }
    }
    words.extend([format!("{OURS}/sunward"), COMMAND.into()]);
    Ok((volumes, words))
}

impl Container {
    /// `gpus` are UUIDs. `volumes` must be ones that the operator allows. The job has `folder` at `paths`.
    pub fn new(
        engine: ContainerEngine,
        sunward: &Path,
        run: &RunOrder,
        (folder, paths): (&AttemptFolder, &JobPaths),
        user: Option<&User>,
        gpus: &[String],
        volumes: Vec<Volume>,
    ) -> io::Result<Self> {
        let fixed = [
            "--cap-drop=ALL",
            "--security-opt=no-new-privileges",
            "--security-opt=label=disable",
            "--log-driver=none",
            "--no-healthcheck",
            "--pull=never",
        ];
        let mut options = [
            fixed.map(str::to_owned).into(),
            engine.user_options(user),
            engine.gpu_options(gpus),
            resource_options(run),
        ]
        .concat();
        options.push(format!("--label=sunward.job={}", run.attempt.job));
        options.extend(run.spec.inputs().map(|_| format!("--workdir={}", paths.work().display())));
        let (ours, sunward) = own_files(sunward)?;
        fchown(File::create(folder.inner_exit())?, user.map(|user| user.uid), user.map(|user| user.gid))?;
        // Each by itself, so that the job can put nothing else in their place.
        let on_node = folder.paths();
        let temporary = on_node.temporary_folders().map(|(source, target)| (source, target.into()));
        let writable = on_node.own_folders().into_iter().zip(paths.own_folders()).chain(temporary);
        let accounts = on_node.account_files().map(|(source, target)| Volume {
            source,
            target: target.into(),
            is_writable: false,
        });
        let own =
            writable.map(|(source, target)| Volume { source, target, is_writable: true }).chain(accounts);
        let result =
            Volume { source: folder.inner_exit(), target: Path::new(OURS).join("exit"), is_writable: true };
        for Volume { source, target, is_writable } in
            ours.into_iter().chain(own).chain([result]).chain(volumes)
        {
            let at_fault =
                |problem: &str| io::Error::other(format!("cannot mount {}: {problem}", source.display()));
            // An engine would make a missing folder, as root.
            let source = source.canonicalize().map_err(|error| at_fault(&error.to_string()))?;
            let volume = format!(
                "{}:{}:{}",
                source.display(),
                target.display(),
                if is_writable { "rw" } else { "ro" }
            );
            (volume.matches(':').count() == 2)
                .then_some(())
                .ok_or_else(|| at_fault("its path has a colon"))?;
            options.push(format!("--volume={volume}"));
        }
        let name =
            format!("sunward-{}-{}", run.attempt.job, &uuid::Uuid::new_v4().simple().to_string()[..12]);
        Ok(Self { engine, name, options, image: run.spec.image.clone().unwrap_or_default(), sunward })
    }

    pub(crate) fn visit(&self) -> Command {
        let mut command = Command::new(&self.engine.program);
        command.args(["exec", "--interactive", &self.name]).args(&self.sunward).arg("visit");
        command
    }

    /// Returns whether the engine says that it is gone.
    pub(crate) fn remove(&self) -> bool {
        _ = self.engine.run(&["kill", &self.name]);
        _ = self.engine.run(&["rm", "--force", &self.name]);
        self.engine
            .run(&["ps", "--quiet", "--filter", &format!("name={}", self.name)])
            .is_ok_and(|ids| ids.trim().is_empty())
    }

    /// A container may outlive its engine, with its GPUs. Returns whether the engine was away.
    pub(crate) fn remove_for_certain(&self) -> bool {
        let failures = std::iter::repeat_with(|| self.remove()).take_while(|is_gone| !is_gone);
        failures.inspect(|_| std::thread::sleep(LAST_WORDS)).count() > 0
    }
}

/// Runs the container, passes requests in, and returns what the supervisor inside made of it.
pub(crate) fn supervise_outside(
    container: &Container,
    launch: &Launch,
    folder: &AttemptFolder,
    log: &mut dyn Write,
) -> io::Result<Exit> {
    let (output, input) = io::pipe()?;
    let mut engine = Command::new(&container.engine.program)
        .args([
            "run",
            "--rm",
            "--interactive",
            "--name",
            &container.name,
            "--entrypoint",
            &container.sunward[0],
        ])
        .args(&container.options)
        .arg(&container.image)
        .args(&container.sunward[1..])
        .arg("contain")
        .env_clear()
        .envs(ContainerEngine::environment())
        .stdin(Stdio::piped())
        .stdout(input.try_clone()?)
        .stderr(input)
        .spawn()?;
    let (mut ears, mut pipe) = (
        Ears::open(Requests::Folder { folder, needs_permit: launch.is_exclusive }, output, log)?,
        engine.stdin.take(),
    );
    let line = serde_json::to_string(launch)? + "\n";
    pipe.iter_mut().for_each(|pipe| _ = pipe.write_all(line.as_bytes()));
    let (started, mut told, mut deadline) = (Instant::now(), Wish::Run, None);
    while engine.try_wait()?.is_none() && deadline.is_none_or(|deadline| Instant::now() < deadline) {
        match ears.wish() {
            Wish::Stop if told < Wish::Stop => {
                pipe.iter_mut().for_each(|pipe| _ = pipe.write_all(b"."));
                (told, deadline) = (Wish::Stop, Some(Instant::now() + launch.grace.to_std() + LAST_WORDS));
            }
            Wish::Kill if told < Wish::Kill => {
                (pipe, told, deadline) = (None, Wish::Kill, Some(Instant::now() + LAST_WORDS))
            }
            _ => {}
        }
        ears.sleep(deadline)?;
    }
    ears.keep_output();
    let code = engine.try_wait()?.and_then(|status| status.code());
    let mut result = Vec::new();
    File::open(folder.inner_exit())?.take(1024).read_to_end(&mut result)?;
    // The job can write that file too, so it proves nothing unless the container has ended well.
    if let (Some(0), Ok(exit @ (Exit::Finished { .. } | Exit::Stopped { .. }))) =
        (code, serde_json::from_slice(&result))
    {
        return Ok(exit);
    }
    _ = engine.kill();
    let was_away = container.remove_for_certain();
    Ok(match (told, code) {
        // The engine could not start it, and has said why in the log.
        (Wish::Run, Some(code)) if code != KILLED && !was_away => Exit::with_code(code.max(1)),
        (Wish::Run, _) => Exit::Vanished,
        _ => Exit::Stopped { code: KILLED, saved: false, elapsed: since(started) },
    })
}

pub(crate) fn supervise_inside() -> io::Result<u8> {
    let mut pipe = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (mut line, mut byte) = (Vec::new(), [0]);
    // A byte at a time, as a request may follow at once.
    while pipe.read(&mut byte)? == 1 && byte != *b"\n" {
        line.extend(byte);
    }
    let launch: Launch = serde_json::from_slice(&line)?;
    let launch =
        Launch { program: launch.program.within_image(), confinement: Confinement::default(), ..launch };
    // Blank, to show that it can be visited.
    fs::write(Path::new(OURS).join("exit"), " ")?;
    let mut log = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let exit = supervisor::run(&launch, Requests::Pipe(pipe), &mut log)?;
    fs::write(Path::new(OURS).join("exit"), serde_json::to_vec(&exit)?).map(|()| 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_is_given_its_own_gpus_and_no_others() {
        let options = |is_podman, gpus: &[&str]| {
            let gpus: Vec<_> = gpus.iter().map(|gpu| gpu.to_string()).collect();
            ContainerEngine { program: PathBuf::new(), is_podman }.gpu_options(&gpus).join(" ")
        };

        assert_eq!(options(false, &["GPU-a", "GPU-b"]), r#"--gpus="device=GPU-a,GPU-b""#);
        assert_eq!(
            options(true, &["MIG-a"]),
            "--device=nvidia.com/gpu=MIG-a --env=NVIDIA_VISIBLE_DEVICES=void"
        );
        assert_eq!(options(false, &[]), "--env=NVIDIA_VISIBLE_DEVICES=void");
    }
}
