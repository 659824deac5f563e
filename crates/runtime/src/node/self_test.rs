//! Tests whether this node can run a job: it takes the steps of a launch that do not depend on any job, initialises
//! CUDA on each GPU, and runs the operator's health check. A broken job therefore cannot make the test fail.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use sunward_executor::{AttemptFolder, Cgroups, CudaProbe, GpuGrant, Namespace, create_uvm_device};
use sunward_protocol::agent::{HealthCheck, NodeSettings};
use sunward_scheduler::node::{Event, SelfTestResult};
use tokio::sync::{Mutex, watch};

use super::NodeFolder;
use super::inventory::Devices;
use super::launch::Launcher;
use crate::command;
use crate::driver::Mailbox;

/// The least pause before a test that has failed is repeated.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// The least ratio of that pause to the duration of the test, so that a slow test does not run all the time.
const PAUSE_TO_TEST_RATIO: u32 = 5;
/// How long CUDA may take to start, or the health check to finish.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct SelfTest {
    steps: Arc<LaunchSteps>,
    devices: Devices,
    settings: watch::Receiver<Arc<NodeSettings>>,
    /// The GPU slots on which a rank has failed since the last test began. The next test tries CUDA on them again.
    suspects: RefCell<BTreeSet<u16>>,
    /// The last test. The lock is held during a test.
    last: Mutex<Option<Test>>,
}

struct Test {
    began_at: Instant,
    took: Duration,
    result: SelfTestResult,
    /// The slots on which CUDA has started. They are not tested again until a rank fails on them.
    proven: BTreeSet<u16>,
    health_check: Option<HealthCheck>,
}

struct LaunchSteps {
    scratch: AttemptFolder,
    program: PathBuf,
    can_mount: bool,
    cgroups: Option<Cgroups>,
    cgroup_name: String,
}

impl LaunchSteps {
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
    pub fn new(folder: &NodeFolder, launcher: &Launcher) -> Self {
        let steps = LaunchSteps {
            scratch: folder.probe(),
            program: launcher.program.clone(),
            can_mount: launcher.can_mount,
            cgroups: launcher.cgroups.clone(),
            cgroup_name: format!("{}-probe", launcher.name),
        };
        Self {
            steps: steps.into(),
            devices: launcher.devices.clone(),
            settings: launcher.settings.clone(),
            suspects: RefCell::default(),
            last: Mutex::default(),
        }
    }

    /// Whether the test covers more than the steps of a launch, and so may explain the failure of a program.
    pub fn covers_hardware(&self) -> bool {
        !self.devices.sound().is_empty() || self.settings.borrow().health_check.is_some()
    }

    /// Returns the result of a test that began after this call, and that tried CUDA on the slots `suspects` again.
    /// Ranks that fail together share one test.
    pub async fn run(&self, suspects: &[u16]) -> SelfTestResult {
        let asked_at = Instant::now();
        self.suspects.borrow_mut().extend(suspects);
        let mut last = self.last.lock().await;
        if let Some(test) = last.as_ref().filter(|test| test.began_at > asked_at) {
            return test.result.clone();
        }
        let proven = last.as_ref().map(|test| &test.proven - &self.suspects.take()).unwrap_or_default();
        let test = self.test(proven).await;
        if test.result != last.as_ref().map(|last| last.result.clone()).unwrap_or_default() {
            log(&test.result);
        }
        last.insert(test).result.clone()
    }

    /// Repeats the test whenever it is due, and sends the results to the node machine.
    pub async fn repeat(self: Rc<Self>, node: Mailbox<Event>) {
        loop {
            let is_due = self.last.lock().await.as_ref().is_none_or(|last| self.is_outdated(last));
            if is_due {
                node.tell(Event::SelfTest(self.run(&[]).await));
            }
            tokio::time::sleep(RETRY_INTERVAL / 4).await;
        }
    }

    fn is_outdated(&self, last: &Test) -> bool {
        let pause = last.began_at.elapsed() - last.took;
        let has_failed = last.result != SelfTestResult::default();
        let is_new = |slot: &u16| !last.proven.contains(slot) && !last.result.gpus.contains_key(slot);
        (has_failed && pause >= RETRY_INTERVAL.max(last.took * PAUSE_TO_TEST_RATIO))
            || last.health_check.as_ref().is_some_and(|check| pause >= check.every.to_std())
            || last.health_check != self.settings.borrow().health_check
            || self.devices.sound().iter().any(is_new)
    }

    async fn test(&self, proven: BTreeSet<u16>) -> Test {
        let began_at = Instant::now();
        let settings = self.settings.borrow().clone();
        let sound = self.devices.sound();
        let probes = sound.iter().filter(|slot| !proven.contains(slot)).map(async |slot| {
            let LaunchSteps { program, can_mount, .. } = &*self.steps;
            Some((*slot, try_cuda(program, &settings, self.devices.grant(&[*slot]), *can_mount).await.err()?))
        });
        let steps = self.steps.clone();
        let (launch, health, gpus) = tokio::join!(
            tokio::task::spawn_blocking(move || steps.take()),
            run_health_check(settings.health_check.as_ref()),
            join_all(probes)
        );
        let launch = launch
            .expect("a panic ends the process")
            .map_err(|error| format!("it cannot start jobs: {error}"));
        let gpus: BTreeMap<_, _> = gpus.into_iter().flatten().collect();
        Test {
            began_at,
            took: began_at.elapsed(),
            proven: sound.iter().copied().filter(|slot| !gpus.contains_key(slot)).collect(),
            result: SelfTestResult { node: launch.and(health).err(), gpus },
            health_check: settings.health_check.clone(),
        }
    }
}

fn log(result: &SelfTestResult) {
    result.node.iter().for_each(|why| tracing::error!("this node takes no jobs: {why}"));
    result.gpus.iter().for_each(|(gpu, why)| tracing::error!("GPU {gpu} gets no work: {why}"));
    if *result == SelfTestResult::default() {
        tracing::info!("the self-test passes again");
    }
}

/// Initialises CUDA on `gpus` as a job would. The error says why that failed.
pub(crate) async fn try_cuda(
    sunward: &Path,
    settings: &NodeSettings,
    gpus: GpuGrant,
    can_mount: bool,
) -> Result<(), String> {
    tokio::task::spawn_blocking(create_uvm_device).await.expect("a panic ends the process");
    let probe = command::piped(CudaProbe::command(sunward, settings, gpus, can_mount));
    command::run(probe, "", COMMAND_TIMEOUT).await.map(drop).map_err(|failure| {
        let why = failure.last_line().and_then(|line| line.strip_prefix("sunward: "));
        why.map_or_else(|| format!("the test of CUDA failed: {}", failure.how), str::to_owned)
    })
}

/// Runs the operator's health check, if there is one. The error has the last line that it printed.
pub(crate) async fn run_health_check(check: Option<&HealthCheck>) -> Result<(), String> {
    let Some(check) = check else { return Ok(()) };
    command::run(command::of(&check.command), "", COMMAND_TIMEOUT).await.map(drop).map_err(|failure| {
        format!("its health check failed: {}", failure.last_line().unwrap_or(&failure.how))
    })
}
