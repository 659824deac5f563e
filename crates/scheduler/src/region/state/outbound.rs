//! The moves that jobs held here have begun, to another cluster or another region.
//!
//! A move is in memory only, until the offer is stored. So any failure before then, a restart included,
//! leaves the job where it was.

use std::collections::BTreeMap;

use sunward_domain::{Duration, FileSet, Job, JobId, RegionName, Timestamp};
use sunward_protocol::agent::Prepare;

use crate::region::env::{ClusterId, Env};
use crate::region::outbox::Outbox;

/// The pause after a failed move, as a fraction of `timing.handoff_timeout`.
const BACKOFF_FRACTION: f64 = 0.5;
/// The longest timeout that a slow save can earn. The target keeps capacity free for all that time.
const LONGEST_TIMEOUT: Duration = Duration::hours(1);

pub enum Route {
    /// A move to a cluster of this region.
    Local(ClusterId),
    /// A handoff to another region, with what that region is asked to prepare.
    Handoff(Box<Prepare>),
}

pub struct Move {
    to: RegionName,
    route: Route,
    expires_at: Timestamp,
    /// The bytes that the target last reported as copied.
    bytes_copied: u64,
}

impl Move {
    pub fn to(&self) -> &RegionName {
        &self.to
    }

    pub fn route(&self) -> &Route {
        &self.route
    }

    pub fn expires_at(&self) -> Timestamp {
        self.expires_at
    }

    pub fn bytes_copied(&self) -> u64 {
        self.bytes_copied
    }

    /// Names the checkpoint that the target must copy, once the job has stopped, and adds the time for that
    /// copy.
    pub fn set_checkpoint(&mut self, env: &Env, checkpoint: Option<FileSet>) {
        let Route::Handoff(prepare) = &mut self.route else { return };
        if prepare.checkpoint != checkpoint {
            let copy = env.topology.transfer(&env.name, &self.to, checkpoint.map_or(0, |files| files.bytes));
            prepare.checkpoint = checkpoint;
            prepare.timeout =
                (self.expires_at - env.now).max(env.policy.timing.handoff_timeout) + copy.time * 2.0;
            self.expires_at = env.now + prepare.timeout;
        }
    }

    /// Extends the timeout by half whenever half of it has passed, and returns when to call this again.
    /// Returns `None` for a move within the region, and once the timeout has reached [`LONGEST_TIMEOUT`].
    /// Call it for a job that is stopping: its upload may outlast any grace period, and giving up would not
    /// undo the stop.
    pub fn extend_while_saving(&mut self, now: Timestamp) -> Option<Timestamp> {
        let Route::Handoff(prepare) = &mut self.route else { return None };
        if prepare.timeout >= LONGEST_TIMEOUT {
            return None;
        }
        if now + prepare.timeout * 0.5 >= self.expires_at {
            prepare.timeout = prepare.timeout * 1.5;
            self.expires_at = now + prepare.timeout;
        }
        Some(self.expires_at - prepare.timeout * 0.5)
    }

    /// Records the target's progress. With `may_extend`, any progress restarts the timeout.
    pub fn on_copy_progress(&mut self, now: Timestamp, bytes: u64, may_extend: bool) {
        let has_progressed = std::mem::replace(&mut self.bytes_copied, bytes) != bytes;
        if let Route::Handoff(prepare) = &self.route
            && has_progressed
            && may_extend
        {
            self.expires_at = now + prepare.timeout;
        }
    }
}

/// The back-off of a job whose moves have failed.
#[derive(Clone, Copy, Default)]
pub struct Backoff {
    /// The number of moves in a row that have failed.
    pub failures: usize,
    pub retry_at: Timestamp,
}

#[derive(Default)]
pub struct Outbound {
    moves: BTreeMap<JobId, Move>,
    backoffs: BTreeMap<JobId, Backoff>,
}

impl Outbound {
    pub fn get(&self, id: &JobId) -> Option<&Move> {
        self.moves.get(id)
    }

    pub fn get_mut(&mut self, id: &JobId) -> Option<&mut Move> {
        self.moves.get_mut(id)
    }

    pub fn is_moving(&self, id: &JobId) -> bool {
        self.moves.contains_key(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&JobId, &Move)> {
        self.moves.iter()
    }

    /// Begins a move within this region. It lets a running job look for a claim in `cluster`, and keep it.
    pub fn begin_local(&mut self, env: &Env, out: &mut Outbox, job: &Job, cluster: ClusterId) {
        let expires_at = env.now + env.policy.timing.handoff_timeout + job.terms.grace;
        let route = Route::Local(cluster);
        self.moves.insert(job.id.clone(), Move { to: env.name.clone(), route, expires_at, bytes_copied: 0 });
        out.enqueue(&job.id);
    }

    pub fn begin_handoff(&mut self, env: &Env, out: &mut Outbox, to: RegionName, prepare: Prepare) {
        let id = prepare.job.clone();
        let expires_at = env.now + prepare.timeout;
        out.enqueue(&id);
        self.moves
            .insert(id, Move { to, route: Route::Handoff(prepare.into()), expires_at, bytes_copied: 0 });
    }

    /// Removes the job's move, and returns the region that it was going to, or `None` if the job was not
    /// moving.
    pub fn remove(&mut self, id: &JobId) -> Option<RegionName> {
        self.moves.remove(id).map(|removed| removed.to)
    }

    /// Forgets the move and the back-off of a job that has started or has been offered.
    pub fn complete(&mut self, id: &JobId) {
        self.moves.remove(id);
        self.clear_backoff(id);
    }

    pub fn backoff(&self, id: &JobId) -> Backoff {
        self.backoffs.get(id).copied().unwrap_or_default()
    }

    pub fn back_off(&mut self, env: &Env, id: &JobId) {
        let retry_at = env.now + env.policy.timing.handoff_timeout * BACKOFF_FRACTION;
        self.backoffs.insert(id.clone(), Backoff { failures: self.backoff(id).failures + 1, retry_at });
    }

    pub fn clear_backoff(&mut self, id: &JobId) {
        self.backoffs.remove(id);
    }
}
