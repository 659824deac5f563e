//! From offered to placed: checks the clusters' proposals, and holds the room.

use std::sync::Arc;

use sunward_domain::reason::{Rule, Stop};
use sunward_domain::{Bid, JobId, Shape, Slot};
use sunward_protocol::agent::{Claim, ClusterOrder, OrderKey, Proposal, Verdict};

use super::Region;
use super::books::Payer;
use super::pool::PoolId;
use super::queue::Want;
use crate::floor::{Standing, Tenant, TenantId};
use crate::rights::Claimant;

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
        let (id, bid) = (&want.rank.job, &*want.bid);
        let turn =
            self.queue.head.get(id).filter(|place| place.bar.is_none() || want.rent == Some(pool))?.turn;
        if self.policy.has_quotas() {
            let allowance = self.allowance(bid, want.lane.is_counted).ok()?;
            let is_barred = allowance.bar.is_some() && want.rent != Some(pool);
            (!is_barred && slots.len() <= allowance.most_nodes.into()).then_some(())?;
        }
        let claimant = Claimant { bid, packs: false, within: turn.within, surplus: &self.queue.surplus };
        let floor = &mut self.pools[pool].floor;
        let tenants =
            victims.into_iter().filter_map(|job| Some((floor.tenant(&TenantId::Attempt(job.clone()))?, job)));
        let running = tenants.filter(|(tenant, _)| tenant.standing == Standing::Running);
        let right_to = |tenant| {
            claimant.right_to(tenant).or_else(|| Claimant { packs: true, ..claimant }.right_to(tenant))
        };
        let victims: Vec<(JobId, Rule)> =
            running.map(|(tenant, job)| Some((job, right_to(tenant)?))).collect::<Option<_>>()?;

        let mut stand = |standing| {
            victims.iter().for_each(|(job, _)| floor.set_standing(TenantId::Attempt(job.clone()), standing));
            floor.can_claim(Shape { nodes: slots.len() as u16, ..bid.needs.shape }, &slots)
                && (usize::from(bid.needs.shape.nodes)..=turn.most_nodes.into()).contains(&slots.len())
                && slots.iter().all(|slot| floor.is_open(&slot.node, self.now, bid.least_run))
        };
        if !stand(Standing::Leaving) {
            stand(Standing::Running);
            return None;
        }
        self.claim(pool, id, bid, slots);
        for (victim, rule) in victims {
            if rule == Rule::Shrink {
                self.keep_remaining_nodes(pool, &victim);
            }
            self.stop(&victim, Stop::Preempted { by: id.clone(), rule });
        }
        Some(())
    }

    pub(super) fn claim(&mut self, pool: PoolId, id: &JobId, bid: &Bid, slots: Arc<[Slot]>) {
        let tenant = Tenant::claim(bid, slots.clone(), self.now);
        self.pools[pool].link.set(ClusterOrder::Claim(Claim {
            job: id.clone(),
            shape: tenant.shape,
            slots,
            stay: tenant.stay.clone(),
        }));
        let payer = Payer { account: bid.account.clone(), class: bid.class, is_firm: bid.is_firm };
        self.set_tenant(pool, TenantId::Claim(id.clone()), Some((tenant, payer)));
        self.withdraw_want(id);
    }

    pub(super) fn claim_of(&self, id: &JobId) -> Option<(PoolId, &Tenant)> {
        let claim = TenantId::Claim(id.clone());
        self.pools.iter().enumerate().find_map(|(index, pool)| Some((index, pool.floor.tenant(&claim)?)))
    }

    pub(super) fn has_vacant_claim(&self, id: &JobId) -> bool {
        self.claim_of(id).is_some_and(|(pool, claim)| self.pools[pool].floor.is_vacant(claim))
    }

    pub(super) fn drop_claim(&mut self, id: &JobId) {
        if let Some((pool, _)) = self.claim_of(id) {
            self.set_tenant(pool, TenantId::Claim(id.clone()), None);
            self.pools[pool].link.remove(OrderKey::Claim(id.clone()));
        }
    }
}
