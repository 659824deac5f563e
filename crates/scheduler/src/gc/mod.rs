//! Garbage collection of one region's store, by mark and sweep.
//!
//! A *round* is one such collection. In each round the [`Collector`] asks every region which file sets and
//! logs it needs from this store, and marks them. If any region does not answer, the round ends and deletes
//! nothing. Otherwise the driver lists the store, and deletes the objects that [`Condemned`] selects.
//!
//! The collector keeps nothing on disk. A restart only postpones deletions.

mod sweep;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::convert::Infallible;

use sunward_domain::{Digest, Duration, FileSet, JobId, Policy, RegionName, TeamName, Timestamp, Topology};

pub use self::sweep::{Condemned, Marks, Object};
use crate::region::{Kept, KeptRequest};
use crate::{Effects, Input, Machine};

/// The delay before each round, or `keep_unused` if that is shorter. After a start, it gives the other
/// regions time to connect.
const ROUND_DELAY: Duration = Duration::minutes(1);

/// Work for the driver. One task runs at a time, and the driver answers each with exactly one [`Event`].
#[derive(Debug)]
pub enum Task {
    /// Ask a region for one page of what it needs. The answer is [`Event::Kept`] or
    /// [`Event::RegionUnavailable`].
    ListKept(RegionName, KeptRequest),
    /// Read a file set's manifest from this region's store. The answer is [`Event::Manifest`].
    ReadManifest(TeamName, FileSet),
    /// List the store, and delete each object for which [`Condemned::should_delete`] is true. The answer is
    /// [`Event::SweepEnded`], whether or not the sweep succeeded.
    Sweep(Marks),
}

#[derive(Debug)]
pub enum Event {
    Kept(Kept),
    /// The region did not answer, or answered with an error.
    RegionUnavailable,
    Manifest(ManifestRead),
    SweepEnded,
}

/// The result of reading a file set's manifest.
#[derive(Debug)]
pub enum ManifestRead {
    /// Every chunk of the file set, including the chunks of the manifest.
    Chunks(Vec<Digest>),
    /// The file set is not in this store. Regions also list file sets that are only in other stores.
    Missing,
    /// The manifest is in the store, but is damaged or in an unknown format.
    Unreadable,
    StoreUnavailable,
}

/// The state machine that schedules the rounds of one store, and runs their mark phase.
pub struct Collector {
    region: RegionName,
    /// Every region, in the order in which a round asks them.
    regions: Vec<RegionName>,
    keep_unused: Duration,
    phase: Phase,
}

enum Phase {
    /// No round has run since the start, which was at this time.
    Started(Timestamp),
    Marking(Round),
    Sweeping,
    /// The last round ended at this time.
    Idle(Timestamp),
}

impl Collector {
    pub fn new(region: RegionName, topology: &Topology, policy: &Policy, now: Timestamp) -> Self {
        // This region is asked first. It forgets a job only after the job's home has stored the job's latest
        // state, so a job that it forgets during the round is in the home's later answer.
        let others = topology.regions.iter().map(|other| &other.name).filter(|other| **other != region);
        let regions = [&region].into_iter().chain(others).cloned().collect();
        Self { region, regions, keep_unused: policy.jobs.keep_unused, phase: Phase::Started(now) }
    }

    /// The start of the next round, or `None` during a round. Each round deletes what the previous one
    /// condemned, so the pause of at least `keep_unused` is the time that an upload has to become part of a
    /// job.
    fn next_round_at(&self) -> Option<Timestamp> {
        let delay = ROUND_DELAY.min(self.keep_unused);
        match self.phase {
            Phase::Started(started_at) => Some(started_at + delay),
            Phase::Idle(ended_at) => Some(ended_at + self.keep_unused + delay),
            Phase::Marking(_) | Phase::Sweeping => None,
        }
    }

    fn on_event(&mut self, now: Timestamp, event: Event) -> Option<Task> {
        match (&mut self.phase, event) {
            (Phase::Marking(round), Event::Kept(page)) => round.add_page(page),
            (Phase::Marking(round), Event::Manifest(ManifestRead::Chunks(chunks))) => {
                round.keep_chunks(&chunks)
            }
            (Phase::Marking(round), Event::Manifest(ManifestRead::Missing)) => round.keep_chunks(&[]),
            (Phase::Marking(round), Event::Manifest(ManifestRead::Unreadable)) => round.keep_whole_team(),
            // The marks are incomplete, so a sweep could delete something that a job needs.
            (
                Phase::Marking(_),
                Event::RegionUnavailable | Event::Manifest(ManifestRead::StoreUnavailable),
            )
            | (Phase::Sweeping, Event::SweepEnded) => self.phase = Phase::Idle(now),
            (_, event) => unreachable!("{event:?} does not answer the task in progress"),
        }
        self.next_task()
    }

    /// The next task of the mark phase, or the sweep once everything is marked. Starting the sweep ends the
    /// mark phase. Returns `None` outside the mark phase.
    fn next_task(&mut self) -> Option<Task> {
        let Phase::Marking(round) = &mut self.phase else { return None };
        if let Some(task) = round.next_task(&self.region) {
            return Some(task);
        }
        let marks = std::mem::take(&mut round.marks);
        self.phase = Phase::Sweeping;
        Some(Task::Sweep(marks))
    }
}

impl Machine for Collector {
    type Event = Event;
    type Record = Infallible;
    type Task = Task;

    fn handle(&mut self, now: Timestamp, input: Input<Event>) -> Effects<Infallible, Task> {
        let mut out = Effects::default();
        match input {
            Input::Event(event) => out.tasks.extend(self.on_event(now, event)),
            Input::Policy(policy) => self.keep_unused = policy.jobs.keep_unused,
            Input::Tick | Input::Message(..) => {}
        }
        if self.next_round_at().is_some_and(|due| due <= now) {
            self.phase = Phase::Marking(Round::new(self.regions.clone()));
            out.tasks.extend(self.next_task());
        }
        out.wake_by(self.next_round_at());
        out
    }
}

/// The mark phase of one round.
struct Round {
    /// The regions that have not sent their last page. The first one is being asked.
    regions: VecDeque<RegionName>,
    /// The job after which the next page of the first region begins.
    after: Option<JobId>,
    /// The file sets of the last page whose chunks are not yet marked. The first one's manifest is being
    /// read.
    unread: VecDeque<(TeamName, FileSet)>,
    marks: Marks,
}

impl Round {
    fn new(regions: Vec<RegionName>) -> Self {
        Self { regions: regions.into(), after: None, unread: VecDeque::new(), marks: Marks::default() }
    }

    /// The next manifest to read or page to ask for, or `None` once everything is marked.
    fn next_task(&self, store: &RegionName) -> Option<Task> {
        if let Some((team, files)) = self.unread.front() {
            return Some(Task::ReadManifest(team.clone(), *files));
        }
        let request = KeptRequest { store: store.clone(), after: self.after.clone() };
        Some(Task::ListKept(self.regions.front()?.clone(), request))
    }

    fn add_page(&mut self, page: Kept) {
        for job in &page.logs {
            self.marks.keep_logs(job);
        }
        for (team, files) in page.files {
            if self.marks.add_file_set(&team, files) {
                self.unread.push_back((team, files));
            }
        }
        self.after = page.after;
        if self.after.is_none() {
            self.regions.pop_front();
        }
    }

    fn keep_chunks(&mut self, chunks: &[Digest]) {
        let team = self.end_read();
        for chunk in chunks {
            self.marks.keep_chunk(&team, *chunk);
        }
    }

    /// Keeps all of a team's chunks, because any of them may belong to the file set whose manifest is
    /// unreadable.
    fn keep_whole_team(&mut self) {
        let team = self.end_read();
        self.marks.keep_team(&team);
    }

    /// Removes the file set whose manifest was being read, and returns its team.
    fn end_read(&mut self) -> TeamName {
        let (team, _) = self.unread.pop_front().expect("a manifest is being read");
        team
    }
}
