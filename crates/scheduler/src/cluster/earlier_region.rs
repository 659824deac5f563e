//! The search for signs of an earlier region of the same name, which a region orders while it believes that it is
//! new. Such a region has started no attempt and leased no node, so any rank and any rented node is a sign.

use std::ops::RangeInclusive;

use sunward_domain::NodeName;
use sunward_protocol::agent::{Frame, NodeFact};

pub(super) struct EarlierRegionSearch {
    /// The sessions that this region has had. An earlier one's may be higher, since a restore skips ahead.
    sessions: RangeInclusive<u64>,
    has_found: bool,
}

impl EarlierRegionSearch {
    pub fn new(sessions: RangeInclusive<u64>) -> Self {
        Self { sessions, has_found: false }
    }

    pub fn has_found(&self) -> bool {
        self.has_found
    }

    pub fn on_node_frame(&mut self, frame: &Frame<NodeFact>) {
        self.has_found |= frame.is_for_session_outside(self.sessions.clone())
            || frame.put.iter().any(|fact| matches!(fact, NodeFact::Rank(_)));
    }

    pub fn on_listing(&mut self, nodes: &[NodeName]) {
        self.has_found |= !nodes.is_empty();
    }
}
