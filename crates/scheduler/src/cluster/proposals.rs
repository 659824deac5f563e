//! The cluster's round: each waiting candidate, in rank order, gets a proposal or "no room".

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::wire::{Candidate, ClusterFact, Proposal};
use sunward_domain::{JobId, Shape, Timestamp};

use super::{RegionLink, attempt_order, packing, preemption};
use crate::floor::{Floor, Standing, Tenant, TenantId};
use crate::region::Rank;

#[derive(Default)]
pub(super) struct Proposals {
    /// Candidates already told that there is no room. They are tried again when the room changes.
    refused: BTreeMap<Rank, Candidate>,
    fresh: BTreeMap<Rank, Candidate>,
    /// Proposals that the region has not answered, with their victims. The floor shows them as done,
    /// so that no later proposal counts on the same room.
    open: BTreeMap<JobId, Vec<JobId>>,
    pub room_has_changed: bool,
}

fn rank(candidate: &Candidate) -> Rank {
    Rank::new(candidate.priority, candidate.start_by, candidate.job.clone())
}

impl Proposals {
    pub fn add(&mut self, candidate: Candidate) {
        self.fresh.insert(rank(&candidate), candidate);
    }

    /// Returns the victims of the candidate's open proposal, if it had one.
    pub fn withdraw(&mut self, candidate: &Candidate) -> Option<Vec<JobId>> {
        let rank = rank(candidate);
        self.fresh.remove(&rank);
        self.refused.remove(&rank);
        self.open.remove(&candidate.job)
    }

    pub fn is_proposed(&self, job: &JobId) -> bool {
        self.open.contains_key(job)
    }

    pub fn is_victim(&self, job: &JobId) -> bool {
        self.open.values().any(|victims| victims.contains(job))
    }

    pub fn has_work(&self) -> bool {
        self.room_has_changed || !self.fresh.is_empty()
    }

    pub fn round(&mut self, now: Timestamp, floor: &mut Floor, link: &mut RegionLink, may_refuse: bool) {
        let fresh = std::mem::take(&mut self.fresh);
        let mut round = Round { now, floor, link, open: &mut self.open, hopeless: BTreeSet::new() };
        let unplaced: Vec<_> = if std::mem::take(&mut self.room_has_changed) {
            self.refused.extend(fresh.clone());
            self.refused.retain(|_, candidate| !round.place(candidate));
            fresh.into_iter().filter(|(rank, _)| self.refused.remove(rank).is_some()).collect()
        } else {
            fresh.into_iter().filter(|(_, candidate)| !round.place(candidate)).collect()
        };
        if !may_refuse {
            return self.fresh.extend(unplaced);
        }
        for (rank, candidate) in unplaced {
            link.set(ClusterFact::Answer {
                job: candidate.job.clone(),
                ticket: candidate.ticket,
                proposal: None,
            });
            self.refused.insert(rank, candidate);
        }
    }
}

struct Round<'a> {
    now: Timestamp,
    floor: &'a mut Floor,
    link: &'a mut RegionLink,
    open: &'a mut BTreeMap<JobId, Vec<JobId>>,
    /// Shapes that found no room. Priorities only fall as the round goes on, so neither will their like.
    hopeless: BTreeSet<(Shape, bool)>,
}

impl Round<'_> {
    fn place(&mut self, candidate: &Candidate) -> bool {
        let kind = (candidate.shape, candidate.may_preempt);
        if self.hopeless.contains(&kind) {
            return false;
        }
        let Some(proposal) = self.find_room(candidate) else {
            self.hopeless.insert(kind);
            return false;
        };
        if !proposal.victims.is_empty() {
            // Victims may free more than was asked.
            self.hopeless.clear();
        }
        let claim =
            Tenant { shape: candidate.shape, slots: proposal.slots.clone(), standing: Standing::Claimed };
        self.floor.put(TenantId::Claim(candidate.job.clone()), claim);
        self.open.insert(candidate.job.clone(), proposal.victims.clone());
        let (job, ticket) = (candidate.job.clone(), candidate.ticket);
        self.link.set(ClusterFact::Answer { job, ticket, proposal: Some(proposal) });
        true
    }

    fn find_room(&mut self, candidate: &Candidate) -> Option<Proposal> {
        if let Some(slots) = packing::pack(self.floor, candidate.shape) {
            return Some(Proposal { slots, victims: Vec::new() });
        }
        if !candidate.may_preempt || candidate.priority == 0 {
            return None;
        }
        let loss =
            |job: &JobId| preemption::loss(attempt_order(self.link, job)?, candidate.priority, self.now);
        let victims = preemption::clear_room(self.floor, candidate.shape, loss)?;
        let slots = packing::pack(self.floor, candidate.shape).expect("the victims have made room");
        Some(Proposal { slots, victims })
    }
}
