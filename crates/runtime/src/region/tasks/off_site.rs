//! Copies jobs' files and logs between this region's store and a second one, and passes releases on.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use sunward_domain::{FileSet, RegionName, TeamName, Topology};
use sunward_files::Error;
use sunward_scheduler::gc::Released;
use sunward_scheduler::region::{Copied, CopyPart, Event, OffSiteCopy};
use tokio::sync::{Semaphore, mpsc};

use crate::driver::Mailbox;
use crate::region::storage::store::{LogPageId, RegionStore};
use crate::relay::{LogId, Relay, calls};
use crate::remote_store::{RemoteStores, unavailable};

/// The most copies at a time, so that they leave bandwidth for the moves that jobs wait for.
const CONCURRENT_COPIES: usize = 8;
/// The time without progress after which a copy fails.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct OffSiteCopier {
    region: RegionName,
    topology: Arc<Topology>,
    store: RegionStore,
    relay: Relay,
    remote_stores: RemoteStores,
    mailbox: Mailbox<Event>,
    /// The queue to this region's garbage collector.
    releases: mpsc::UnboundedSender<Released>,
    slots: Semaphore,
}

impl OffSiteCopier {
    pub fn new(
        region: RegionName,
        topology: Arc<Topology>,
        store: RegionStore,
        relay: Relay,
        mailbox: Mailbox<Event>,
        releases: mpsc::UnboundedSender<Released>,
    ) -> Rc<Self> {
        let (remote_stores, slots) = (RemoteStores::new(relay.clone()), Semaphore::new(CONCURRENT_COPIES));
        Rc::new(Self { region, topology, store, relay, remote_stores, mailbox, releases, slots })
    }

    pub fn release(self: Rc<Self>, store: RegionName, released: Released) {
        if store == self.region {
            _ = self.releases.send(released);
        } else {
            actix::spawn(async move { self.relay.call(&store, calls::Release, released).await });
        }
    }

    /// Starts a copy, which ends with [`Event::CopiedOffSite`].
    pub fn start(self: Rc<Self>, OffSiteCopy { job, team, parts }: OffSiteCopy) {
        actix::spawn(async move {
            let _slot = self.slots.acquire().await;
            let (mut bytes, mut is_complete) = (Vec::new(), true);
            for part in &parts {
                let sent = Cell::new(0);
                if let Err(error) = self.copy(&team, part, &sent).await {
                    tracing::warn!(
                        "the files of {job} were not copied from {} to {}: {error}",
                        part.from,
                        part.to
                    );
                    metrics::counter!("sunward_file_copy_failures_total").increment(1);
                    is_complete = false;
                }
                bytes.push(sent.get());
            }
            self.mailbox.tell(Event::CopiedOffSite { job, bytes, is_complete });
        });
    }

    async fn copy(&self, team: &TeamName, part: &CopyPart, bytes: &Cell<u64>) -> Result<(), Error> {
        match &part.what {
            Copied::Files(files) => self.copy_files(team, part, *files, bytes).await,
            Copied::Logs(attempt, ranks) => {
                let log = LogId { team: team.clone(), attempt: attempt.clone() };
                for rank in 0..*ranks {
                    self.fetch_log(&part.from, &log, rank, bytes).await?;
                }
                Ok(())
            }
        }
    }

    async fn copy_files(
        &self,
        team: &TeamName,
        CopyPart { from, to, .. }: &CopyPart,
        files: FileSet,
        bytes: &Cell<u64>,
    ) -> Result<(), Error> {
        let own = self.store.of(team);
        let is_outbound = *from == self.region;
        let remote = match is_outbound {
            true => self.remote_stores.of(to, team, None),
            false => self.remote_stores.of(from, team, self.topology.direct_store(from, to)),
        };
        let copying = async {
            if is_outbound {
                sunward_files::copy(&own, &remote, files).await?;
                sunward_files::verify(&remote, files).await
            } else {
                sunward_files::copy(&remote, &own, files).await?;
                sunward_files::verify(&own, files).await
            }
        };
        let moved = || remote.bytes_sent() + remote.bytes_read();
        let stalling = async {
            let mut seen = None;
            while seen.replace(moved()) != Some(moved()) {
                tokio::time::sleep(STALL_TIMEOUT).await;
            }
            Err(Error::Unavailable(remote.refusal().unwrap_or("no data moved for a minute".into())))
        };
        let result = tokio::select! { result = copying => result, stalled = stalling => stalled };
        bytes.set(moved());
        result
    }

    async fn fetch_log(
        &self,
        from: &RegionName,
        log: &LogId,
        rank: u16,
        bytes: &Cell<u64>,
    ) -> Result<(), Error> {
        for page in 0.. {
            let get = async |is_times| {
                let call = calls::GetLogPage { log: log.clone(), rank, page, is_times };
                let content = self.relay.call(from, call, ()).await.map_err(unavailable)?;
                bytes.update(|bytes| bytes + content.len() as u64);
                Ok::<_, Error>(content)
            };
            let text = get(false).await?;
            if text.is_empty() {
                break;
            }
            self.store.put_log_page(LogPageId::times(log, rank, page), get(true).await?).await?;
            self.store.put_log_page(LogPageId::text(log, rank, page), text).await?;
        }
        Ok(())
    }
}
