//! The tasks that write jobs' files to the region's store: commits of checkpoints, and copies from other regions.

use std::sync::Arc;
use std::time::Duration;

use sunward_domain::{JobId, RegionName, Topology};
use sunward_files::{Conflicts, Error, Results, Store};
use sunward_scheduler::region::{CommitFiles, Committed, CopyFiles, Event};
use tokio::task::JoinHandle;

use crate::driver::{Clock, Mailbox};
use crate::region::storage::store::RegionStore;
use crate::relay::Relay;
use crate::remote_store::{RemoteStore, RemoteStores};
use crate::retry::retry_forever;

/// How often a copy's progress is checked and reported to the state machine.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) struct Transfers {
    region: RegionName,
    mailbox: Mailbox<Event>,
    topology: Arc<Topology>,
    store: RegionStore,
    remote_stores: RemoteStores,
    clock: Clock,
    /// The copies that may still be running, each with the job that it is for.
    copies: Vec<(JobId, JoinHandle<()>)>,
}

impl Transfers {
    pub fn new(
        region: RegionName,
        mailbox: Mailbox<Event>,
        topology: Arc<Topology>,
        store: RegionStore,
        relay: Relay,
        clock: Clock,
    ) -> Self {
        let remote_stores = RemoteStores::new(relay);
        Self { region, mailbox, topology, store, remote_stores, clock, copies: Vec::new() }
    }

    /// Starts to merge the files that an attempt's ranks have uploaded. The task ends with [`Event::Committed`].
    pub fn start_commit(&self, commit: CommitFiles) {
        let store = self.store.of(&commit.team).for_commit();
        let mailbox = self.mailbox.clone();
        actix::spawn(async move {
            let report_stall = |error: &Error| {
                if let Error::Unavailable(_) = error {
                    mailbox.tell(Event::CommitStalled {
                        attempt: commit.attempt.clone(),
                        why: error.to_string(),
                    });
                }
            };
            let result =
                retry_forever(async || merge_ranks(&store, &commit).await.inspect_err(report_stall)).await;
            let result = result.map_err(|error| error.to_string());
            mailbox.tell(Event::Committed { attempt: commit.attempt, kind: commit.kind, result });
        });
    }

    /// Starts to copy a job's files from another region. The task ends with [`Event::Copied`].
    pub fn start_copy(&mut self, copy: CopyFiles) {
        let direct_store = self.topology.direct_store(&copy.from, &self.region);
        let source = self.remote_stores.of(&copy.from, &copy.team, direct_store);
        let target = self.store.of(&copy.team);
        let mailbox = self.mailbox.clone();
        let clock = self.clock;
        let job = copy.job.clone();
        let task = actix::spawn(async move {
            let copying = retry_forever(async || {
                sunward_files::copy(&source, &target, copy.files).await?;
                // Garbage collection may have deleted the first chunks of a very slow copy.
                sunward_files::verify(&target, copy.files).await
            });
            let result = tokio::select! {
                result = copying => result.map_err(|error| error.to_string()),
                () = report_progress_until_stalled(&copy, &source, &mailbox, clock) => {
                    Err(format!("no data arrived from {} for {}", copy.from, copy.timeout.rounded()))
                }
            };
            mailbox.tell(Event::Copied { job: copy.job, files: copy.files, result });
        });
        self.copies.retain(|(_, task)| !task.is_finished());
        self.copies.push((job, task));
    }

    /// Aborts a job's copies, which then send no event.
    pub fn abort_copies(&self, job: &JobId) {
        for (_, task) in self.copies.iter().filter(|(copy_job, _)| copy_job == job) {
            task.abort();
        }
    }
}

/// Merges the ranks' files into one file set. An attempt's last commit also picks out the job's results.
async fn merge_ranks(store: &impl Store, commit: &CommitFiles) -> Result<Committed, Error> {
    let kind = commit.kind;
    let conflicts = if kind.refuses_conflicts() { Conflicts::Refuse } else { Conflicts::KeepBoth };
    // A store that was lost while the attempt ran lacks the base. Each rank's part is whole without it.
    let base_roots: Vec<_> = commit.base.iter().map(|base| base.root).collect();
    let base = if store.missing(&base_roots).await?.is_empty() { commit.base } else { None };
    let files = sunward_files::merge(store, base, &commit.parts, conflicts).await?;
    let results = if kind.is_last {
        sunward_files::results_of(store, files, kind.has_only_copy).await?
    } else {
        Results::default()
    };
    Ok(Committed { files, results: results.files, has_checkpoint: results.has_checkpoint })
}

/// Sends [`Event::Copying`] as bytes arrive, and returns once none has arrived for the copy's timeout.
async fn report_progress_until_stalled(
    copy: &CopyFiles,
    source: &RemoteStore,
    mailbox: &Mailbox<Event>,
    clock: Clock,
) {
    let mut bytes = 0;
    let mut last_progress = clock.now();
    while clock.now() < last_progress + copy.timeout {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        if source.bytes_read() > bytes {
            bytes = source.bytes_read();
            last_progress = clock.now();
            mailbox.tell(Event::Copying { job: copy.job.clone(), bytes });
        }
    }
}
