//! An exclusive job's leave to run, as its node asks for it again and again.

use std::collections::VecDeque;

use sunward_domain::{Duration, Timestamp};
use sunward_protocol::agent::Permits;

/// So that a few may be lost.
const REQUESTS_PER_PERMIT: f64 = 6.0;

pub(super) struct Permit {
    /// The number of the latest request.
    pub wanted: u64,
    /// When each request that might still be granted was made, oldest first.
    asked: VecDeque<(u64, Timestamp)>,
    pub until: Option<Timestamp>,
}

impl Permit {
    /// A session is a time in milliseconds, so a grant to an earlier agent is never taken for ours.
    pub fn new(session: u64) -> Self {
        Self { wanted: session * 1000, asked: VecDeque::new(), until: None }
    }

    /// Asks anew when it is time. Returns the new end of the permit, if a request has been granted.
    pub fn renew(&mut self, now: Timestamp, permits: &Permits, rank: u16) -> Option<Timestamp> {
        if self.next_request(permits.length).is_none_or(|time| time <= now) {
            self.wanted += 1;
            self.asked.retain(|(_, time)| *time + permits.length > now);
            self.asked.push_back((self.wanted, now));
        }
        let granted = permits.granted.get(usize::from(rank))?;
        let until = self.asked.iter().find(|(number, _)| number == granted)?.1 + permits.length;
        (self.until < Some(until)).then(|| *self.until.insert(until))
    }

    pub fn next_request(&self, length: Duration) -> Option<Timestamp> {
        self.asked.back().map(|(_, time)| *time + length * (1.0 / REQUESTS_PER_PERMIT))
    }
}
