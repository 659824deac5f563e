//! Tests whether this node can start a job, by taking the steps of a launch that do not depend on any job.
//! A broken job therefore cannot make the test fail.

use std::io;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sunward_executor::{AttemptFolder, Cgroups, Namespace};
use sunward_scheduler::node::Event;
use tokio::sync::Mutex;

use super::NodeFolder;
use super::launch::Launcher;
use crate::driver::Mailbox;

/// The pause before a test that has failed is repeated.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

pub(super) struct SelfTest {
    steps: Arc<Steps>,
    node: Mailbox<Event>,
    /// When the last test began, and its result. The lock is held during a test.
    last: Mutex<(Instant, Result<(), String>)>,
}

struct Steps {
    scratch: AttemptFolder,
    program: PathBuf,
    can_mount: bool,
    cgroups: Option<Cgroups>,
    cgroup_name: String,
}

impl Steps {
    fn take(&self) -> Result<(), String> {
        let failed_to = |what: &'static str| move |error: io::Error| format!("{what} failed: {error}");
        _ = self.scratch.remove();
        let written = self.scratch.create().and_then(|()| std::fs::write(self.scratch.log(), "test"));
        written.and(self.scratch.remove()).map_err(failed_to("creating a job's folder"))?;
        if let Some(cgroups) = &self.cgroups {
            cgroups.probe(&self.cgroup_name).map_err(failed_to("creating a cgroup"))?;
        }
        let started = Command::new(&self.program).arg("--version").stdout(Stdio::null()).status();
        started.map_err(failed_to("starting a process"))?;
        if self.can_mount {
            Namespace::probe(&self.program, &self.scratch).map_err(failed_to("mounting a job's folders"))?;
        }
        Ok(())
    }
}

impl SelfTest {
    pub fn new(folder: &NodeFolder, launcher: &Launcher, node: Mailbox<Event>) -> Self {
        let steps = Steps {
            scratch: folder.probe(),
            program: launcher.program.clone(),
            can_mount: launcher.can_mount,
            cgroups: launcher.cgroups.clone(),
            cgroup_name: format!("{}-probe", launcher.name),
        };
        Self { steps: steps.into(), node, last: Mutex::new((Instant::now(), Ok(()))) }
    }

    /// Returns once the node machine has been sent the result of a test that began after this call. Ranks that
    /// fail together share one test.
    pub async fn report(&self) {
        let asked_at = Instant::now();
        let mut last = self.last.lock().await;
        if last.0 > asked_at {
            return;
        }
        let began_at = Instant::now();
        let steps = self.steps.clone();
        let result =
            tokio::task::spawn_blocking(move || steps.take()).await.expect("a panic ends the process");
        match &result {
            _ if result == last.1 => {}
            Ok(()) => tracing::info!("the self-test passes again"),
            Err(error) => tracing::error!("this node cannot start jobs: {error}"),
        }
        *last = (began_at, result.clone());
        self.node.tell(Event::SelfTest(result));
    }

    /// Repeats the test for as long as it fails.
    pub async fn run(self: Rc<Self>) {
        loop {
            tokio::time::sleep(RETRY_INTERVAL).await;
            let has_failed = self.last.lock().await.1.is_err();
            if has_failed {
                self.report().await;
            }
        }
    }
}
