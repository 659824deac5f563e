//! Keeps each lease's record, its order to the cluster and the market's statistics in step.

use sunward_domain::NodeName;
use sunward_domain::reason::Refusal;
use sunward_protocol::agent::{ClusterOrder, OrderKey};

use crate::region::env::{ClusterId, Env};
use crate::region::interface::{LeaseRecord, Record};
use crate::region::outbox::Outbox;
use crate::region::state::{Capacity, ClusterLeases, Creation, LeaseEnd, Leases, Queue};

/// Takes a new lease. Its record is stored before the cluster is told to create the node.
pub fn add(
    env: &Env,
    out: &mut Outbox,
    leases: &mut Leases,
    capacity: &mut Capacity,
    cluster: ClusterId,
    node: NodeName,
    creation: Creation,
) {
    let record = LeaseRecord::new(env.cluster(cluster).name.clone(), true);
    out.store(Record::Lease(node.clone(), record.clone()));
    load(env, leases, capacity, node, record, creation);
}

/// Takes up a lease that is already stored.
pub fn load(
    env: &Env,
    leases: &mut Leases,
    capacity: &mut Capacity,
    node: NodeName,
    record: LeaseRecord,
    creation: Creation,
) {
    if let Some(cluster) = env.cluster_named(&record.cluster) {
        leases[cluster].add(env.now, node.clone(), record.is_wanted, creation);
        capacity.order(cluster, ClusterOrder::Lease { node, wanted: record.is_wanted });
    }
}

/// Tells the cluster to delete a leased node. The lease, and its rent, last until the provider no longer has
/// the node.
pub fn release(
    env: &Env,
    out: &mut Outbox,
    leases: &mut Leases,
    capacity: &mut Capacity,
    cluster: ClusterId,
    node: &NodeName,
) {
    if leases[cluster].release(node) {
        capacity.close_node(cluster, node);
        capacity.order(cluster, ClusterOrder::Lease { node: node.clone(), wanted: false });
        out.store(Record::Lease(node.clone(), LeaseRecord::new(env.cluster(cluster).name.clone(), false)));
    }
}

/// Forgets the lease of a node that the provider no longer has.
pub fn end(
    env: &Env,
    out: &mut Outbox,
    leases: &mut Leases,
    capacity: &mut Capacity,
    cluster: ClusterId,
    node: &NodeName,
) {
    let Some(end) = leases[cluster].remove(env.now, node) else { return };
    capacity.withdraw(cluster, OrderKey::Lease(node.clone()));
    out.store(Record::ForgetLease(node.clone()));
    if end == LeaseEnd::Reclaimed {
        count_reclaim(env, out, leases, capacity, cluster);
    }
}

/// Gives up the lease of a node that the provider did not create. After a fault, the lease lasts until a
/// listing has shown that no part of the node is left.
pub fn on_refused(
    env: &Env,
    out: &mut Outbox,
    leases: &mut Leases,
    capacity: &mut Capacity,
    cluster: ClusterId,
    node: &NodeName,
    why: Refusal,
) {
    if !leases[cluster].contains(node) {
        return;
    }
    let took = leases[cluster].on_request_failed(env.now, node);
    release(env, out, leases, capacity, cluster, node);
    if why != Refusal::Fault {
        end(env, out, leases, capacity, cluster, node);
    }
    leases[cluster].on_refusal(env.now, why, took);
}

/// Counts a reclaim, and reconciles the cluster's jobs, whose checkpoint interval depends on the rate of
/// reclaims.
pub fn count_reclaim(
    env: &Env,
    out: &mut Outbox,
    leases: &mut Leases,
    capacity: &Capacity,
    cluster: ClusterId,
) {
    leases[cluster].count_reclaim(env.now);
    out.enqueue_all(capacity.table(cluster).jobs());
}

/// Reacts to a change in a cluster's price or supply.
pub fn on_market_changed(env: &Env, out: &mut Outbox, leases: &mut ClusterLeases, queue: &Queue) {
    leases.review_by(env.now);
    out.enqueue_all(queue.unsupplied());
}

/// Gives every cluster the region's local hour, which its tariff and its rate of reclaims depend on.
pub fn set_local_hour(env: &Env, out: &mut Outbox, leases: &mut Leases, capacity: &Capacity) {
    let hour = env.spec().hour_at(env.clock.calendar(env.now));
    for cluster in env.clusters() {
        if leases[cluster].set_hour(env.now, out, hour) {
            out.enqueue_all(capacity.table(cluster).jobs());
        }
    }
}
