//! From waiting to offered: what each job asks of this region's clusters, and which of them hear it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use sunward_domain::policy::PlannerMode;
use sunward_domain::reason::Note;
use sunward_domain::{Job, JobId, JobState, Needs, Purchase, SchedulingRequest, Timestamp, Usd};
use sunward_protocol::agent::{Candidate, ClusterOrder, OrderKey};

use super::Region;
use super::pool::{Pool, PoolId};
use super::queue::{Lane, Rank, Want};

/// A job that only rented nodes can run gives the planner this many rounds to find it paid-for ones.
const PLANS_BEFORE_RENTING: f64 = 2.0;

/// What a job asks of this region's clusters, whether it waits here, is arriving or is changing cluster.
pub(super) struct Search {
    pub request: Arc<SchedulingRequest>,
    pub rank: Rank,
    pub is_express: bool,
    /// It runs somewhere already.
    pub is_counted: bool,
    /// The one pool that will do.
    pub only: Option<PoolId>,
    pub may_take_spot: bool,
    pub rent: Rent,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rent {
    /// Only where the planner advises it.
    IfAdvised,
    Cheapest,
    /// Where a node stands ready for it.
    Warm(PoolId),
    /// The job is due: on-demand if there is any, since spot may be taken back.
    Surest,
}

impl Region {
    pub(super) fn advance_placing(&mut self, id: &JobId) {
        let Some(search) = self.search_of(id) else {
            self.withdraw_want(id);
            return self.drop_claim(id);
        };
        if self.claim_of(id).is_none() {
            return self.state_want(search);
        }
        if self.holds(id) && self.job(id).progress.live().is_none() && self.has_vacant_claim(id) {
            self.begin_attempt(id);
        }
    }

    fn search_of(&mut self, id: &JobId) -> Option<Search> {
        if !self.holds(id) {
            return self.guest_search(id);
        }
        let job = self.job(id);
        let only = match (job.progress.state(), self.moves.get(id)) {
            _ if job.is_array() || self.gate(job).is_some() => return None,
            (JobState::Pending, None) => None,
            (JobState::Pending | JobState::Running, Some(moving)) => Some(moving.local_pool()?),
            _ => return None,
        };
        let queue_terms = self.queue_terms(job, self.now);
        queue_terms.request.needs.check_region(&self.topology, &id.home, self.spec()).ok()?;
        self.has_datasets(&job.spec.datasets).then_some(())?;
        let rank = Rank {
            own_priority: Reverse(job.terms.priority),
            start_by: queue_terms.start_by,
            job: id.clone(),
        };
        let (is_counted, rents_from) =
            (job.progress.live().is_some(), self.rents_from(job, &queue_terms.request.needs));
        queue_terms.changes_at.into_iter().for_each(|time| self.alarms.set(id, time));
        let rent = if only.is_some() {
            Rent::Cheapest
        } else if queue_terms.due_at.is_some_and(|due_at| due_at <= self.now) {
            Rent::Surest
        } else if let Some(pool) = self.warm_pool_for(id, &queue_terms.request.needs) {
            Rent::Warm(pool)
        } else if rents_from.is_some_and(|time| self.is_time(id, time)) {
            Rent::Cheapest
        } else {
            Rent::IfAdvised
        };
        Some(Search {
            request: self.queue.share_bid(queue_terms.request),
            rank,
            is_express: self.census.is_express(id),
            is_counted,
            only,
            may_take_spot: queue_terms.may_take_spot && !is_counted,
            rent,
        })
    }

    /// With no deadline to plan for and no paid-for pool to wait for, waiting gains nothing.
    pub(super) fn rents_from(&self, job: &Job, needs: &Needs) -> Option<Timestamp> {
        let must_rent = self.pools_for(needs).all(|pool| self.pools[pool].is_rented());
        let rounds = if self.planner_mode() == PlannerMode::Active && !needs.stays_home {
            PLANS_BEFORE_RENTING
        } else {
            0.0
        };
        (must_rent && job.terms.deadline.is_none())
            .then(|| job.progress.waiting_since() + self.policy.timing.plan_every * rounds)
    }

    pub(super) fn pools_for(&self, needs: &Needs) -> impl Iterator<Item = PoolId> {
        (0..self.pools.len()).filter(|pool| needs.check_cluster(&self.pools[*pool].spec).is_ok())
    }

    fn pools_searched(&self, search: &Search, are_rented: bool) -> Vec<PoolId> {
        let allowed =
            self.pools_for(&search.request.needs).filter(|pool| search.only.is_none_or(|only| only == *pool));
        allowed.filter(|pool| self.pools[*pool].is_rented() == are_rented).collect()
    }

    /// Jobs on spot keep the slack that they came with, unless they too make way.
    fn pools_without_a_lease(&self, search: &Search) -> Vec<PoolId> {
        let mut pools = self.pools_searched(search, false);
        if search.may_take_spot && !pools.is_empty() {
            pools.extend(self.pools_searched(search, true).into_iter().filter(|pool| {
                self.pools[*pool].spec.purchase == Purchase::Spot
                    && self.over_cap(Some(&search.rank.job), &search.request, *pool).is_none()
            }));
        }
        pools
    }

    fn state_want(&mut self, search: Search) {
        let (id, request) = (search.rank.job.clone(), &search.request);
        let lane = self.queue.share_lane(Lane {
            tier: Reverse((request.priority, search.is_express)),
            account: request.account.clone(),
            class: request.class,
            pools: self.pools_without_a_lease(&search),
            is_counted: search.is_counted,
        });
        let old = self.queue.get(&id).cloned();
        // New estimates alone are no reason to ask afresh, which would cost the job its reservation.
        let is_same = |old: &Want| {
            old.lane == lane
                && old.rank == search.rank
                && (request.most_evicted.is_some() || old.request.most_evicted.is_none())
                && *old.request
                    == SchedulingRequest {
                        estimate: old.request.estimate,
                        most_evicted: old.request.most_evicted,
                        ..SchedulingRequest::clone(request)
                    }
        };
        let rented_in = old.as_ref().and_then(|old| old.rent);
        let mut want = old.filter(is_same).unwrap_or_else(|| Want {
            request: request.clone(),
            rank: search.rank.clone(),
            ticket: self.new_ticket(),
            // With several pools, none may preempt until all have said that they have no free room.
            may_preempt: lane.pools.len() == 1,
            lane,
            refusals: BTreeMap::new(),
            rent: rented_in,
            is_unsupplied: false,
        });
        if !want.may_preempt && !want.lane.pools.is_empty() && want.is_refused_everywhere() {
            want = Want { may_preempt: true, refusals: BTreeMap::new(), ticket: self.new_ticket(), ..want };
        }
        if self.queue.is_exhausted(&want) {
            self.choose_rental(&search, &mut want);
        } else if !self.queue.head.contains_key(&id) {
            want.rent = None;
        }
        self.replace_want(&id, Some(want));
    }

    fn choose_rental(&mut self, search: &Search, want: &mut Want) {
        if search.rent == Rent::IfAdvised {
            return;
        }
        let mut rentable = self.pools_searched(search, true);
        if let Rent::Warm(warm) = search.rent {
            rentable.retain(|pool| *pool == warm);
        }
        let cost = |pool: &PoolId| {
            let pool = &self.pools[*pool];
            let is_unsure = search.rent == Rent::Surest && pool.spec.purchase == Purchase::Spot;
            (is_unsure, pool.usd_per_gpu_hour())
        };
        // The planner moves a running job to rented nodes only from dearer ones.
        let saves_rent = search.is_counted && search.only.is_some();
        let is_affordable =
            |pool| saves_rent || self.over_cap(Some(&want.rank.job), &want.request, pool).is_none();
        let supplied = rentable.iter().copied().filter(|pool| {
            want.rent == Some(*pool) || (self.can_supply(*pool, want) && is_affordable(*pool))
        });
        let best = supplied.min_by(|a, b| cost(a).partial_cmp(&cost(b)).expect("prices are finite"));
        // Nodes may be booting for the present choice; only safety is worth starting over for.
        if want.rent.zip(best).is_some_and(|(chosen, best)| cost(&chosen).0 == cost(&best).0) {
            return;
        }
        want.is_unsupplied = best.is_none() && !rentable.is_empty();
        want.rent = best;
        let (id, Some(pool)) = (&want.rank.job, best.map(|pool| &self.pools[pool])) else { return };
        if self.holds(id) && search.only.is_none() {
            let (cluster, usd_per_gpu_hour) = (pool.spec.name.clone(), Usd(pool.usd_per_gpu_hour()));
            let cost = self.expected_rent(&want.request, pool);
            let start_by = self.last_start(self.job(id)).filter(|_| search.rent == Rent::Surest);
            self.note(
                id,
                Note::Renting {
                    cluster,
                    usd_per_gpu_hour,
                    cost,
                    start_by: start_by.map(|time| time.max(self.now)),
                },
            );
        }
    }

    pub(super) fn expected_rent(&self, request: &SchedulingRequest, pool: &Pool) -> Usd {
        Usd(pool.usd_per_gpu_hour() * request.needs.shape.total_gpus().as_f64() * request.estimate.as_hours())
    }

    /// Whether it has had its turn and found neither room nor nodes to rent.
    pub(super) fn is_roomless(&self, id: &JobId) -> bool {
        let is_stopped =
            |want: &Want| !self.queue.head.contains_key(id) && self.queue.stopped.contains_key(&*want.lane);
        self.queue
            .get(id)
            .is_some_and(|want| want.rent.is_none() && (self.queue.is_exhausted(want) || is_stopped(want)))
    }

    pub(super) fn set_rental(&mut self, id: &JobId, rent: Option<PoolId>) {
        if let Some(want) = self.queue.get(id) {
            self.replace_want(id, Some(Want { rent, ..want.clone() }));
            self.mark(id);
        }
    }

    pub(super) fn withdraw_want(&mut self, id: &JobId) {
        if self.queue.get(id).is_some() {
            self.replace_want(id, None);
        }
    }

    /// Keeps the queue, the pools' renters and the clusters' candidates in step.
    pub(super) fn replace_want(&mut self, id: &JobId, want: Option<Want>) {
        let (was, is) =
            (self.queue.get(id).and_then(|old| old.rent), want.as_ref().and_then(|want| want.rent));
        for (index, pool) in self
            .pools
            .iter_mut()
            .enumerate()
            .filter(|(index, _)| was != is && [was, is].contains(&Some(*index)))
        {
            _ = if is == Some(index) { pool.renters.insert(id.clone()) } else { pool.renters.remove(id) };
            pool.review(self.now);
        }
        match want {
            Some(want) => self.queue.put(want),
            None => self.queue.remove(id),
        }
        let (want, may_use_paid) =
            (self.queue.get(id), self.queue.head.get(id).is_some_and(|place| place.bar.is_none()));
        for (index, pool) in self.pools.iter_mut().enumerate() {
            match want
                .filter(|want| want.rent == Some(index) || (may_use_paid && want.lane.pools.contains(&index)))
            {
                Some(want) => pool.link.set(ClusterOrder::Candidate(Candidate {
                    job: id.clone(),
                    ticket: want.ticket,
                    request: want.request.clone(),
                    may_preempt: want.may_preempt && want.rent != Some(index),
                })),
                None => pool.link.remove(OrderKey::Candidate(id.clone())),
            }
        }
    }
}
