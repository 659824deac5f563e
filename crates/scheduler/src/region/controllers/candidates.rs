//! Changes the queue, and keeps each cluster's candidates and their ranking in step with it.

use std::collections::BTreeMap;

use sunward_domain::JobId;
use sunward_protocol::agent::{Candidate, ClusterOrder, OrderKey, Ranking};

use crate::region::env::{ClusterId, Env};
use crate::region::outbox::Outbox;
use crate::region::rules::ranking;
use crate::region::state::{Capacity, Peers, Queue, QueueEntry};

/// Adds or replaces a job's entry, and offers the job to the clusters that may place it.
pub fn put(env: &Env, queue: &mut Queue, capacity: &mut Capacity, entry: QueueEntry) {
    let id = entry.job().clone();
    queue.put(entry);
    let entry = queue.get(&id).expect("it was just put");
    let may_use_paid = queue.may_use_paid_gpus(&id);
    for cluster in env.clusters() {
        let is_renting = entry.renting_in == Some(cluster);
        if is_renting || (may_use_paid && entry.sub_queue.clusters.contains(&cluster)) {
            let may_preempt = entry.may_preempt && !is_renting;
            let candidate = Candidate {
                job: id.clone(),
                ticket: entry.ticket,
                request: entry.request.clone(),
                may_preempt,
            };
            capacity.order(cluster, ClusterOrder::Candidate(candidate));
        } else {
            capacity.withdraw(cluster, OrderKey::Candidate(id.clone()));
        }
    }
}

pub fn remove(env: &Env, queue: &mut Queue, capacity: &mut Capacity, id: &JobId) {
    if queue.get(id).is_some() {
        queue.remove(id);
        env.clusters().for_each(|cluster| capacity.withdraw(cluster, OrderKey::Candidate(id.clone())));
    }
}

/// Ends a job's search for capacity: removes its entry, and drops any claim that it has.
pub fn withdraw(env: &Env, queue: &mut Queue, capacity: &mut Capacity, id: &JobId) {
    remove(env, queue, capacity, id);
    capacity.drop_claim(env, id);
}

/// Sets the cluster in which nodes are leased for a queued job, or with `None` stops leasing for it.
pub fn set_rental(
    env: &Env,
    out: &mut Outbox,
    queue: &mut Queue,
    capacity: &mut Capacity,
    id: &JobId,
    cluster: Option<ClusterId>,
) {
    if let Some(entry) = queue.get(id).cloned() {
        put(env, queue, capacity, QueueEntry { renting_in: cluster, ..entry });
        out.enqueue(id);
    }
}

/// Ranks the queue again if its ranking is stale, and sends each cluster the order of its candidates.
/// Enqueues the jobs whose admission has changed.
pub fn rerank(env: &Env, out: &mut Outbox, queue: &mut Queue, capacity: &mut Capacity, peers: &Peers) {
    if !queue.is_stale() {
        return;
    }
    if queue.ids().len() > 0 {
        capacity.usage_mut().decay(env);
    }
    let head = ranking::rank(env, capacity, queue, peers);
    out.enqueue_all(&queue.set_head(head));
    let mut places: Vec<_> = queue.head().entries.iter().collect();
    places.sort_unstable_by_key(|(_, place)| place.position);
    for cluster in env.clusters() {
        let is_rented = env.is_rented(cluster);
        let is_wanted = queue.is_wanted(cluster);
        let looks_here = |id: &JobId| {
            is_wanted && queue.get(id).is_some_and(|entry| entry.sub_queue.clusters.contains(&cluster))
        };
        let offered = places.iter().filter(|(id, place)| {
            (place.paid_blocker.is_none() && (!is_rented || looks_here(id))) || queue.is_renting(id, cluster)
        });
        let admissions = offered.map(|(_, place)| place.admission).collect();
        // Fair share does not apply to rented GPUs, so a rented cluster gets no surplus to reclaim.
        let surplus = if is_rented { BTreeMap::new() } else { queue.head().surplus.clone() };
        capacity.order(cluster, ClusterOrder::Ranking(Ranking { admissions, surplus }));
    }
}
