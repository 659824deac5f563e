//! The candidates that a cluster knows of, and what it has told the region about each.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use sunward_domain::policy::Backfill;
use sunward_domain::{JobId, Timestamp};
use sunward_protocol::agent::{Admission, Candidate, ClusterFact, ClusterOrder, OrderKey, Ranking, Verdict};

use super::RegionLink;
use super::node_cache::UsableNodes;
use super::packing::Mix;
use super::pass::{Round, promise};
use crate::allocation::AllocationTable;

/// By ticket, with the verdict last given.
type Waiting = BTreeMap<u64, (Candidate, Option<Verdict>)>;

#[derive(Default)]
pub(super) struct Proposals {
    waiting: Waiting,
    /// Proposals that the region has not answered, with their victims. The floor shows them as done,
    /// so that no later proposal counts on the same room.
    open: BTreeMap<JobId, Vec<JobId>>,
    mix: Mix,
    usable_nodes: UsableNodes,
    pub is_round_due: bool,
}

impl Proposals {
    pub fn add(&mut self, candidate: Candidate, is_new_job: bool) {
        if is_new_job {
            self.mix.observe(candidate.request.needs.shape);
        }
        self.waiting.insert(candidate.ticket, (candidate, None));
        self.is_round_due = true;
    }

    /// Returns the victims of the candidate's open proposal, if it had one.
    pub fn withdraw(&mut self, candidate: &Candidate) -> Option<Vec<JobId>> {
        self.waiting.remove(&candidate.ticket);
        self.open.remove(&candidate.job)
    }

    pub fn is_proposed(&self, job: &JobId) -> bool {
        self.open.contains_key(job)
    }

    pub fn is_victim(&self, job: &JobId) -> bool {
        self.open.values().any(|victims| victims.contains(job))
    }

    /// Without `may_refuse`, a candidate for which there is no room is told nothing yet.
    pub fn hold_round(
        &mut self,
        now: Timestamp,
        table: &mut AllocationTable,
        link: &mut RegionLink,
        backfill: Backfill,
        may_refuse: bool,
    ) {
        self.is_round_due = false;
        let Some(ClusterOrder::Ranking(ranking)) = link.mirrored(&OrderKey::Ranking) else { return };
        let mut round =
            Round::new(now, table, &self.mix, &mut self.usable_nodes, ranking.surplus.clone(), backfill);
        self.open.values().flatten().for_each(|victim| round.count_victim(victim));
        for (admission, candidate, said) in in_order(&self.waiting, ranking) {
            round.consider(candidate, admission, said);
        }
        for (ticket, verdict) in round.finish() {
            let Some((candidate, said)) = self.waiting.get_mut(&ticket) else { continue };
            let job = candidate.job.clone();
            match &verdict {
                Verdict::Proposal(proposal) => {
                    self.open.insert(job.clone(), proposal.victims.clone());
                    self.waiting.remove(&ticket);
                }
                _ if !may_refuse || said.as_ref() == Some(&verdict) => continue,
                _ => *said = Some(verdict.clone()),
            }
            link.set(ClusterFact::Answer { job, ticket, verdict });
        }
    }
}

/// The region's order, except that a job with a reservation keeps its place ahead of its priority.
fn in_order<'a>(
    waiting: &'a Waiting,
    ranking: &Ranking,
) -> Vec<(Admission, &'a Candidate, Option<&'a Verdict>)> {
    let known = ranking.admissions.iter().filter_map(|admission| {
        let (candidate, said) = waiting.get(&admission.ticket)?;
        Some((*admission, candidate, said.as_ref()))
    });
    let mut admissions: Vec<_> = known.collect();
    admissions.sort_by_key(|(_, candidate, said)| {
        let promised = said.and_then(promise);
        (Reverse(candidate.request.priority), promised.is_none(), promised)
    });
    admissions
}
