//! The region's candidate jobs, and the verdict that the cluster last gave on each.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use sunward_domain::{JobId, Timestamp};
use sunward_protocol::agent::{Admission, Candidate, ClusterFact, ClusterOrder, OrderKey, Ranking, Verdict};

use super::RegionLink;
use super::node_cache::NodeCache;
use super::packing::WorkloadProfile;
use super::pass::{PassSettings, SchedulingPass, promised_start};
use crate::allocation::AllocationTable;

#[derive(Default)]
pub(super) struct Proposals {
    /// The candidates that have no proposal yet, by ticket.
    waiting: BTreeMap<u64, WaitingCandidate>,
    /// The jobs whose proposals the region has not answered, each with its victims. The allocation table
    /// treats these proposals as accepted, so that no later proposal uses the same GPUs.
    unanswered: BTreeMap<JobId, Vec<JobId>>,
    workload: WorkloadProfile,
    node_cache: NodeCache,
    is_pass_due: bool,
}

struct WaitingCandidate {
    candidate: Candidate,
    last_verdict: Option<Verdict>,
}

impl Proposals {
    /// Adds a candidate. `is_new_job` is false if it replaces an earlier ticket of the same job.
    pub fn add(&mut self, candidate: Candidate, is_new_job: bool) {
        if is_new_job {
            self.workload.observe(candidate.request.needs.shape);
        }
        self.waiting.insert(candidate.ticket, WaitingCandidate { candidate, last_verdict: None });
        self.request_pass();
    }

    /// Forgets a candidate. If it had an unanswered proposal, returns that proposal's victims, and otherwise
    /// `None`.
    pub fn withdraw(&mut self, candidate: &Candidate) -> Option<Vec<JobId>> {
        self.waiting.remove(&candidate.ticket);
        self.unanswered.remove(&candidate.job)
    }

    pub fn is_proposed(&self, job: &JobId) -> bool {
        self.unanswered.contains_key(job)
    }

    pub fn is_victim(&self, job: &JobId) -> bool {
        self.unanswered.values().any(|victims| victims.contains(job))
    }

    /// Notes that something has changed which could change a verdict.
    pub fn request_pass(&mut self) {
        self.is_pass_due = true;
    }

    pub fn is_pass_due(&self) -> bool {
        self.is_pass_due
    }

    /// Runs a scheduling pass, and sends the region each verdict that has changed. Unless `may_refuse` is
    /// set, only proposals are sent.
    pub fn run_pass(
        &mut self,
        now: Timestamp,
        table: &mut AllocationTable,
        link: &mut RegionLink,
        settings: PassSettings,
        may_refuse: bool,
    ) {
        self.is_pass_due = false;
        let Some(ClusterOrder::Ranking(ranking)) = link.mirrored(&OrderKey::Ranking) else { return };
        let surplus = ranking.surplus.clone();
        let mut pass =
            SchedulingPass::new(now, table, &self.workload, &mut self.node_cache, surplus, settings);
        for victim in self.unanswered.values().flatten() {
            pass.deduct_from_surplus(victim);
        }
        for (admission, waiting) in in_scheduling_order(&self.waiting, ranking) {
            pass.consider(&waiting.candidate, admission, waiting.last_verdict.as_ref());
        }
        for (ticket, verdict) in pass.into_verdicts() {
            let Some(waiting) = self.waiting.get_mut(&ticket) else { continue };
            let job = waiting.candidate.job.clone();
            if let Verdict::Proposal(proposal) = &verdict {
                self.unanswered.insert(job.clone(), proposal.victims.clone());
                self.waiting.remove(&ticket);
            } else if may_refuse && waiting.last_verdict.as_ref() != Some(&verdict) {
                waiting.last_verdict = Some(verdict.clone());
            } else {
                continue;
            }
            link.set(ClusterFact::Answer { job, ticket, verdict });
        }
    }
}

/// The candidates by descending priority. Within one priority, those with reservations come first, earliest
/// start first, and those without reservations follow in the region's order.
fn in_scheduling_order<'a>(
    waiting: &'a BTreeMap<u64, WaitingCandidate>,
    ranking: &Ranking,
) -> Vec<(Admission, &'a WaitingCandidate)> {
    let admissions = ranking.admissions.iter();
    let mut candidates: Vec<_> =
        admissions.filter_map(|admission| Some((*admission, waiting.get(&admission.ticket)?))).collect();
    candidates.sort_by_key(|(_, waiting)| {
        let promised = waiting.last_verdict.as_ref().and_then(promised_start);
        (Reverse(waiting.candidate.request.priority), promised.is_none(), promised)
    });
    candidates
}
