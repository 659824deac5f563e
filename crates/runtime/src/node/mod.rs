//! The node agent's process, `sunward node`.

mod disk;
mod exec;
mod files;
mod folder;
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
use std::convert::Infallible;
use std::net::{ToSocketAddrs, UdpSocket};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use nix::sys::stat::{Mode, umask};
use sunward_domain::{AttemptId, NodeName, RegionName};
use sunward_executor::{
    CANNOT_RUN, Cgroups, Namespace, Spawner, descriptor_limit, process_limit, raise_descriptor_limit,
};
use sunward_protocol::agent::{Address, Exit, Hardware, NodeSettings, Role};
use sunward_protocol::api::{ApiError, ErrorCode, Login};
use sunward_scheduler::node::{Event, Node, SystemLimits, Work};
use tokio::sync::watch;

use self::disk::DiskMonitor;
use self::inventory::{Inventory, Report};
use self::launch::Launcher;
use self::rank::Rank;
use self::self_test::SelfTest;
use crate::bus::{self, Bus};
use crate::driver::{Clock, Mailbox, Wiring};
use crate::relay::{Call, Relay, Rpc};
use crate::remote_store::RemoteStores;
use crate::{AgentFile, Error, claim_folder};

pub use self::folder::NodeFolder;
pub(crate) use self::inventory::quarantined;
pub(crate) use self::shipper::LOG_PAGE_BYTES;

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
    async fn report_health(&self, exit: &Exit) {
        if exit.is_failure() {
            self.disk.report_if_full().await;
        }
        if matches!(exit, Exit::Unprepared { .. } | Exit::Vanished | Exit::Finished { code: CANNOT_RUN, .. })
        {
            self.self_test.report().await;
        }
    }
}

/// Runs the node agent until the process is terminated, which leaves its jobs running. Call it inside an
/// actix system.
pub async fn run_node(site: &Path, options: NodeOptions) -> Result<Infallible, Error> {
    let agent = AgentFile::read(site)?;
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
    let jobs_descriptor_limit = descriptor_limit();
    let max_ranks = Some(raise_limits().max_ranks());
    let folder = NodeFolder::at(std::path::absolute(&options.state).map_err(Error::at(&options.state))?);
    let _lock = claim_folder(&options.state, &folder.lock())?;
    let stored = folder.load()?;
    let address = Address::Node(region.clone(), name.clone());
    let bus = Bus::connect(&agent, &address).await?;
    // File transfers use a second connection, so that they cannot delay a heartbeat.
    let relay = Relay::new(bus::connect(&agent, &address).await?, address.clone());
    let (settings, policies) = settings::follow(&relay, &region, &cluster, &folder).await;

    let mut inventory = Inventory::open(&folder, options.devices, options.is_emulated, settings.clone())?;
    let Report { gpus, faults } = inventory.first_scan();
    let own_address = options.address.or_else(|| address_towards(&agent.nats));
    let own_address =
        own_address.ok_or_else(|| Error::Config("cannot tell this node's address; give --address".into()))?;
    let hardware =
        Hardware { gpus, faults, address: own_address, rack: options.rack, max_ranks, ..Hardware::default() };
    let cluster_address = Address::Cluster(region.clone(), cluster);
    let clock = Clock::start();
    let ranks = Ranks::default();
    let machine = Node::new(cluster_address.clone(), hardware, &policies.borrow(), stored, clock.now());
    let launcher = Launcher {
        name,
        region: region.clone(),
        can_mount: can_mount(&options.program, &folder),
        descriptor_limit: jobs_descriptor_limit,
        spawner: Spawner::new(options.program.clone()).into(),
        program: options.program,
        devices: inventory.devices(),
        cgroups: options.cgroup.as_deref().and_then(open_cgroups),
        settings: settings.clone(),
        relay: relay.clone(),
    };
    let worker = |mailbox: Mailbox<Event>| {
        let jobs = launch::jobs_folder(&folder, launcher.can_mount);
        let disk = Rc::new(DiskMonitor::new(folder.clone(), jobs, ranks.clone(), mailbox.clone()));
        let self_test = Rc::new(SelfTest::new(&folder, &launcher, mailbox.clone()));
        actix::spawn(disk.clone().run());
        actix::spawn(self_test.clone().run());
        let host = Rc::new(Host {
            region: region.clone(),
            folder: folder.clone(),
            launcher,
            disk,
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

    inventory.monitor(mailbox.clone());
    if let Some(service) = options.metadata {
        notices::monitor(service, settings, mailbox)?;
    }
    let answer = async move |_, call, body| answer(&ranks, call, body).await;
    relay.serve(address.to_string(), &[Address::Region(region).to_string()], answer).await?;
    crate::monitoring::serve_scrapes(bus.nats.clone(), async || Ok(()));
    std::future::pending().await
}

/// Raises the agent's limit on open files, and returns the limits that then apply.
fn raise_limits() -> SystemLimits {
    _ = raise_descriptor_limit()
        .inspect_err(|error| tracing::warn!("cannot raise the limit on open files: {error}"));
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
    let warn_unlimited = |why: &dyn std::fmt::Display| {
        tracing::warn!("jobs without a container have no limits in {}: {why}", root.display())
    };
    let cgroups = Cgroups::open(root).inspect_err(|error| warn_unlimited(error)).ok()?;
    cgroups
        .missing_controllers
        .iter()
        .for_each(|controller| warn_unlimited(&format_args!("it lacks the {controller} controller")));
    Some(cgroups)
}

/// The local IP address from which this machine reaches NATS, preferring IPv4.
///
/// Connecting a UDP socket sends no packet. It only makes the kernel choose a route.
fn address_towards(login: &Login) -> Option<String> {
    let servers = login.urls.iter().filter_map(|url| url.parse::<async_nats::ServerAddr>().ok());
    let mut addresses: Vec<_> = servers
        .filter_map(|server| (server.host(), server.port()).to_socket_addrs().ok())
        .flatten()
        .collect();
    addresses.sort_by_key(|target| target.is_ipv6());
    addresses.into_iter().find_map(|target| {
        let socket = UdpSocket::bind(if target.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
        Some(socket.connect(target).and_then(|()| socket.local_addr()).ok()?.ip().to_string())
    })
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
