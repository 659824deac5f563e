//! The first start of a region on an empty state folder. The region may be new, or its machine may have been
//! replaced. If it took itself for new in that case, it would reuse job ids and kill the jobs that still run.

use std::path::Path;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use sunward_domain::RegionName;
use sunward_protocol::agent::{Address, Message};
use sunward_protocol::api::ErrorCode;
use sunward_protocol::subjects;
use sunward_scheduler::region::Stored;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::backup::{BackupStore, Collection};
use super::second_copy::{self, CopyKey, Keeper};
use super::snapshot::{self, Rebuilt, Snapshot};
use super::storage::local::LocalDatabase;
use super::storage::store::RegionStore;
use crate::relay::{Call, Relay, calls};
use crate::{AgentConfig, Error, bus};

/// The heartbeats for which the region listens for nodes that know it.
const HEARTBEATS: f64 = 3.0;
/// The bounds of that time. The lower one lets nodes and the hub reconnect to a NATS server that is new too.
const LISTEN_LIMITS: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(15)];
const RETRY_DELAY: Duration = Duration::from_millis(500);
const WARNING_INTERVAL: Duration = Duration::from_secs(2);

/// Restores the state database if the store, a peer or a node knows of an earlier region of this name.
pub(super) async fn restore_if_known(
    site: &AgentConfig,
    state: &Path,
    store: &RegionStore,
    relay: &Relay,
) -> Result<(), Error> {
    let region = &site.region()?.name;
    let backup = newest_backup(store, region).await?;
    tracing::info!("{region} has no state database, and asks its nodes and peers whether it has run before");
    bus::connected(&relay.nats).await;
    if relay.call(region, calls::Ping, ()).await.is_ok() {
        return Err(Error::Config(format!(
            "{} has no state database, and {region} is already running elsewhere; stop that process, or correct --dir",
            state.display()
        )));
    }
    if backup.is_none() {
        store.note_creation().await?;
    }
    let serving = serve_kept_copies(site, state, relay).await?;
    let is_known = backup.is_some() || is_known_to_others(site, relay).await?;
    let mut search = CopySearch::new(site, None)?;
    search.ask(relay).await;
    if is_known || !search.found.is_empty() || !search.unreadable.is_empty() {
        let copies = search.finish(site, relay).await?;
        log(
            region,
            snapshot::restore(state, region, copies.into_iter().chain(backup).collect(), None, None)?,
        );
    }
    serving.abort();
    Ok(())
}

/// Restores the earlier region that has come to light since this one took itself for new. The store had no backup
/// then, so its backups are of the `mistaken` region.
pub(super) async fn restore_late(
    site: &AgentConfig,
    state: &Path,
    relay: &Relay,
    mistaken: Stored,
) -> Result<(), Error> {
    let region = &site.region()?.name;
    tracing::warn!("{region} began as a new region, and has since heard of an earlier one");
    bus::connected(&relay.nats).await;
    let serving = serve_kept_copies(site, state, relay).await?;
    let mut search = CopySearch::new(site, Some(&mistaken))?;
    search.ask(relay).await;
    let copies = search.finish(site, relay).await?;
    serving.abort();
    let set_aside = LocalDatabase::set_aside_folder(state);
    log(region, snapshot::restore(state, region, copies, Some(mistaken), Some(&set_aside))?);
    Ok(())
}

fn log(region: &RegionName, Rebuilt { jobs, source }: Rebuilt) {
    match source {
        Some((origin, time)) => tracing::warn!("restored {jobs} jobs from {origin}, as of {time}"),
        None => tracing::warn!(
            "{region} has run before, and has no copy or backup; it adopts the jobs that still run"
        ),
    }
}

/// Answers peers that ask for the copies which this region keeps, before the region itself has started. Two
/// empty regions would otherwise wait for each other for ever.
async fn serve_kept_copies(site: &AgentConfig, state: &Path, relay: &Relay) -> Result<JoinHandle<()>, Error> {
    let region = &site.region()?.name;
    let keeper = Keeper::new(state);
    let answer = async move |sender, call, body| match (sender, call) {
        (Address::Region(peer), call @ (Call::ListCopy | Call::ReadCopy(_))) => {
            keeper.answer(&peer, call, body).await
        }
        _ => Err(ErrorCode::Unavailable.because("the region is starting")),
    };
    relay.serve(subjects::relay(region), &bus::regions(&site.topology, Some(region)), answer).await
}

/// Fetches the newest undamaged backup, and waits for the store for as long as that takes.
pub(super) async fn newest_backup(
    store: &RegionStore,
    region: &RegionName,
) -> Result<Option<Snapshot>, Error> {
    let backups = BackupStore::new(store);
    let listed = loop {
        match backups.list(Collection::Backups).await {
            Ok(listed) => break listed,
            Err(error) => tracing::warn!(
                "the region has no state database, and waits to see whether its store has backups: {error}"
            ),
        }
        // Some servers create a bucket only at the first write, which the probe makes.
        if store.probe().await.is_err() {
            sleep(WARNING_INTERVAL).await;
        }
        sleep(RETRY_DELAY).await;
    };
    let mut damaged = Vec::new();
    let newest = backups.newest_undamaged(&listed, region, &mut damaged).await?;
    damaged.iter().for_each(|backup| tracing::warn!("skipped {backup}"));
    if newest.is_none() && !damaged.is_empty() {
        return Err(Error::Config(
            "every backup in the region's store is damaged; run `sunward record restore`".into(),
        ));
    }
    Ok(newest)
}

/// Listens for a node or a peer that addresses a session of this region.
async fn is_known_to_others(site: &AgentConfig, relay: &Relay) -> Result<bool, Error> {
    let spec = site.region()?;
    let peers = bus::regions(&site.topology, Some(&spec.name));
    let mut messages = bus::subscribe(&relay.nats, Address::Region(spec.name.clone()), &peers).await?;
    for cluster in &spec.clusters {
        let address = Address::Cluster(spec.name.clone(), cluster.name.clone());
        messages.extend(bus::subscribe(&relay.nats, address, &[bus::own_site(&spec.name)]).await?);
    }
    let names_a_session = async |message| match bus::read(&relay.keys, &message) {
        Some((_, Message::NodeFacts(frame))) => frame.peer_session != 0,
        Some((_, Message::Peer(frame))) => frame.peer_session != 0,
        _ => false,
    };
    let time = (site.policy.timing.heartbeat * HEARTBEATS).to_std().clamp(LISTEN_LIMITS[0], LISTEN_LIMITS[1]);
    Ok(timeout(time, messages.any(names_a_session)).await.unwrap_or(false))
}

/// The search for a region's second copies. Every peer is asked, since the keepers may have changed.
pub(super) struct CopySearch {
    key: Option<CopyKey>,
    /// The session from which on a copy is of no interest.
    before: u64,
    silent: Vec<RegionName>,
    pub found: Vec<Snapshot>,
    /// What is wrong with each copy that could not be opened.
    pub unreadable: Vec<Error>,
}

impl CopySearch {
    /// Begins a search that leaves out the copies of the `mistaken` region, if there is one.
    pub fn new(site: &AgentConfig, mistaken: Option<&Stored>) -> Result<Self, Error> {
        let own_name = &site.region()?.name;
        let peers =
            site.topology.regions.iter().map(|peer| peer.name.clone()).filter(|peer| peer != own_name);
        Ok(Self {
            key: CopyKey::read(&site.folder)?,
            before: mistaken.map_or(u64::MAX, |stored| stored.counters.first_session),
            silent: peers.collect(),
            found: Vec::new(),
            unreadable: Vec::new(),
        })
    }

    /// Asks the peers that have not answered yet.
    pub async fn ask(&mut self, relay: &Relay) {
        let peers = std::mem::take(&mut self.silent);
        let answers =
            join_all(peers.iter().map(|peer| second_copy::download(relay, peer, self.before))).await;
        for (peer, answer) in peers.into_iter().zip(answers) {
            match answer.map(|copy| copy.open(self.key.as_ref())) {
                Ok(Ok(copy)) => self.found.extend(copy),
                Ok(Err(problem)) => self.unreadable.push(problem),
                Err(_) => self.silent.push(peer),
            }
        }
    }

    /// Waits for every keeper, since each may be the only one with the newest commits or with the jobs of some
    /// jurisdiction. It fails if there are copies, and none of them can be opened.
    async fn finish(mut self, site: &AgentConfig, relay: &Relay) -> Result<Vec<Snapshot>, Error> {
        while let silent @ [_, ..] = &self.silent_keepers(site)?[..] {
            tracing::warn!(
                "{} has run before, and waits for its second copy from {}; if that is gone, stop the region and run `sunward record restore`",
                site.region()?.name,
                silent.join(" and ")
            );
            sleep(WARNING_INTERVAL).await;
            self.ask(relay).await;
        }
        if self.found.is_empty()
            && let Some(problem) = self.unreadable.pop()
        {
            return Err(problem);
        }
        self.unreadable.iter().for_each(|problem| tracing::warn!("skipped {problem}"));
        Ok(self.found)
    }

    /// The regions that should have a copy, and have not answered.
    pub fn silent_keepers(&self, site: &AgentConfig) -> Result<Vec<String>, Error> {
        let keepers = site.topology.keepers_of(site.region()?).into_iter();
        Ok(keepers
            .filter(|keeper| self.key.is_some() && self.silent.contains(keeper))
            .map(ToString::to_string)
            .collect())
    }
}
