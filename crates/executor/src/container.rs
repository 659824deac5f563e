//! The Docker or Podman commands that run a job in a container.
//!
//! The container's first process is a second supervisor, so that signals and saves work as they do outside.
//! That supervisor is the node's own `sunward` binary. It is mounted with its loader and libraries, so it
//! runs in any image.

use std::fs::File;
use std::io;
use std::os::unix::fs::fchown;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use nix::unistd::{Gid, Uid};
use serde::{Deserialize, Serialize};
use sunward_domain::Bytes;
use sunward_protocol::agent::RunOrder;

use crate::{AttemptFolder, COMMAND, ContainerEngine, GpuGrant, JobPaths, User, Volume};

/// The folder in the container where Sunward's own files are mounted.
pub(crate) const SUNWARD_MOUNT: &str = "/.sunward";
const RDMA_DEVICES: &str = "/dev/infiniband";
/// The size of `/dev/shm` for a job that sets neither `shared_memory` nor `memory`.
const DEFAULT_SHARED_MEMORY: Bytes = Bytes(8 << 30);
/// The pause between tries to remove a container.
const REMOVE_RETRY_DELAY: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Container {
    engine: ContainerEngine,
    name: String,
    options: Vec<String>,
    image: String,
    /// The command line that starts the `sunward` binary inside the container.
    sunward: Vec<String>,
}

/// What a container gets from its node.
pub struct Resources<'a> {
    pub user: Option<&'a User>,
    /// The real GPUs, of which an emulated node gives none.
    pub gpus: &'a GpuGrant,
    /// The memory limit, or zero for none.
    pub memory: Bytes,
    /// The folders that the operator allows.
    pub volumes: Vec<Volume>,
}

fn gpu_options(is_podman: bool, gpus: &GpuGrant) -> Vec<String> {
    // NVIDIA's images request every GPU unless this variable is overridden.
    let no_others = "--env=NVIDIA_VISIBLE_DEVICES=void".to_owned();
    if is_podman || gpus.names.is_empty() {
        return gpus
            .names
            .iter()
            .map(|gpu| format!("--device=nvidia.com/gpu={gpu}"))
            .chain([no_others])
            .collect();
    }
    // NVIDIA's hook grants the devices without Docker's knowledge, and systemd revokes such a grant when it reloads.
    let files = gpus.device_files().map(|file| format!("--device={}", file.display()));
    // The quotes are for Docker, which reads the value as CSV.
    files.chain([format!("--gpus=\"device={}\"", gpus.names.join(","))]).collect()
}

fn user_options(is_podman: bool, user: Option<&User>) -> Vec<String> {
    let (uid, gid) =
        user.map_or((Uid::effective().as_raw(), Gid::effective().as_raw()), |user| (user.uid, user.gid));
    let groups = user.iter().flat_map(|user| &user.groups).map(|group| format!("--group-add={group}"));
    let rootless = (is_podman && user.is_none()).then(|| "--userns=keep-id".into());
    groups.chain(rootless).chain([format!("--user={uid}:{gid}")]).collect()
}

fn resource_options(run: &RunOrder, Bytes(memory): Bytes) -> Vec<String> {
    let cpus = run.shape.cpus;
    let half = Some(Bytes(run.shape.memory.0 / 2)).filter(|half| half.0 > 0);
    let shared = run.spec.shared_memory.or(half).unwrap_or(DEFAULT_SHARED_MEMORY);
    let mut options = vec![format!("--shm-size={}", shared.0)];
    // An engine refuses more CPUs than the machine has, and an emulated node may advertise more.
    let machine_cpus = std::thread::available_parallelism().map_or(f64::MAX, |count| count.get() as f64);
    if cpus.milli() > 0 {
        options.push(format!("--cpus={}", cpus.as_f64().clamp(0.01, machine_cpus)));
    }
    if memory > 0 {
        options.extend([format!("--memory={memory}"), format!("--memory-swap={memory}")]);
    }
    if run.shape.nodes > 1 {
        options.push("--network=host".into());
        if Path::new(RDMA_DEVICES).exists() {
            options.extend([format!("--device={RDMA_DEVICES}"), "--ulimit=memlock=-1:-1".into()]);
        }
    }
    options
}

/// Returns the volumes that hold the `sunward` binary, its loader and its libraries, and the command line
/// that starts it from them.
fn sunward_volumes(sunward: &Path) -> io::Result<(Vec<Volume>, Vec<String>)> {
    let listing = Command::new(sunward).arg("--version").env("LD_TRACE_LOADED_OBJECTS", "1").output()?.stdout;
    let volume = |source: &Path, name: &str| Volume {
        source: source.into(),
        target: Path::new(SUNWARD_MOUNT).join(name),
        is_writable: false,
    };
    let mut volumes = vec![volume(sunward, "sunward")];
    let mut words = Vec::new();
    for line in String::from_utf8_lossy(&listing).lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [name, "=>", path, _] if !name.contains('/') => volumes.push(volume(Path::new(path), name)),
            [path, ..] if path.starts_with('/') => {
                volumes.push(volume(Path::new(path), "loader"));
                words =
                    vec![format!("{SUNWARD_MOUNT}/loader"), "--library-path".into(), SUNWARD_MOUNT.into()];
            }
            _ => {}
        }
    }
    words.extend([format!("{SUNWARD_MOUNT}/sunward"), COMMAND.into()]);
    Ok((volumes, words))
}

impl Container {
    /// Describes the container for one rank, in which the attempt's `folder` appears at `paths`.
    pub fn new(
        engine: ContainerEngine,
        image: String,
        sunward: &Path,
        run: &RunOrder,
        (folder, paths): (&AttemptFolder, &JobPaths),
        Resources { user, gpus, memory, volumes }: Resources,
    ) -> io::Result<Self> {
        let fixed = [
            "--cap-drop=ALL",
            "--security-opt=no-new-privileges",
            "--security-opt=label=disable",
            "--log-driver=none",
            "--no-healthcheck",
            "--pull=never",
            // Podman would allow only 2,048 threads.
            "--pids-limit=-1",
        ];
        let mut options = [
            fixed.map(str::to_owned).into(),
            user_options(engine.is_podman, user),
            gpu_options(engine.is_podman, gpus),
            resource_options(run, memory),
        ]
        .concat();
        options.push(format!("--label=sunward.job={}", run.attempt.job));
        if run.spec.inputs().is_some() {
            options.push(format!("--workdir={}", paths.work().display()));
        }
        let (binary_volumes, sunward) = sunward_volumes(sunward)?;
        fchown(File::create(folder.inner_exit())?, user.map(|user| user.uid), user.map(|user| user.gid))?;
        // Each folder is a separate mount, so that the job cannot replace one with something else.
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
        let result = Volume {
            source: folder.inner_exit(),
            target: Path::new(SUNWARD_MOUNT).join("exit"),
            is_writable: true,
        };
        for Volume { source, target, is_writable } in
            binary_volumes.into_iter().chain(own).chain([result]).chain(volumes)
        {
            let mount_error =
                |problem: &str| io::Error::other(format!("cannot mount {}: {problem}", source.display()));
            // A missing source is an error here, because the engine would create it as root.
            let source = source.canonicalize().map_err(|error| mount_error(&error.to_string()))?;
            let volume = format!(
                "{}:{}:{}",
                source.display(),
                target.display(),
                if is_writable { "rw" } else { "ro" }
            );
            if volume.matches(':').count() != 2 {
                return Err(mount_error("its path has a colon"));
            }
            options.push(format!("--volume={volume}"));
        }
        let name =
            format!("sunward-{}-{}", run.attempt.job, &uuid::Uuid::new_v4().simple().to_string()[..12]);
        Ok(Self { engine, name, options, image, sunward })
    }

    /// The command that runs the container, with the inner supervisor as its first process.
    pub(crate) fn run_command(&self) -> Command {
        let mut command = Command::new(&self.engine.program);
        command
            .args(["run", "--rm", "--interactive", "--name", &self.name, "--entrypoint", &self.sunward[0]])
            .args(&self.options)
            .arg(&self.image)
            .args(&self.sunward[1..])
            .arg("contain")
            .env_clear()
            .envs(ContainerEngine::environment());
        command
    }

    /// The command that starts an exec session's server inside the container.
    pub(crate) fn exec_command(&self) -> Command {
        let mut command = Command::new(&self.engine.program);
        command.args(["exec", "--interactive", &self.name]).args(&self.sunward).arg("visit");
        command
    }

    /// Kills and removes the container. Returns whether the engine confirms that it is gone.
    pub(crate) fn remove(&self) -> bool {
        _ = self.engine.run(&["kill", &self.name]);
        _ = self.engine.run(&["rm", "--force", &self.name]);
        self.engine
            .run(&["ps", "--quiet", "--filter", &format!("name={}", self.name)])
            .is_ok_and(|ids| ids.trim().is_empty())
    }

    /// Retries the removal until the engine confirms it, and returns whether a retry was needed.
    ///
    /// A container can keep running, and keep its GPUs, while its engine is down.
    pub(crate) fn remove_until_gone(&self) -> bool {
        let mut has_retried = false;
        while !self.remove() {
            has_retried = true;
            std::thread::sleep(REMOVE_RETRY_DELAY);
        }
        has_retried
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_is_given_its_own_gpus_and_no_others() {
        let options = |is_podman, gpus: &[&str]| {
            let names = gpus.iter().map(|gpu| gpu.to_string()).collect();
            let card_files = Some(vec!["/dev/null".into()]);
            gpu_options(is_podman, &GpuGrant { names, indices: None, card_files }).join(" ")
        };

        assert!(
            options(false, &["GPU-a", "GPU-b"])
                .ends_with(r#"--device=/dev/null --gpus="device=GPU-a,GPU-b""#)
        );
        assert_eq!(
            options(true, &["MIG-a"]),
            "--device=nvidia.com/gpu=MIG-a --env=NVIDIA_VISIBLE_DEVICES=void"
        );
        assert_eq!(options(false, &[]), "--env=NVIDIA_VISIBLE_DEVICES=void");
    }
}
