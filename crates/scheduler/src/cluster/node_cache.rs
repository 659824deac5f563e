//! A cache of the nodes that could take one rank of each kind of candidate. It is kept between scheduling
//! passes, and only the nodes that have changed are checked again.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::{NodeName, Shape, TeamName};
use sunward_protocol::agent::Within;

use super::preemption::VictimSelector;
use crate::allocation::{AllocationTable, Claimant, Node, PreemptionRank};

/// The number of entries above which the cache is cleared. It is twice the number of jobs that a region ranks
/// for one set of clusters (its `HEAD_SIZE`).
const MAX_ENTRIES: usize = 1024;

#[derive(Default)]
pub(super) struct NodeCache {
    entries: BTreeMap<Query, CachedNodes>,
}

#[derive(Default)]
struct CachedNodes {
    nodes: BTreeSet<NodeName>,
    /// The revision of the allocation table for which `nodes` is correct.
    revision: usize,
}

/// The cache key: everything about a candidate that decides which nodes it could use.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Query {
    shape: Shape,
    /// The candidate's right to preempt. `None` in a query for free capacity.
    rank: Option<PreemptionRank>,
    reclaim: Option<Box<Reclaim>>,
    /// The team to which the candidate's preemptions by deadline are confined.
    only_team: Option<TeamName>,
}

/// A team's right to preempt the jobs of teams that are over their fair share.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Reclaim {
    within: Within,
    team: TeamName,
    borrowers: Vec<TeamName>,
}

impl Query {
    fn free_capacity(shape: Shape) -> Self {
        Self { shape: Shape { nodes: 1, ..shape }, rank: None, reclaim: None, only_team: None }
    }

    fn with_preemption(claimant @ Claimant { request, within, surplus }: Claimant) -> Self {
        let team = &request.account.team;
        let may_reclaim = within != Within::Nothing && !surplus.is_empty();
        let borrowers = surplus.iter().filter(|(_, gpus)| gpus.milli() > 0).map(|(team, _)| team.clone());
        Self {
            shape: request.needs.shape,
            rank: Some(PreemptionRank::of(request)),
            reclaim: may_reclaim
                .then(|| Box::new(Reclaim { within, team: team.clone(), borrowers: borrowers.collect() })),
            only_team: claimant.only_victims_team().cloned(),
        }
    }
}

impl NodeCache {
    /// The ready nodes on which one rank fits, once the jobs that are already stopping have left.
    pub fn with_capacity(&mut self, table: &AllocationTable, shape: Shape) -> &BTreeSet<NodeName> {
        self.refresh(Query::free_capacity(shape), table, |node| node.soon.fits(shape))
    }

    /// The ready nodes on which one rank fits, or would fit after every preemption that the candidate is
    /// allowed.
    pub fn with_capacity_after_preemption(
        &mut self,
        table: &AllocationTable,
        selector: &VictimSelector,
    ) -> &BTreeSet<NodeName> {
        let shape = selector.claimant.request.needs.shape;
        self.refresh(Query::with_preemption(selector.claimant), table, |node| {
            node.soon.fits(shape) || selector.could_clear(node)
        })
    }

    /// Brings the entry for `query` up to date, and returns it.
    fn refresh(
        &mut self,
        query: Query,
        table: &AllocationTable,
        matches: impl Fn(&Node) -> bool,
    ) -> &BTreeSet<NodeName> {
        if self.entries.len() > MAX_ENTRIES {
            self.entries.clear();
        }
        let is_usable = |node: &Node| node.is_ready && matches(node);
        let cached = self.entries.entry(query).or_default();
        if let Some(changed) = table.changed_since(cached.revision) {
            for name in changed {
                if table.node(name).is_some_and(is_usable) {
                    cached.nodes.insert(name.clone());
                } else {
                    cached.nodes.remove(name);
                }
            }
        } else {
            let usable = table.ready_nodes().filter(|(_, node)| is_usable(node));
            cached.nodes = usable.map(|(name, _)| name.clone()).collect();
        }
        cached.revision = table.revision();
        &cached.nodes
    }
}
