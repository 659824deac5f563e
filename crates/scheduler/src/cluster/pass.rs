//! One pass over the candidates, in order: free room, else victims, else a reservation.

use std::collections::BTreeMap;

use sunward_domain::policy::Backfill;
use sunward_domain::{Duration, Gpus, JobId, NodeName, SchedulingRequest, Shape, TeamName, Timestamp};
use sunward_protocol::agent::{Admission, Candidate, Proposal, Verdict, Within};

use super::node_cache::UsableNodes;
use super::packing::{Mix, pack};
use super::preemption::Eviction;
use crate::allocation::ReservationTable;
use crate::allocation::{Allocation, AllocationId, AllocationTable};
use crate::allocation::{Claimant, most_packed_away};

const CONSERVATIVE_DEPTH: usize = 64;
/// A smaller or shorter job would gain too little for the restarts.
const LEAST_PACKED_FOR: Gpus = Gpus::whole(8);
const WORTH_PACKING_FOR: Duration = Duration::minutes(30);

pub(super) fn promise(verdict: &Verdict) -> Option<Timestamp> {
    if let Verdict::Reserved { by } = verdict { Some(*by) } else { None }
}

pub(super) struct Round<'a> {
    now: Timestamp,
    table: &'a mut AllocationTable,
    mix: &'a Mix,
    surplus: BTreeMap<TeamName, Gpus>,
    backfill: Backfill,
    usable_nodes: &'a mut UsableNodes,
    /// Shapes for which packing has been tried in vain.
    unpackable: Vec<Shape>,
    /// Made when the first reservation is.
    reservations: Option<ReservationTable>,
    /// The priority of each job that has been given a reservation.
    reserved: Vec<u16>,
    /// Candidates that must wait and are not in the calendar yet, with any promise from an earlier round.
    passed_over: Vec<(&'a Candidate, Option<Timestamp>)>,
    verdicts: Vec<(u64, Verdict)>,
}

impl<'a> Round<'a> {
    pub fn new(
        now: Timestamp,
        table: &'a mut AllocationTable,
        mix: &'a Mix,
        usable_nodes: &'a mut UsableNodes,
        surplus: BTreeMap<TeamName, Gpus>,
        backfill: Backfill,
    ) -> Self {
        let (reserved, passed_over, verdicts) = Default::default();
        Self {
            now,
            table,
            mix,
            surplus,
            backfill,
            usable_nodes,
            unpackable: Vec::new(),
            reservations: None,
            reserved,
            passed_over,
            verdicts,
        }
    }

    pub fn finish(self) -> Vec<(u64, Verdict)> {
        self.verdicts
    }

    pub fn consider(&mut self, candidate: &'a Candidate, admission: Admission, said: Option<&Verdict>) {
        let verdict = match self.might_fit(candidate, admission) {
            true => self.try_to_place(candidate, admission, false),
            false if self.might_pack(candidate) => self.try_to_pack(candidate, admission),
            false => Verdict::NoRoom,
        };
        let (waits, promised) =
            (!matches!(verdict, Verdict::Proposal(_)), said.and_then(promise).filter(|by| *by > self.now));
        if waits && candidate.request.may_reserve {
            self.passed_over.push((candidate, promised));
        }
        if !waits || (promised.is_none() && said != Some(&verdict)) {
            self.verdicts.push((candidate.ticket, verdict));
        }
    }

    fn deserves_reservation(&self, request: &SchedulingRequest) -> bool {
        match self.backfill {
            Backfill::Easy => self.reserved.last() != Some(&request.priority),
            Backfill::Conservative => self.reserved.len() < CONSERVATIVE_DEPTH,
            Backfill::Off => false,
        }
    }

    fn book(&mut self, candidate: &Candidate, promised: Option<Timestamp>) -> Option<Verdict> {
        let reservations =
            self.reservations.get_or_insert_with(|| ReservationTable::new(self.table, self.now));
        let by = reservations.reserve(&candidate.job, &candidate.request, promised)?.by();
        self.reserved.push(candidate.request.priority);
        Some(Verdict::Reserved { by })
    }

    /// A reservation fixes a job's place, whatever the shares do later. So it is made only once
    /// another job is about to overtake.
    fn book_passed_over(&mut self) {
        for (candidate, promised) in std::mem::take(&mut self.passed_over) {
            let reserved = self
                .deserves_reservation(&candidate.request)
                .then(|| self.book(candidate, promised))
                .flatten();
            let verdict = reserved.or(promised.map(|_| Verdict::NoRoom));
            self.verdicts.extend(verdict.map(|verdict| (candidate.ticket, verdict)));
        }
    }

    /// Whether there is room but for reservations and closures. Most candidates end here, cheaply.
    fn might_fit(
        &mut self,
        Candidate { request, may_preempt, .. }: &Candidate,
        admission: Admission,
    ) -> bool {
        let claimant = Claimant { request, packs: false, within: admission.within, surplus: &self.surplus };
        let nodes = match may_preempt {
            true => self.usable_nodes.clearable(self.table, &Eviction { claimant, now: self.now }),
            false => self.usable_nodes.with_room(self.table, request.needs.shape),
        };
        nodes.len() >= request.needs.shape.nodes.into()
    }

    /// Whether the GPUs that stand idle, in scraps, would be most of what the job needs.
    fn might_pack(&self, Candidate { request, may_preempt, .. }: &Candidate) -> bool {
        let (shape, most_stopped) = (request.needs.shape, most_packed_away(request));
        *may_preempt
            && most_stopped.milli() > 0
            && shape.total_gpus() >= LEAST_PACKED_FOR
            && request.estimate >= WORTH_PACKING_FOR
            && self.table.idle().milli() + most_stopped.milli() >= shape.total_gpus().milli()
            && !self.unpackable.contains(&shape)
    }

    fn try_to_pack(&mut self, candidate: &Candidate, admission: Admission) -> Verdict {
        match self.try_to_place(candidate, admission, true) {
            proposal @ Verdict::Proposal(_) => proposal,
            _ => {
                self.unpackable.push(candidate.request.needs.shape);
                Verdict::NoRoom
            }
        }
    }

    fn try_to_place(&mut self, candidate: &Candidate, admission: Admission, packs: bool) -> Verdict {
        self.book_passed_over();
        let request = &candidate.request;
        let Some(proposal) = self.find_room(candidate, admission, packs) else {
            return self.refusal(request);
        };
        proposal.victims.iter().for_each(|victim| self.count_victim(victim));
        if let Some(reservations) = &mut self.reservations {
            proposal.slots.iter().for_each(|slot| reservations.start(&slot.node, request));
        }
        self.table.put(
            AllocationId::Claim(candidate.job.clone()),
            Allocation::claim(request, proposal.slots.clone(), self.now),
        );
        Verdict::Proposal(proposal)
    }

    fn find_room(&mut self, candidate: &Candidate, admission: Admission, packs: bool) -> Option<Proposal> {
        let (request, shape) = (&*candidate.request, candidate.request.needs.shape);
        let closed = self.table.closed_to(self.now, request.least_run);
        let is_unreserved = |node: &NodeName| {
            self.reservations
                .as_ref()
                .is_none_or(|reservations| reservations.objection(node, request).is_none())
        };
        let free = self.usable_nodes.with_room(self.table, shape).iter();
        let free = free.filter(|node| !closed.contains(*node) && is_unreserved(node));
        if let Some(slots) = pack(self.table.named(free), self.mix, shape, admission.most_nodes) {
            return Some(Proposal { slots, victims: Vec::new() });
        }
        if !candidate.may_preempt {
            return None;
        }
        // No reservation shields GPUs that a team has borrowed.
        let may_reclaim = admission.within != Within::Nothing && !self.surplus.is_empty();
        let is_borrowed = |name: &NodeName| {
            may_reclaim
                && self.table.node(name).is_some_and(|node| {
                    !node.soon.fits(shape)
                        && node
                            .ranks
                            .iter()
                            .any(|it| self.surplus.contains_key(&it.allocation.preemption.team))
                })
        };
        let eviction = Eviction {
            claimant: Claimant { request, packs, within: admission.within, surplus: &self.surplus },
            now: self.now,
        };
        let clearable = self.usable_nodes.clearable(self.table, &eviction).iter();
        let among: Vec<_> = clearable
            .filter(|node| !closed.contains(*node) && (is_unreserved(node) || is_borrowed(node)))
            .collect();
        let victims = eviction.clear_room(self.table, &among)?;
        let slots =
            pack(self.table.named(among), self.mix, shape, shape.nodes).expect("the victims have made room");
        Some(Proposal { slots, victims })
    }

    fn refusal(&mut self, request: &SchedulingRequest) -> Verdict {
        let mut nodes = self.usable_nodes.with_room(self.table, request.needs.shape).iter();
        match self
            .reservations
            .as_ref()
            .and_then(|reservations| nodes.find_map(|node| reservations.objection(node, request)))
        {
            Some(reservation) => Verdict::HeldFor { job: reservation.job.clone(), until: reservation.by() },
            None => Verdict::NoRoom,
        }
    }

    /// What a victim gives up no longer counts as its team's surplus.
    pub fn count_victim(&mut self, victim: &JobId) {
        let Some(allocation) = self.table.allocation(&AllocationId::Attempt(victim.clone())) else { return };
        if let Some(over) = self.surplus.remove(&allocation.preemption.team) {
            let left = over.milli().saturating_sub(allocation.shape.total_gpus().milli());
            self.surplus
                .extend((left > 0).then(|| (allocation.preemption.team.clone(), Gpus::from_milli(left))));
        }
    }
}
