//! From waiting to placed: offers jobs to clusters, checks their proposals, and holds the room.

use std::collections::BTreeSet;

use sunward_domain::reason::{Note, Stop};
use sunward_domain::wire::{Candidate, Claim, ClusterOrder, OrderKey, Proposal};
use sunward_domain::{Duration, Job, JobId, JobState, Needs, Purchase, Timestamp, Usd};

use super::pool::PoolId;
use super::queue::Want;
use super::urgency::Urgency;
use super::{Rank, Region};
use crate::floor::{Standing, Tenant, TenantId};

/// A job that only rented nodes can run gives the planner this many rounds to find it paid-for ones.
const PLANS_BEFORE_RENTING: f64 = 2.0;

/// What a job asks of this region's clusters, whether it waits here, is arriving or is changing cluster.
pub(super) struct Search {
    pub needs: Needs,
    pub rank: Rank,
    /// The one pool that will do.
    pub only: Option<PoolId>,
    pub rent: Rent,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rent {
    /// Only where the planner advises it.
    IfAdvised,
    Cheapest,
    /// The job is due: on-demand if there is any, since spot may be taken back.
    Surest,
}

impl Region {
    pub(super) fn advance_placing(&mut self, id: &JobId) {
        if self.holds(id)
            && self.job(id).progress.state() == JobState::Pending
            && self.job(id).progress.cancelled
        {
            self.end_job(id, JobState::Cancelled, None, "cancelled before it started".into());
        }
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
        let only = match (self.job(id).progress.state(), self.moves.get(id)) {
            (JobState::Pending, None) => None,
            (JobState::Pending | JobState::Running, Some(moving)) => Some(moving.local_pool()?),
            _ => return None,
        };
        let needs = self.job(id).needs(&self.policy);
        if needs.check_region(&self.topology, &id.home, self.spec()).is_err() {
            return None;
        }
        let urgency = self.urgency(self.job(id), &needs);
        let rank = Rank::new(urgency.priority_at(self.now), urgency.start_by, id.clone());
        let rent = if urgency.due_at.is_some_and(|due_at| self.is_time(id, due_at)) {
            Rent::Surest
        } else if self.rents_from(self.job(id), &needs).is_some_and(|time| self.is_time(id, time)) {
            Rent::Cheapest
        } else {
            Rent::IfAdvised
        };
        Some(Search { needs, rank, only, rent })
    }

    pub(super) fn urgency(&self, job: &Job, needs: &Needs) -> Urgency {
        let boots = self.pools_for(needs).map(|pool| self.pools[pool].spec.boot());
        Urgency::of(job, &self.policy, boots.max().unwrap_or(Duration::ZERO))
    }

    /// With no deadline to plan for and no paid-for pool to wait for, waiting gains nothing.
    pub(super) fn rents_from(&self, job: &Job, needs: &Needs) -> Option<Timestamp> {
        let must_rent = self.pools_for(needs).all(|pool| self.pools[pool].is_rented());
        let rounds =
            if self.policy.planner.enabled && !needs.stays_home { PLANS_BEFORE_RENTING } else { 0.0 };
        (must_rent && job.terms.deadline.is_none())
            .then(|| job.progress.settled_at + self.policy.timing.plan_every * rounds)
    }

    pub(super) fn pools_for(&self, needs: &Needs) -> impl Iterator<Item = PoolId> {
        (0..self.pools.len()).filter(|pool| needs.check_cluster(&self.pools[*pool].spec).is_ok())
    }

    fn state_want(&mut self, search: Search) {
        let id = search.rank.job.clone();
        let is_allowed = |pool: &PoolId| search.only.is_none_or(|only| only == *pool);
        let paid: Vec<_> = self
            .pools_for(&search.needs)
            .filter(is_allowed)
            .filter(|pool| !self.pools[*pool].is_rented())
            .collect();
        let old = self.queue.get(&id).cloned();
        let mut want = match old.clone().filter(|old| old.rank == search.rank && old.paid == paid) {
            Some(same) => same,
            None => Want {
                rank: search.rank.clone(),
                shape: search.needs.shape,
                ticket: self.new_ticket(),
                // With several pools, none may preempt until all have said that they have no free room.
                may_preempt: paid.len() == 1,
                paid,
                refused: BTreeSet::new(),
                rent: old.as_ref().and_then(|old| old.rent),
                is_unsupplied: false,
            },
        };
        if !want.may_preempt && !want.paid.is_empty() && want.is_refused_everywhere() {
            want = Want { may_preempt: true, refused: BTreeSet::new(), ticket: self.new_ticket(), ..want };
        }
        if self.queue.is_exhausted(&want) {
            self.choose_rental(&search, &mut want);
        }
        if old.is_none_or(|old| old.rent != want.rent) && (search.only.is_some() || !self.holds(&id)) {
            // A move waits on whether this search has found nodes to rent.
            self.mark(&id);
        }
        self.replace_want(&id, Some(want));
    }

    fn choose_rental(&mut self, search: &Search, want: &mut Want) {
        let rentable = self.pools_for(&search.needs).filter(|pool| self.pools[*pool].is_rented());
        let rentable: Vec<_> = rentable.filter(|pool| search.only.is_none_or(|only| only == *pool)).collect();
        let cost = |pool: &PoolId| {
            let pool = &self.pools[*pool];
            let is_unsure = search.rent == Rent::Surest && pool.spec.purchase == Purchase::Spot;
            (is_unsure, pool.market().usd_per_gpu_hour)
        };
        let supplied =
            rentable.iter().copied().filter(|pool| want.rent == Some(*pool) || self.can_supply(*pool, want));
        let best = supplied.min_by(|a, b| cost(a).partial_cmp(&cost(b)).expect("prices are finite"));
        // Nodes may be booting for the present choice; only safety is worth starting over for.
        let keeps_choice = want.rent.zip(best).is_some_and(|(chosen, best)| cost(&chosen).0 == cost(&best).0);
        if search.rent == Rent::IfAdvised || keeps_choice {
            return;
        }
        want.is_unsupplied = best.is_none() && !rentable.is_empty();
        want.rent = best;
        if let Some(pool) = best.filter(|_| self.holds(&want.rank.job)).map(|pool| &self.pools[pool]) {
            let (cluster, usd_per_gpu_hour) = (pool.spec.name.clone(), Usd(pool.market().usd_per_gpu_hour));
            let start_by = (search.rent == Rent::Surest).then(|| want.rank.start_by().max(self.now));
            self.note(&want.rank.job, Note::Renting { cluster, usd_per_gpu_hour, start_by });
        }
    }

    pub(super) fn set_rental(&mut self, id: &JobId, rent: Option<PoolId>) {
        if let Some(want) = self.queue.get(id) {
            self.replace_want(id, Some(Want { rent, ..want.clone() }));
            self.mark(id);
        }
    }

    fn withdraw_want(&mut self, id: &JobId) {
        if self.queue.get(id).is_some() {
            self.replace_want(id, None);
        }
    }

    /// Keeps the queue, the pools' renters and the clusters' candidates in step.
    fn replace_want(&mut self, id: &JobId, want: Option<Want>) {
        let renting = |want: &Want| Some((want.rent?, want.rank.clone()));
        let (was, is) = (self.queue.get(id).and_then(renting), want.as_ref().and_then(renting));
        if was != is {
            if let Some((pool, rank)) = was {
                self.pools[pool].renters.remove(&rank);
                self.pools[pool].review(self.now);
            }
            if let Some((pool, rank)) = is {
                self.pools[pool].renters.insert(rank);
                self.pools[pool].review(self.now);
            }
        }
        let displaced = match want {
            Some(want) => self.queue.put(want),
            None => self.queue.remove(id),
        };
        self.marked.extend(displaced);
        self.offer(id);
    }

    fn offer(&mut self, id: &JobId) {
        let want = self.queue.get(id);
        let is_in_head = want.is_some_and(|want| self.queue.is_in_head(&want.rank));
        for (index, pool) in self.pools.iter_mut().enumerate() {
            match want.filter(|want| want.rent == Some(index) || (is_in_head && want.paid.contains(&index))) {
                Some(want) => pool.link.set(ClusterOrder::Candidate(Candidate {
                    job: id.clone(),
                    ticket: want.ticket,
                    shape: want.shape,
                    priority: want.rank.priority(),
                    start_by: want.rank.start_by(),
                    may_preempt: want.may_preempt && !pool.is_rented(),
                })),
                None => pool.link.remove(OrderKey::Candidate(id.clone())),
            }
        }
    }

    pub(super) fn hear_answer(&mut self, pool: PoolId, id: &JobId, ticket: u64, proposal: Option<Proposal>) {
        let is_current = |want: &&mut Want| {
            want.ticket == ticket && (want.rent == Some(pool) || want.paid.contains(&pool))
        };
        let Some(want) = self.queue.get_mut(id).filter(is_current) else { return };
        match proposal {
            None => _ = want.refused.insert(pool),
            Some(proposal) => {
                let want = want.clone();
                if !self.commit(pool, &want, proposal) {
                    let ticket = self.new_ticket();
                    self.replace_want(id, Some(Want { ticket, ..want }));
                }
            }
        }
        self.mark(id);
    }

    /// A proposal comes from an old view, so it is checked afresh, and taken whole or not at all.
    fn commit(&mut self, pool: PoolId, want: &Want, Proposal { slots, mut victims }: Proposal) -> bool {
        let id = &want.rank.job;
        let floor = &self.pools[pool].floor;
        let standing =
            |job: &JobId| floor.tenant(&TenantId::Attempt(job.clone())).map(|tenant| tenant.standing);
        victims.retain(|victim| standing(victim) == Some(Standing::Running));
        let priorities: Option<Vec<_>> =
            victims.iter().map(|victim| self.yields_above(self.job(victim))).collect();
        let Some(priorities) =
            priorities.filter(|all| all.iter().all(|theirs| *theirs < want.rank.priority()))
        else {
            return false;
        };
        let floor = &mut self.pools[pool].floor;
        victims.iter().for_each(|job| floor.set_standing(TenantId::Attempt(job.clone()), Standing::Leaving));
        if !floor.can_claim(want.shape, &slots) {
            victims
                .iter()
                .for_each(|job| floor.set_standing(TenantId::Attempt(job.clone()), Standing::Running));
            return false;
        }
        floor.put(
            TenantId::Claim(id.clone()),
            Tenant { shape: want.shape, slots: slots.clone(), standing: Standing::Claimed },
        );
        self.pools[pool].link.set(ClusterOrder::Claim(Claim { job: id.clone(), shape: want.shape, slots }));
        self.pools[pool].review(self.now);
        for (victim, priority) in victims.iter().zip(priorities) {
            self.stop(
                victim,
                Stop::Preempted { by: id.clone(), their_priority: want.rank.priority(), priority },
            );
        }
        self.withdraw_want(id);
        true
    }

    pub(super) fn claim_of(&self, id: &JobId) -> Option<(PoolId, &Tenant)> {
        let claim = TenantId::Claim(id.clone());
        self.pools.iter().enumerate().find_map(|(index, pool)| Some((index, pool.floor.tenant(&claim)?)))
    }

    pub(super) fn has_vacant_claim(&self, id: &JobId) -> bool {
        self.claim_of(id).is_some_and(|(pool, claim)| self.pools[pool].floor.is_vacant(claim))
    }

    pub(super) fn drop_claim(&mut self, id: &JobId) {
        if let Some((pool, _)) = self.claim_of(id) {
            let pool = &mut self.pools[pool];
            pool.floor.remove(&TenantId::Claim(id.clone()));
            pool.link.remove(OrderKey::Claim(id.clone()));
            pool.review(self.now);
        }
    }
}
