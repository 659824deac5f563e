//! The reservations of backfill: when each node will have capacity for a job that cannot start now.
//!
//! Everything is booked on two bases: by estimated run times, which give the likely start, and by time
//! limits, which give the latest. A job may overtake a reservation only if it delays it on neither.

use std::collections::{BTreeMap, BinaryHeap};
use std::ops::{Range, RangeInclusive};

use sunward_domain::{Duration, JobId, NodeName, Resources, SchedulingRequest, Timestamp};
use sunward_protocol::agent::Cordon;

use super::preemption::PreemptionRank;
use super::table::{AllocationState, AllocationTable};

/// The indices of the two bases in each pair of times.
const LIKELY: usize = 0;
const SURE: usize = 1;
const NEVER: Timestamp = Timestamp::from_millis(i64::MAX);

pub(crate) struct ReservationTable {
    now: Timestamp,
    /// One timeline for each ready node, sorted by the node's name.
    timelines: Vec<NodeTimeline>,
    reservations: Vec<Reservation>,
    /// For each node that has reservations, the index of its timeline and the indices of those reservations.
    reserved: BTreeMap<NodeName, (usize, Vec<usize>)>,
}

#[derive(Debug, Clone)]
pub(crate) struct Reservation {
    pub job: JobId,
    /// The likely start and the latest start.
    starts: [Timestamp; 2],
    rank: PreemptionRank,
}

impl Reservation {
    pub fn at(&self) -> Timestamp {
        self.starts[LIKELY]
    }

    pub fn by(&self) -> Timestamp {
        self.starts[SURE]
    }
}

struct NodeTimeline {
    node: NodeName,
    capacity: Resources<i64>,
    max_ranks: i64,
    cordon: Option<Cordon>,
    bookings: Vec<Booking>,
}

/// The resources that one rank holds on a node, and for how long on each basis.
struct Booking {
    amount: Resources<i64>,
    spans: [Range<Timestamp>; 2],
    /// `None` if the rank cannot be preempted.
    rank: Option<PreemptionRank>,
}

fn lengths(request: &SchedulingRequest) -> [Duration; 2] {
    [request.estimate, request.limit].map(|length| length.max(Duration::from_millis(1)))
}

impl NodeTimeline {
    /// Whether `amount` is free at `time`, counting as free what a job of this `rank` could preempt.
    fn fits_at(&self, basis: usize, time: Timestamp, amount: Resources<i64>, rank: PreemptionRank) -> bool {
        let is_in_the_way = |booking: &&Booking| {
            booking.spans[basis].contains(&time)
                && booking.rank.is_none_or(|victim| rank.over(victim).is_none())
        };
        let in_the_way = self.bookings.iter().filter(is_in_the_way);
        let (used, ranks) =
            in_the_way.fold((amount, 1), |(sum, ranks), booking| (sum + booking.amount, ranks + 1));
        used.fits_in(self.capacity) && ranks <= self.max_ranks
    }

    /// The first time at which one rank of the job fits on this node for its whole run. `None` if there is no
    /// such time in `within`.
    fn earliest(
        &self,
        basis: usize,
        within: RangeInclusive<Timestamp>,
        request: &SchedulingRequest,
    ) -> Option<Timestamp> {
        let amount = request.needs.shape.per_rank();
        let length = lengths(request)[basis];
        let spans = || self.bookings.iter().map(|booking| &booking.spans[basis]);
        let fits = |start: &Timestamp| {
            let arrivals =
                spans().map(|span| span.start).filter(|time| *start < *time && *time < *start + length);
            self.cordon.as_ref().is_none_or(|cordon| !cordon.is_in_the_way(*start, request.least_run))
                && arrivals
                    .chain([*start])
                    .all(|time| self.fits_at(basis, time, amount, PreemptionRank::of(request)))
        };
        let reopens = self.cordon.as_ref().and_then(|cordon| cordon.until);
        let next_change =
            |after: &Timestamp| spans().map(|span| span.end).chain(reopens).filter(|time| time > after).min();
        let starts = std::iter::successors(Some(*within.start()), next_change);
        starts.take_while(|start| start <= within.end()).find(fits)
    }
}

impl ReservationTable {
    /// The time that an overdue attempt is assumed to have left.
    pub const MOMENT: Duration = Duration::from_millis(1);

    pub fn new(table: &AllocationTable, now: Timestamp) -> Self {
        // An attempt that has outrun its estimate, or is stopping, may end at any moment, but has not ended
        // yet.
        let moment = now + Self::MOMENT;
        let timelines = table.ready_nodes().map(|(name, node)| {
            let bookings = node.ranks.iter().map(|rank| &rank.allocation).map(|allocation| {
                let ends = if allocation.state == AllocationState::Leaving {
                    [now; 2]
                } else {
                    [allocation.preemption.ends_at, allocation.preemption.ends_by]
                };
                Booking {
                    amount: allocation.shape.per_rank(),
                    spans: ends.map(|end| now..end.max(moment)),
                    rank: PreemptionRank::of_running(&allocation.preemption),
                }
            });
            let cordon = table.cordon_of(name).cloned();
            NodeTimeline {
                node: name.clone(),
                capacity: node.capacity,
                max_ranks: node.max_ranks,
                cordon,
                bookings: bookings.collect(),
            }
        });
        Self { now, timelines: timelines.collect(), reservations: Vec::new(), reserved: BTreeMap::new() }
    }

    /// Reserves the nodes on which the job is likely to start first. If it was `promised` a latest start in
    /// an earlier scheduling pass, the nodes that can still keep that promise are preferred. Returns `None`,
    /// and reserves nothing, if the job never fits on enough nodes.
    pub fn reserve(
        &mut self,
        job: &JobId,
        request: &SchedulingRequest,
        promised: Option<Timestamp>,
    ) -> Option<&Reservation> {
        let keeps_promise = |node: &usize| {
            promised.is_some_and(|by| self.timelines[*node].earliest(SURE, self.now..=by, request).is_some())
        };
        let all: Vec<_> = (0..self.timelines.len()).collect();
        let promising: Vec<_> = all.iter().copied().filter(keeps_promise).collect();
        let (at, chosen) = self
            .first_together(LIKELY, &promising, request)
            .or_else(|| self.first_together(LIKELY, &all, request))?;
        let (by, _) = self.first_together(SURE, &chosen, request)?;
        let starts = [at, by.max(at)];
        for node in chosen {
            let timeline = &mut self.timelines[node];
            self.reserved
                .entry(timeline.node.clone())
                .or_insert((node, Vec::new()))
                .1
                .push(self.reservations.len());
            let spans = [LIKELY, SURE].map(|basis| starts[basis]..starts[basis] + lengths(request)[basis]);
            timeline.bookings.push(Booking { amount: request.needs.shape.per_rank(), spans, rank: None });
        }
        self.reservations.push(Reservation { job: job.clone(), starts, rank: PreemptionRank::of(request) });
        self.reservations.last()
    }

    /// The first time at which the job fits on enough of the nodes `among` together, and those nodes. `None`
    /// if it never does.
    fn first_together(
        &self,
        basis: usize,
        among: &[usize],
        request: &SchedulingRequest,
    ) -> Option<(Timestamp, Vec<usize>)> {
        let ranks = usize::from(request.needs.shape.nodes);
        let mut from = self.now;
        loop {
            let mut soonest: BinaryHeap<(Timestamp, usize)> = BinaryHeap::new();
            for node in among.iter().copied() {
                let to_beat = match soonest.peek() {
                    Some((latest, _)) if soonest.len() == ranks => *latest,
                    _ => NEVER,
                };
                soonest.extend(
                    self.timelines[node].earliest(basis, from..=to_beat, request).map(|time| (time, node)),
                );
                if soonest.len() > ranks {
                    soonest.pop();
                }
            }
            if soonest.len() < ranks {
                return None;
            }
            let (last, _) = *soonest.peek()?;
            if soonest.iter().all(|(time, _)| *time == last) {
                return Some((last, soonest.into_iter().map(|(_, node)| node).collect()));
            }
            from = last;
        }
    }

    /// The reservation that starting a rank of `request` on `node` now could delay, or `None` if there is
    /// none. A reservation whose job could preempt that rank is not delayed.
    pub fn objection(&self, node: &NodeName, request: &SchedulingRequest) -> Option<&Reservation> {
        let (timeline, reservations) = self.reserved.get(node)?;
        let timeline = &self.timelines[*timeline];
        let is_delayed = |reservation: &&Reservation| {
            let is_crowded = |basis: usize| {
                let start = reservation.starts[basis];
                self.now + lengths(request)[basis] > start
                    && !timeline.fits_at(basis, start, request.needs.shape.per_rank(), reservation.rank)
            };
            let would_yield = !request.is_non_preemptible
                && reservation.rank.when_critical().over(PreemptionRank::of(request)).is_some();
            !would_yield && (is_crowded(LIKELY) || is_crowded(SURE))
        };
        reservations.iter().map(|index| &self.reservations[*index]).find(is_delayed)
    }

    /// Books one rank of a job that starts now.
    pub fn start(&mut self, node: &NodeName, request: &SchedulingRequest) {
        let now = self.now;
        let booking = Booking {
            amount: request.needs.shape.per_rank(),
            spans: lengths(request).map(|length| now..now + length),
            rank: (!request.is_non_preemptible).then(|| PreemptionRank::of(request)),
        };
        if let Ok(at) = self.timelines.binary_search_by_key(&node, |timeline| &timeline.node) {
            self.timelines[at].bookings.push(booking);
        }
    }
}
