//! The node agent's process, `sunward node`.

mod address;
mod disk;
mod exec;
mod files;
mod folder;
mod gpu_monitor;
mod images;
mod inventory;
mod launch;
mod notices;
mod rank;
mod saves;
mod self_test;
mod settings;
mod shipper;

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use nix::sys::stat::{Mode, umask};
use sunward_domain::{AttemptId, NodeName, RegionName};
use sunward_executor::{CANNOT_RUN, Cgroups, Namespace, PidLock, Spawner, descriptor_limit, process_limit};
use sunward_protocol::agent::{Address, Exit, Hardware, NodeSettings, Role};
use sunward_protocol::api::{ApiError, ErrorCode};
use sunward_scheduler::node::{Event, Node, SelfTestResult, SystemLimits, Work};
use tokio::sync::watch;

use self::disk::DiskMonitor;
use self::gpu_monitor::GpuMonitor;
use self::inventory::{Inventory, Report};
use self::launch::Launcher;
use self::rank::Rank;
use self::self_test::SelfTest;
use crate::bus::{self, Bus};
use crate::driver::{Clock, Mailbox, Wiring};
use crate::lease_keys::LeaseKeys;
use crate::relay::{Call, Relay, Rpc};
use crate::remote_store::RemoteStores;
use crate::{AgentFile, Error, claim_folder};

pub(crate) use self::address::NodeAddress;
pub use self::folder::NodeFolder;
pub(crate) use self::inventory::quarantined;
pub(crate) use self::self_test::{run_health_check, try_cuda};
pub(crate) use self::shipper::LOG_PAGE_BYTES;

/// The limit on open files that a leased node gives its jobs if it may. On other nodes, the service's unit sets it.
const LEASED_DESCRIPTOR_LIMIT: u64 = 65_536;
/// How often a leased node that is shutting down checks whether it still has ranks.
const SHUTDOWN_POLL_INTERVAL: Duration = Duration::from_millis(200);

pub struct NodeOptions {
    /// The name of a leased node. A paid-for node takes its name from its login.
    pub name: Option<NodeName>,
    /// The address at which other ranks reach this node. The default is the address from which it reaches
    /// NATS.
    pub address: Option<String>,
    pub rack: Option<String>,
    /// The only GPUs or MIG slices that jobs may use, by index or UUID.
    pub devices: Option<Vec<String>>,
    /// Whether the node pretends to have the GPUs, CPUs and memory that its cluster specifies.
    pub is_emulated: bool,
    /// The parent cgroup of the jobs' cgroups.
    pub cgroup: Option<PathBuf>,
    /// The URL of the cloud's metadata service, if this node may poll one for reclaim notices.
    pub metadata: Option<String>,
    pub state: PathBuf,
    /// The `sunward` binary, for starting supervisors.
    pub program: PathBuf,
}

type Ranks = Rc<RefCell<HashMap<AttemptId, Rc<Rank>>>>;

/// What every rank on this node shares.
struct Host {
    region: RegionName,
    folder: NodeFolder,
    launcher: Launcher,
    disk: Rc<DiskMonitor>,
    gpus: GpuMonitor,
    self_test: Rc<SelfTest>,
    settings: watch::Receiver<Arc<NodeSettings>>,
    relay: Relay,
    stores: RemoteStores,
    clock: Clock,
    mailbox: Mailbox<Event>,
}

impl Host {
    /// Reports the state of the node that may have caused a rank's `exit`, so that the node machine knows it
    /// when it learns of the exit.
    async fn report_health(&self, exit: &Exit, gpus: &[u16]) {
        if !exit.is_failure() {
            return;
        }
        self.disk.report_if_full().await;
        self.gpus.report().await;
        let has_not_run = matches!(
            exit,
            Exit::Unprepared { .. } | Exit::Vanished | Exit::Finished { code: CANNOT_RUN, .. }
        );
        if has_not_run || self.self_test.covers_hardware() {
            self.mailbox.tell(Event::SelfTest(self.self_test.run(gpus).await));
        }
    }
}

/// Runs the node agent until `stop` resolves. Call it inside an actix system.
///
/// A paid-for node leaves its jobs running. For a leased node, a signal is how a kubelet, Slurm or a system that shuts
/// down gives notice, so it returns only when the region has stopped its jobs and stored their saves.
pub async fn run_node(
    site: &Path,
    options: NodeOptions,
    stop: impl Future<Output = ()>,
) -> Result<(), Error> {
    let agent = AgentFile::read(site)?;
    let mut stop = pin!(stop);
    let (_lock, node, ranks) = tokio::select! {
        started = start(site, &agent, options) => started?,
        () = &mut stop => return Ok(()),
    };
    stop.await;
    if agent.is_leased() {
        tracing::warn!("this machine is about to be reclaimed, so its jobs are being stopped");
        node.tell(Event::Notice);
        // The first pause also lets the notice leave, so that no job is placed here afterwards.
        loop {
            tokio::time::sleep(SHUTDOWN_POLL_INTERVAL).await;
            if ranks.borrow().is_empty() {
                break;
            }
        }
    }
    Ok(())
}

/// Starts the node machine and the tasks around it. Returns the lock on the state folder, the machine and its ranks.
async fn start(
    site: &Path,
    agent: &AgentFile,
    options: NodeOptions,
) -> Result<(PidLock, Mailbox<Event>, Ranks), Error> {
    let Role::Node { region, cluster, name } = agent.role.clone() else { return Err(agent.wrong_role(site)) };
    let name = match (name, options.name) {
        (Some(own), None) => own,
        (Some(own), Some(given)) if own == given => own,
        (None, Some(given)) if given.stem_and_number().is_some_and(|(stem, _)| stem == cluster.as_str()) => {
            given
        }
        (Some(own), _) => {
            return Err(Error::Config(format!("{} is for {own} alone; leave out --name", site.display())));
        }
        (None, _) => {
            return Err(Error::Config(format!(
                "{} is for leased nodes; give --name {cluster}-NUMBER",
                site.display()
            )));
        }
    };
    // Jobs inherit this umask, and it sets the mode of the folders that are restored from a checkpoint.
    umask(Mode::from_bits_truncate(0o022));
    let jobs_descriptor_limit =
        descriptor_limit().max(if agent.is_leased() { LEASED_DESCRIPTOR_LIMIT } else { 0 });
    let max_ranks = Some(raise_limits().max_ranks());
    let folder = NodeFolder::at(std::path::absolute(&options.state).map_err(Error::at(&options.state))?);
    let lock = claim_folder(&options.state, &folder.lock())?;
    let stored = folder.load()?;
    let address = Address::Node(region.clone(), name.clone());
    let keys = LeaseKeys::of_node(agent);
    let bus = Bus::connect(agent, &address).await?.with_keys(keys.clone());
    // File transfers use a second connection, so that they cannot delay a heartbeat.
    let relay = Relay::new(bus::connect(agent, &address).await?, address.clone()).with_keys(keys);
    let (settings, policies) = settings::follow(&relay, &region, &cluster, &folder).await;

    let mut inventory = Inventory::open(&folder, options.devices, options.is_emulated, settings.clone())?;
    let Report { gpus, faults, .. } = inventory.first_scan();
    let own_address = NodeAddress::find(options.address, &agent.nats)
        .ok_or_else(|| Error::Config("cannot tell this node's address; give --address".into()))?;
    let launcher = Launcher {
        name,
        region: region.clone(),
        is_leased: agent.is_leased(),
        can_mount: can_mount(&options.program, &folder),
        descriptor_limit: jobs_descriptor_limit,
        interface: own_address.interface(),
        spawner: Spawner::new(options.program.clone()).into(),
        program: options.program,
        devices: inventory.devices(),
        cgroups: options.cgroup.as_deref().and_then(open_cgroups),
        settings: settings.clone(),
        relay: relay.clone(),
    };
    let self_test = Rc::new(SelfTest::new(&folder, &launcher));
    // A node whose jobs still run has passed the test before. It joins at once, because they would be lost if a slow
    // test kept it silent.
    let has_running_jobs = stored.runs.keys().any(|attempt| folder.attempt(attempt).is_running());
    let first_test = if has_running_jobs { SelfTestResult::default() } else { self_test.run(&[]).await };
    let hardware = Hardware {
        gpus,
        faults,
        address: own_address.host,
        rack: options.rack,
        max_ranks,
        unenforced: launcher.unenforced_limits(),
        ..Hardware::default()
    };
    let cluster_address = Address::Cluster(region.clone(), cluster);
    let clock = Clock::start();
    let ranks = Ranks::default();
    let machine =
        Node::new(cluster_address.clone(), hardware, first_test, &policies.borrow(), stored, clock.now());
    let worker = |mailbox: Mailbox<Event>| {
        let jobs = launch::jobs_folder(&folder, launcher.can_mount);
        let disk = Rc::new(DiskMonitor::new(folder.clone(), jobs, ranks.clone(), mailbox.clone()));
        actix::spawn(disk.clone().run());
        actix::spawn(self_test.clone().repeat(mailbox.clone()));
        let host = Rc::new(Host {
            region: region.clone(),
            folder: folder.clone(),
            launcher,
            disk,
            gpus: GpuMonitor::start(inventory, mailbox.clone()),
            self_test,
            settings: settings.clone(),
            stores: RemoteStores::new(relay.clone()),
            relay: relay.clone(),
            clock,
            mailbox,
        });
        let ranks = ranks.clone();
        move |(attempt, work)| dispatch(&host, &ranks, attempt, work)
    };
    let wiring = Wiring {
        address: address.clone(),
        senders: vec![cluster_address.to_string()],
        bus: &bus,
        clock,
        policies,
    };
    let mailbox = wiring.start(machine, folder.clone(), worker).await?;

    if let Some(service) = options.metadata {
        notices::monitor(service, settings, mailbox.clone())?;
    }
    let called = ranks.clone();
    let answer = async move |_, call, body| answer(&called, call, body).await;
    relay.serve(address.to_string(), &[Address::Region(region).to_string()], answer).await?;
    crate::monitoring::serve_scrapes(bus.nats.clone(), async || Ok(()));
    Ok((lock, mailbox, ranks))
}

/// Raises the agent's limits on open files and locked memory, and returns the limits that then apply.
fn raise_limits() -> SystemLimits {
    _ = sunward_executor::raise_limits()
        .inspect_err(|error| tracing::warn!("cannot raise this agent's limits: {error}"));
    SystemLimits { descriptors: descriptor_limit(), processes: process_limit() }
}

fn can_mount(sunward: &Path, folder: &NodeFolder) -> bool {
    let probed = Namespace::probe(sunward, &folder.probe());
    probed
        .inspect_err(|error| {
            tracing::warn!("jobs without a container share /tmp, because this agent cannot mount: {error}")
        })
        .is_ok()
}

fn open_cgroups(root: &Path) -> Option<Cgroups> {
    let warn =
        |error: &_| tracing::warn!("jobs without a container have no limits in {}: {error}", root.display());
    let cgroups = Cgroups::open(root).inspect_err(warn).ok()?;
    for limit in &cgroups.unenforced {
        tracing::warn!("jobs without a container have no limit on {limit} in {}", root.display());
    }
    Some(cgroups)
}

/// Passes a task of the node machine to the rank that it concerns, and keeps `ranks` up to date.
fn dispatch(host: &Rc<Host>, ranks: &Ranks, attempt: AttemptId, work: Work) {
    let mut ranks = ranks.borrow_mut();
    if let Work::Prepare(order) | Work::Adopt(order) = &work {
        ranks.insert(attempt.clone(), Rank::new(host.clone(), order).into());
    }
    let is_removed = matches!(work, Work::Remove);
    let is_kept = matches!(work, Work::Keep);
    let rank = if is_removed || is_kept { ranks.remove(&attempt) } else { ranks.get(&attempt).cloned() };
    metrics::gauge!("sunward_node_attempts").set(ranks.len() as f64);
    if let Some(rank) = rank {
        rank.start(work);
    }
    if is_removed {
        // The attempt's outcome is already final, so a failed clean-up is only logged.
        let folder = host.folder.attempt(&attempt);
        tokio::task::spawn_blocking(move || {
            folder.remove().inspect_err(|error| tracing::warn!("{attempt}: cannot clean up: {error}"))
        });
    }
}

/// Serves a relay call from the region. A node accepts only the steps of exec sessions.
async fn answer(ranks: &Ranks, call: Call, body: Bytes) -> Result<Bytes, ApiError> {
    let Call::Exec(call) = call else {
        return Err(ErrorCode::Forbidden.because("a node takes no such call"));
    };
    let rank = ranks.borrow().get(&call.attempt).cloned();
    let rank = rank
        .ok_or_else(|| ErrorCode::Unavailable.because(format!("{} is still starting", call.attempt.job)))?;
    call.answer(body, async |call, step| rank.exec(call.session, step).await).await
}
