//! A region's process: the state machines of the region and its clusters, and the services around them.
//!
//! | Module | Job |
//! |---|---|
//! | [`startup`] | Opens the state database, with the help of [`earlier_self`] and [`standby`] |
//! | [`store_move`] | Copies the region's files when its `store` has changed |
//! | [`rented_clusters`] | Keeps a removed cluster until its nodes have been released |
//! | [`handle`] | Sends requests to the region's state machine, and waits for the responses |
//! | [`tasks`] | Runs what the state machine starts: transfers, prefetches, forecasts and notifications |
//! | [`api`] | Serves users' requests |
//! | [`relay_server`] | Serves the calls of nodes and of other regions |
//! | [`storage`] | Holds the state database, and the store of chunks and logs |
//! | [`backup`] | Backs up the state database, and archives old jobs |
//! | [`second_copy`] | Copies each commit to other regions, and keeps their copies |
//! | [`audit_copy`] | Copies the audit log into the state database |
//! | [`snapshot`] | Restores the state database from backups and second copies |
//! | [`gc`] | Deletes the files that no job needs |
//! | [`repair`] | Fetches chunks that the store has lost from other regions |
//! | [`gauges`] | Computes the region's metrics |
//! | [`admin`] | Checks, compacts and restores the database of a stopped region |

pub mod admin;
mod api;
mod audit_copy;
mod backup;
mod earlier_self;
mod gauges;
mod gc;
mod handle;
mod relay_server;
mod rented_clusters;
mod repair;
mod second_copy;
mod snapshot;
mod standby;
mod startup;
mod storage;
mod store_move;
mod tasks;

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use sunward_domain::carbon::Intensity;
use sunward_domain::demand::PastJob;
use sunward_domain::{RegionName, topology};
use sunward_files::make_private_folder;
use sunward_forecast::{Calendar, Device, Forecaster};
use sunward_formats::carbon;
use sunward_protocol::agent::Address;
use sunward_scheduler::cluster::Cluster;
use sunward_scheduler::gc::Collector;
use sunward_scheduler::region::{Event, Region};

use self::api::endpoint::Endpoint;
use self::api::{Api, AuditLog};
use self::audit_copy::AuditCopy;
use self::backup::{BackupService, BackupStore};
use self::gauges::Gauges;
use self::gc::GcDriver;
use self::handle::{PendingReplies, RegionHandle};
use self::relay_server::RelayServer;
use self::repair::RepairingStore;
use self::second_copy::{CopyKey, Keeper, Sender};
use self::startup::Opened;
use self::storage::finished::FinishedJobReader;
use self::storage::journal::Journal;
use self::storage::local::LocalDatabase;
use self::storage::log_pages::LogPages;
use self::storage::reserve::Reserve;
use self::storage::unsent::Unsent;
use self::tasks::{ForecastThread, Notifier, OffSiteCopier, Prefetcher, TaskRunner, Transfers};
use crate::bus::{self, Bus};
use crate::driver::{Clock, Mailbox, Wiring};
use crate::leadership::Leadership;
use crate::lease_keys::LeaseKeys;
use crate::provider::Provider;
use crate::relay::Relay;
use crate::{AgentConfig, Error, claim_folder, monitoring};

pub use self::startup::NEW_REGION;
pub(crate) use self::storage::shared_log::check_refuses_second_create;
pub(crate) use self::storage::store::RegionStore;

const LOCK: &str = "region.lock";
const CARBON_RELOAD_INTERVAL: Duration = Duration::from_secs(15 * 60);

pub struct RegionOptions {
    /// The region's state folder.
    pub state: PathBuf,
    /// The `sunward` binary, with which the local provider starts leased nodes.
    pub program: PathBuf,
    /// Past jobs, from which a new region learns its demand.
    pub history: Vec<PastJob>,
    pub calendar: Calendar,
    pub device: Device,
    /// True if the region ignores the topology's stores and providers.
    /// An emulated region keeps its files in the state folder, and its leased nodes are local processes.
    pub is_emulated: bool,
}

/// Runs a region until the process ends. It must be called inside an actix system.
pub async fn run_region(site: &AgentConfig, options: RegionOptions) -> Result<Infallible, Error> {
    let site = &site.as_run(options.is_emulated);
    let spec = site.region()?;
    let state = std::path::absolute(&options.state).map_err(Error::at(&options.state))?;
    let carbon_file = spec.carbon.as_ref().map(|_| site.folder.join(AgentConfig::CARBON));
    let carbon = carbon_file.as_deref().map(carbon::read).transpose()?;
    let _lock = claim_folder(&state, &state.join(LOCK))?;
    let reserve = Reserve::open(&state).map_err(Error::at(&state))?;
    // Jobs on local leases can traverse the state folder, so all of its data is in private subfolders.
    for folder in ["models", "audit", "prefetch", "copies"].map(|name| state.join(name)) {
        make_private_folder(&folder).map_err(Error::at(&folder))?;
    }

    let store = RegionStore::open(spec, &state)?;
    let address = Address::Region(spec.name.clone());
    let bus = Bus::connect(&site.agent, &address).await?;
    // The relay has its own connection, so that a file transfer cannot delay a heartbeat.
    let relay = Relay::new(bus::connect(&site.agent, &address).await?, address.clone());
    let relay = relay.with_keys(LeaseKeys::of_region(site, []));

    let Opened { local, stored, shared, needs_backup, rented } =
        startup::open(site, &state, &store, &relay, options.is_emulated).await?;
    let site = &rented.keep_those_with_leases(site, &stored);
    let keys = LeaseKeys::of_region(site, &stored.leases);
    let (bus, relay) = (bus.with_keys(keys.clone()), relay.with_keys(keys));
    let copy_key = CopyKey::read(&site.folder)?;
    let keepers = if copy_key.is_some() { site.topology.keepers_of(spec) } else { Vec::new() };
    let unsent = |keeper: &&RegionName| Arc::new(Unsent::new(site.topology.jurisdictions_of_route(keeper)));
    let copies: Vec<_> = keepers.iter().map(unsent).collect();
    let journal = Arc::new(Journal::new(local, reserve, shared, copies.clone()));
    let leadership = journal.leadership();
    if spec.standby.is_some() {
        standby::keep_leading(journal.clone(), bus.nats.clone());
    }
    let audit_folder = AuditLog::folder(&state);
    let audit_commits =
        AuditCopy::open(audit_folder.clone(), journal.clone()).map_err(Error::at(&audit_folder))?.start();

    let clock = Clock::start();
    let collector = Collector::new(
        spec.name.clone(),
        &site.topology,
        &site.policy,
        stored.silent_since.clone(),
        clock.now(),
    );
    let (releases, released) = tokio::sync::mpsc::unbounded_channel();
    let region = Region::new(
        spec.name.clone(),
        site.topology.clone(),
        site.policy.clone(),
        stored,
        Box::new(FinishedJobReader(journal.clone())),
        clock.now(),
    );
    let policies = site.follow_policy(Some(&state));
    actix::spawn(gc::measure_store(store.clone(), policies.clone()));
    let session = region.session();
    let first_session = region.first_session();
    let replies = PendingReplies::default();
    let forecaster = Forecaster::new(options.calendar, options.device, 1, Some(state.join("models")));
    let worker = |mailbox: Mailbox<Event>| {
        let mut runner = TaskRunner {
            replies: replies.clone(),
            transfers: Transfers::new(
                spec.name.clone(),
                mailbox.clone(),
                site.topology.clone(),
                store.clone(),
                relay.clone(),
                clock,
            ),
            off_site: OffSiteCopier::new(
                spec.name.clone(),
                site.topology.clone(),
                store.clone(),
                relay.clone(),
                mailbox.clone(),
                releases.clone(),
            ),
            prefetcher: Prefetcher::new(mailbox.clone(), state.join("prefetch"), clock),
            forecasts: ForecastThread::spawn(forecaster, mailbox),
            notifier: Notifier::new(bus.nats.clone(), site.folder.clone()),
        };
        move |task| runner.start(task)
    };
    let mut senders = bus::regions(&site.topology, Some(&spec.name));
    senders.extend([bus::own_site(&spec.name), Address::Global.to_string()]);
    let wiring = || Wiring {
        address: address.clone(),
        senders: senders.clone(),
        bus: &bus,
        clock,
        policies: policies.clone(),
    };
    let mailbox = wiring().start(region, journal.clone(), worker).await?;
    mailbox.tell(Event::History(options.history));
    if let Some((file, intensity)) = carbon_file.zip(carbon) {
        let region = mailbox.clone();
        std::thread::spawn(move || follow_carbon(&file, intensity, &region));
    }

    let open_provider =
        |cluster: &_| Provider::open(site, cluster, &state, &options.program, options.is_emulated);
    start_clusters(site, open_provider, &wiring(), session, &leadership).await?;

    for ((keeper, unsent), key) in keepers.into_iter().cloned().zip(copies).zip(copy_key.into_iter().cycle())
    {
        let (journal, relay, region) = (journal.clone(), relay.clone(), mailbox.clone());
        let sender = Sender { keeper, key, first_session, journal, unsent, relay, region };
        actix::spawn(async move {
            let Err(error) = sender.run().await;
            tracing::error!("a second copy has stopped, as the state database cannot be read: {error}");
        });
    }
    let backups = Rc::new(BackupService::new(
        spec.name.clone(),
        journal.clone(),
        BackupStore::new(&store),
        &LocalDatabase::folder(&state),
        clock,
    ));
    if needs_backup {
        backups.request();
    }
    let region = RegionHandle::new(spec.name.clone(), mailbox, replies);
    let gc = GcDriver {
        region: region.clone(),
        policies: policies.clone(),
        store: store.clone(),
        relay: relay.clone(),
        journal,
        releases: released,
    };
    let api = Rc::new(Api::new(
        region.clone(),
        site.topology.clone(),
        policies.clone(),
        store.clone(),
        relay.clone(),
        AuditLog::open(&state, spec.standby.is_some().then(|| audit_commits.clone()))?,
        backups.clone(),
    ));
    actix::spawn(backups.run(policies.clone()));
    actix::spawn(gc.run(collector, clock));
    let relay_server = RelayServer {
        region: region.clone(),
        api: api.clone(),
        store: store.clone(),
        repairing_store: RepairingStore {
            region: spec.name.clone(),
            topology: site.topology.clone(),
            store: store.clone(),
            relay: relay.clone(),
        },
        log_pages: LogPages::start(store.clone()),
        keys: relay.keys.clone(),
        keeper: Keeper::new(&state),
        releases,
        topology: site.topology.clone(),
        policies: policies.clone(),
        config_folder: site.folder.clone(),
    };
    relay_server.serve(&relay, &senders, leadership.clone()).await?;
    let _service =
        Endpoint::new(spec.name.clone(), api, policies.clone()).serve(&bus.nats, leadership).await?;
    let gauges = Gauges::new(region, site.topology.clone(), policies, relay, store, state);
    monitoring::serve_scrapes(bus.nats.clone(), async move || gauges.measure().await);
    tracing::info!("region {} is serving", spec.name);
    std::future::pending().await
}

/// Starts the state machine of each of the region's clusters, with its provider. `wiring` is the region's.
async fn start_clusters(
    site: &AgentConfig,
    open_provider: impl Fn(&topology::Cluster) -> Result<Provider, Error>,
    wiring: &Wiring<'_>,
    session: u64,
    leadership: &Leadership,
) -> Result<(), Error> {
    let topology::Region { name: region, clusters, .. } = site.region()?;
    for cluster in clusters {
        let provider = open_provider(cluster)?;
        let machine =
            Cluster::new(region.clone(), cluster.clone(), &site.policy, session, wiring.clock.now());
        let wiring = Wiring {
            address: Address::Cluster(region.clone(), cluster.name.clone()),
            senders: vec![bus::own_site(region)],
            policies: wiring.policies.clone(),
            ..*wiring
        };
        wiring
            .start(machine, leadership.clone(), |mailbox| provider.serve(cluster.name.clone(), mailbox))
            .await?;
    }
    Ok(())
}

/// Sends the carbon intensity to the state machine, and reloads it from `file` until the process ends.
fn follow_carbon(file: &Path, first: Intensity, region: &Mailbox<Event>) {
    region.tell(Event::Carbon(first));
    loop {
        std::thread::sleep(CARBON_RELOAD_INTERVAL);
        match carbon::read(file) {
            Ok(intensity) => region.tell(Event::Carbon(intensity)),
            Err(error) => tracing::error!(
                "cannot reload the carbon intensity, so the previous figures stay in use: {error}"
            ),
        }
    }
}
