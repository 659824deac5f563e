//! Who may take whose GPUs. The cluster picks victims by these rules, and the region checks by them.

use std::collections::BTreeMap;

use sunward_domain::reason::Rule;
use sunward_domain::{Gpus, SchedulingRequest, TeamName, Urgency};
use sunward_protocol::agent::Within;

use super::table::{Allocation, AllocationState};

/// Packing stops no more than this share of the GPUs that it starts.
const PACKING_SHARE: f64 = 0.5;

/// What a waiting job may do to running ones, shares aside.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PreemptionRank {
    priority: u16,
    preempts_below: u16,
    urgency: Option<Urgency>,
    is_pinned: bool,
}

impl PreemptionRank {
    pub fn of(request: &SchedulingRequest) -> Self {
        Self {
            priority: request.priority,
            preempts_below: request.preempts_below,
            urgency: request.urgency,
            is_pinned: request.is_pinned,
        }
    }

    /// What it will have grown to when its deadline can wait no longer.
    pub fn at_the_latest(self) -> Self {
        Self { urgency: self.urgency.map(|_| Urgency::Critical), ..self }
    }

    /// The rule by which a job of priority `own` and that `urgency` gives way.
    pub fn over(self, own: u16, urgency: Option<Urgency>, is_pinned: bool) -> Option<Rule> {
        match self.urgency.zip(urgency) {
            Some(_) if own > self.priority => None,
            Some((theirs, its)) if its < theirs => Some(Rule::Deadline),
            Some((theirs, its)) => (its == theirs && theirs >= Urgency::High && self.is_pinned && !is_pinned)
                .then_some(Rule::Bound),
            None => {
                (own < self.preempts_below).then_some(Rule::Priority { theirs: self.preempts_below, own })
            }
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Claimant<'a> {
    pub request: &'a SchedulingRequest,
    pub within: Within,
    /// It is at ease, and may only move smaller jobs out of room that is mostly idle.
    pub packs: bool,
    pub surplus: &'a BTreeMap<TeamName, Gpus>,
}

/// The GPUs that a job may stop by packing, all victims together. None unless it is at ease.
pub(crate) fn most_packed_away(request: &SchedulingRequest) -> Gpus {
    let share = if request.urgency == Some(Urgency::Low) { PACKING_SHARE } else { 0.0 };
    Gpus::from_milli((request.needs.shape.total_gpus().milli() as f64 * share) as u64)
}

impl Claimant<'_> {
    /// No rule lets a victim do the same in return: its force is at most its priority, it had more
    /// time or more places to spare, it was smaller, and its team was over its share. So preemption cannot loop.
    pub fn rule_against(&self, allocation: &Allocation) -> Option<Rule> {
        let (request, preemption) = (self.request, &allocation.preemption);
        let own = preemption.yields_above.filter(|_| allocation.state == AllocationState::Running)?;
        if self.packs {
            let is_small = request.urgency == Some(Urgency::Low)
                && allocation.shape.total_gpus() <= most_packed_away(request);
            // It loses nothing by waiting, whatever its class. Another team could take its share straight back.
            let is_own = preemption.team == request.account.team;
            let saves = preemption.unsaved_since.is_none();
            return (preemption.urgency == Some(Urgency::Low) && is_small && is_own && saves)
                .then_some(Rule::Packing);
        }
        if own > request.priority {
            return None;
        }
        if preemption.spare_nodes >= request.needs.shape.nodes {
            return Some(Rule::Shrink);
        }
        if let Some(rule) = PreemptionRank::of(request).over(own, preemption.urgency, preemption.is_pinned) {
            return Some(rule);
        }
        // A share is no ground against a job whose deadline would take the GPUs straight back.
        let its = PreemptionRank {
            priority: own,
            preempts_below: own,
            urgency: preemption.urgency,
            is_pinned: preemption.is_pinned,
        };
        if self.surplus.is_empty() || its.over(request.priority, request.urgency, request.is_pinned).is_some()
        {
            return None;
        }
        let team = &request.account.team;
        let may_reclaim = match self.within {
            Within::Nothing => false,
            Within::Share => !preemption.safe_from.contains(team),
            Within::Guarantee => true,
        };
        let over = self
            .surplus
            .get(&preemption.team)
            .filter(|over| may_reclaim && preemption.team != *team && over.milli() > 0)?;
        Some(Rule::Share { team: team.clone(), over: *over })
    }
}
