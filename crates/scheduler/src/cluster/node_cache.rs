//! Which nodes could take one rank of each kind of candidate. It is kept from round to round, and only
//! nodes that have changed are looked at again.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::{NodeName, Shape, TeamName};
use sunward_protocol::agent::Within;

use super::preemption::Eviction;
use crate::allocation::{AllocationTable, Node};
use crate::allocation::{Claimant, PreemptionRank};

/// Twice what the head of a queue holds.
const KINDS_KEPT: usize = 1024;

/// All that the answer depends on, besides the floor.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Kind {
    shape: Shape,
    rank: Option<PreemptionRank>,
    /// By what right its team takes GPUs back, and from which teams.
    reclaims: Option<Box<(Within, TeamName, Vec<TeamName>)>>,
    /// The team whose small jobs it may move.
    packs: Option<TeamName>,
}

impl Kind {
    fn free(shape: Shape) -> Self {
        Self { shape: Shape { nodes: 1, ..shape }, rank: None, reclaims: None, packs: None }
    }

    fn of(Claimant { request, within, surplus, packs }: Claimant) -> Self {
        let borrowers = || surplus.iter().filter(|(_, over)| over.milli() > 0).map(|(team, _)| team.clone());
        Self {
            shape: request.needs.shape,
            rank: Some(PreemptionRank::of(request)),
            packs: packs.then(|| request.account.team.clone()),
            reclaims: (!packs && within != Within::Nothing && !surplus.is_empty())
                .then(|| (within, request.account.team.clone(), borrowers().collect()).into()),
        }
    }
}

/// Each kind's nodes, as of a revision of the floor.
#[derive(Default)]
pub(super) struct UsableNodes(BTreeMap<Kind, (BTreeSet<NodeName>, usize)>);

impl UsableNodes {
    pub fn with_room(&mut self, table: &AllocationTable, shape: Shape) -> &BTreeSet<NodeName> {
        self.update(Kind::free(shape), table, |node| node.soon.fits(shape))
    }

    /// Those with room, and those that would have it once all that must give way have.
    pub fn clearable(&mut self, table: &AllocationTable, eviction: &Eviction) -> &BTreeSet<NodeName> {
        let shape = eviction.claimant.request.needs.shape;
        self.update(Kind::of(eviction.claimant), table, |node| {
            node.soon.fits(shape) || eviction.could_clear(node)
        })
    }

    fn update(
        &mut self,
        kind: Kind,
        table: &AllocationTable,
        will_do: impl Fn(&Node) -> bool,
    ) -> &BTreeSet<NodeName> {
        if self.0.len() > KINDS_KEPT {
            self.0.clear();
        }
        let is_usable = |node: &Node| node.is_ready && will_do(node);
        let (nodes, as_of) = self.0.entry(kind).or_default();
        match table.changed_since(std::mem::replace(as_of, table.revision())) {
            Some(changed) => changed.for_each(|name| match table.node(name).is_some_and(is_usable) {
                true => _ = nodes.insert(name.clone()),
                false => _ = nodes.remove(name),
            }),
            None => {
                let usable = table.ready_nodes().filter(|(_, node)| is_usable(node));
                *nodes = usable.map(|(name, _)| name.clone()).collect();
            }
        }
        nodes
    }
}
