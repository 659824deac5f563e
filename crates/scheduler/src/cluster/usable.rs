//! How many nodes could take one rank of each kind of candidate. It is kept from round to round, and only
//! nodes that have changed are looked at again.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::wire::Within;
use sunward_domain::{NodeName, Shape, TeamName};

use super::preemption::Eviction;
use crate::floor::{Floor, Node};
use crate::rights::{Claimant, Might};

/// Twice what the head of a queue holds.
const KINDS_KEPT: usize = 1024;

/// All that the answer depends on, besides the floor.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Kind {
    shape: Shape,
    might: Option<Might>,
    /// By what right its team takes GPUs back, and from which teams.
    reclaims: Option<Box<(Within, TeamName, Vec<TeamName>)>>,
}

impl Kind {
    fn of(Claimant { bid, within, surplus, .. }: Claimant, may_preempt: bool) -> Self {
        let borrowers = || surplus.iter().filter(|(_, over)| over.milli() > 0).map(|(team, _)| team.clone());
        Self {
            shape: bid.needs.shape,
            might: may_preempt.then(|| Might::of(bid)),
            reclaims: (may_preempt && within != Within::Nothing && !surplus.is_empty())
                .then(|| (within, bid.account.team.clone(), borrowers().collect()).into()),
        }
    }
}

/// Each kind's nodes, as of a revision of the floor.
#[derive(Default)]
pub(super) struct UsableNodes(BTreeMap<Kind, (BTreeSet<NodeName>, usize)>);

impl UsableNodes {
    pub fn count(&mut self, floor: &Floor, eviction: &Eviction, may_preempt: bool) -> usize {
        if self.0.len() > KINDS_KEPT {
            self.0.clear();
        }
        let shape = eviction.claimant.bid.needs.shape;
        let is_usable = |node: &Node| {
            node.is_ready && (node.soon.fits(shape) || (may_preempt && eviction.could_clear(node)))
        };
        let (nodes, as_of) = self.0.entry(Kind::of(eviction.claimant, may_preempt)).or_default();
        match floor.changed_since(std::mem::replace(as_of, floor.revision())) {
            Some(changed) => changed.for_each(|name| match floor.node(name).is_some_and(is_usable) {
                true => _ = nodes.insert(name.clone()),
                false => _ = nodes.remove(name),
            }),
            None => {
                let usable = floor.ready_nodes().filter(|(_, node)| is_usable(node));
                *nodes = usable.map(|(name, _)| name.clone()).collect();
            }
        }
        nodes.len()
    }
}
