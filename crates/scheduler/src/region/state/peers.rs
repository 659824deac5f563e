//! The links to the other regions. Each region publishes a table of rows to each peer, and mirrors the
//! peer's.

use std::collections::{BTreeMap, VecDeque};

use sunward_domain::{Duration, Job, JobId, RegionName};
use sunward_protocol::agent::{Address, Frame, Message, PeerEntry, PeerKey, Reply, Usage};

use crate::link::{Change, Link};
use crate::region::env::Env;
use crate::region::outbox::Outbox;

type PeerLink = Link<PeerEntry, PeerEntry>;

/// How long before the newest one a reported job may have ended and still be remembered, and how many are at most.
const REPORTED_FOR: Duration = Duration::minutes(1);
const MAX_REPORTED: usize = 1000;

pub struct Peers {
    links: BTreeMap<RegionName, PeerLink>,
    /// The last finished jobs of each home that it has acknowledged, oldest first. If the home is restored, its
    /// second copy may lack their results, or their very handoff.
    reported: BTreeMap<RegionName, VecDeque<Job>>,
}

impl Peers {
    pub fn new(env: &Env, session: u64) -> Self {
        let others = env.topology.regions.iter().filter(|other| other.name != env.name);
        Self {
            links: others.map(|other| (other.name.clone(), Link::new(session))).collect(),
            reported: BTreeMap::new(),
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &RegionName> {
        self.links.keys()
    }

    pub fn links(&self) -> impl Iterator<Item = (&RegionName, &PeerLink)> {
        self.links.iter()
    }

    pub fn links_mut(&mut self) -> impl Iterator<Item = (&RegionName, &mut PeerLink)> {
        self.links.iter_mut()
    }

    /// # Panics
    /// If `peer` is not another region of the fleet.
    pub fn link(&self, peer: &RegionName) -> &PeerLink {
        &self.links[peer]
    }

    /// The row that `peer` has published under `key`.
    pub fn row(&self, peer: &RegionName, key: &PeerKey) -> Option<&PeerEntry> {
        self.links.get(peer)?.mirrored(key)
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
        self.links.values().flat_map(|link| match link.mirrored(&PeerKey::Usage) {
            Some(PeerEntry::Usage(rows)) => &rows[..],
            _ => &[],
        })
    }

    /// Publishes a row to `peer`. It does nothing if that is not another region of the fleet.
    pub fn publish(&mut self, peer: &RegionName, row: PeerEntry) {
        if let Some(link) = self.links.get_mut(peer) {
            link.set(row);
        }
    }

    pub fn withdraw(&mut self, peer: &RegionName, key: PeerKey) {
        if let Some(link) = self.links.get_mut(peer) {
            link.remove(key);
        }
    }

    pub fn remember_reported(&mut self, job: Job) {
        let reported = self.reported.entry(job.id.home.clone()).or_default();
        let is_old = |oldest: &Job| oldest.progress.changed_at + REPORTED_FOR < job.progress.changed_at;
        while reported.len() >= MAX_REPORTED || reported.front().is_some_and(is_old) {
            reported.pop_front();
        }
        reported.push_back(job);
    }

    /// Publishes the remembered jobs of a home that is recovering, or withdraws them once it is not.
    pub fn resend_reported(&mut self, home: &RegionName, is_recovering: bool) {
        let Some((link, jobs)) = self.links.get_mut(home).zip(self.reported.get(home)) else { return };
        for job in jobs {
            if is_recovering {
                link.set(PeerEntry::JobResync(job.clone().into()));
            } else {
                link.remove(PeerKey::JobResync(job.id.clone()));
            }
        }
    }

    pub fn publish_to_all(&mut self, row: &PeerEntry) {
        self.links.values_mut().for_each(|link| link.set(row.clone()));
    }

    /// Applies a frame from `peer`, and returns the rows that it changed. `None` if the sender is not a peer.
    pub fn receive(
        &mut self,
        env: &Env,
        peer: &RegionName,
        frame: Frame<PeerEntry>,
    ) -> Option<Vec<Change<PeerEntry>>> {
        Some(self.links.get_mut(peer)?.receive(env.now, frame))
    }

    pub fn flush(&mut self, env: &Env, out: &mut Outbox) {
        for (peer, link) in &mut self.links {
            if let Some(frame) = link.flush(env.now) {
                out.send(Address::Region(peer.clone()), Message::Peer(frame));
            }
            out.wake_by(link.wake_at());
        }
    }
}
