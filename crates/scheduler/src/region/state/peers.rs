//! The links to the other regions. Each region publishes a table of rows to each peer, and mirrors the
//! peer's.

use std::collections::BTreeMap;

use sunward_domain::{JobId, RegionName};
use sunward_protocol::agent::{Address, Frame, Message, PeerEntry, PeerKey, Reply, Usage};

use crate::link::{Change, Link};
use crate::region::env::Env;
use crate::region::outbox::Outbox;

type PeerLink = Link<PeerEntry, PeerEntry>;

pub struct Peers(BTreeMap<RegionName, PeerLink>);

impl Peers {
    pub fn new(env: &Env, session: u64) -> Self {
        let others = env.topology.regions.iter().filter(|other| other.name != env.name);
        Self(others.map(|other| (other.name.clone(), Link::new(session))).collect())
    }

    pub fn names(&self) -> impl Iterator<Item = &RegionName> {
        self.0.keys()
    }

    pub fn links(&self) -> impl Iterator<Item = (&RegionName, &PeerLink)> {
        self.0.iter()
    }

    pub fn links_mut(&mut self) -> impl Iterator<Item = (&RegionName, &mut PeerLink)> {
        self.0.iter_mut()
    }

    /// # Panics
    /// If `peer` is not another region of the fleet.
    pub fn link(&self, peer: &RegionName) -> &PeerLink {
        &self.0[peer]
    }

    /// The row that `peer` has published under `key`.
    pub fn row(&self, peer: &RegionName, key: &PeerKey) -> Option<&PeerEntry> {
        self.0.get(peer)?.mirrored(key)
    }

    /// The peer's reply to this region's handoff of a job.
    pub fn reply(&self, peer: &RegionName, id: &JobId) -> Option<&Reply> {
        match self.row(peer, &PeerKey::Reply(id.clone()))? {
            PeerEntry::Reply { reply, .. } => Some(reply),
            _ => None,
        }
    }

    /// Whether the job's home is another region, and has asked for the job to be cancelled.
    pub fn home_cancels(&self, id: &JobId) -> bool {
        self.row(&id.home, &PeerKey::Cancel(id.clone())).is_some()
    }

    /// What each account uses in the other regions. A region that is cut off counts with its last report.
    pub fn usage(&self) -> impl Iterator<Item = &Usage> {
        self.0.values().flat_map(|link| match link.mirrored(&PeerKey::Usage) {
            Some(PeerEntry::Usage(rows)) => &rows[..],
            _ => &[],
        })
    }

    /// Publishes a row to `peer`. It does nothing if that is not another region of the fleet.
    pub fn publish(&mut self, peer: &RegionName, row: PeerEntry) {
        if let Some(link) = self.0.get_mut(peer) {
            link.set(row);
        }
    }

    pub fn withdraw(&mut self, peer: &RegionName, key: PeerKey) {
        if let Some(link) = self.0.get_mut(peer) {
            link.remove(key);
        }
    }

    pub fn publish_to_all(&mut self, row: &PeerEntry) {
        self.0.values_mut().for_each(|link| link.set(row.clone()));
    }

    /// Applies a frame from `peer`, and returns the rows that it changed. `None` if the sender is not a peer.
    pub fn receive(
        &mut self,
        env: &Env,
        peer: &RegionName,
        frame: Frame<PeerEntry>,
    ) -> Option<Vec<Change<PeerEntry>>> {
        Some(self.0.get_mut(peer)?.receive(env.now, frame))
    }

    pub fn flush(&mut self, env: &Env, out: &mut Outbox) {
        for (peer, link) in &mut self.0 {
            if let Some(frame) = link.flush(env.now) {
                out.send(Address::Region(peer.clone()), Message::Peer(frame));
            }
            out.wake_by(link.wake_at());
        }
    }
}
