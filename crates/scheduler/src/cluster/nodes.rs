//! The cluster's link to each of its nodes, and how long each has been silent.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::policy::Timing;
use sunward_domain::{AttemptId, Duration, NodeName, Timestamp};
use sunward_protocol::agent::{Frame, Hardware, NodeFact, NodeKey, RankOrder, RankStatus};

use crate::link::Link;

const FEW_NODES: usize = 3;
/// As a share of the node timeout, while over a third of the nodes are overdue.
const PAUSE_BETWEEN_LOSSES: f64 = 0.25;

pub(super) struct Roster {
    session: u64,
    pub timing: Timing,
    nodes: BTreeMap<NodeName, Watch>,
    /// Nodes whose links have something to send or to have acknowledged.
    busy: BTreeSet<NodeName>,
    since_a_loss: Duration,
}

struct Watch {
    link: Link<RankOrder, NodeFact>,
    /// Negative while the node is booting.
    silence: Duration,
    liveness: Liveness,
}

#[derive(PartialEq)]
enum Liveness {
    Expected,
    Ready(Hardware),
    Silent,
}

pub(super) struct Heard {
    pub facts: Vec<NodeFact>,
    /// Set when the node appears, returns or reports other hardware.
    pub became_ready: Option<Hardware>,
}

impl Roster {
    pub fn new(session: u64, timing: &Timing) -> Self {
        Self {
            session,
            timing: timing.clone(),
            nodes: BTreeMap::new(),
            busy: BTreeSet::new(),
            since_a_loss: Duration::ZERO,
        }
    }

    fn watch(&mut self, node: &NodeName) -> &mut Watch {
        let link = || Link::new(self.session);
        let watch = || Watch { link: link(), silence: Duration::ZERO, liveness: Liveness::Expected };
        self.nodes.entry(node.clone()).or_insert_with(watch)
    }

    pub fn expect(&mut self, node: &NodeName, boot: Duration) {
        if !self.nodes.contains_key(node) {
            // Boot times vary, and a node given up too soon is paid for and never used.
            self.watch(node).silence = Duration::ZERO - boot * 2.0;
        }
    }

    pub fn forget(&mut self, node: &NodeName) {
        self.nodes.remove(node);
        self.busy.remove(node);
    }

    pub fn order(&mut self, node: &NodeName, order: RankOrder) {
        self.watch(node).link.set(order);
        self.busy.insert(node.clone());
    }

    pub fn withdraw(&mut self, node: &NodeName, attempt: AttemptId) {
        if let Some(watch) = self.nodes.get_mut(node) {
            watch.link.remove(attempt);
            self.busy.insert(node.clone());
        }
    }

    pub fn hear(&mut self, now: Timestamp, node: &NodeName, frame: Frame<NodeFact>) -> Heard {
        self.busy.insert(node.clone());
        let watch = self.watch(node);
        // Also if it has not heard us since our restart: it is alive, and so are its jobs.
        watch.silence = Duration::ZERO;
        let facts = watch.link.receive(now, frame).into_iter().filter_map(|change| change.new).collect();
        let Some(NodeFact::Hardware(hardware)) = watch.link.mirrored(&NodeKey::Hardware) else {
            return Heard { facts, became_ready: None };
        };
        let is_news = !matches!(&watch.liveness, Liveness::Ready(known) if known == hardware);
        if is_news {
            watch.liveness = Liveness::Ready(hardware.clone());
        }
        Heard { facts, became_ready: is_news.then(|| hardware.clone()) }
    }

    /// Adds a heartbeat to every node's silence, and returns those that have just timed out.
    pub fn count_silence(&mut self) -> Vec<NodeName> {
        let (mut overdue, mut watched) = (Vec::new(), 0);
        for (node, watch) in self.nodes.iter_mut().filter(|(_, watch)| watch.liveness != Liveness::Silent) {
            watch.silence += self.timing.heartbeat;
            watched += 1;
            overdue.extend((watch.silence > self.timing.node_timeout).then_some((node, watch)));
        }
        self.since_a_loss += self.timing.heartbeat;
        // So many at once is more likely a switch than the machines, whose jobs are then running well.
        if overdue.len() > FEW_NODES && overdue.len() * 3 > watched {
            let is_due = self.since_a_loss >= self.timing.node_timeout * PAUSE_BETWEEN_LOSSES;
            overdue.truncate(is_due.into());
        }
        if !overdue.is_empty() {
            self.since_a_loss = Duration::ZERO;
        }
        overdue.iter_mut().for_each(|(_, watch)| watch.liveness = Liveness::Silent);
        overdue.into_iter().map(|(node, _)| node.clone()).collect()
    }

    pub fn status(&self, node: &NodeName, attempt: &AttemptId) -> Option<&RankStatus> {
        match self.nodes.get(node)?.link.mirrored(&NodeKey::Rank(attempt.clone()))? {
            NodeFact::Rank(status) => Some(&**status),
            _ => None,
        }
    }

    /// How many nodes have said all that they have to say, and how many are watched.
    pub fn count_heard(&self) -> (usize, usize) {
        (self.nodes.values().filter(|watch| watch.link.is_whole()).count(), self.nodes.len())
    }

    /// A node from which the orders are withheld goes on as it is.
    pub fn flush(&mut self, now: Timestamp, withholds: bool) -> Vec<(NodeName, Frame<RankOrder>)> {
        let mut frames = Vec::new();
        self.busy.retain(|node| {
            let watch = self.nodes.get_mut(node).expect("only watched nodes are busy");
            watch.link.is_withheld = withholds;
            frames.extend(watch.link.flush(now).map(|frame| (node.clone(), frame)));
            // A silent node is sent what it missed when it speaks again.
            watch.link.wake_at().is_some() && watch.liveness != Liveness::Silent
        });
        frames
    }

    pub fn wake_at(&self) -> Option<Timestamp> {
        self.busy.iter().filter_map(|node| self.nodes[node].link.wake_at()).min()
    }
}
