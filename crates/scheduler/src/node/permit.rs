//! The renewal of an exclusive job's permit. A permit is the region's time-limited permission for a rank to
//! run.

use std::collections::VecDeque;

use sunward_domain::{Duration, Timestamp};
use sunward_protocol::agent::Permits;

/// The number of renewals that are requested within the length of one permit, so that a few can be lost
/// without harm.
const REQUESTS_PER_PERMIT: f64 = 6.0;

pub(super) struct Permit {
    /// The number of the latest request.
    latest_request: u64,
    /// The requests whose grant would not have expired yet, oldest first.
    requests: VecDeque<Request>,
    /// When the permit expires. `None` until a request has been granted.
    expires_at: Option<Timestamp>,
}

struct Request {
    number: u64,
    made_at: Timestamp,
}

impl Permit {
    /// Creates a permit that has not been requested yet. Request numbers start at 1000 times the session,
    /// which is a time in milliseconds, so a grant to an earlier run of the node agent never matches one of
    /// them.
    pub fn new(session: u64) -> Self {
        Self { latest_request: session * 1000, requests: VecDeque::new(), expires_at: None }
    }

    pub fn latest_request(&self) -> u64 {
        self.latest_request
    }

    pub fn is_valid_at(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|expiry| now < expiry)
    }

    /// Makes a new request if one is due, and returns the new expiry time if a grant has extended the permit,
    /// and otherwise `None`. A grant is valid for `permits.length` from the moment of its request, so a delay
    /// can never lengthen it.
    pub fn renew(&mut self, now: Timestamp, permits: &Permits, rank: u16) -> Option<Timestamp> {
        if self.next_request_at(permits.length).is_none_or(|time| time <= now) {
            self.latest_request += 1;
            self.requests.retain(|request| request.made_at + permits.length > now);
            self.requests.push_back(Request { number: self.latest_request, made_at: now });
        }
        let granted = *permits.granted.get(usize::from(rank))?;
        let expiry = self.requests.iter().find(|request| request.number == granted)?.made_at + permits.length;
        if self.expires_at.is_some_and(|current| current >= expiry) {
            return None;
        }
        self.expires_at = Some(expiry);
        Some(expiry)
    }

    /// When the next request is due. `None` before the first request.
    pub fn next_request_at(&self, length: Duration) -> Option<Timestamp> {
        self.requests.back().map(|request| request.made_at + length * (1.0 / REQUESTS_PER_PERMIT))
    }
}
