//! The holder's side of a move.
//!
//! A handoff has four steps. The holder asks the target to prepare. When the target has capacity, the holder
//! stops the job. When the target has verified the checkpoint, the holder offers it the job. The target's
//! stored answer ends it.

use sunward_domain::reason::{Note, Stop, WhyMove};
use sunward_domain::{Attempt, JobId, RegionName, SchedulingRequest, Urgency};
use sunward_protocol::agent::{PeerEntry, PeerKey, Preparation, Reply};

use crate::region::env::{ClusterId, Env};
use crate::region::outbox::Outbox;
use crate::region::rules::relocation::Destination;
use crate::region::rules::{deadlines, relocation};
use crate::region::state::{Estimates, Jobs, Outbound, Ownership, Peers, Route};

pub struct OutboundController<'a> {
    pub env: &'a Env,
    pub estimates: &'a Estimates,
    pub ownership: &'a Ownership,
    pub out: &'a mut Outbox,
    pub jobs: &'a mut Jobs,
    pub outbound: &'a mut Outbound,
    pub peers: &'a mut Peers,
}

/// What is left for the region to do for a job's move.
pub enum MoveStep {
    Nothing,
    /// The job has no move. If it cannot run here, it needs one.
    NoMove,
    /// The job is moving to this cluster of the region, and needs a claim there.
    NeedsClaim(ClusterId),
}

impl OutboundController<'_> {
    pub fn begin_local(&mut self, id: &JobId, cluster: ClusterId, why: WhyMove) {
        let to = self.env.cluster(cluster).name.to_string();
        self.jobs.note(self.env, self.out, id, Note::MoveBegun { to, why });
        self.outbound.begin_local(self.env, self.out, &self.jobs[id], cluster);
    }

    pub fn begin_handoff(&mut self, id: &JobId, request: SchedulingRequest, to: Destination) {
        let prepare = relocation::prepare(self.env, &self.jobs[id], request, &to, self.out.next_ticket());
        let Destination { region, cluster, why } = to;
        let place = cluster.map_or_else(|| region.to_string(), |cluster| format!("{cluster} in {region}"));
        self.jobs.note(self.env, self.out, id, Note::MoveBegun { to: place, why });
        self.outbound.begin_handoff(self.env, self.out, region, prepare);
    }

    /// Notes in a job's history, once, that it waits for a region that has been declared lost.
    pub fn await_lost(&mut self, id: &JobId, to: RegionName) {
        let message = format!(
            "{to} has been declared lost, and no other region can run the job; it waits until {to} returns"
        );
        let note = Note::MoveAbandoned { to, message };
        if self.jobs[id].progress.notes.last().is_none_or(|(_, last)| *last != note) {
            self.jobs.note(self.env, self.out, id, note);
        }
    }

    /// Advances the move of a job that this region holds.
    pub fn reconcile(&mut self, id: &JobId) -> MoveStep {
        let progress = &self.jobs[id].progress;
        if progress.cancelled || progress.ending.is_some() {
            self.cancel(id);
            return MoveStep::Nothing;
        }
        let Some(moving) = self.outbound.get(id) else { return MoveStep::NoMove };
        if self.out.is_due_else_wait(self.env, id, moving.expires_at()) {
            self.abandon(id, "the target was not ready in time".into());
        } else if let Route::Local(cluster) = moving.route() {
            return MoveStep::NeedsClaim(*cluster);
        } else if relocation::is_lost_to(self.ownership, id, moving.to()) {
            self.abandon(id, format!("{} has been declared lost", moving.to()));
        } else if let Some(why) = self.ownership.why_no_handoff(id, moving.to()) {
            self.abandon(id, why);
        } else if let Some((to, preparation)) = self.publish_prepare(id) {
            self.on_preparation(id, to, preparation);
        }
        MoveStep::Nothing
    }

    /// Updates the `Prepare` request that is published to the target, extending its timeout while the job
    /// saves. Returns the target and its reply, or `None` if it has not replied to this move.
    fn publish_prepare(&mut self, id: &JobId) -> Option<(RegionName, Preparation)> {
        let moving = self.outbound.get_mut(id)?;
        let progress = &self.jobs[id].progress;
        match progress.live() {
            None => moving.set_checkpoint(self.env, progress.checkpoint.map(|checkpoint| checkpoint.files)),
            Some(Attempt { stop: Some(_), .. }) => {
                self.out.enqueue_at(id, moving.extend_while_saving(self.env.now))
            }
            Some(_) => {}
        }
        let Route::Handoff(prepare) = moving.route() else { return None };
        self.peers.publish(moving.to(), PeerEntry::Prepare(prepare.clone()));
        match self.peers.reply(moving.to(), id)? {
            Reply::Preparation { ticket, state } if *ticket == prepare.ticket => {
                Some((moving.to().clone(), state.clone()))
            }
            _ => None,
        }
    }

    fn on_preparation(&mut self, id: &JobId, to: RegionName, preparation: Preparation) {
        let job = &self.jobs[id];
        let checkpoint = job.progress.checkpoint.map(|checkpoint| checkpoint.files);
        match preparation {
            Preparation::Refused { message, is_sold_out } => {
                self.abandon(id, Note::shorten(&message));
                if is_sold_out {
                    self.outbound.clear_backoff(id);
                }
            }
            Preparation::Ready { .. } if job.progress.live().is_some() => {
                self.jobs.stop_attempt(self.env, self.out, id, Stop::Moving { to: to.to_string() });
            }
            Preparation::Ready { checkpoint: verified } if verified == checkpoint => {
                self.outbound.complete(id);
                self.jobs.offer(self.env, id, to, self.ownership.of(&id.home).number);
            }
            Preparation::Ready { .. } => {}
            Preparation::Copying { bytes } => {
                // A copy does not time out while it makes progress, unless the job's deadline can wait no
                // longer.
                let can_wait =
                    deadlines::urgency_for_planner(self.env, self.estimates, job) < Some(Urgency::Critical);
                self.outbound.get_mut(id).expect("it is moving").on_copy_progress(
                    self.env.now,
                    bytes,
                    can_wait,
                );
            }
        }
    }

    /// Reads the target's answer to an offer. An offer has no timeout: only that answer says who holds the
    /// job.
    pub fn read_answer(&mut self, id: &JobId) {
        let progress = &self.jobs[id].progress;
        let to = progress.holder.clone();
        let accepted = match self.peers.reply(&to, id) {
            Some(Reply::Answer { epoch, accepted }) if *epoch == progress.epoch => *accepted,
            _ => return,
        };
        if accepted {
            self.jobs.offer_accepted(id);
        } else {
            self.jobs.offer_declined(id);
            self.back_off(id, to, "the target declined the job".into());
        }
    }

    /// Ends a move that has failed, and delays the next.
    pub fn abandon(&mut self, id: &JobId, message: String) {
        if let Some(to) = self.cancel(id) {
            self.back_off(id, to, message);
        }
    }

    fn back_off(&mut self, id: &JobId, to: RegionName, message: String) {
        self.outbound.back_off(self.env, id);
        self.jobs.note(self.env, self.out, id, Note::MoveAbandoned { to, message });
        self.out.enqueue(id);
    }

    /// Ends a move that is no longer wanted. Returns the region that it was going to, or `None` if the job
    /// was not moving.
    pub fn cancel(&mut self, id: &JobId) -> Option<RegionName> {
        self.outbound.remove(id).inspect(|to| self.peers.withdraw(to, PeerKey::Handoff(id.clone())))
    }
}
