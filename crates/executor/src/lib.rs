//! Runs one rank of an attempt as real processes, on real GPUs.
//!
//! Each rank gets a folder and a small supervisor process. The supervisor outlives the node agent. The two
//! communicate through files in that folder, so a restarted agent can adopt the running job.

mod attempt;
mod cgroup;
mod container;
mod cuda;
mod disk_use;
mod engine;
mod environment;
mod exec;
mod folders;
mod gpu_grant;
mod gpus;
mod launch;
mod limits;
mod lock;
mod log;
mod mounts;
mod namespace;
mod passwd;
mod paths;
mod program;
mod script;
mod spawner;
mod supervisor;
mod teardown;
mod tree;
mod user;
mod volume;
mod writers;

use std::io;

pub use attempt::AttemptFolder;
pub use cgroup::{Cgroup, Cgroups};
pub use container::{Container, Resources};
pub use cuda::{CudaProbe, create_uvm_device};
pub use disk_use::disk_use;
pub use engine::{ContainerEngine, LocalImage, PullError};
pub use environment::{Site, environment};
pub use exec::{CUT_SHORT, exec_command};
pub use folders::{find_program, remove_folder};
pub use gpu_grant::GpuGrant;
pub use gpus::{FailedCard, Gpu, GpuDriver, Survey, Xid, XidEvents};
pub use launch::Launch;
pub use limits::{descriptor_limit, locked_memory_limit, process_limit, raise_limits};
pub use lock::PidLock;
pub use log::TimeMark;
pub use namespace::Namespace;
pub use passwd::Account;
pub use paths::JobPaths;
pub use program::{CANNOT_RUN, Confinement, Program};
pub use script::{crlf_complaint, words_for};
pub use spawner::Spawner;
pub use teardown::{abort_attempt, collect_exit};
pub use user::User;
pub use volume::Volume;
pub use writers::Writers;

/// The hidden subcommand of `sunward` that calls [`assist`].
pub const COMMAND: &str = "assist";

/// Runs as one of the helper processes that a node agent starts, and returns that process's exit code.
///
/// The role names must not change, because a running agent may start a binary of another release.
pub fn assist(arguments: &[String]) -> io::Result<u8> {
    match arguments {
        [role] if role == "supervise" => spawner::serve().map(|()| 0),
        [role] if role == "contain" => supervisor::supervise_inside(),
        [role] if role == "visit" => exec::serve().map(|()| 0),
        [role, folder] if role == "probe" => Namespace::run_probe(folder.as_ref()).map(|()| 0),
        [role, probe] if role == "cuda" => serde_json::from_str::<CudaProbe>(probe)?.run().map(|()| 0),
        _ => Err(io::Error::other("only a node's agent runs this")),
    }
}
