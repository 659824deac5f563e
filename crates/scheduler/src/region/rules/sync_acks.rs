//! Who has yet to answer this region's ownership sync, or the inventory after its restore.

use sunward_domain::RegionName;
use sunward_protocol::agent::{FactKey, PeerEntry, PeerKey};

use crate::region::env::{ClusterId, Env};
use crate::region::state::{Capacity, Ownership, Peers};

/// A peer's acknowledgement of this region's latest ownership sync.
pub struct Ack {
    /// Whether the peer has also sent every job of which one of the two regions is the home and the other the
    /// holder. A restored region needs those jobs.
    has_sent_jobs: bool,
}

pub fn of_peer(ownership: &Ownership, peers: &Peers, peer: &RegionName) -> Option<Ack> {
    let link = Some(peers.link(peer)).filter(|link| link.is_whole())?;
    match link.mirrored(&PeerKey::SyncAck)? {
        PeerEntry::SyncAck { number, has_sent_jobs, .. } if *number == ownership.own().number => {
            Some(Ack { has_sent_jobs: *has_sent_jobs })
        }
        _ => None,
    }
}

/// The names of the regions and clusters that must still answer before the sync can close, or the recovery
/// end.
pub fn awaited(env: &Env, ownership: &Ownership, peers: &Peers, capacity: &Capacity) -> Vec<String> {
    let sync = ownership.own();
    let is_awaited = |peer: &&RegionName| match of_peer(ownership, peers, peer) {
        _ if ownership.is_lost(peer) => false,
        None => sync.is_open || sync.is_recovering,
        Some(ack) => sync.is_recovering && !ack.has_sent_jobs,
    };
    let clusters = env.clusters().filter(|cluster| sync.is_recovering && !has_inventory(capacity, *cluster));
    let regions = peers.names().filter(is_awaited).map(ToString::to_string);
    regions.chain(clusters.map(|cluster| env.cluster(cluster).name.to_string())).collect()
}

/// Whether the cluster has listed all that runs and is leased in it.
pub fn has_inventory(capacity: &Capacity, cluster: ClusterId) -> bool {
    let link = capacity.link(cluster);
    link.is_whole() && link.mirrored(&FactKey::InventoryDone).is_some()
}
