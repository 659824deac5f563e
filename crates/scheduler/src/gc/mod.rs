//! Garbage collection of one region's store, by mark and sweep.
//!
//! A *round* is one such collection. In each round the [`Collector`] asks every region which file sets and
//! logs it needs from this store, and marks them. If any region does not answer, the round ends and deletes
//! nothing, until that region has been silent for `jobs.wait_for_region`.
//!
//! A *full round* then lists the store, and deletes the objects that [`Condemned`] selects. A *quick round*
//! deletes only unmarked files that have been [`Released`]. A restart forgets those, and leaves them to the full
//! rounds.

mod marking;
mod released;
mod space;
mod sweep;
mod tasks;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use sunward_domain::{Duration, Policy, RegionName, Timestamp, Topology};

use self::marking::Marking;
pub use self::released::Released;
use self::released::Releases;
pub use self::space::{DiskSpace, Purpose, StoreSpace};
pub use self::sweep::{Condemned, Marks, Object};
pub use self::tasks::{Event, ManifestRead, Task};
use crate::region::{Kept, Record};
use crate::{Effects, Input, Machine};

/// The delay before each full round, or `keep_unused` if that is shorter. After a start, it gives the other
/// regions time to connect.
const ROUND_DELAY: Duration = Duration::minutes(1);
/// The time between condemning released chunks and marking. In it, a job that has just found the same chunks in
/// the store makes that known to its region.
const REPORT_TIME: Duration = Duration::seconds(2);
/// The pause before a quick round, as a multiple of the time that the last one spent after its wait. A round
/// makes every region read all its jobs.
const URGENT_PAUSE: f64 = 3.0;
const DELAYED_PAUSE: f64 = 10.0;
/// The pause before the urgent releases of a round that failed are tried again.
const RETRY_DELAY: Duration = Duration::seconds(30);

/// The state machine that schedules the rounds of one store, and runs their mark phase.
pub struct Collector {
    region: RegionName,
    /// Every region, in the order in which a round asks them.
    regions: Vec<RegionName>,
    /// The regions that did not answer when they were last asked, each with the time of its first silence.
    silent_since: BTreeMap<RegionName, Timestamp>,
    settings: Settings,
    releases: Releases,
    started_at: Timestamp,
    last_full_round: Option<Timestamp>,
    /// The earliest time for a quick round that has urgent releases.
    urgent_from: Timestamp,
    /// The earliest time for any other quick round.
    delayed_from: Timestamp,
    round: Option<Round>,
    out: Effects<Record, Task>,
}

struct Settings {
    keep_unused: Duration,
    wait_for_region: Duration,
    /// How long released files stay unless the space is needed, so that the newest backup names none that is gone.
    release_delay: Duration,
}

impl Settings {
    fn of(policy: &Policy) -> Self {
        let release_delay = policy.backups.every * 1.1;
        Self {
            keep_unused: policy.jobs.keep_unused,
            wait_for_region: policy.jobs.wait_for_region,
            release_delay,
        }
    }
}

struct Round {
    began_at: Timestamp,
    /// What a quick round may delete. `None` in a full round.
    released: Option<Vec<Released>>,
    phase: Phase,
}

enum Phase {
    /// The file sets of the release with this index are being replaced with their chunks.
    Resolving(usize),
    Condemning,
    /// The mark phase begins at this time.
    Waiting(Timestamp),
    Marking(Marking),
    Sweeping,
}

impl Collector {
    pub fn new(
        region: RegionName,
        topology: &Topology,
        policy: &Policy,
        silent_since: BTreeMap<RegionName, Timestamp>,
        now: Timestamp,
    ) -> Self {
        // This region is asked first. It forgets a job only after the job's home has stored the job's latest
        // state, so a job that it forgets during the round is in the home's later answer.
        let others = topology.regions.iter().map(|other| &other.name).filter(|other| **other != region);
        let regions = [&region].into_iter().chain(others).cloned().collect();
        Self {
            region,
            regions,
            silent_since,
            settings: Settings::of(policy),
            releases: Releases::default(),
            started_at: now,
            last_full_round: None,
            urgent_from: now,
            delayed_from: now,
            round: None,
            out: Effects::default(),
        }
    }

    /// Each full round deletes what the previous one condemned, so the pause of at least `keep_unused` is the
    /// time that an upload has to become part of a job.
    fn next_full_round(&self) -> Timestamp {
        let keep_unused = self.settings.keep_unused;
        self.last_full_round.map_or(self.started_at, |ended_at| ended_at + keep_unused)
            + ROUND_DELAY.min(keep_unused)
    }

    fn next_quick_round(&self) -> Option<Timestamp> {
        let delayed = self
            .releases
            .oldest_delayed()
            .map(|at| (at + self.settings.release_delay).max(self.delayed_from));
        if self.releases.has_urgent() { Some(self.urgent_from) } else { delayed }
    }

    fn begin_round_if_due(&mut self, now: Timestamp) {
        if self.next_full_round() <= now {
            let phase = Phase::Marking(Marking::new(self.regions.clone(), None));
            self.round = Some(Round { began_at: now, released: None, phase });
        } else if self.next_quick_round().is_some_and(|due| due <= now) {
            let released = Some(self.releases.take_due(now, self.settings.release_delay));
            self.round = Some(Round { began_at: now, released, phase: Phase::Resolving(0) });
        }
        self.start_next_task();
    }

    fn on_answer(&mut self, now: Timestamp, event: Event) {
        let round = self.round.as_mut().expect("only a round has tasks");
        match (&mut round.phase, event) {
            (Phase::Resolving(index), Event::Manifest(read)) => {
                let released = &mut round.released.as_mut().expect("only a quick round resolves")[*index];
                released.files.pop();
                if let ManifestRead::Chunks(chunks) = read {
                    released.chunks.extend(chunks);
                }
            }
            (Phase::Condemning, Event::Condemned) => round.phase = Phase::Waiting(now + REPORT_TIME),
            (Phase::Marking(marking), Event::Kept(page)) => {
                if self.silent_since.remove(marking.region()).is_some() {
                    self.out.records.push(Record::ForgetSilence(marking.region().clone()));
                }
                marking.add_page(page)
            }
            (Phase::Marking(marking), Event::RegionUnavailable) if *marking.region() != self.region => {
                let since = *self.silent_since.entry(marking.region().clone()).or_insert_with(|| {
                    self.out.records.push(Record::SilentSince(marking.region().clone(), now));
                    now
                });
                if now < since + self.settings.wait_for_region {
                    marking.abandon();
                }
                marking.add_page(Kept::default())
            }
            (Phase::Marking(marking), Event::Manifest(ManifestRead::Chunks(chunks))) => {
                marking.keep_chunks(&chunks)
            }
            (Phase::Marking(marking), Event::Manifest(ManifestRead::Missing)) => marking.keep_chunks(&[]),
            (Phase::Marking(marking), Event::Manifest(ManifestRead::Unreadable)) => marking.keep_whole_team(),
            // The marks are incomplete, so a sweep could delete something that a job needs.
            (
                Phase::Marking(_),
                Event::RegionUnavailable | Event::Manifest(ManifestRead::StoreUnavailable),
            )
            | (Phase::Sweeping, Event::SweepEnded) => return self.end_round(now),
            (_, event) => unreachable!("{event:?} does not answer the task in progress"),
        }
        if matches!(&round.phase, Phase::Marking(marking) if marking.has_failed()) {
            return self.end_round(now);
        }
        self.start_next_task();
    }

    fn end_round(&mut self, now: Timestamp) {
        let Some(Round { began_at, released, phase }) = self.round.take() else { return };
        let Some(released) = released else { return self.last_full_round = Some(now) };
        let took = (now - began_at - REPORT_TIME).at_least_zero();
        let has_swept = matches!(phase, Phase::Sweeping);
        let least = if has_swept { Duration::ZERO } else { RETRY_DELAY };
        self.urgent_from = now + least.max(took * URGENT_PAUSE);
        self.delayed_from = now + least.max(took * DELAYED_PAUSE);
        if !has_swept {
            released.into_iter().for_each(|released| self.releases.add(now, released));
        }
    }

    /// Starts the round's next task, if it has one now.
    fn start_next_task(&mut self) {
        let Some(Round { released, phase, .. }) = &mut self.round else { return };
        let task = match (&mut *phase, released) {
            (Phase::Resolving(index), Some(released)) => {
                *index += released[*index..].iter().take_while(|released| released.files.is_empty()).count();
                match released
                    .get(*index)
                    .and_then(|released| Some((&released.team, *released.files.last()?)))
                {
                    Some((team, files)) => Task::ReadManifest(team.clone(), files),
                    None => {
                        *phase = Phase::Condemning;
                        Task::Condemn(released.clone())
                    }
                }
            }
            (Phase::Marking(marking), released) => match marking.next_task(&self.region) {
                Some(task) => task,
                None => {
                    let marks = std::mem::take(&mut marking.marks);
                    *phase = Phase::Sweeping;
                    match released {
                        Some(released) => Task::Delete(std::mem::take(released), marks),
                        None => Task::Sweep(marks),
                    }
                }
            },
            _ => return,
        };
        self.out.tasks.push(task);
    }
}

impl Machine for Collector {
    type Event = Event;
    type Record = Record;
    type Task = Task;

    fn handle(&mut self, now: Timestamp, input: Input<Event>) -> Effects<Record, Task> {
        match input {
            Input::Event(Event::Released(released)) => self.releases.add(now, released),
            Input::Event(Event::StoreFull) => self.releases.make_all_urgent(),
            Input::Event(answer) => self.on_answer(now, answer),
            Input::Policy(policy) => self.settings = Settings::of(&policy),
            Input::Tick | Input::Message(..) => {}
        }
        match &mut self.round {
            None => self.begin_round_if_due(now),
            Some(Round { phase: Phase::Waiting(until), .. }) if now < *until => self.out.wake_by(*until),
            Some(Round { phase: phase @ Phase::Waiting(_), released, .. }) => {
                let teams = released.iter().flatten().map(|released| released.team.clone()).collect();
                *phase = Phase::Marking(Marking::new(self.regions.clone(), Some(teams)));
                self.start_next_task();
            }
            Some(_) => {}
        }
        if self.round.is_none() {
            self.out.wake_by(self.next_full_round());
            self.out.wake_by(self.next_quick_round());
        }
        std::mem::take(&mut self.out)
    }
}
