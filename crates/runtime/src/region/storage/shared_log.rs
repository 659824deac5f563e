//! The log that a region's two machines share in its store, and that decides which of them leads.
//!
//! Each commit is one object, named by its position, and is written only if no object has that name. So of
//! two machines that write the same position, one learns that the other leads. An entry is gzipped lines of
//! JSON: a header, and then the records.
//!
//! The methods of its two ends block. The log has a runtime of its own, because the agent's thread may be waiting for a commit.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};
use serde::{Deserialize, Serialize};
use sunward_formats::document;
use sunward_scheduler::region::Record;
use tokio::runtime::Runtime;
use tokio::time::Instant;
use uuid::Uuid;

use super::commit::{self, Changes, changes_of};
use super::lines::{LineWriter, read_lines};
use crate::leadership::{Leadership, Moment};
use crate::region::storage::version::RecordsVersion;
use crate::retry::OutageWarnings;

const FOLDER: &str = "log/v1";
const RETRY_DELAY: Duration = Duration::from_millis(100);
/// The entries that are fetched or deleted at the same time.
const BATCH: usize = 32;
/// How long an entry is kept at least. Its deletion frees its position, which a leader that was frozen could
/// then write, so a leader that has not written for half as long gives up.
const KEEP_ENTRIES: Duration = Duration::from_secs(10 * 60);

#[derive(Serialize, Deserialize)]
struct Header {
    version: RecordsVersion,
    /// The process that wrote the entry. It makes the entries of two writers differ.
    writer: Uuid,
}

pub(crate) struct SharedLog {
    objects: Arc<dyn ObjectStore>,
    runtime: Runtime,
    writer: Uuid,
}

fn path(position: u64) -> Path {
    format!("{FOLDER}/{position:020}").into()
}

/// Repeats a call until the store answers it. Neither machine can do anything else meanwhile.
async fn until_answered<T>(call: impl AsyncFn() -> object_store::Result<T>) -> T {
    let (started, warnings) = (Instant::now(), OutageWarnings::default());
    loop {
        match call().await {
            Ok(answer) => return answer,
            Err(error) if warnings.should_warn(started) => {
                tracing::warn!("the region waits for the shared log in its store: {error}")
            }
            Err(_) => {}
        }
        tokio::time::sleep(RETRY_DELAY).await;
    }
}

/// Whether the store has a log. It waits for the store to answer.
pub(crate) async fn exists(objects: &dyn ObjectStore) -> bool {
    let first_entry = async || {
        // Some servers create a bucket only at the first write.
        objects.put(&"probe/log".into(), "".into()).await?;
        objects.list(Some(&FOLDER.into())).try_next().await
    };
    until_answered(first_entry).await.is_some()
}

impl SharedLog {
    /// `objects` must not be used on another runtime, whose connections this one would wait for.
    pub fn new(objects: Arc<dyn ObjectStore>) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { objects, runtime, writer: Uuid::new_v4() })
    }

    fn until_answered<T>(&self, call: impl AsyncFn() -> object_store::Result<T>) -> T {
        self.runtime.block_on(until_answered(call))
    }

    async fn get(&self, position: u64) -> object_store::Result<Option<Bytes>> {
        match self.objects.get(&path(position)).await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            found => found?.bytes().await.map(Some),
        }
    }

    pub fn has(&self, position: u64) -> bool {
        self.until_answered(async || self.get(position).await).is_some()
    }

    /// The records of the entries that follow `position`, or of as many as one batch holds.
    pub fn read_after(&self, position: u64) -> io::Result<Vec<Record>> {
        let entries: Vec<_> = self.until_answered(async || {
            let Some(first) = self.get(position + 1).await? else { return Ok(Vec::new()) };
            let more =
                stream::iter(position + 2..).take(BATCH).map(|next| self.get(next)).buffered(BATCH / 4);
            let more: Vec<_> =
                more.try_take_while(|entry| std::future::ready(Ok(entry.is_some()))).try_collect().await?;
            Ok([first].into_iter().chain(more.into_iter().flatten()).collect())
        });
        let mut records = Vec::new();
        for entry in &entries {
            let mut lines = read_lines(&entry[..]);
            let header = lines.next().transpose()?.unwrap_or_default();
            document::from_json::<Header>(&header)
                .map_err(|problem| io::Error::other(problem.to_string()))?;
            for line in lines {
                records.push(serde_json::from_slice(&line?)?);
            }
        }
        Ok(records)
    }

    /// Writes `changes` at `position`, and adds the record of that position to them. Returns false if another
    /// process has written there.
    fn create(&self, position: u64, changes: &mut Changes) -> io::Result<bool> {
        changes.extend(changes_of(&[Record::LogPosition(position)])?);
        let mut entry = LineWriter::new(Vec::new());
        entry
            .line(&serde_json::to_vec(&Header { version: RecordsVersion::CURRENT, writer: self.writer })?)?;
        commit::lines(changes).try_for_each(|line| entry.line(line))?;
        let entry = Bytes::from(entry.finish()?);
        Ok(self.until_answered(async || {
            match self.objects.put_opts(&path(position), entry.clone().into(), PutMode::Create.into()).await {
                // An earlier try may have succeeded without an answer, or may still be under way.
                Err(taken @ object_store::Error::AlreadyExists { .. }) => {
                    Ok(self.get(position).await?.ok_or(taken)? == entry)
                }
                result => result.map(|_| true),
            }
        }))
    }

    /// Tries to become the leader, by writing an entry at `position`. If that fails, the log is handed back.
    pub fn lead_from(self, position: u64) -> io::Result<Result<LogWriter, Self>> {
        let began = Moment::now();
        Ok(match self.create(position, &mut Changes::new())? {
            true => Ok(LogWriter { log: self, position, leadership: Leadership::since(began) }),
            false => Err(self),
        })
    }
}

/// The leader's end of the log.
pub(crate) struct LogWriter {
    log: SharedLog,
    position: u64,
    leadership: Leadership,
}

impl LogWriter {
    pub fn leadership(&self) -> Leadership {
        self.leadership.clone()
    }

    /// Writes the next entry, and adds the record of its position to `changes`. It fails if this process no
    /// longer leads.
    pub fn append(&mut self, changes: &mut Changes) -> io::Result<()> {
        let began = Moment::now();
        let is_written = self.log.create(self.position + 1, changes)?;
        // After a lapse, the position may have been free only because another leader has deleted its entry.
        let follows_own_entry = || {
            self.leadership.is_held()
                || (self.leadership.age() < KEEP_ENTRIES / 2 && self.log.has(self.position))
        };
        if !(is_written && follows_own_entry()) {
            return Err(io::Error::other(
                "this machine no longer leads the region; it stands by when it starts again",
            ));
        }
        self.position += 1;
        self.leadership.renew(began);
        Ok(())
    }

    /// Whether the entry before this leader's first is still there. If not, this process had fallen so far
    /// behind that its position was free again.
    pub fn has_predecessor(&self) -> bool {
        self.log.has(self.position - 1)
    }

    /// Deletes the log, when the region no longer has a standby.
    pub fn close(mut self) -> io::Result<()> {
        let last = path(self.position);
        self.log.runtime.block_on(delete_where(&*self.log.objects, |entry| entry.location < last))?;
        // The deletion may have taken long enough for a standby that still runs to take over.
        self.append(&mut Changes::new())?;
        Ok(self.log.runtime.block_on(delete(&*self.log.objects))?)
    }
}

/// Deletes the entries before `position` that are old enough. A backup must hold their records.
pub(crate) async fn trim(objects: &dyn ObjectStore, position: u64) -> object_store::Result<()> {
    let newest = crate::wall_clock().utc() - KEEP_ENTRIES;
    delete_where(objects, |entry| entry.location < path(position) && entry.last_modified < newest).await
}

/// Deletes the whole log. No other machine may be leading.
pub(crate) async fn delete(objects: &dyn ObjectStore) -> object_store::Result<()> {
    delete_where(objects, |_| true).await
}

/// Deletes the oldest entries first, so that an entry's presence shows that all later ones are there too.
async fn delete_where(
    objects: &dyn ObjectStore,
    is_unwanted: impl Fn(&object_store::ObjectMeta) -> bool,
) -> object_store::Result<()> {
    let mut entries: Vec<_> = objects.list(Some(&FOLDER.into())).try_collect().await?;
    entries.sort_by(|one, other| one.location.cmp(&other.location));
    // A bulk delete has no order.
    for entry in entries.into_iter().take_while(is_unwanted) {
        objects.delete(&entry.location).await?;
    }
    Ok(())
}

/// Checks that the store refuses to create an object twice, without which two machines could both lead.
pub(crate) async fn check_refuses_second_create(objects: &dyn ObjectStore) -> Result<(), String> {
    let path = Path::from(format!("probe/{}", Uuid::new_v4()));
    let create =
        async |text: &'static str| objects.put_opts(&path, text.into(), PutMode::Create.into()).await;
    create("first")
        .await
        .map_err(|error| format!("it cannot create an object on condition that none exists: {error}"))?;
    let second = create("second").await;
    _ = objects.delete(&path).await;
    match second {
        Err(object_store::Error::AlreadyExists { .. }) => Ok(()),
        Err(error) => Err(error.to_string()),
        Ok(_) => Err("it lets an object be created twice".into()),
    }
}

#[cfg(test)]
mod tests {
    use object_store::memory::InMemory;

    use super::*;

    fn two_machines() -> [SharedLog; 2] {
        let objects = Arc::new(InMemory::new());
        [(); 2].map(|()| SharedLog::new(objects.clone()).unwrap())
    }

    fn drain(node: &str) -> Record {
        Record::Drain(node.parse().unwrap(), false)
    }

    #[test]
    fn the_machine_that_takes_the_next_position_has_every_commit_and_fences_the_other() {
        let [first, second] = two_machines();
        let mut leader = first.lead_from(1).unwrap().ok().unwrap();
        leader.append(&mut changes_of(&[drain("a")]).unwrap()).unwrap();

        let second = second.lead_from(2).unwrap().err().unwrap();
        assert_eq!(second.read_after(1).unwrap(), [drain("a"), Record::LogPosition(2)]);
        let successor = second.lead_from(3).unwrap().ok().unwrap();

        assert!(leader.append(&mut changes_of(&[drain("b")]).unwrap()).is_err());
        assert_eq!(successor.log.read_after(2).unwrap(), [Record::LogPosition(3)]);
    }

    #[test]
    fn a_write_that_is_repeated_is_not_taken_for_another_machine() {
        let [log, _] = two_machines();

        assert!(log.create(1, &mut Changes::new()).unwrap());
        assert!(log.create(1, &mut Changes::new()).unwrap());
    }
}
