//! Merges the queue's lanes into one order: by priority, and within a priority by fair share.

use std::cmp::Ordering;
use std::collections::{BTreeMap, btree_set};

use sunward_domain::reason::WhyPending;
use sunward_domain::{JobId, SchedulingRequest, TeamName};
use sunward_protocol::agent::{Admission, ClusterOrder, Ranking, Within};

use super::Region;
use super::queue::{Lane, Place, Rank, Want};
use super::shares::{Allowance, Seat, Standings};

/// Clusters see only this many jobs of a kind, so their rounds do not grow with the queue.
const HEAD: usize = 512;
/// Beyond that, so that a head full of jobs that cannot start hides nobody else's.
const PLACES_PER_LANE: usize = 8;
/// How many jobs that are over a limit are passed to find one that is not.
const SKIPS_PER_LANE: usize = 32;
/// An uncontested head is filled up once one in this many of a lane's places may be empty.
const REFILL_AT: usize = 8;

#[derive(Default)]
struct Merged {
    head: Vec<(JobId, Place)>,
    stopped: BTreeMap<Lane, WhyPending>,
    cuts: BTreeMap<Lane, Rank>,
    departures_left: Option<usize>,
}

impl Merged {
    /// Returns false if a limit keeps the job out.
    fn give_turn(&mut self, want: &Want, front: &mut Front, standings: &mut Standings) -> bool {
        let allowance = match standings.admit(front.seat, &want.request, front.lane.is_counted) {
            Ok(allowance) => allowance,
            Err(why) => {
                self.stopped.entry(front.lane.clone()).or_insert(why);
                front.skipped += 1;
                return false;
            }
        };
        if want.rent.is_some() {
            standings.take(front.seat, want.request.needs.shape.total_gpus().milli() as f64, false);
        }
        let turn =
            Admission { ticket: want.ticket, most_nodes: allowance.most_nodes, within: allowance.within };
        self.head.push((
            want.rank.job.clone(),
            Place { position: self.head.len(), turn, bar: allowance.bar.map(Box::new) },
        ));
        front.admitted += 1;
        true
    }

    fn cut(&mut self, front: Front, first_left_out: &Rank) {
        self.cuts.insert(front.lane.clone(), first_left_out.clone());
        self.departures_left = self.departures_left.into_iter().chain([front.admitted / REFILL_AT]).min();
    }
}

impl Region {
    pub(super) fn standings(&self) -> Standings<'_> {
        Standings::new(self, self.queue.lanes.keys().map(|lane| (&lane.account, lane.class)))
    }

    /// What the quotas allow this job, as things stand.
    pub(super) fn allowance(
        &self,
        request: &SchedulingRequest,
        is_counted: bool,
    ) -> Result<Allowance, WhyPending> {
        let mut standings = self.standings();
        let seat = standings.seat(&request.account, request.class);
        standings.admit(seat, request, is_counted)
    }

    pub(super) fn rank_queue(&mut self) {
        if !std::mem::take(&mut self.queue.is_stale) {
            return;
        }
        let (surplus, Merged { head, stopped, cuts, departures_left }) = if self.queue.lanes.is_empty() {
            Default::default()
        } else {
            self.books.age(self.now, self.policy.queue.half_life);
            let mut standings = self.standings();
            (standings.surplus(), self.merge_lanes(&mut standings))
        };
        for (index, pool) in self.pools.iter_mut().enumerate() {
            let is_searched = self.queue.lanes.keys().any(|lane| lane.pools.contains(&index));
            let searches_here = |job: &JobId| {
                !pool.is_rented() || (is_searched && self.queue.wants[job].lane.pools.contains(&index))
            };
            let is_offered = |(job, place): &&(JobId, Place)| {
                (place.bar.is_none() && searches_here(job)) || pool.renters.contains(job)
            };
            let admissions = head.iter().filter(is_offered).map(|(_, place)| place.turn).collect();
            let surplus = if pool.is_rented() { BTreeMap::new() } else { surplus.clone() };
            pool.link.set(ClusterOrder::Ranking(Ranking { admissions, surplus }));
        }
        let before = std::mem::replace(&mut self.queue.head, head.into_iter().collect());
        let head = &self.queue.head;
        let entered = head.iter().filter(|(job, place)| {
            before.get(*job).is_none_or(|old| old.bar.is_some() != place.bar.is_some())
        });
        self.marked.extend(
            entered.map(|(job, _)| job).chain(before.keys().filter(|job| !head.contains_key(*job))).cloned(),
        );
        (self.queue.stopped, self.queue.surplus) = (stopped, surplus);
        (self.queue.cuts, self.queue.departures_left) = (cuts, departures_left);
        self.queue.is_uncontested = self.is_uncontested();
    }

    fn is_uncontested(&self) -> bool {
        let Some(account) = self.queue.lanes.keys().next().map(|lane| &lane.account) else { return false };
        !self.policy.has_quotas()
            && self.queue.lanes.keys().all(|lane| lane.account == *account)
            && self.books.totals.keys().all(|heading| heading.payer.account.team == account.team)
    }

    fn merge_lanes(&self, standings: &mut Standings) -> Merged {
        let (mut merged, mut taken) = (Merged::default(), BTreeMap::new());
        let lanes: Vec<_> = self.queue.lanes.iter().collect();
        for tier in lanes.chunk_by(|(a, _), (b, _)| a.tier == b.tier) {
            let mut fronts: Vec<_> = tier
                .iter()
                .map(|(lane, ranks)| Front {
                    lane,
                    seat: standings.seat(&lane.account, lane.class),
                    ranks: ranks.iter(),
                    admitted: 0,
                    skipped: 0,
                })
                .collect();
            while let Some(index) = next_lane(&fronts, standings) {
                let front = &mut fronts[index];
                let taken = taken.entry(&front.lane.pools).or_insert(0);
                let goes_on =
                    (*taken < HEAD || front.admitted < PLACES_PER_LANE) && front.skipped < SKIPS_PER_LANE;
                match front.ranks.next() {
                    Some(rank) if !goes_on => merged.cut(fronts.remove(index), rank),
                    Some(rank) => {
                        *taken +=
                            usize::from(merged.give_turn(&self.queue.wants[&rank.job], front, standings))
                    }
                    None => drop(fronts.remove(index)),
                }
            }
        }
        merged
    }

    /// Other teams whose share is not met, and which have jobs waiting for it.
    pub(super) fn teams_owed(&self, except: &TeamName) -> Vec<TeamName> {
        if self.queue.lanes.keys().all(|lane| lane.account.team == *except) {
            return Vec::new();
        }
        let owed = self.queue.head.iter().filter(|(_, place)| place.turn.within != Within::Nothing);
        let mut teams: Vec<_> = owed
            .map(|(job, _)| &self.queue.wants[job].request.account.team)
            .filter(|team| *team != except)
            .collect();
        teams.sort_unstable();
        teams.dedup();
        teams.into_iter().cloned().collect()
    }
}

/// How far the merge has come through one lane.
struct Front<'a> {
    lane: &'a Lane,
    seat: Seat,
    ranks: btree_set::Iter<'a, Rank>,
    admitted: usize,
    skipped: usize,
}

/// Between equals, the job that has least slack or came first.
fn next_lane(fronts: &[Front], standings: &Standings) -> Option<usize> {
    if fronts.len() <= 1 {
        return fronts.len().checked_sub(1);
    }
    let keys = fronts.iter().map(|front| {
        (standings.order(front.seat), front.ranks.clone().next().map(|rank| (rank.start_by, &rank.job)))
    });
    keys.enumerate()
        .min_by(|(_, a), (_, b)| a.partial_cmp(b).unwrap_or(Ordering::Equal))
        .map(|(index, _)| index)
}
