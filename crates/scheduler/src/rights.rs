//! Who may take whose GPUs. The cluster picks victims by these rules, and the region checks by them.

use std::collections::BTreeMap;

use sunward_domain::reason::Rule;
use sunward_domain::wire::Within;
use sunward_domain::{Bid, Gpus, Haste, TeamName};

use crate::floor::{Standing, Tenant};

/// What a waiting job may do to running ones, shares aside.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Might {
    priority: u16,
    force: u16,
    haste: Option<Haste>,
}

impl Might {
    pub fn of(bid: &Bid) -> Self {
        Self { priority: bid.priority, force: bid.force, haste: bid.haste }
    }

    /// What it will have grown to when its deadline can wait no longer.
    pub fn at_the_latest(self) -> Self {
        Self { haste: self.haste.map(|_| Haste::Due), ..self }
    }

    /// The rule by which a job of priority `own` and that `haste` gives way.
    pub fn over(self, own: u16, haste: Option<Haste>) -> Option<Rule> {
        match self.haste.zip(haste) {
            Some((theirs, its)) => (own <= self.priority && its < theirs).then_some(Rule::Deadline),
            None => (own < self.force).then_some(Rule::Priority { theirs: self.force, own }),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Claimant<'a> {
    pub bid: &'a Bid,
    pub within: Within,
    pub surplus: &'a BTreeMap<TeamName, Gpus>,
}

impl Claimant<'_> {
    /// No rule lets a victim do the same in return: its force is at most its priority, it had more
    /// time to spare, and its team was over its share. So preemption cannot loop.
    pub fn right_to(&self, tenant: &Tenant) -> Option<Rule> {
        let (bid, stay) = (self.bid, &tenant.stay);
        let own =
            stay.yields_above.filter(|own| *own <= bid.priority && tenant.standing == Standing::Running)?;
        if stay.spare_nodes >= bid.needs.shape.nodes {
            return Some(Rule::Shrink);
        }
        if let Some(rule) = Might::of(bid).over(own, stay.haste) {
            return Some(rule);
        }
        if self.surplus.is_empty() {
            return None;
        }
        let team = &bid.account.team;
        let may_reclaim = match self.within {
            Within::Nothing => false,
            Within::Share => !stay.safe_from.contains(team),
            Within::Guarantee => true,
        };
        let over = self
            .surplus
            .get(&stay.team)
            .filter(|over| may_reclaim && stay.team != *team && over.milli() > 0)?;
        Some(Rule::Share { team: team.clone(), over: *over })
    }
}
