//! The event feed: the region's latest decisions about placement and money. It is kept in memory only.

use std::collections::VecDeque;

use sunward_domain::demand::Notice;
use sunward_domain::reason::{FleetNote, Note, Stop};
use sunward_domain::{Job, JobId, TeamName, Timestamp};
use sunward_protocol::api;
use sunward_protocol::api::{Caller, EventPage, Reason};

use crate::region::env::Env;

const ENTRIES_KEPT: usize = 10_000;
/// The size of a page for all regions together, which keeps it under the NATS payload limit.
const ENTRIES_PER_PAGE: usize = 500;

pub enum FeedEntry {
    Job(JobId, TeamName, Note),
    Fleet(FleetNote),
    Demand(Notice),
}

impl FeedEntry {
    /// The entry for a note in a job's history. Most notes get none, since they may name the job's files.
    pub fn of_note(job: &Job, note: &Note) -> Option<Self> {
        let is_public = match note {
            Note::Stopping { why, .. } => matches!(
                why,
                Stop::Preempted { .. } | Stop::Notice { .. } | Stop::Reclaimed { .. } | Stop::GpuFault { .. }
            ),
            Note::Renting { .. } | Note::Refused { .. } | Note::Booked(_) | Note::Advised { .. } => true,
            Note::MoveBegun { .. } | Note::MoveAbandoned { .. } | Note::Arrived { .. } => true,
            Note::TakenBack { .. } => true,
            _ => false,
        };
        is_public.then(|| Self::Job(job.id.clone(), job.owner.team.clone(), note.clone()))
    }
}

impl From<FleetNote> for FeedEntry {
    fn from(note: FleetNote) -> Self {
        Self::Fleet(note)
    }
}

pub struct Feed {
    /// The sequence number of the oldest entry that is kept.
    first: u64,
    entries: VecDeque<(Timestamp, FeedEntry)>,
}

impl Feed {
    pub(super) fn new(first: u64) -> Self {
        Self { first, entries: VecDeque::new() }
    }

    pub(super) fn push(&mut self, now: Timestamp, entry: FeedEntry) {
        if self.entries.len() == ENTRIES_KEPT {
            self.entries.pop_front();
            self.first += 1;
        }
        self.entries.push_back((now, entry));
    }

    /// The entries that `caller` may see, from sequence number `from` on. The cursor is the next number.
    pub fn page(&self, env: &Env, caller: &Caller, from: Option<u64>) -> EventPage {
        let mut page = EventPage::default();
        let mut next = from.unwrap_or(self.first);
        if !(self.first..=self.first + self.entries.len() as u64).contains(&next) {
            page.gaps.push(env.name.clone());
            next = self.first;
        }
        for (at, entry) in self.entries.range((next - self.first) as usize..) {
            if page.events.len() >= ENTRIES_PER_PAGE / env.topology.regions.len() {
                page.more = true;
                break;
            }
            next += 1;
            let (job, reason) = match entry {
                FeedEntry::Job(_, team, _) if !caller.may_see_team(team) => continue,
                FeedEntry::Job(job, _, note) => (Some(job.clone()), Reason::new(*at, note)),
                FeedEntry::Fleet(note) => (None, Reason::new(*at, note)),
                FeedEntry::Demand(notice) => (None, Reason::new(*at, notice)),
            };
            page.events.push(api::Event { region: env.name.clone(), job, reason });
        }
        EventPage { cursor: next.to_string(), ..page }
    }
}
