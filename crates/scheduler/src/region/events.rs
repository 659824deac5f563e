//! The region's latest decisions about place and money, for whoever follows them.

use std::collections::VecDeque;

use sunward_domain::demand::Notice;
use sunward_domain::reason::{FleetNote, Note, Stop};
use sunward_domain::{JobId, TeamName, Timestamp};
use sunward_protocol::api::{Caller, Event, EventPage, Reason};

use super::Region;

const EVENTS_KEPT: usize = 10_000;
/// Of all regions together, so that a page stays under the NATS payload limit.
const EVENTS_PER_PAGE: usize = 500;

pub(super) enum Happening {
    Job(JobId, TeamName, Note),
    Fleet(FleetNote),
    Demand(Notice),
}

impl From<FleetNote> for Happening {
    fn from(note: FleetNote) -> Self {
        Self::Fleet(note)
    }
}

pub(super) struct Events {
    /// The number of the oldest that is kept.
    first: u64,
    kept: VecDeque<(Timestamp, Happening)>,
}

impl Events {
    /// A session is a time in milliseconds, so its numbers are above all of the last one's.
    pub fn new(session: u64) -> Self {
        Self { first: session * 1000, kept: VecDeque::new() }
    }
}

/// The others are in the job's own history, and may hold names of its files.
pub(super) fn is_an_event(note: &Note) -> bool {
    match note {
        Note::Stopping { why, .. } => matches!(
            why,
            Stop::Preempted { .. } | Stop::Notice { .. } | Stop::Reclaimed { .. } | Stop::GpuFault { .. }
        ),
        Note::Renting { .. } | Note::Booked(_) | Note::Advised { .. } => true,
        Note::MoveBegun { .. } | Note::MoveAbandoned { .. } | Note::Arrived { .. } => true,
        Note::TakenBack { .. } => true,
        _ => false,
    }
}

impl Region {
    pub(super) fn record(&mut self, happening: impl Into<Happening>) {
        let events = &mut self.events;
        if events.kept.len() == EVENTS_KEPT {
            events.kept.pop_front();
            events.first += 1;
        }
        events.kept.push_back((self.now, happening.into()));
    }

    /// This region's events from number `from` on. The page's cursor is the number to go on from.
    pub(super) fn events_from(&self, caller: &Caller, from: Option<u64>) -> EventPage {
        let (Events { first, kept }, mut page) = (&self.events, EventPage::default());
        let is_kept = |number: &u64| (*first..=first + kept.len() as u64).contains(number);
        page.gaps.extend(from.filter(|number| !is_kept(number)).map(|_| self.name.clone()));
        let mut next = from.filter(is_kept).unwrap_or(*first);
        for (at, happening) in kept.range((next - first) as usize..) {
            if page.events.len() >= EVENTS_PER_PAGE / self.topology.regions.len() {
                page.more = true;
                break;
            }
            next += 1;
            let (job, reason) = match happening {
                Happening::Job(_, team, _) if !caller.may_see_team(team) => continue,
                Happening::Job(job, _, note) => (Some(job.clone()), Reason::new(*at, note)),
                Happening::Fleet(note) => (None, Reason::new(*at, note)),
                Happening::Demand(notice) => (None, Reason::new(*at, notice)),
            };
            page.events.push(Event { region: self.name.clone(), job, reason });
        }
        EventPage { cursor: next.to_string(), ..page }
    }
}
