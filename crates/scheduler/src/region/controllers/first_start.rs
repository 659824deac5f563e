//! A region that starts empty, and hears of no earlier region of its name, takes itself for new. It may be wrong:
//! its machine may replace another, and its nodes and peers may not have reached it yet.
//!
//! So it looks for signs of an earlier region until it first starts an attempt, leases a node or offers a job. If
//! it finds one, it restarts as a restored region. Until then its own jobs have only waited, so they can be
//! given new ids.

use sunward_protocol::agent::{ClusterOrder, Frame, OrderKey, PeerEntry};

use crate::region::env::Env;
use crate::region::interface::{FirstStart, Task};
use crate::region::outbox::Outbox;
use crate::region::state::{Attempts, Capacity, Jobs};

pub fn begin_search(env: &Env, out: &Outbox, capacity: &mut Capacity) {
    if out.counters().first_start == FirstStart::Assumed {
        let first_session = out.counters().first_session;
        env.clusters().for_each(|id| capacity.order(id, ClusterOrder::FindEarlierRegion { first_session }));
    }
}

pub fn end_search_if_active(
    env: &Env,
    out: &mut Outbox,
    capacity: &mut Capacity,
    jobs: &Jobs,
    attempts: &Attempts,
) {
    let has_acted = || {
        out.counters().last_lease > 0 || attempts.ids().next().is_some() || jobs.offered().next().is_some()
    };
    if out.counters().first_start == FirstStart::Assumed && has_acted() {
        out.set_first_start(FirstStart::Settled);
        env.clusters().for_each(|cluster| capacity.withdraw(cluster, OrderKey::FindEarlierRegion));
    }
}

pub fn on_sign(out: &mut Outbox) {
    if out.counters().first_start == FirstStart::Assumed {
        out.set_first_start(FirstStart::Mistaken);
        out.start(Task::Restart);
    }
}

/// Looks for a sign in a peer's frame, and returns whether the frame may be handled. A peer forgets a job's result
/// once that is acknowledged, so a mistaken region must not answer.
pub fn admits_peer_frame(out: &mut Outbox, frame: &Frame<PeerEntry>) -> bool {
    let holds_job_of_this_home = || frame.put.iter().any(|row| matches!(row, PeerEntry::Status { .. }));
    if frame.is_for_session_outside(out.counters().first_session..=out.session()) || holds_job_of_this_home()
    {
        on_sign(out);
    }
    out.counters().first_start != FirstStart::Mistaken
}
