//! Who may take whose GPUs. The cluster picks victims by these rules, and the region checks by them.

use std::collections::BTreeMap;

use sunward_domain::reason::Rule;
use sunward_domain::{Bid, Gpus, Haste, TeamName};
use sunward_protocol::agent::Within;

use crate::floor::{Standing, Tenant};

/// Packing stops no more than this share of the GPUs that it starts.
const PACKING_SHARE: f64 = 0.5;

/// What a waiting job may do to running ones, shares aside.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Might {
    priority: u16,
    force: u16,
    haste: Option<Haste>,
    is_bound: bool,
}

impl Might {
    pub fn of(bid: &Bid) -> Self {
        Self { priority: bid.priority, force: bid.force, haste: bid.haste, is_bound: bid.is_bound }
    }

    /// What it will have grown to when its deadline can wait no longer.
    pub fn at_the_latest(self) -> Self {
        Self { haste: self.haste.map(|_| Haste::Due), ..self }
    }

    /// The rule by which a job of priority `own` and that `haste` gives way.
    pub fn over(self, own: u16, haste: Option<Haste>, is_bound: bool) -> Option<Rule> {
        match self.haste.zip(haste) {
            Some(_) if own > self.priority => None,
            Some((theirs, its)) if its < theirs => Some(Rule::Deadline),
            Some((theirs, its)) => {
                (its == theirs && theirs >= Haste::Tight && self.is_bound && !is_bound).then_some(Rule::Bound)
            }
            None => (own < self.force).then_some(Rule::Priority { theirs: self.force, own }),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Claimant<'a> {
    pub bid: &'a Bid,
    pub within: Within,
    /// It is at ease, and may only move smaller jobs out of room that is mostly idle.
    pub packs: bool,
    pub surplus: &'a BTreeMap<TeamName, Gpus>,
}

/// The GPUs that a job may stop by packing, all victims together. None unless it is at ease.
pub(crate) fn most_packed_away(bid: &Bid) -> Gpus {
    let share = if bid.haste == Some(Haste::Easy) { PACKING_SHARE } else { 0.0 };
    Gpus::from_milli((bid.needs.shape.total_gpus().milli() as f64 * share) as u64)
}

impl Claimant<'_> {
    /// No rule lets a victim do the same in return: its force is at most its priority, it had more
    /// time or more places to spare, it was smaller, and its team was over its share. So preemption cannot loop.
    pub fn right_to(&self, tenant: &Tenant) -> Option<Rule> {
        let (bid, stay) = (self.bid, &tenant.stay);
        let own = stay.yields_above.filter(|_| tenant.standing == Standing::Running)?;
        if self.packs {
            let is_small =
                bid.haste == Some(Haste::Easy) && tenant.shape.total_gpus() <= most_packed_away(bid);
            // It loses nothing by waiting, whatever its class. Another team could take its share straight back.
            let is_own = stay.team == bid.account.team;
            let saves = stay.unsaved_since.is_none();
            return (stay.haste == Some(Haste::Easy) && is_small && is_own && saves).then_some(Rule::Packing);
        }
        if own > bid.priority {
            return None;
        }
        if stay.spare_nodes >= bid.needs.shape.nodes {
            return Some(Rule::Shrink);
        }
        if let Some(rule) = Might::of(bid).over(own, stay.haste, stay.is_bound) {
            return Some(rule);
        }
        // A share is no ground against a job whose deadline would take the GPUs straight back.
        let its = Might { priority: own, force: own, haste: stay.haste, is_bound: stay.is_bound };
        if self.surplus.is_empty() || its.over(bid.priority, bid.haste, bid.is_bound).is_some() {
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
