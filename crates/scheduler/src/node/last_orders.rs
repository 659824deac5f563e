//! The node's memory of its latest orders.
//!
//! A region that is restored lacks its last changes. A short job may have started and ended within them, and
//! only its node can tell the region not to run it again.

use std::collections::VecDeque;

use sunward_domain::{AttemptId, Duration, Timestamp};
use sunward_protocol::agent::NodeFact;

/// How long an attempt is remembered. A region does not rely on the node for a longer gap.
const MEMORY: Duration = Duration::minutes(1);
/// The most attempts that are remembered, which keeps the report within one message.
const MAX_ATTEMPTS: usize = 2000;

#[derive(Default)]
pub(super) struct LastOrders {
    /// Each attempt with the time at which its order arrived, oldest first.
    attempts: VecDeque<(Timestamp, AttemptId)>,
    /// When a cluster that gives orders was last heard. `None` if none has been since this agent started.
    heard_at: Option<Timestamp>,
}

impl LastOrders {
    pub fn add(&mut self, now: Timestamp, attempt: AttemptId) {
        while self.attempts.len() >= MAX_ATTEMPTS
            || self.attempts.front().is_some_and(|(at, _)| *at + MEMORY < now)
        {
            self.attempts.pop_front();
        }
        self.attempts.push_back((now, attempt));
    }

    pub fn on_contact(&mut self, now: Timestamp) {
        self.heard_at = Some(now);
    }

    pub fn report(&self, now: Timestamp) -> Option<NodeFact> {
        let attempts = self.attempts.iter().map(|(_, attempt)| attempt.clone()).collect();
        Some(NodeFact::LastOrders { attempts, silent_for: now - self.heard_at? })
    }
}
