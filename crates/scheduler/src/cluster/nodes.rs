//! The cluster's link to each of its nodes, and the detection of nodes that have stopped responding.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::policy::Timing;
use sunward_domain::{AttemptId, Duration, NodeName, Timestamp};
use sunward_protocol::agent::{Frame, Hardware, NodeFact, NodeKey, RankOrder, RankStatus};

use crate::link::Link;

/// The most overdue nodes that never count as a mass outage, however small the cluster is.
const MAX_ISOLATED_FAILURES: usize = 3;
/// The interval at which nodes are declared silent during a mass outage, as a fraction of the node timeout.
const MASS_OUTAGE_INTERVAL: f64 = 0.25;
/// The multiple of the configured boot time that a new node is given before its timeout starts. Boot times
/// vary, and a node that is abandoned too early is paid for but never used.
const BOOT_ALLOWANCE: f64 = 2.0;

pub(super) struct NodeRegistry {
    session: u64,
    timing: Timing,
    nodes: BTreeMap<NodeName, TrackedNode>,
    /// The nodes whose links may have something to send, or are waiting for an acknowledgement.
    active_links: BTreeSet<NodeName>,
    /// The time since a node was last declared silent.
    since_last_timeout: Duration,
}

struct TrackedNode {
    link: Link<RankOrder, NodeFact>,
    /// The time since the node's last message. It is negative while the node is allowed to be booting.
    silence: Duration,
    liveness: Liveness,
}

#[derive(PartialEq)]
enum Liveness {
    /// The node has not reported its hardware yet.
    Expected,
    Ready(Hardware),
    /// The node has timed out.
    Silent,
}

/// What one frame from a node has changed.
pub(super) struct NodeUpdate {
    /// The facts that are new or have changed.
    pub facts: Vec<NodeFact>,
    /// The node's hardware, if the node is new, has returned after a timeout, or reports different hardware.
    pub became_ready: Option<Hardware>,
}

/// The nodes that are sent no orders, and so keep running what they have.
#[derive(Clone, Copy)]
pub(super) enum Withhold {
    FromNone,
    /// Those whose facts have yet to arrive.
    UntilReported,
    FromAll,
}

impl NodeRegistry {
    pub fn new(session: u64, timing: &Timing) -> Self {
        Self {
            session,
            timing: timing.clone(),
            nodes: BTreeMap::new(),
            active_links: BTreeSet::new(),
            since_last_timeout: Duration::ZERO,
        }
    }

    pub fn set_timing(&mut self, timing: &Timing) {
        self.timing = timing.clone();
    }

    pub fn timeout(&self) -> Duration {
        self.timing.node_timeout
    }

    fn get_or_add(&mut self, node: &NodeName) -> &mut TrackedNode {
        self.nodes.entry(node.clone()).or_insert_with(|| TrackedNode {
            link: Link::new(self.session),
            silence: Duration::ZERO,
            liveness: Liveness::Expected,
        })
    }

    /// Starts to track a rented node, and allows it time to boot. A node that is tracked already is not
    /// affected.
    pub fn expect_boot(&mut self, node: &NodeName, boot: Duration) {
        if !self.nodes.contains_key(node) {
            self.get_or_add(node).silence = Duration::ZERO - boot * BOOT_ALLOWANCE;
        }
    }

    /// Whether the node has reported its hardware, or has timed out.
    pub fn has_reported(&self, node: &NodeName) -> bool {
        self.nodes.get(node).is_some_and(|tracked| tracked.liveness != Liveness::Expected)
    }

    pub fn forget(&mut self, node: &NodeName) {
        self.nodes.remove(node);
        self.active_links.remove(node);
    }

    pub fn set_order(&mut self, node: &NodeName, order: RankOrder) {
        self.get_or_add(node).link.set(order);
        self.active_links.insert(node.clone());
    }

    pub fn withdraw_order(&mut self, node: &NodeName, attempt: AttemptId) {
        if let Some(tracked) = self.nodes.get_mut(node) {
            tracked.link.remove(attempt);
            self.active_links.insert(node.clone());
        }
    }

    pub fn receive(&mut self, now: Timestamp, node: &NodeName, frame: Frame<NodeFact>) -> NodeUpdate {
        self.active_links.insert(node.clone());
        let tracked = self.get_or_add(node);
        // Any frame shows that the node and its jobs are alive, even one for the cluster's previous session.
        tracked.silence = Duration::ZERO;
        let facts = tracked.link.receive(now, frame).into_iter().filter_map(|change| change.new).collect();
        let Some(NodeFact::Hardware(hardware)) = tracked.link.mirrored(&NodeKey::Hardware) else {
            return NodeUpdate { facts, became_ready: None };
        };
        if matches!(&tracked.liveness, Liveness::Ready(known) if known == hardware) {
            return NodeUpdate { facts, became_ready: None };
        }
        tracked.liveness = Liveness::Ready(hardware.clone());
        NodeUpdate { facts, became_ready: Some(hardware.clone()) }
    }

    /// Adds one heartbeat to every node's silence, and returns the nodes that are declared silent as a
    /// result.
    ///
    /// If more than a third of the nodes are overdue together, a switch has probably failed and their jobs
    /// are still running. In such a mass outage, nodes are declared silent one at a time.
    pub fn advance_timeouts(&mut self) -> Vec<NodeName> {
        let mut overdue = Vec::new();
        let mut checked = 0;
        for (node, tracked) in
            self.nodes.iter_mut().filter(|(_, tracked)| tracked.liveness != Liveness::Silent)
        {
            checked += 1;
            tracked.silence += self.timing.heartbeat;
            if tracked.silence > self.timing.node_timeout {
                overdue.push((node, tracked));
            }
        }
        self.since_last_timeout += self.timing.heartbeat;
        let is_mass_outage = overdue.len() > MAX_ISOLATED_FAILURES && overdue.len() * 3 > checked;
        if is_mass_outage {
            let is_next_due = self.since_last_timeout >= self.timing.node_timeout * MASS_OUTAGE_INTERVAL;
            overdue.truncate(if is_next_due { 1 } else { 0 });
        }
        let mut timed_out = Vec::new();
        for (node, tracked) in overdue {
            tracked.liveness = Liveness::Silent;
            self.since_last_timeout = Duration::ZERO;
            timed_out.push(node.clone());
        }
        timed_out
    }

    pub fn rank_status(&self, node: &NodeName, attempt: &AttemptId) -> Option<&RankStatus> {
        match self.nodes.get(node)?.link.mirrored(&NodeKey::Rank(attempt.clone()))? {
            NodeFact::Rank(status) => Some(&**status),
            _ => None,
        }
    }

    pub fn count(&self) -> usize {
        self.nodes.len()
    }

    /// The number of nodes whose facts have all arrived.
    pub fn count_up_to_date(&self) -> usize {
        self.nodes.values().filter(|tracked| tracked.link.is_whole()).count()
    }

    /// The frames to send now.
    pub fn flush(&mut self, now: Timestamp, withhold: Withhold) -> Vec<(NodeName, Frame<RankOrder>)> {
        let mut frames = Vec::new();
        self.active_links.retain(|node| {
            let tracked = self.nodes.get_mut(node).expect("only tracked nodes have active links");
            tracked.link.is_withheld = match withhold {
                Withhold::FromNone => false,
                Withhold::UntilReported => !tracked.link.is_synced(),
                Withhold::FromAll => true,
            };
            if let Some(frame) = tracked.link.flush(now) {
                frames.push((node.clone(), frame));
            }
            // Nothing is resent to a silent node. Its next message makes its link active again.
            tracked.link.wake_at().is_some() && tracked.liveness != Liveness::Silent
        });
        frames
    }

    pub fn wake_at(&self) -> Option<Timestamp> {
        self.active_links.iter().filter_map(|node| self.nodes[node].link.wake_at()).min()
    }
}
