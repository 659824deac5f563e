//! A region's process: the region actor, its cluster actors, the public API and the store.

pub mod admin;
mod api;
mod backup;
mod gauges;
mod gc;
mod handle;
mod relay_server;
mod storage;
mod tasks;

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use sunward_domain::carbon::Intensity;
use sunward_domain::demand::PastJob;
use sunward_files::make_private_folder;
use sunward_forecast::{Calendar, Device, Forecaster};
use sunward_formats::carbon;
use sunward_protocol::agent::Address;
use sunward_scheduler::cluster::Cluster;
use sunward_scheduler::region::{Event, Region};

use self::api::endpoint::Endpoint;
use self::api::{Api, AuditLog};
use self::backup::{BackupService, BackupStore, Collection};
use self::gauges::Gauges;
use self::gc::GcDriver;
use self::handle::{PendingReplies, RegionHandle};
use self::relay_server::RelayServer;
use self::storage::journal::Journal;
use self::storage::sled_journal::SledJournal;
use self::tasks::Worker;
use self::tasks::notifier::Notifier;
use crate::bus::{self, Bus};
use crate::driver::{Clock, Mailbox, NoDisk, Wiring};
use crate::provider::Provider;
use crate::relay::Relay;
use crate::{AgentConfig, Error, claim_folder, monitoring};

pub(crate) use self::storage::store::RegionStore;

const LOCK: &str = "region.lock";
const ASK_STORE_EVERY: Duration = Duration::from_secs(2);
const READ_CARBON_EVERY: Duration = Duration::from_secs(15 * 60);

pub struct RegionOptions {
    pub state: PathBuf,
    /// The `sunward` binary, for starting leased nodes.
    pub program: PathBuf,
    /// Past jobs for a new region to learn from.
    pub history: Vec<PastJob>,
    pub calendar: Calendar,
    pub device: Device,
    /// It keeps its files in a folder and leases local processes, whatever the topology says.
    pub is_emulated: bool,
}

/// Runs until the process is ended. Call it inside an actix system.
pub async fn run_region(site: &AgentConfig, options: RegionOptions) -> Result<Infallible, Error> {
    let site = &site.as_run(options.is_emulated);
    let (spec, state) =
        (site.region()?, std::path::absolute(&options.state).map_err(Error::at(&options.state))?);
    let carbon_file = spec.carbon.as_ref().map(|_| site.folder.join(AgentConfig::CARBON));
    let carbon = carbon_file.as_deref().map(carbon::read).transpose()?;
    let _lock = claim_folder(&state, &state.join(LOCK))?;
    let (journal, stored) = SledJournal::open(&state, &spec.name)?;
    let journal: Arc<dyn Journal> = Arc::new(journal);
    // Jobs of local leases pass through the state folder, so all that it holds is in closed ones.
    for folder in ["models", "audit", "prefetch"].map(|name| state.join(name)) {
        make_private_folder(&folder).map_err(Error::at(&folder))?;
    }

    for (node, lease) in stored
        .leases
        .iter()
        .filter(|(_, lease)| spec.clusters.iter().all(|cluster| cluster.name != lease.cluster))
    {
        tracing::error!(
            "{node} may still be rented, but its cluster {} has left the topology; put that back, and it is given back",
            lease.cluster
        );
    }
    let store = RegionStore::open(spec, &state)?;
    if stored.counters.session == 0 {
        refuse_if_backed_up(&store, &state).await?;
    }
    let (address, clock) = (Address::Region(spec.name.clone()), Clock::start());
    let bus = Bus::connect(&site.agent, &address).await?;
    // Files have a connection of their own, so that a transfer cannot hold up a heartbeat.
    let relay = Relay::new(bus::connect(&site.agent, &address).await?, address.clone());

    let region =
        Region::new(spec.name.clone(), site.topology.clone(), site.policy.clone(), stored, clock.now());
    let policies = site.follow_policy(Some(&state));
    let (session, replies) = (region.session(), PendingReplies::default());
    let forecaster = Forecaster::new(options.calendar, options.device, 1, Some(state.join("models")));
    let worker = |mailbox| {
        let worker = Worker::new(
            mailbox,
            replies.clone(),
            store.clone(),
            (relay.clone(), site.topology.clone(), spec.name.clone()),
            clock,
            state.clone(),
            (forecaster, Notifier::new(bus.nats.clone(), site.folder.clone())),
        );
        move |task| worker.start(task)
    };
    let mut senders = bus::regions(&site.topology, Some(&spec.name));
    senders.extend([bus::own_site(&spec.name), Address::Global.to_string()]);
    let mailbox = Wiring { address, senders: senders.clone(), bus: &bus, clock, policies: policies.clone() }
        .start(region, journal.clone(), worker)
        .await?;
    mailbox.tell(Event::History(options.history));
    if let Some((file, intensity)) = carbon_file.zip(carbon) {
        let region = mailbox.clone();
        std::thread::spawn(move || follow_carbon(&file, intensity, &region));
    }

    for cluster in &spec.clusters {
        let provider = Provider::open(site, cluster, &state, &options.program, options.is_emulated)?;
        let machine = Cluster::new(spec.name.clone(), cluster.clone(), &site.policy, session, clock.now());
        let wiring = Wiring {
            address: Address::Cluster(spec.name.clone(), cluster.name.clone()),
            senders: vec![bus::own_site(&spec.name)],
            bus: &bus,
            clock,
            policies: policies.clone(),
        };
        wiring.start(machine, NoDisk, |mailbox| provider.serve(mailbox)).await?;
    }

    let backups = Rc::new(BackupService::new(
        spec.name.clone(),
        journal,
        BackupStore::new(&store),
        &SledJournal::folder(&state),
        clock,
    ));
    let region = RegionHandle::new(spec.name.clone(), mailbox, replies);
    let collector = GcDriver {
        region: region.clone(),
        topology: site.topology.clone(),
        policies: policies.clone(),
        store: store.clone(),
        relay: relay.clone(),
    };
    let api = Rc::new(Api::new(
        region.clone(),
        site.topology.clone(),
        policies.clone(),
        store.clone(),
        relay.clone(),
        AuditLog::open(&state)?,
        backups.clone(),
    ));
    actix::spawn(backups.run(policies.clone()));
    actix::spawn(collector.run(clock));
    RelayServer::new(site, region.clone(), api.clone(), store, policies.clone())
        .serve(&relay, &senders)
        .await?;
    let _service = Endpoint::new(spec.name.clone(), api, policies.clone()).serve(&bus.nats).await?;
    let gauges = Gauges::new(region, site.topology.clone(), policies, relay);
    monitoring::serve_scrapes(bus.nats.clone(), async move || gauges.measure().await);
    tracing::info!("region {} is serving", spec.name);
    std::future::pending().await
}

/// A region that began anew would give its ids out again, and kill the jobs that it no longer knows.
async fn refuse_if_backed_up(store: &RegionStore, state: &Path) -> Result<(), Error> {
    let mut backups = loop {
        match BackupStore::new(store).list(Collection::Backups).await {
            Ok(backups) => break backups,
            Err(error) => {
                tracing::warn!("a region with no record waits to see that it has no backups: {error}")
            }
        }
        // Some servers make a bucket only when it is first written to.
        _ = store.probe().await;
        tokio::time::sleep(ASK_STORE_EVERY).await;
    };
    match backups.pop() {
        None => Ok(()),
        Some(newest) => Err(Error::Config(format!(
            "{} has no record, but the region's store has a backup of {}; run `sunward record restore`, or correct --dir",
            state.display(),
            newest.taken_at
        ))),
    }
}

fn follow_carbon(file: &Path, first: Intensity, region: &Mailbox<Event>) {
    region.tell(Event::Carbon(first));
    loop {
        std::thread::sleep(READ_CARBON_EVERY);
        match carbon::read(file) {
            Ok(intensity) => region.tell(Event::Carbon(intensity)),
            Err(error) => tracing::error!("keeping the carbon intensity as it was: {error}"),
        }
    }
}
