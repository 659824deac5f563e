//! The supervisor: the process that starts a job, writes its log, stops it on request and reaps its processes.

mod container;
mod event_loop;
mod oom;
mod process;
mod stopping;

use std::collections::BTreeMap;
use std::io;
use std::time::Instant;

use nix::unistd::setsid;
use sunward_domain::Duration;

use self::event_loop::Requests;
use self::oom::OomWatch;
use crate::log::{CappedLog, LogFile, Masked};
use crate::{AttemptFolder, Cgroup, Launch};

pub(crate) use self::container::supervise_inside;

/// Runs the attempt in `folder` until it ends, and writes the result there.
pub(crate) fn supervise(folder: &AttemptFolder, secrets: BTreeMap<String, String>) -> io::Result<()> {
    let mut launch = Launch::read(folder)?;
    // A session of its own shields the supervisor from signals that are meant for the agent.
    setsid()?;
    let file = LogFile::open(&folder.log(), &folder.log_times())?;
    let mut log = Masked::new(CappedLog::new(file, launch.log_limit), secrets.values());
    launch.program.env.extend(secrets);
    let exit = match launch.container.take() {
        Some(container) => container::supervise_outside(&container, &launch, folder, &mut log)?,
        None => {
            let oom = launch.confinement.cgroup.clone().map_or_else(OomWatch::of_node, OomWatch::of);
            let requests = Requests::Folder { folder, needs_permit: launch.is_exclusive };
            oom.explain(process::run(&launch, requests, &mut log)?, &mut log)
        }
    };
    launch.confinement.cgroup.iter().for_each(Cgroup::remove);
    log.finish().finish();
    folder.write_exit(exit)
}

fn elapsed_since(start: Instant) -> Duration {
    Duration::from_millis(start.elapsed().as_millis() as i64)
}
