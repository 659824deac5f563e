//! Who may take whose GPUs. The cluster picks victims by these rules, and the region checks by them.

use std::collections::BTreeMap;

use sunward_domain::reason::Rule;
use sunward_domain::wire::Within;
use sunward_domain::{Bid, Gpus, TeamName};

use crate::floor::{Standing, Tenant};

#[derive(Clone, Copy)]
pub(crate) struct Claimant<'a> {
    pub bid: &'a Bid,
    pub within: Within,
    pub surplus: &'a BTreeMap<TeamName, Gpus>,
}

impl Claimant<'_> {
    /// No rule lets a victim do the same in return: its force is at most its priority, and its team
    /// was over its share. So preemption cannot loop.
    pub fn right_to(&self, tenant: &Tenant) -> Option<Rule> {
        let (bid, stay) = (self.bid, &tenant.stay);
        let own =
            stay.yields_above.filter(|own| *own <= bid.priority && tenant.standing == Standing::Running)?;
        if stay.spare_nodes >= bid.needs.shape.nodes {
            return Some(Rule::Shrink);
        }
        if own < bid.force {
            return Some(Rule::Priority { theirs: bid.force, own });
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
