//! When each node will have room, for reservations and estimated starts.
//!
//! Everything is booked twice: by estimated run times, which say what will probably happen, and by time
//! limits, which say what is sure. A job may jump the queue only if it delays a reservation by neither.

use std::collections::BTreeMap;
use std::ops::Range;

use sunward_domain::wire::Closure;
use sunward_domain::{Bid, Duration, Haste, JobId, NodeName, Timestamp};

use crate::floor::{Floor, Standing, amount_of};
use crate::rights::Might;

const LIKELY: usize = 0;
const SURE: usize = 1;

pub(crate) struct Calendar {
    now: Timestamp,
    nodes: BTreeMap<NodeName, Diary>,
    reservations: Vec<Reservation>,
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
    capacity: [i64; 3],
    closure: Option<Closure>,
    bookings: Vec<Booking>,
    /// Indexes into the calendar's reservations.
    reservations: Vec<usize>,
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

    /// The first time from `from` on at which one rank has room for its whole run.
    fn earliest(&self, line: usize, from: Timestamp, bid: &Bid) -> Option<Timestamp> {
        let (amount, length) = (amount_of(bid.needs.shape), lengths(bid)[line]);
        let spans = || self.bookings.iter().map(|booking| &booking.spans[line]);
        let fits = |start: &Timestamp| {
            let arrivals =
                spans().map(|span| span.start).filter(|time| *start < *time && *time < *start + length);
            self.closure.as_ref().is_none_or(|closure| !closure.is_in_the_way(*start, bid.least_run))
                && arrivals.chain([*start]).all(|time| self.has_room(line, time, amount, Might::of(bid)))
        };
        let changes =
            spans().map(|span| span.end).chain(self.closure.as_ref().and_then(|closure| closure.until));
        let mut starts: Vec<_> = changes.filter(|time| *time > from).chain([from]).collect();
        starts.sort_unstable();
        starts.into_iter().find(fits)
    }
}

impl Calendar {
    pub fn new(floor: &Floor, now: Timestamp) -> Self {
        // What has overrun its estimate, or is leaving, may end at any moment, but has not ended yet.
        let moment = now + Duration::from_millis(1);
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
            (
                name.clone(),
                Diary {
                    capacity: node.capacity,
                    closure,
                    bookings: bookings.collect(),
                    reservations: Vec::new(),
                },
            )
        });
        Self { now, nodes: diaries.collect(), reservations: Vec::new() }
    }

    /// Books the nodes on which the job is likely to start first, among those that keep an earlier promise.
    pub fn reserve(&mut self, job: &JobId, bid: &Bid, promised: Option<Timestamp>) -> Option<&Reservation> {
        let keeps_promise = |diary: &Diary| {
            diary.earliest(SURE, self.now, bid).zip(promised).is_some_and(|(sure, by)| sure <= by)
        };
        let promising: Vec<_> =
            self.nodes.iter().filter(|(_, diary)| promised.is_some() && keeps_promise(diary)).collect();
        let (at, chosen) = self
            .first_together(LIKELY, promising, bid)
            .or_else(|| self.first_together(LIKELY, self.nodes.iter().collect(), bid))?;
        let (by, _) =
            self.first_together(SURE, chosen.iter().map(|name| (*name, &self.nodes[*name])).collect(), bid)?;
        let starts = [at, by.max(at)];
        for name in chosen.into_iter().cloned().collect::<Vec<_>>() {
            let diary = self.nodes.get_mut(&name).expect("it was just chosen");
            let spans = [LIKELY, SURE].map(|line| starts[line]..starts[line] + lengths(bid)[line]);
            diary.bookings.push(Booking {
                amount: amount_of(bid.needs.shape),
                spans,
                yields_above: None,
                haste: None,
                is_bound: bid.is_bound,
            });
            diary.reservations.push(self.reservations.len());
        }
        self.reservations.push(Reservation { job: job.clone(), starts, might: Might::of(bid) });
        self.reservations.last()
    }

    /// The first time at which enough of `among` have room at once, and those nodes.
    fn first_together<'a>(
        &self,
        line: usize,
        among: Vec<(&'a NodeName, &Diary)>,
        bid: &Bid,
    ) -> Option<(Timestamp, Vec<&'a NodeName>)> {
        let (ranks, mut from) = (usize::from(bid.needs.shape.nodes), self.now);
        loop {
            let mut times: Vec<_> = among
                .iter()
                .filter_map(|(name, diary)| Some((diary.earliest(line, from, bid)?, *name)))
                .collect();
            if times.len() < ranks {
                return None;
            }
            let (last, _) = *times.select_nth_unstable(ranks - 1).1;
            if times[..ranks].iter().all(|(time, _)| *time == last) {
                return Some((last, times[..ranks].iter().map(|(_, name)| *name).collect()));
            }
            from = last;
        }
    }

    /// The reservation that starting a rank of `bid` on `node` now could delay. One whose job could
    /// simply preempt it is in no danger.
    pub fn objection(&self, node: &NodeName, bid: &Bid) -> Option<&Reservation> {
        let diary = self.nodes.get(node)?;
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
        diary.reservations.iter().map(|index| &self.reservations[*index]).find(is_delayed)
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
        self.nodes
            .get_mut(node)
            .into_iter()
            .zip([booking])
            .for_each(|(diary, booking)| diary.bookings.push(booking));
    }
}
