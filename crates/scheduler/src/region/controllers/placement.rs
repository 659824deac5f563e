//! Escalates a job's search for capacity: first free owned or reserved GPUs, then preemption, then renting.

use std::collections::BTreeMap;

use sunward_domain::reason::Note;
use sunward_domain::{Gpus, Purchase, SchedulingRequest, Usd};

use super::candidates;
use crate::region::env::{ClusterId, Env};
use crate::region::outbox::Outbox;
use crate::region::rules::caps::{self, Caps};
use crate::region::rules::deadlines;
use crate::region::rules::query::{PlacementQuery, Rent};
use crate::region::rules::scale_up::RentedCluster;
use crate::region::state::{Billing, Capacity, Estimates, Jobs, Leases, Queue, QueueEntry};

pub struct PlacementController<'a> {
    pub env: &'a Env,
    pub leases: &'a Leases,
    pub billing: &'a Billing,
    pub estimates: &'a Estimates,
    pub out: &'a mut Outbox,
    pub jobs: &'a mut Jobs,
    pub queue: &'a mut Queue,
    pub capacity: &'a mut Capacity,
}

impl PlacementController<'_> {
    fn caps(&self) -> Caps<'_> {
        let Self { env, capacity, leases, queue, billing, .. } = self;
        Caps { env, capacity, leases, queue, billing }
    }

    /// Brings the queue entry of a job that has no claim up to date with its query and the clusters' answers.
    pub fn reconcile(&mut self, query: &PlacementQuery) {
        let mut entry = self.current_entry(query);
        if !entry.may_preempt && !entry.sub_queue.clusters.is_empty() && entry.is_refused_everywhere() {
            entry = QueueEntry {
                may_preempt: true,
                refusals: BTreeMap::new(),
                ticket: self.out.next_ticket(),
                ..entry
            };
        }
        if self.queue.is_exhausted(&entry) {
            self.choose_rental(query, &mut entry);
        } else if !self.queue.head().entries.contains_key(entry.job()) {
            entry.renting_in = None;
        }
        candidates::put(self.env, self.queue, self.capacity, entry);
    }

    /// The job's entry if it still matches the query, or else a new one with a new ticket, so that the
    /// clusters must answer again.
    fn current_entry(&mut self, query: &PlacementQuery) -> QueueEntry {
        let sub_queue = self.queue.intern_sub_queue(query.sub_queue(self.caps()));
        let old = self.queue.get(&query.key.job);
        if let Some(old) = old
            && old.sub_queue == sub_queue
            && old.key == query.key
            && asks_the_same(&old.request, &query.request)
        {
            return old.clone();
        }
        QueueEntry {
            renting_in: old.and_then(|old| old.renting_in),
            request: self.queue.intern_request(&query.request),
            key: query.key.clone(),
            ticket: self.out.next_ticket(),
            // With several clusters, none may preempt until all have said that they have no free GPUs.
            may_preempt: sub_queue.clusters.len() == 1,
            sub_queue,
            refusals: BTreeMap::new(),
            is_unsupplied: false,
        }
    }

    fn choose_rental(&mut self, query: &PlacementQuery, entry: &mut QueueEntry) {
        if query.rent == Rent::IfAdvised {
            return;
        }
        let rentable = query.rentable_clusters(self.env);
        let is_risky = |cluster: ClusterId| {
            query.rent == Rent::MostReliable && self.env.cluster(cluster).purchase == Purchase::Spot
        };
        let price = |cluster: ClusterId| self.leases[cluster].market().usd_per_gpu_hour();
        let available = rentable.iter().copied().filter(|cluster| self.can_rent(query, entry, *cluster));
        let best =
            available.min_by(|a, b| is_risky(*a).cmp(&is_risky(*b)).then(price(*a).total_cmp(&price(*b))));
        // Nodes may be booting for the present choice, so a lower price alone does not change it.
        if entry.renting_in.zip(best).is_some_and(|(chosen, best)| is_risky(chosen) == is_risky(best)) {
            return;
        }
        entry.is_unsupplied = best.is_none() && !rentable.is_empty();
        entry.renting_in = best;
        if let Some(cluster) = best
            && query.only.is_none()
        {
            self.note_rental(query.rent, entry, cluster);
        }
    }

    fn can_rent(&self, query: &PlacementQuery, entry: &QueueEntry, cluster: ClusterId) -> bool {
        let caps @ Caps { env, capacity, leases, queue, .. } = self.caps();
        // The planner moves a running job to rented nodes only from more expensive ones, so no cap forbids
        // that.
        let saves_rent = query.is_running && query.only.is_some();
        let is_affordable =
            || saves_rent || caps.why_over(Some(entry.job()), &entry.request, cluster).is_none();
        entry.renting_in == Some(cluster)
            || (RentedCluster { env, capacity, leases, queue, cluster }.can_supply(entry) && is_affordable())
    }

    fn note_rental(&mut self, rent: Rent, entry: &QueueEntry, cluster: ClusterId) {
        let Some(job) = self.jobs.held(entry.job()) else { return };
        let last_start = if rent == Rent::MostReliable {
            deadlines::last_start(self.env, self.estimates, job)
        } else {
            None
        };
        let note = Note::Renting {
            cluster: self.env.cluster(cluster).name.clone(),
            usd_per_gpu_hour: Usd(self.leases[cluster].market().usd_per_gpu_hour()),
            cost: caps::expected_rent(&entry.request, &self.leases[cluster]),
            start_by: last_start.map(|time| time.max(self.env.now)),
        };
        self.jobs.note(self.env, self.out, entry.job(), note);
    }
}

/// Whether two requests differ only in estimates. Those are no reason to ask the clusters again, which would
/// cost the job its reservation. Limits on victims that have become twice as loose are a reason.
fn asks_the_same(old: &SchedulingRequest, new: &SchedulingRequest) -> bool {
    let weight = |request: &SchedulingRequest| request.max_victim_gpus.map_or(f64::INFINITY, Gpus::as_f64);
    let slack = |request: &SchedulingRequest| request.least_victim_slack.unwrap_or_default();
    weight(new) <= weight(old) * 2.0
        && slack(new) * 2.0 >= slack(old)
        && *old
            == SchedulingRequest {
                estimate: old.estimate,
                max_victim_gpus: old.max_victim_gpus,
                least_victim_slack: old.least_victim_slack,
                ..new.clone()
            }
}
