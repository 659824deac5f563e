//! One pass over the candidates, in order: free room, else victims, else a reservation.

use std::collections::BTreeMap;

use sunward_domain::policy::Backfill;
use sunward_domain::{Bid, Duration, Gpus, JobId, NodeName, Shape, TeamName, Timestamp};
use sunward_protocol::agent::{Candidate, Proposal, Turn, Verdict, Within};

use super::packing::{Mix, pack};
use super::preemption::Eviction;
use super::usable::UsableNodes;
use crate::calendar::Calendar;
use crate::floor::{Floor, Tenant, TenantId};
use crate::rights::{Claimant, most_packed_away};

const CONSERVATIVE_DEPTH: usize = 64;
/// A smaller or shorter job would gain too little for the restarts.
const LEAST_PACKED_FOR: Gpus = Gpus::whole(8);
const WORTH_PACKING_FOR: Duration = Duration::minutes(30);

pub(super) fn promise(verdict: &Verdict) -> Option<Timestamp> {
    if let Verdict::Reserved { by } = verdict { Some(*by) } else { None }
}

pub(super) struct Round<'a> {
    now: Timestamp,
    floor: &'a mut Floor,
    mix: &'a Mix,
    surplus: BTreeMap<TeamName, Gpus>,
    backfill: Backfill,
    usable_nodes: &'a mut UsableNodes,
    /// Shapes for which packing has been tried in vain.
    unpackable: Vec<Shape>,
    /// Made when the first reservation is.
    calendar: Option<Calendar>,
    /// The priority of each job that has been given a reservation.
    reserved: Vec<u16>,
    /// Candidates that must wait and are not in the calendar yet, with any promise from an earlier round.
    passed_over: Vec<(&'a Candidate, Option<Timestamp>)>,
    verdicts: Vec<(u64, Verdict)>,
}

impl<'a> Round<'a> {
    pub fn new(
        now: Timestamp,
        floor: &'a mut Floor,
        mix: &'a Mix,
        usable_nodes: &'a mut UsableNodes,
        surplus: BTreeMap<TeamName, Gpus>,
        backfill: Backfill,
    ) -> Self {
        let (reserved, passed_over, verdicts) = Default::default();
        Self {
            now,
            floor,
            mix,
            surplus,
            backfill,
            usable_nodes,
            unpackable: Vec::new(),
            calendar: None,
            reserved,
            passed_over,
            verdicts,
        }
    }

    pub fn finish(self) -> Vec<(u64, Verdict)> {
        self.verdicts
    }

    pub fn consider(&mut self, candidate: &'a Candidate, turn: Turn, said: Option<&Verdict>) {
        let verdict = match self.might_fit(candidate, turn) {
            true => self.try_to_place(candidate, turn, false),
            false if self.might_pack(candidate) => self.try_to_pack(candidate, turn),
            false => Verdict::NoRoom,
        };
        let (waits, promised) =
            (!matches!(verdict, Verdict::Proposal(_)), said.and_then(promise).filter(|by| *by > self.now));
        if waits && candidate.bid.may_reserve {
            self.passed_over.push((candidate, promised));
        }
        if !waits || (promised.is_none() && said != Some(&verdict)) {
            self.verdicts.push((candidate.ticket, verdict));
        }
    }

    fn deserves_reservation(&self, bid: &Bid) -> bool {
        match self.backfill {
            Backfill::Easy => self.reserved.last() != Some(&bid.priority),
            Backfill::Conservative => self.reserved.len() < CONSERVATIVE_DEPTH,
            Backfill::Off => false,
        }
    }

    fn book(&mut self, candidate: &Candidate, promised: Option<Timestamp>) -> Option<Verdict> {
        let calendar = self.calendar.get_or_insert_with(|| Calendar::new(self.floor, self.now));
        let by = calendar.reserve(&candidate.job, &candidate.bid, promised)?.by();
        self.reserved.push(candidate.bid.priority);
        Some(Verdict::Reserved { by })
    }

    /// A reservation fixes a job's place, whatever the shares do later. So it is made only once
    /// another job is about to overtake.
    fn book_passed_over(&mut self) {
        for (candidate, promised) in std::mem::take(&mut self.passed_over) {
            let reserved =
                self.deserves_reservation(&candidate.bid).then(|| self.book(candidate, promised)).flatten();
            let verdict = reserved.or(promised.map(|_| Verdict::NoRoom));
            self.verdicts.extend(verdict.map(|verdict| (candidate.ticket, verdict)));
        }
    }

    /// Whether there is room but for reservations and closures. Most candidates end here, cheaply.
    fn might_fit(&mut self, Candidate { bid, may_preempt, .. }: &Candidate, turn: Turn) -> bool {
        let claimant = Claimant { bid, packs: false, within: turn.within, surplus: &self.surplus };
        let nodes = match may_preempt {
            true => self.usable_nodes.clearable(self.floor, &Eviction { claimant, now: self.now }),
            false => self.usable_nodes.with_room(self.floor, bid.needs.shape),
        };
        nodes.len() >= bid.needs.shape.nodes.into()
    }

    /// Whether the GPUs that stand idle, in scraps, would be most of what the job needs.
    fn might_pack(&self, Candidate { bid, may_preempt, .. }: &Candidate) -> bool {
        let (shape, most_stopped) = (bid.needs.shape, most_packed_away(bid));
        *may_preempt
            && most_stopped.milli() > 0
            && shape.total_gpus() >= LEAST_PACKED_FOR
            && bid.estimate >= WORTH_PACKING_FOR
            && self.floor.idle().milli() + most_stopped.milli() >= shape.total_gpus().milli()
            && !self.unpackable.contains(&shape)
    }

    fn try_to_pack(&mut self, candidate: &Candidate, turn: Turn) -> Verdict {
        match self.try_to_place(candidate, turn, true) {
            proposal @ Verdict::Proposal(_) => proposal,
            _ => {
                self.unpackable.push(candidate.bid.needs.shape);
                Verdict::NoRoom
            }
        }
    }

    fn try_to_place(&mut self, candidate: &Candidate, turn: Turn, packs: bool) -> Verdict {
        self.book_passed_over();
        let bid = &candidate.bid;
        let Some(proposal) = self.find_room(candidate, turn, packs) else { return self.refusal(bid) };
        proposal.victims.iter().for_each(|victim| self.count_victim(victim));
        if let Some(calendar) = &mut self.calendar {
            proposal.slots.iter().for_each(|slot| calendar.start(&slot.node, bid));
        }
        self.floor.put(
            TenantId::Claim(candidate.job.clone()),
            Tenant::claim(bid, proposal.slots.clone(), self.now),
        );
        Verdict::Proposal(proposal)
    }

    fn find_room(&mut self, candidate: &Candidate, turn: Turn, packs: bool) -> Option<Proposal> {
        let (bid, shape) = (&*candidate.bid, candidate.bid.needs.shape);
        let closed = self.floor.closed_to(self.now, bid.least_run);
        let is_unreserved = |node: &NodeName| {
            self.calendar.as_ref().is_none_or(|calendar| calendar.objection(node, bid).is_none())
        };
        let free = self.usable_nodes.with_room(self.floor, shape).iter();
        let free = free.filter(|node| !closed.contains(*node) && is_unreserved(node));
        if let Some(slots) = pack(self.floor.named(free), self.mix, shape, turn.most_nodes) {
            return Some(Proposal { slots, victims: Vec::new() });
        }
        if !candidate.may_preempt {
            return None;
        }
        // No reservation shields GPUs that a team has borrowed.
        let may_reclaim = turn.within != Within::Nothing && !self.surplus.is_empty();
        let is_borrowed = |name: &NodeName| {
            may_reclaim
                && self.floor.node(name).is_some_and(|node| {
                    !node.soon.fits(shape)
                        && node.occupants.iter().any(|it| self.surplus.contains_key(&it.tenant.stay.team))
                })
        };
        let eviction = Eviction {
            claimant: Claimant { bid, packs, within: turn.within, surplus: &self.surplus },
            now: self.now,
        };
        let clearable = self.usable_nodes.clearable(self.floor, &eviction).iter();
        let among: Vec<_> = clearable
            .filter(|node| !closed.contains(*node) && (is_unreserved(node) || is_borrowed(node)))
            .collect();
        let victims = eviction.clear_room(self.floor, &among)?;
        let slots =
            pack(self.floor.named(among), self.mix, shape, shape.nodes).expect("the victims have made room");
        Some(Proposal { slots, victims })
    }

    fn refusal(&mut self, bid: &Bid) -> Verdict {
        let mut nodes = self.usable_nodes.with_room(self.floor, bid.needs.shape).iter();
        match self.calendar.as_ref().and_then(|calendar| nodes.find_map(|node| calendar.objection(node, bid)))
        {
            Some(reservation) => Verdict::HeldFor { job: reservation.job.clone(), until: reservation.by() },
            None => Verdict::NoRoom,
        }
    }

    /// What a victim gives up no longer counts as its team's surplus.
    pub fn count_victim(&mut self, victim: &JobId) {
        let Some(tenant) = self.floor.tenant(&TenantId::Attempt(victim.clone())) else { return };
        if let Some(over) = self.surplus.remove(&tenant.stay.team) {
            let left = over.milli().saturating_sub(tenant.shape.total_gpus().milli());
            self.surplus.extend((left > 0).then(|| (tenant.stay.team.clone(), Gpus::from_milli(left))));
        }
    }
}
