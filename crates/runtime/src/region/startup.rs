//! Opens a region's state database, and returns once this process may serve from it.

use std::path::Path;

use sunward_scheduler::region::{FirstStart, Record, Stored};

use super::earlier_self;
use super::rented_clusters::RentedClusters;
use super::standby::Follower;
use super::storage::local::LocalDatabase;
use super::storage::shared_log::{self, LogWriter, SharedLog};
use super::storage::store::RegionStore;
use super::store_move;
use crate::relay::Relay;
use crate::{AgentConfig, Error};

/// A file in the state folder by which `sunward up` vouches that the region has never run. It saves the wait for
/// signs of an earlier one.
pub const NEW_REGION: &str = "new";

pub(super) struct Opened {
    pub local: LocalDatabase,
    pub stored: Stored,
    /// The shared log, if the region has a standby.
    pub shared: Option<LogWriter>,
    /// Whether the newest backup is of no use, because the database has been restored or the log has just begun.
    pub needs_backup: bool,
    pub rented: RentedClusters,
}

pub(super) async fn open(
    site: &AgentConfig,
    state: &Path,
    store: &RegionStore,
    relay: &Relay,
    is_emulated: bool,
) -> Result<Opened, Error> {
    let spec = site.region()?;
    let mut database = LocalDatabase::open(state, &spec.name)?;
    let rented = RentedClusters::remember(site, state);
    if !is_emulated {
        store_move::settle(site, state, store, &database.1).await?;
    }
    let has_standby = spec.standby.is_some();
    let has_log =
        (has_standby || database.1.log_position.is_some()) && shared_log::exists(&*store.objects()).await;
    let follows = has_log || site.agent.is_standby;
    let is_new = std::fs::remove_file(state.join(NEW_REGION)).is_ok();
    if database.1.counters.session == 0 && !follows && !is_new {
        drop(database);
        earlier_self::restore_if_known(site, state, store, relay).await?;
        database = LocalDatabase::open(state, &spec.name)?;
    } else if database.1.counters.first_start == FirstStart::Mistaken {
        let (local, mistaken) = database;
        drop(local);
        earlier_self::restore_late(site, state, relay, mistaken).await?;
        database = LocalDatabase::open(state, &spec.name)?;
    }
    if has_standby && let Err(problem) = shared_log::check_refuses_second_create(&*store.objects()).await {
        return Err(Error::Config(format!(
            "the region's store cannot serve a standby, as {problem}; use a store with conditional writes, or remove `standby`"
        )));
    }
    let follower = Follower {
        region: spec.name.clone(),
        state: state.into(),
        store: store.clone(),
        nats: relay.nats.clone(),
        runtime: tokio::runtime::Handle::current(),
    };
    let own_objects = RegionStore::open(spec, state)?.objects();
    let take_over = move || {
        let new_log = || SharedLog::new(own_objects).map_err(Error::Store);
        let mut shared = None;
        if follows {
            let writer;
            (database, writer) = follower.follow(new_log()?, database)?;
            shared = Some(writer);
        } else if has_standby {
            shared = Some(follower.begin_log(new_log()?, &database)?);
        }
        let (local, stored) = database;
        if !has_standby && stored.log_position.is_some() {
            shared.take().map(LogWriter::close).transpose().map_err(Error::Store)?;
            local.commit(vec![Record::ForgetLogPosition]).map_err(Error::at(&follower.state))?;
        }
        let is_restored = stored.syncs.get(&follower.region).is_some_and(|sync| sync.is_recovering);
        Ok(Opened { local, stored, shared, rented, needs_backup: is_restored || (has_standby && !follows) })
    };
    tokio::task::spawn_blocking(take_over).await.expect("a panic ends the process")
}
