//! What another region's rows mean for this one.

use std::sync::Arc;

use sunward_domain::{JobId, RegionName};
use sunward_protocol::agent::{Frame, PeerEntry, PeerKey};

use super::Region;

impl Region {
    pub(super) fn hear_peer(&mut self, peer: RegionName, frame: Frame<PeerEntry>) {
        let Some(link) = self.peers.get_mut(&peer) else { return };
        let changes = link.receive(self.now, frame);
        self.hear_roll(&peer);
        self.drop_receipts(&peer);
        for change in changes {
            match (change.old, change.new) {
                (_, Some(PeerEntry::Prepare(prepare))) => self.welcome(&peer, *prepare),
                (_, Some(PeerEntry::Offer(job))) => self.answer_offer(&peer, *job),
                (_, Some(PeerEntry::Reply { job, .. })) => self.mark(&job),
                (_, Some(PeerEntry::Status { job, terms, progress })) => {
                    self.hear_status(&peer, &job, terms, *progress)
                }
                (_, Some(PeerEntry::Watch { job, team })) if job.home == self.name => {
                    self.add_watcher(&peer, job, team)
                }
                (Some(PeerEntry::Watch { job, team }), None) => self.remove_watcher(&peer, job, team),
                (_, Some(PeerEntry::Ended { job, .. })) => self.wake_dependents(&job),
                (_, Some(PeerEntry::JobResync(job))) => self.hear_reminder(&peer, *job),
                (_, Some(PeerEntry::Usage(_))) => self.queue.note_change(),
                (_, Some(PeerEntry::Spending(sums))) => {
                    self.meter.hear(peer.clone(), Arc::unwrap_or_clone(sums))
                }
                (_, Some(PeerEntry::Cancel { job })) if job.home == peer => self.cancel(&job),
                (Some(PeerEntry::Prepare(prepare)), None) => self.dismiss_guest_of(&peer, &prepare.job),
                _ => {}
            }
        }
        // A home that is recovering may not know the job yet, whatever it acknowledges.
        if self.roll(&peer).is_recovering {
            return;
        }
        let link = &self.peers[&peer];
        let is_reported = |id: &&JobId| id.home == peer && link.is_delivered(&PeerKey::Status((*id).clone()));
        for id in self.reporting.iter().filter(is_reported).cloned().collect::<Vec<_>>() {
            self.forget(&id);
        }
    }
}
