//! From offered to placed: checks the clusters' proposals, and holds the room.

use std::sync::Arc;

use sunward_domain::reason::{Rule, Stop};
use sunward_domain::{JobId, SchedulingRequest, Shape, Slot};
use sunward_protocol::agent::{Claim, ClusterOrder, OrderKey, Proposal, Verdict};

use super::Region;
use super::books::Payer;
use super::pool::PoolId;
use super::queue::Want;
use crate::allocation::Claimant;
use crate::allocation::{Allocation, AllocationId, AllocationState};

impl Region {
    pub(super) fn hear_answer(&mut self, pool: PoolId, id: &JobId, ticket: u64, verdict: Verdict) {
        let is_current = |want: &&mut Want| {
            want.ticket == ticket && (want.rent == Some(pool) || want.lane.pools.contains(&pool))
        };
        let Some(want) = self.queue.wants.get_mut(id).map(Box::as_mut).filter(is_current) else { return };
        match verdict {
            Verdict::Proposal(proposal) => {
                let want = want.clone();
                if self.commit(pool, &want, proposal).is_none() {
                    let ticket = self.new_ticket();
                    self.replace_want(id, Some(Want { ticket, ..want }));
                }
            }
            // Only the first refusal is news for the search. Later ones reword the reason.
            refusal if want.refusals.contains_key(&pool) => return drop(want.refusals.insert(pool, refusal)),
            refusal => drop(want.refusals.insert(pool, refusal)),
        }
        self.mark(id);
    }

    /// A proposal comes from an old view, so it is checked afresh, and taken whole or not at all.
    fn commit(&mut self, pool: PoolId, want: &Want, Proposal { slots, victims }: Proposal) -> Option<()> {
        let (id, request) = (&want.rank.job, &*want.request);
        let turn =
            self.queue.head.get(id).filter(|place| place.bar.is_none() || want.rent == Some(pool))?.turn;
        if self.policy.has_quotas() {
            let allowance = self.allowance(request, want.lane.is_counted).ok()?;
            let is_barred = allowance.bar.is_some() && want.rent != Some(pool);
            (!is_barred && slots.len() <= allowance.most_nodes.into()).then_some(())?;
        }
        let claimant = Claimant { request, packs: false, within: turn.within, surplus: &self.queue.surplus };
        let table = &mut self.pools[pool].table;
        let allocations = victims
            .into_iter()
            .filter_map(|job| Some((table.allocation(&AllocationId::Attempt(job.clone()))?, job)));
        let running = allocations.filter(|(allocation, _)| allocation.state == AllocationState::Running);
        let rule_against = |allocation| {
            claimant
                .rule_against(allocation)
                .or_else(|| Claimant { packs: true, ..claimant }.rule_against(allocation))
        };
        let victims: Vec<(JobId, Rule)> =
            running.map(|(allocation, job)| Some((job, rule_against(allocation)?))).collect::<Option<_>>()?;

        let mut stand = |state| {
            victims.iter().for_each(|(job, _)| table.set_state(AllocationId::Attempt(job.clone()), state));
            table.can_claim(Shape { nodes: slots.len() as u16, ..request.needs.shape }, &slots)
                && (usize::from(request.needs.shape.nodes)..=turn.most_nodes.into()).contains(&slots.len())
                && slots.iter().all(|slot| table.is_open(&slot.node, self.now, request.least_run))
        };
        if !stand(AllocationState::Leaving) {
            stand(AllocationState::Running);
            return None;
        }
        self.claim(pool, id, request, slots);
        for (victim, rule) in victims {
            if rule == Rule::Shrink {
                self.keep_remaining_nodes(pool, &victim);
            }
            self.stop(&victim, Stop::Preempted { by: id.clone(), rule });
        }
        Some(())
    }

    pub(super) fn claim(
        &mut self,
        pool: PoolId,
        id: &JobId,
        request: &SchedulingRequest,
        slots: Arc<[Slot]>,
    ) {
        let allocation = Allocation::claim(request, slots.clone(), self.now);
        self.pools[pool].link.set(ClusterOrder::Claim(Claim {
            job: id.clone(),
            shape: allocation.shape,
            slots,
            preemption: allocation.preemption.clone(),
        }));
        let payer = Payer {
            account: request.account.clone(),
            class: request.class,
            is_non_preemptible: request.is_non_preemptible,
        };
        self.set_tenant(pool, AllocationId::Claim(id.clone()), Some((allocation, payer)));
        self.withdraw_want(id);
    }

    pub(super) fn claim_of(&self, id: &JobId) -> Option<(PoolId, &Allocation)> {
        let claim = AllocationId::Claim(id.clone());
        self.pools.iter().enumerate().find_map(|(index, pool)| Some((index, pool.table.allocation(&claim)?)))
    }

    pub(super) fn has_vacant_claim(&self, id: &JobId) -> bool {
        self.claim_of(id).is_some_and(|(pool, claim)| self.pools[pool].table.is_vacant(claim))
    }

    pub(super) fn drop_claim(&mut self, id: &JobId) {
        if let Some((pool, _)) = self.claim_of(id) {
            self.set_tenant(pool, AllocationId::Claim(id.clone()), None);
            self.pools[pool].link.remove(OrderKey::Claim(id.clone()));
        }
    }
}
