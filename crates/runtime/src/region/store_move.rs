//! A change of the region's `store`.
//!
//! The state folder remembers which store holds the region's files. If the topology names another, the region
//! copies the files before it serves, or refuses to start. It never deletes anything from the old store.

use std::future::ready;
use std::path::Path;
use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use serde::{Deserialize, Serialize};
use sunward_domain::{Job, RegionName, Timestamp};
use sunward_formats::document;
use sunward_scheduler::region::Stored;

use super::storage::store::RegionStore;
use crate::objects::StoreLocation;
use crate::{AgentConfig, Error, wall_clock};

/// The file in the state folder that holds the [`Memory`].
const MEMORY: &str = "store.json";
/// A file in the state folder by which an operator accepts the topology's store as it is.
const ACCEPT: &str = "accept-store";
/// The folders of a store that hold the region's files.
const FOLDERS: [&str; 3] = ["v1", "backups", "archive"];
const CONCURRENT_COPIES: usize = 16;
const OBJECTS_PER_REPORT: u64 = 10_000;

#[derive(Serialize, Deserialize)]
struct Memory {
    /// The value of `store` under which the files were written. `None` is the default, in the state folder.
    store: Option<String>,
    /// When the region began to use that store.
    since: Timestamp,
    /// Whether a copy from it has begun and not finished, so that another store may hold a part of the files.
    is_copying: bool,
}

struct StoreChange<'a> {
    region: &'a RegionName,
    state: &'a Path,
    stored: &'a Stored,
    /// The topology's value of `store`.
    wanted: Option<&'a String>,
    new: &'a RegionStore,
}

/// Returns once the topology's store has the region's files.
pub(super) async fn settle(
    site: &AgentConfig,
    state: &Path,
    store: &RegionStore,
    stored: &Stored,
) -> Result<(), Error> {
    // A standby follows only a log that the first machine has begun, after that machine has settled the store.
    if site.agent.is_standby {
        return Ok(());
    }
    let spec = site.region()?;
    let change = StoreChange { region: &spec.name, state, stored, wanted: spec.store.as_ref(), new: store };
    if state.join(ACCEPT).exists() {
        change.adopt()?;
        return std::fs::remove_file(state.join(ACCEPT)).map_err(Error::at(&state.join(ACCEPT)));
    }
    if !state.join(MEMORY).exists() {
        return change.without_memory().await;
    }
    let memory: Memory = document::load(&state.join(MEMORY), |text| document::from_json(text.as_bytes()))?;
    if change.location(memory.store.as_ref()) != change.location(change.wanted) {
        return change.move_from(memory).await;
    }
    if memory.is_copying { change.save(&Memory { is_copying: false, ..memory }) } else { Ok(()) }
}

impl StoreChange<'_> {
    /// Handles a state folder that is new, or that an earlier release wrote.
    async fn without_memory(&self) -> Result<(), Error> {
        let has_default_store = match self.wanted.and(self.open(None).ok()) {
            Some(default) => {
                has_file_since(&*default, None).await.map_err(|error| Error::Store(error.into()))?
            }
            None => false,
        };
        if has_default_store || (self.wanted.is_some() && self.names_files()) {
            // Some servers create a bucket only at the first write, which the probe makes.
            _ = self.new.probe().await;
        }
        if has_default_store || self.names_files() {
            match has_file_since(&*self.new.objects(), None).await {
                Ok(true) => {}
                Ok(false) if has_default_store => {
                    let memory = Memory { store: None, since: Timestamp::default(), is_copying: false };
                    return self.move_from(memory).await;
                }
                Ok(false) => {
                    let problem = "it is empty, although the region's jobs have files";
                    return Err(self.refusal(problem, "Set `store` back to what it was"));
                }
                Err(error) if has_default_store => return Err(self.refusal(error, "Correct `store`")),
                // A region serves through an outage of its store. The next start looks again.
                Err(_) => return Ok(()),
            }
        }
        self.adopt().or_else(|error| {
            tracing::warn!("cannot note which store holds the region's files: {error}");
            Ok(())
        })
    }

    async fn move_from(&self, memory: Memory) -> Result<(), Error> {
        let (from, to) = (self.location(memory.store.as_ref()), self.location(self.wanted));
        let go_back = match &memory.store {
            Some(store) => format!("Set `store` back to {store:?}"),
            None => "Remove `store` again".into(),
        };
        _ = self.new.probe().await;
        let new = self.new.objects();
        // The other machine may still lead through the log in the old store, and two logs would mean two leaders.
        if self.stored.log_position.is_some() {
            return match new.list(Some(&"log".into())).try_next().await {
                Ok(Some(_)) => self.adopt(),
                _ => Err(Error::Config(format!(
                    "`region {}: store` has changed from {from} to {to}, and the log that the region shares with its standby is in the old one. {go_back}, start the region once without `standby`, and then change `store`",
                    self.region
                ))),
            };
        }
        let old = async {
            let old = self.open(memory.store.as_ref())?;
            has_file_since(&*old, None).await.map(|_| old).map_err(|error| error.to_string())
        };
        match old.await {
            Ok(old) => {
                tracing::warn!("`store` has changed, so the region's files are copied from {from} to {to}");
                self.save(&Memory { is_copying: true, ..memory })?;
                let copied = copy_files(&*old, &*new).await.map_err(|error| {
                    let problem = format!("the copy from {from} failed: {error}");
                    self.refusal(problem, &format!("Start the region again to continue it. {go_back}"))
                })?;
                tracing::warn!("copied {copied} objects; {from} is no longer used, and may be deleted");
            }
            Err(problem) => {
                // Newer files show that the store is a copy, and not one that the region had used before.
                let is_moved_by_hand = async {
                    !memory.is_copying && has_file_since(&*new, Some(memory.since)).await.unwrap_or(false)
                };
                if self.stored.counters.session != 0 && !is_moved_by_hand.await {
                    let problem =
                        format!("the region's files are in {from}, which cannot be read: {problem}");
                    return Err(self.refusal(problem, &go_back));
                }
            }
        }
        self.adopt()
    }

    /// Whether a job has files in this region. A restored region may have lost them with its machine.
    fn names_files(&self) -> bool {
        let has_files = |Job { id, spec, progress, .. }: &Job| {
            (id.home == *self.region && spec.inputs().is_some())
                || progress.attempts.iter().any(|attempt| attempt.region == *self.region)
        };
        !self.stored.syncs.get(self.region).is_some_and(|sync| sync.is_recovering)
            && self.stored.jobs.values().any(|record| has_files(&record.job))
    }

    fn location(&self, store: Option<&String>) -> StoreLocation {
        let default = || StoreLocation::Folder(self.state.join("store"));
        store.map_or_else(default, |store| StoreLocation::of(self.region, store))
    }

    /// Opens a store, and fails if it is a folder that does not exist.
    fn open(&self, store: Option<&String>) -> Result<Arc<dyn ObjectStore>, String> {
        self.location(store).open().map_err(|error| error.to_string())
    }

    fn adopt(&self) -> Result<(), Error> {
        self.save(&Memory { store: self.wanted.cloned(), since: wall_clock(), is_copying: false })
    }

    fn save(&self, memory: &Memory) -> Result<(), Error> {
        let file = self.state.join(MEMORY);
        let json = serde_json::to_vec(memory).expect("it is plain data");
        sunward_files::write_atomically(&file, &json).map_err(Error::at(&file))
    }

    fn refusal(&self, problem: impl std::fmt::Display, first_mend: &str) -> Error {
        Error::Config(format!(
            "`region {}: store` cannot become {}: {problem:.600}. {first_mend}, or copy the folders v1, backups and archive there from the old store. To use it as it is, and do without any file that it lacks, create the file {}",
            self.region,
            self.location(self.wanted),
            self.state.join(ACCEPT).display()
        ))
    }
}

fn files(store: &dyn ObjectStore) -> BoxStream<'static, object_store::Result<ObjectMeta>> {
    stream::iter(FOLDERS.map(|folder| store.list(Some(&folder.into())))).flatten().boxed()
}

/// Whether the store has a file that was written after `time`, or without a time, any file.
async fn has_file_since(store: &dyn ObjectStore, time: Option<Timestamp>) -> object_store::Result<bool> {
    let is_recent = |file: &ObjectMeta| ready(time.is_none_or(|time| file.last_modified >= time.utc()));
    Ok(files(store).try_filter(is_recent).try_next().await?.is_some())
}

/// Copies the files that `to` lacks, and returns their number. Only a log page ever changes, and only by growing.
async fn copy_files(from: &dyn ObjectStore, to: &dyn ObjectStore) -> object_store::Result<u64> {
    let copy = async |file: ObjectMeta| match to.head(&file.location).await {
        Ok(there) if there.size >= file.size => Ok(false),
        Ok(_) | Err(object_store::Error::NotFound { .. }) => {
            let content = from.get(&file.location).await?.bytes().await?;
            to.put(&file.location, content.into()).await.map(|_| true)
        }
        Err(error) => Err(error),
    };
    let mut copies = std::pin::pin!(files(from).map_ok(copy).try_buffer_unordered(CONCURRENT_COPIES));
    let mut copied = 0;
    while let Some(is_copied) = copies.try_next().await? {
        copied += u64::from(is_copied);
        if is_copied && copied.is_multiple_of(OBJECTS_PER_REPORT) {
            tracing::info!("copied {copied} objects so far");
        }
    }
    Ok(copied)
}
