//! When each node will have room, for reservations and estimated starts.
//!
//! Everything is booked twice: by estimated run times, which say what will probably happen, and by time
//! limits, which say what is sure. A job may jump the queue only if it delays a reservation by neither.

use std::collections::{BTreeMap, BinaryHeap};
use std::ops::{Range, RangeInclusive};

use sunward_domain::{Duration, JobId, NodeName, SchedulingRequest, Timestamp, Urgency};
use sunward_protocol::agent::Cordon;

use super::preemption::PreemptionRank;
use super::table::{AllocationState, AllocationTable, amount_of};

const LIKELY: usize = 0;
const SURE: usize = 1;
const NEVER: Timestamp = Timestamp::from_millis(i64::MAX);

pub(crate) struct ReservationTable {
    now: Timestamp,
    /// In the order of their nodes' names.
    timelines: Vec<NodeTimeline>,
    reservations: Vec<Reservation>,
    /// For each of the few nodes that have reservations, the index of its diary and those of the reservations.
    reserved: BTreeMap<NodeName, (usize, Vec<usize>)>,
}

#[derive(Debug, Clone)]
pub(crate) struct Reservation {
    pub job: JobId,
    /// The likely start, and the latest.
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
    capacity: [i64; 3],
    cordon: Option<Cordon>,
    bookings: Vec<Booking>,
}

struct Booking {
    amount: [i64; 3],
    spans: [Range<Timestamp>; 2],
    yields_above: Option<u16>,
    urgency: Option<Urgency>,
    is_pinned: bool,
}

fn lengths(request: &SchedulingRequest) -> [Duration; 2] {
    [request.estimate, request.limit].map(|length| length.max(Duration::from_millis(1)))
}

impl NodeTimeline {
    /// Bookings that a job of that `rank` could preempt do not stand in its way.
    fn has_room(&self, line: usize, time: Timestamp, amount: [i64; 3], rank: PreemptionRank) -> bool {
        let in_the_way = |booking: &&Booking| {
            booking.spans[line].contains(&time)
                && booking
                    .yields_above
                    .is_none_or(|own| rank.over(own, booking.urgency, booking.is_pinned).is_none())
        };
        let bookings = self.bookings.iter().filter(in_the_way);
        let used = bookings
            .fold(amount, |sum, booking| std::array::from_fn(|kind| sum[kind] + booking.amount[kind]));
        (0..3).all(|kind| used[kind] <= self.capacity[kind])
    }

    /// The first time at which one rank has room for its whole run.
    fn earliest(
        &self,
        line: usize,
        within: RangeInclusive<Timestamp>,
        request: &SchedulingRequest,
    ) -> Option<Timestamp> {
        let (amount, length) = (amount_of(request.needs.shape), lengths(request)[line]);
        let spans = || self.bookings.iter().map(|booking| &booking.spans[line]);
        let fits = |start: &Timestamp| {
            let arrivals =
                spans().map(|span| span.start).filter(|time| *start < *time && *time < *start + length);
            self.cordon.as_ref().is_none_or(|cordon| !cordon.is_in_the_way(*start, request.least_run))
                && arrivals
                    .chain([*start])
                    .all(|time| self.has_room(line, time, amount, PreemptionRank::of(request)))
        };
        let reopens = self.cordon.as_ref().and_then(|cordon| cordon.until);
        let next_change =
            |after: &Timestamp| spans().map(|span| span.end).chain(reopens).filter(|time| time > after).min();
        let starts = std::iter::successors(Some(*within.start()), next_change);
        starts.take_while(|start| start <= within.end()).find(fits)
    }
}

impl ReservationTable {
    pub const MOMENT: Duration = Duration::from_millis(1);

    pub fn new(table: &AllocationTable, now: Timestamp) -> Self {
        // What has overrun its estimate, or is leaving, may end at any moment, but has not ended yet.
        let moment = now + Self::MOMENT;
        let timelines = table.ready_nodes().map(|(name, node)| {
            let bookings =
                node.ranks.iter().map(|rank_allocation| &rank_allocation.allocation).map(|allocation| {
                    let ends = if allocation.state == AllocationState::Leaving {
                        [now; 2]
                    } else {
                        [allocation.preemption.ends_at, allocation.preemption.ends_by]
                    };
                    Booking {
                        amount: amount_of(allocation.shape),
                        spans: ends.map(|end| now..end.max(moment)),
                        yields_above: allocation.preemption.yields_above,
                        urgency: allocation.preemption.urgency,
                        is_pinned: allocation.preemption.is_pinned,
                    }
                });
            let cordon = table.cordon_of(name).cloned();
            NodeTimeline { node: name.clone(), capacity: node.capacity, cordon, bookings: bookings.collect() }
        });
        Self { now, timelines: timelines.collect(), reservations: Vec::new(), reserved: BTreeMap::new() }
    }

    /// Books the nodes on which the job is likely to start first, among those that keep an earlier promise.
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
            let spans = [LIKELY, SURE].map(|line| starts[line]..starts[line] + lengths(request)[line]);
            timeline.bookings.push(Booking {
                amount: amount_of(request.needs.shape),
                spans,
                yields_above: None,
                urgency: None,
                is_pinned: request.is_pinned,
            });
        }
        self.reservations.push(Reservation { job: job.clone(), starts, rank: PreemptionRank::of(request) });
        self.reservations.last()
    }

    /// The first time at which enough of the nodes `among` have room at once, and those nodes.
    fn first_together(
        &self,
        line: usize,
        among: &[usize],
        request: &SchedulingRequest,
    ) -> Option<(Timestamp, Vec<usize>)> {
        let (ranks, mut from) = (usize::from(request.needs.shape.nodes), self.now);
        loop {
            let mut soonest: BinaryHeap<(Timestamp, usize)> = BinaryHeap::new();
            for node in among.iter().copied() {
                let to_beat =
                    soonest.peek().filter(|_| soonest.len() == ranks).map_or(NEVER, |(time, _)| *time);
                soonest.extend(
                    self.timelines[node].earliest(line, from..=to_beat, request).map(|time| (time, node)),
                );
                if soonest.len() > ranks {
                    soonest.pop();
                }
            }
            let (last, _) = *soonest.peek().filter(|_| soonest.len() == ranks)?;
            if soonest.iter().all(|(time, _)| *time == last) {
                return Some((last, soonest.into_iter().map(|(_, node)| node).collect()));
            }
            from = last;
        }
    }

    /// The reservation that starting a rank of `request` on `node` now could delay. One whose job could
    /// simply preempt it is in no danger.
    pub fn objection(&self, node: &NodeName, request: &SchedulingRequest) -> Option<&Reservation> {
        let (timeline, reservations) = self.reserved.get(node)?;
        let timeline = &self.timelines[*timeline];
        let is_delayed = |reservation: &&Reservation| {
            let is_crowded = |line: usize| {
                let start = reservation.starts[line];
                self.now + lengths(request)[line] > start
                    && !timeline.has_room(line, start, amount_of(request.needs.shape), reservation.rank)
            };
            let would_yield = !request.is_non_preemptible
                && reservation
                    .rank
                    .at_the_latest()
                    .over(request.priority, request.urgency, request.is_pinned)
                    .is_some();
            !would_yield && (is_crowded(LIKELY) || is_crowded(SURE))
        };
        reservations.iter().map(|index| &self.reservations[*index]).find(is_delayed)
    }

    /// Books a job that starts now.
    pub fn start(&mut self, node: &NodeName, request: &SchedulingRequest) {
        let (now, yields_above) = (self.now, (!request.is_non_preemptible).then_some(request.priority));
        let booking = Booking {
            amount: amount_of(request.needs.shape),
            spans: lengths(request).map(|length| now..now + length),
            yields_above,
            urgency: request.urgency,
            is_pinned: request.is_pinned,
        };
        if let Ok(at) = self.timelines.binary_search_by_key(&node, |timeline| &timeline.node) {
            self.timelines[at].bookings.push(booking);
        }
    }
}
