//! When each node will have room, for reservations and estimated starts.
//!
//! Everything is booked twice: by estimated run times, which say what will probably happen, and by time
//! limits, which say what is sure. A job may jump the queue only if it delays a reservation by neither.

use std::collections::{BTreeMap, BinaryHeap};
use std::ops::{Range, RangeInclusive};

use sunward_domain::{Bid, Duration, Haste, JobId, NodeName, Timestamp};
use sunward_protocol::agent::Closure;

use crate::floor::{Floor, Standing, amount_of};
use crate::rights::Might;

const LIKELY: usize = 0;
const SURE: usize = 1;
const NEVER: Timestamp = Timestamp::from_millis(i64::MAX);

pub(crate) struct Calendar {
    now: Timestamp,
    /// In the order of their nodes' names.
    diaries: Vec<Diary>,
    reservations: Vec<Reservation>,
    /// For each of the few nodes that have reservations, the index of its diary and those of the reservations.
    reserved: BTreeMap<NodeName, (usize, Vec<usize>)>,
}

#[derive(Debug, Clone)]
pub(crate) struct Reservation {
    pub job: JobId,
    /// The likely start, and the latest.
    starts: [Timestamp; 2],
    might: Might,
}

impl Reservation {
    pub fn at(&self) -> Timestamp {
        self.starts[LIKELY]
    }

    pub fn by(&self) -> Timestamp {
        self.starts[SURE]
    }
}

struct Diary {
    node: NodeName,
    capacity: [i64; 3],
    closure: Option<Closure>,
    bookings: Vec<Booking>,
}

struct Booking {
    amount: [i64; 3],
    spans: [Range<Timestamp>; 2],
    yields_above: Option<u16>,
    haste: Option<Haste>,
    is_bound: bool,
}

fn lengths(bid: &Bid) -> [Duration; 2] {
    [bid.estimate, bid.limit].map(|length| length.max(Duration::from_millis(1)))
}

impl Diary {
    /// Bookings that a job of that `might` could preempt do not stand in its way.
    fn has_room(&self, line: usize, time: Timestamp, amount: [i64; 3], might: Might) -> bool {
        let in_the_way = |booking: &&Booking| {
            booking.spans[line].contains(&time)
                && booking
                    .yields_above
                    .is_none_or(|own| might.over(own, booking.haste, booking.is_bound).is_none())
        };
        let bookings = self.bookings.iter().filter(in_the_way);
        let used = bookings
            .fold(amount, |sum, booking| std::array::from_fn(|kind| sum[kind] + booking.amount[kind]));
        (0..3).all(|kind| used[kind] <= self.capacity[kind])
    }

    /// The first time at which one rank has room for its whole run.
    fn earliest(&self, line: usize, within: RangeInclusive<Timestamp>, bid: &Bid) -> Option<Timestamp> {
        let (amount, length) = (amount_of(bid.needs.shape), lengths(bid)[line]);
        let spans = || self.bookings.iter().map(|booking| &booking.spans[line]);
        let fits = |start: &Timestamp| {
            let arrivals =
                spans().map(|span| span.start).filter(|time| *start < *time && *time < *start + length);
            self.closure.as_ref().is_none_or(|closure| !closure.is_in_the_way(*start, bid.least_run))
                && arrivals.chain([*start]).all(|time| self.has_room(line, time, amount, Might::of(bid)))
        };
        let reopens = self.closure.as_ref().and_then(|closure| closure.until);
        let next_change =
            |after: &Timestamp| spans().map(|span| span.end).chain(reopens).filter(|time| time > after).min();
        let starts = std::iter::successors(Some(*within.start()), next_change);
        starts.take_while(|start| start <= within.end()).find(fits)
    }
}

impl Calendar {
    pub const MOMENT: Duration = Duration::from_millis(1);

    pub fn new(floor: &Floor, now: Timestamp) -> Self {
        // What has overrun its estimate, or is leaving, may end at any moment, but has not ended yet.
        let moment = now + Self::MOMENT;
        let diaries = floor.ready_nodes().map(|(name, node)| {
            let bookings = node.occupants.iter().map(|occupant| &occupant.tenant).map(|tenant| {
                let ends = if tenant.standing == Standing::Leaving {
                    [now; 2]
                } else {
                    [tenant.stay.ends_at, tenant.stay.ends_by]
                };
                Booking {
                    amount: amount_of(tenant.shape),
                    spans: ends.map(|end| now..end.max(moment)),
                    yields_above: tenant.stay.yields_above,
                    haste: tenant.stay.haste,
                    is_bound: tenant.stay.is_bound,
                }
            });
            let closure = floor.closure_of(name).cloned();
            Diary { node: name.clone(), capacity: node.capacity, closure, bookings: bookings.collect() }
        });
        Self { now, diaries: diaries.collect(), reservations: Vec::new(), reserved: BTreeMap::new() }
    }

    /// Books the nodes on which the job is likely to start first, among those that keep an earlier promise.
    pub fn reserve(&mut self, job: &JobId, bid: &Bid, promised: Option<Timestamp>) -> Option<&Reservation> {
        let keeps_promise = |node: &usize| {
            promised.is_some_and(|by| self.diaries[*node].earliest(SURE, self.now..=by, bid).is_some())
        };
        let all: Vec<_> = (0..self.diaries.len()).collect();
        let promising: Vec<_> = all.iter().copied().filter(keeps_promise).collect();
        let (at, chosen) = self
            .first_together(LIKELY, &promising, bid)
            .or_else(|| self.first_together(LIKELY, &all, bid))?;
        let (by, _) = self.first_together(SURE, &chosen, bid)?;
        let starts = [at, by.max(at)];
        for node in chosen {
            let diary = &mut self.diaries[node];
            self.reserved
                .entry(diary.node.clone())
                .or_insert((node, Vec::new()))
                .1
                .push(self.reservations.len());
            let spans = [LIKELY, SURE].map(|line| starts[line]..starts[line] + lengths(bid)[line]);
            diary.bookings.push(Booking {
                amount: amount_of(bid.needs.shape),
                spans,
                yields_above: None,
                haste: None,
                is_bound: bid.is_bound,
            });
        }
        self.reservations.push(Reservation { job: job.clone(), starts, might: Might::of(bid) });
        self.reservations.last()
    }

    /// The first time at which enough of the nodes `among` have room at once, and those nodes.
    fn first_together(&self, line: usize, among: &[usize], bid: &Bid) -> Option<(Timestamp, Vec<usize>)> {
        let (ranks, mut from) = (usize::from(bid.needs.shape.nodes), self.now);
        loop {
            let mut soonest: BinaryHeap<(Timestamp, usize)> = BinaryHeap::new();
            for node in among.iter().copied() {
                let to_beat =
                    soonest.peek().filter(|_| soonest.len() == ranks).map_or(NEVER, |(time, _)| *time);
                soonest
                    .extend(self.diaries[node].earliest(line, from..=to_beat, bid).map(|time| (time, node)));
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

    /// The reservation that starting a rank of `bid` on `node` now could delay. One whose job could
    /// simply preempt it is in no danger.
    pub fn objection(&self, node: &NodeName, bid: &Bid) -> Option<&Reservation> {
        let (diary, reservations) = self.reserved.get(node)?;
        let diary = &self.diaries[*diary];
        let is_delayed = |reservation: &&Reservation| {
            let is_crowded = |line: usize| {
                let start = reservation.starts[line];
                self.now + lengths(bid)[line] > start
                    && !diary.has_room(line, start, amount_of(bid.needs.shape), reservation.might)
            };
            let would_yield = !bid.is_firm
                && reservation.might.at_the_latest().over(bid.priority, bid.haste, bid.is_bound).is_some();
            !would_yield && (is_crowded(LIKELY) || is_crowded(SURE))
        };
        reservations.iter().map(|index| &self.reservations[*index]).find(is_delayed)
    }

    /// Books a job that starts now.
    pub fn start(&mut self, node: &NodeName, bid: &Bid) {
        let (now, yields_above) = (self.now, (!bid.is_firm).then_some(bid.priority));
        let booking = Booking {
            amount: amount_of(bid.needs.shape),
            spans: lengths(bid).map(|length| now..now + length),
            yields_above,
            haste: bid.haste,
            is_bound: bid.is_bound,
        };
        if let Ok(at) = self.diaries.binary_search_by_key(&node, |diary| &diary.node) {
            self.diaries[at].bookings.push(booking);
        }
    }
}
