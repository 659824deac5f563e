//! One scheduling pass over the candidates, in order. Each candidate gets free capacity if there is any, or
//! else capacity that preemption frees, or else possibly a backfill reservation.

use std::collections::BTreeMap;

use sunward_domain::policy::Backfill;
use sunward_domain::{Duration, Gpus, JobId, NodeName, SchedulingRequest, TeamName, Timestamp};
use sunward_protocol::agent::{Admission, Candidate, Proposal, Verdict, Within};

use super::node_cache::NodeCache;
use super::packing::{WorkloadProfile, pack};
use super::preemption::VictimSelector;
use crate::allocation::{Allocation, AllocationId, AllocationTable, Claimant, ReservationTable};

/// The most reservations that conservative backfill makes in one pass.
const MAX_CONSERVATIVE_RESERVATIONS: usize = 64;

/// The time by which a verdict promises that the job will start, if the verdict is a reservation.
pub(super) fn promised_start(verdict: &Verdict) -> Option<Timestamp> {
    if let Verdict::Reserved { by } = verdict { Some(*by) } else { None }
}

/// The parts of the policy that a pass depends on.
#[derive(Clone, Copy)]
pub(super) struct PassSettings {
    pub backfill: Backfill,
    /// The length of the restart that a victim's weight of one GPU stands for.
    pub unit_restart: Duration,
}

pub(super) struct SchedulingPass<'a> {
    now: Timestamp,
    table: &'a mut AllocationTable,
    workload: &'a WorkloadProfile,
    node_cache: &'a mut NodeCache,
    /// The GPUs by which each team exceeds its fair share, not counting the victims chosen so far.
    surplus: BTreeMap<TeamName, Gpus>,
    settings: PassSettings,
    /// The reservations of this pass. The table is built only when the first one is needed.
    reservations: Option<ReservationTable>,
    /// The priority of each job that has been given a reservation, in order.
    reserved_priorities: Vec<u16>,
    /// The candidates that must wait and have not been considered for a reservation yet. Each comes with the
    /// start that an earlier pass promised it, if any.
    blocked: Vec<(&'a Candidate, Option<Timestamp>)>,
    /// The verdicts so far, each with its candidate's ticket. A later verdict on a ticket replaces an earlier
    /// one.
    verdicts: Vec<(u64, Verdict)>,
}

impl<'a> SchedulingPass<'a> {
    pub fn new(
        now: Timestamp,
        table: &'a mut AllocationTable,
        workload: &'a WorkloadProfile,
        node_cache: &'a mut NodeCache,
        surplus: BTreeMap<TeamName, Gpus>,
        settings: PassSettings,
    ) -> Self {
        Self {
            now,
            table,
            workload,
            node_cache,
            surplus,
            settings,
            reservations: None,
            reserved_priorities: Vec::new(),
            blocked: Vec::new(),
            verdicts: Vec::new(),
        }
    }

    pub fn into_verdicts(self) -> Vec<(u64, Verdict)> {
        self.verdicts
    }

    /// Tries to place the next candidate. A refusal is recorded only if it differs from `last_verdict`, and
    /// does not replace a reservation whose promised start is still in the future.
    pub fn consider(
        &mut self,
        candidate: &'a Candidate,
        admission: Admission,
        last_verdict: Option<&Verdict>,
    ) {
        let verdict = if self.might_fit(candidate, admission) {
            self.try_to_place(candidate, admission)
        } else {
            Verdict::NoCapacity
        };
        if matches!(verdict, Verdict::Proposal(_)) {
            self.verdicts.push((candidate.ticket, verdict));
            return;
        }
        let promised = last_verdict.and_then(promised_start).filter(|start| *start > self.now);
        if candidate.request.may_reserve {
            self.blocked.push((candidate, promised));
        }
        if promised.is_none() && last_verdict != Some(&verdict) {
            self.verdicts.push((candidate.ticket, verdict));
        }
    }

    /// Subtracts a victim's GPUs from its team's surplus, so that no more is reclaimed than the team has
    /// borrowed.
    pub fn deduct_from_surplus(&mut self, victim: &JobId) {
        let Some(allocation) = self.table.allocation(&AllocationId::Attempt(victim.clone())) else { return };
        let team = &allocation.preemption.team;
        let Some(surplus) = self.surplus.remove(team) else { return };
        let milli_left = surplus.milli().saturating_sub(allocation.shape.total_gpus().milli());
        if milli_left > 0 {
            self.surplus.insert(team.clone(), Gpus::from_milli(milli_left));
        }
    }

    /// Whether enough nodes could take the job if there were no reservations or cordons. This check is cheap,
    /// and rejects most candidates.
    fn might_fit(&mut self, candidate: &Candidate, admission: Admission) -> bool {
        let request = &*candidate.request;
        let nodes = if candidate.may_preempt {
            let claimant = Claimant { request, within: admission.within, surplus: &self.surplus };
            self.node_cache.with_capacity_after_preemption(
                self.table,
                &VictimSelector { claimant, now: self.now, unit_restart: self.settings.unit_restart },
            )
        } else {
            self.node_cache.with_capacity(self.table, request.needs.shape)
        };
        nodes.len() >= request.needs.shape.nodes.into()
    }

    /// Looks for a placement, and enters it in the allocation table as a claim. Returns the proposal, or a
    /// refusal if the job does not fit.
    fn try_to_place(&mut self, candidate: &Candidate, admission: Admission) -> Verdict {
        self.reserve_for_blocked();
        let request = &candidate.request;
        let Some(proposal) = self.find_placement(candidate, admission) else {
            return self.refusal(request);
        };
        for victim in &proposal.victims {
            self.deduct_from_surplus(victim);
        }
        if let Some(reservations) = &mut self.reservations {
            for slot in proposal.slots.iter() {
                reservations.start(&slot.node, request);
            }
        }
        self.table.put(
            AllocationId::Claim(candidate.job.clone()),
            Allocation::claim(request, proposal.slots.clone(), self.now),
        );
        Verdict::Proposal(proposal)
    }

    /// Chooses the job's slots, from free capacity if possible. Any victims are marked as leaving. Returns
    /// `None` if the job does not fit.
    fn find_placement(&mut self, candidate: &Candidate, admission: Admission) -> Option<Proposal> {
        let request = &*candidate.request;
        let shape = request.needs.shape;
        let cordoned = self.table.closed_to(self.now, request.least_run);
        let delays_no_reservation = |node: &NodeName| {
            self.reservations
                .as_ref()
                .is_none_or(|reservations| reservations.objection(node, request).is_none())
        };
        let free = self.node_cache.with_capacity(self.table, shape).iter();
        let free = free.filter(|node| !cordoned.contains(*node) && delays_no_reservation(node));
        if let Some(slots) = pack(self.table.named(free), self.workload, shape, admission.most_nodes) {
            return Some(Proposal { slots, victims: Vec::new() });
        }
        if !candidate.may_preempt {
            return None;
        }

        // A team may reclaim borrowed GPUs on a full node even if the node is reserved for another job.
        let may_reclaim = admission.within != Within::Nothing && !self.surplus.is_empty();
        let is_reclaimable = |name: &NodeName| {
            may_reclaim
                && self.table.node(name).is_some_and(|node| {
                    !node.soon.fits(shape)
                        && node
                            .ranks
                            .iter()
                            .any(|rank| self.surplus.contains_key(&rank.allocation.preemption.team))
                })
        };
        let claimant = Claimant { request, within: admission.within, surplus: &self.surplus };
        let selector = VictimSelector { claimant, now: self.now, unit_restart: self.settings.unit_restart };
        let nodes: Vec<_> = self
            .node_cache
            .with_capacity_after_preemption(self.table, &selector)
            .iter()
            .filter(|node| !cordoned.contains(*node) && (delays_no_reservation(node) || is_reclaimable(node)))
            .collect();
        let victims = selector.preempt(self.table, &nodes)?;
        let slots = pack(self.table.named(nodes), self.workload, shape, shape.nodes)
            .expect("the victims have freed enough capacity");
        Some(Proposal { slots, victims })
    }

    /// The verdict on a job that could not be placed. If a reservation keeps the job off a free node, the
    /// verdict names the job that has the reservation.
    fn refusal(&mut self, request: &SchedulingRequest) -> Verdict {
        let free = self.node_cache.with_capacity(self.table, request.needs.shape);
        let Some(reservations) = &self.reservations else { return Verdict::NoCapacity };
        match free.iter().find_map(|node| reservations.objection(node, request)) {
            Some(reservation) => Verdict::HeldFor { job: reservation.job.clone(), until: reservation.by() },
            None => Verdict::NoCapacity,
        }
    }

    /// Gives reservations to the blocked candidates, as far as the backfill policy allows.
    ///
    /// A reservation fixes a job's place in the order, even if fair share changes later. Reservations are
    /// therefore made only when another job is about to overtake.
    fn reserve_for_blocked(&mut self) {
        for (candidate, promised) in std::mem::take(&mut self.blocked) {
            if let Some(by) = self.reserve(candidate, promised) {
                self.verdicts.push((candidate.ticket, Verdict::Reserved { by }));
            } else if promised.is_some() {
                // The job has lost the reservation that it had.
                self.verdicts.push((candidate.ticket, Verdict::NoCapacity));
            }
        }
    }

    /// Reserves nodes for a job if the backfill policy allows that, and returns the job's latest start.
    /// Returns `None` if no reservation was made.
    fn reserve(&mut self, candidate: &Candidate, promised: Option<Timestamp>) -> Option<Timestamp> {
        let request = &candidate.request;
        let is_allowed = match self.settings.backfill {
            // Only the first blocked job of each priority gets a reservation.
            Backfill::Easy => self.reserved_priorities.last() != Some(&request.priority),
            Backfill::Conservative => self.reserved_priorities.len() < MAX_CONSERVATIVE_RESERVATIONS,
            Backfill::Off => false,
        };
        if !is_allowed {
            return None;
        }
        let reservations =
            self.reservations.get_or_insert_with(|| ReservationTable::new(self.table, self.now));
        let latest_start = reservations.reserve(&candidate.job, request, promised)?.by();
        self.reserved_priorities.push(request.priority);
        Some(latest_start)
    }
}
