//! The rules by which a waiting job may preempt a running one.
//!
//! No rule lets the victim do the same in return, so preemption cannot loop. The victim has a lower priority,
//! or more slack, or more regions to go to, or has nodes to spare, or belongs to a team that
//! is over its share.

use std::collections::BTreeMap;

use sunward_domain::reason::Rule;
use sunward_domain::{Gpus, SchedulingRequest, TeamName, Urgency};
use sunward_protocol::agent::{PreemptionInfo, Within};

use super::table::{Allocation, AllocationState};

/// What decides whether one job may preempt another, apart from fair share.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PreemptionRank {
    priority: u16,
    preempts_below: u16,
    urgency: Option<Urgency>,
    is_pinned: bool,
}

impl PreemptionRank {
    pub fn of(request: &SchedulingRequest) -> Self {
        let SchedulingRequest { priority, preempts_below, urgency, is_pinned, .. } = *request;
        Self { priority, preempts_below, urgency, is_pinned }
    }

    /// The rank of a running job, or `None` if it cannot be preempted.
    pub fn of_running(info: &PreemptionInfo) -> Option<Self> {
        let priority = info.preemptible_priority?;
        Some(Self { priority, preempts_below: priority, urgency: info.urgency, is_pinned: info.is_pinned })
    }

    /// The rank that the job will have when its deadline can wait no longer.
    pub fn when_critical(self) -> Self {
        Self { urgency: self.urgency.map(|_| Urgency::Critical), ..self }
    }

    /// The rule by which a job of this rank may preempt `victim`, or `None` if it may not. If both have a
    /// deadline, urgency decides.
    pub fn over(self, victim: Self) -> Option<Rule> {
        let Some((urgency, victims)) = self.urgency.zip(victim.urgency) else {
            let rule = Rule::Priority { theirs: self.preempts_below, own: victim.priority };
            return (victim.priority < self.preempts_below).then_some(rule);
        };
        if victim.priority > self.priority {
            None
        } else if victims < urgency {
            Some(Rule::Deadline)
        } else {
            let only_victim_can_move = self.is_pinned && !victim.is_pinned;
            (victims == urgency && urgency == Urgency::Critical && only_victim_can_move)
                .then_some(Rule::Bound)
        }
    }
}

/// A waiting job that looks for victims.
#[derive(Clone, Copy)]
pub(crate) struct Claimant<'a> {
    pub request: &'a SchedulingRequest,
    pub within: Within,
    /// The GPUs by which each team is over its share.
    pub surplus: &'a BTreeMap<TeamName, Gpus>,
}

impl Claimant<'_> {
    /// The rule by which the job may preempt `victim`, if there is one.
    pub fn rule_against(&self, victim: &Allocation) -> Option<Rule> {
        if victim.state != AllocationState::Running {
            return None;
        }
        let own_rank = PreemptionRank::of(self.request);
        let victims_rank = PreemptionRank::of_running(&victim.preemption)?;
        if victims_rank.priority > own_rank.priority {
            return None;
        }
        if victim.preemption.spare_nodes >= self.request.needs.shape.nodes {
            return Some(Rule::Shrink);
        }
        if let Some(rule) = own_rank.over(victims_rank) {
            let is_barred = rule == Rule::Deadline
                && self.only_victims_team().is_some_and(|team| *team != victim.preemption.team);
            return (!is_barred).then_some(rule);
        }
        // Fair share does not preempt a job whose deadline would let it take the GPUs straight back.
        if self.surplus.is_empty() || victims_rank.over(own_rank).is_some() {
            return None;
        }
        self.rule_of_share(&victim.preemption)
    }

    /// The team to which the job's preemptions by deadline are confined, if they are. A job that could still
    /// wait takes no GPUs that another team would take straight back as its share.
    pub fn only_victims_team(&self) -> Option<&TeamName> {
        let is_over_share = self.request.urgency == Some(Urgency::High) && self.within == Within::Nothing;
        is_over_share.then_some(&self.request.account.team)
    }

    fn rule_of_share(&self, victim: &PreemptionInfo) -> Option<Rule> {
        let team = &self.request.account.team;
        let may_reclaim = match self.within {
            Within::Nothing => false,
            Within::Share => !victim.safe_from.contains(team),
            Within::Guarantee => true,
        };
        let over = *self.surplus.get(&victim.team)?;
        (may_reclaim && victim.team != *team && over.milli() > 0)
            .then(|| Rule::Share { team: team.clone(), over })
    }
}
