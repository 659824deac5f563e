//! The virtual clock, and the queue of everything that is still to happen.

use std::collections::{BTreeMap, VecDeque};

use sunward_domain::{AttemptId, ClusterName, Duration, JobId, NodeName, RegionName, Timestamp};
use sunward_protocol::agent::{Address, Market, Message};
use sunward_scheduler::{cluster, gc, node, region};

use super::crashes::process_of;
use super::transfer::Transfer;

/// An input for one machine.
pub(super) enum Delivery {
    Tick(Address),
    Message { from: Address, to: Address, message: Message },
    Region(RegionName, region::Event),
    Cluster(Address, cluster::Event),
    Node(Address, AttemptId, node::AttemptEvent),
}

impl Delivery {
    /// Whether this is an event that arises inside `process`, such as the result of one of its tasks.
    fn is_internal_to(&self, process: &Address) -> bool {
        match self {
            Self::Region(region, _) => *process == Address::Region(region.clone()),
            Self::Cluster(to, _) | Self::Node(to, ..) => process_of(to) == *process,
            Self::Tick(_) | Self::Message { .. } => false,
        }
    }
}

/// Something that is scheduled for a point in virtual time.
pub(super) enum Event {
    Program(AttemptId, ProgramStep),
    MarketChange(ClusterName, Market),
    NodeBooted(ClusterName, NodeName),
    /// A delayed input reaches its machine.
    Arrival(Box<Delivery>),
    /// A machine's timer fires.
    Wake(Address),
    /// A provider carries out a deletion that it had postponed.
    DeleteNode(ClusterName, NodeName),
    /// A slow provider creates a node, even if the cluster has stopped waiting for it.
    CreateNode(ClusterName, NodeName),
    /// A copy into this region's store takes its next step.
    Copy(RegionName, Box<Transfer>),
    /// A copy that this region makes for a job's second place ends.
    OffSiteCopy(RegionName, Box<region::OffSiteCopy>),
    /// A node retries work for which it could not reach its region's store.
    RetryWork(Address, AttemptId, Box<node::Work>),
    /// The garbage collector of this region's store takes its next step.
    Gc(RegionName, Box<GcStep>),
    /// A process that was killed starts again.
    Restart(Address),
}

/// A timed step in the life of an attempt's processes.
pub(super) enum ProgramStep {
    /// The program reaches the end of its work.
    Finish,
    /// The program makes one of its periodic saves.
    Save,
    /// The program has finished the save that the checkpoint signal started, and exits.
    ExitSaved,
    /// The grace period ends, and the ranks that were signalled are killed.
    GraceEnds,
    /// The permit of the rank on this node expires, unless it has been renewed.
    PermitExpires(Address),
    /// A delayed kill takes effect on this node.
    Dies(Address),
}

/// A timed step in a round of garbage collection.
pub(super) enum GcStep {
    /// The next round may be due.
    Tick,
    /// The collector's request reaches this region.
    Call(RegionName, region::KeptRequest),
    /// The result of a call reaches the collector.
    Reply(gc::Event),
    Sweep(gc::Marks),
    Delete(Vec<gc::Released>, gc::Marks),
}

/// The order of events within one instant. Work that is finished or saved counts before a spot reclaim, and a
/// reclaim comes before any scheduling decision.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Precedence {
    Program,
    Market,
    Other,
}

/// The current time and all pending events, in a deterministic order.
pub(super) struct EventQueue {
    now: Timestamp,
    /// Inputs for the current instant. All of them are handled before the next scheduled event.
    immediate: VecDeque<Delivery>,
    /// Future events by time, precedence and sequence number.
    scheduled: BTreeMap<(Timestamp, Precedence, u64), Event>,
    last_sequence: u64,
    /// Whether an [`Event::RetryWork`] was ever scheduled. Until then, cancelling work skips the search.
    has_retried_work: bool,
}

impl EventQueue {
    pub fn starting_at(now: Timestamp) -> Self {
        Self {
            now,
            immediate: VecDeque::new(),
            scheduled: BTreeMap::new(),
            last_sequence: 0,
            has_retried_work: false,
        }
    }

    pub fn now(&self) -> Timestamp {
        self.now
    }

    pub fn deliver_now(&mut self, delivery: Delivery) {
        self.immediate.push_back(delivery);
    }

    pub fn deliver_at(&mut self, time: Timestamp, delivery: Delivery) {
        self.schedule(time, Event::Arrival(delivery.into()));
    }

    pub fn schedule(&mut self, time: Timestamp, event: Event) {
        let precedence = match event {
            Event::Program(..) => Precedence::Program,
            Event::MarketChange(..) => Precedence::Market,
            _ => Precedence::Other,
        };
        self.has_retried_work |= matches!(event, Event::RetryWork(..));
        self.last_sequence += 1;
        self.scheduled.insert((time, precedence, self.last_sequence), event);
    }

    pub fn schedule_in(&mut self, delay: Duration, event: Event) {
        self.schedule(self.now + delay, event);
    }

    pub fn pop_immediate(&mut self) -> Option<Delivery> {
        self.immediate.pop_front()
    }

    /// Advances the clock to the next event and returns that event. If no event is due by `end`, the clock
    /// advances to `end`.
    pub fn advance_until(&mut self, end: Timestamp) -> Option<Event> {
        let Some(next) = self.scheduled.first_entry().filter(|next| next.key().0 <= end) else {
            self.now = self.now.max(end);
            return None;
        };
        self.now = next.key().0;
        Some(next.remove())
    }

    /// Whether the cluster's market is still to change within the current instant.
    pub fn is_market_change_due(&self, cluster: &ClusterName) -> bool {
        let mut changes =
            self.scheduled.range((self.now, Precedence::Market, 0)..(self.now, Precedence::Other, 0));
        changes.any(|(_, event)| matches!(event, Event::MarketChange(changed, _) if changed == cluster))
    }

    /// Cancels the retries of a node's work, for each attempt that `is_cancelled` selects.
    pub fn cancel_work(&mut self, node: &Address, is_cancelled: impl Fn(&AttemptId) -> bool) {
        if self.has_retried_work {
            self.cancel(|event| matches!(event, Event::RetryWork(on, attempt, _) if on == node && is_cancelled(attempt)));
        }
    }

    /// Cancels the copies of a job's files into a region's store.
    pub fn cancel_copies(&mut self, region: &RegionName, job: &JobId) {
        self.cancel(
            |event| matches!(event, Event::Copy(to, transfer) if to == region && transfer.task().job == *job),
        );
    }

    /// Cancels the tasks that a process has in progress, and their undelivered results. Messages on the network
    /// still arrive.
    pub fn cancel_tasks_of(&mut self, process: &Address) {
        self.immediate.retain(|delivery| !delivery.is_internal_to(process));
        self.cancel(|event| match event {
            Event::Arrival(delivery) => delivery.is_internal_to(process),
            Event::Copy(region, _) | Event::OffSiteCopy(region, _) | Event::Gc(region, _) => {
                *process == Address::Region(region.clone())
            }
            Event::RetryWork(node, ..) => node == process,
            _ => false,
        });
    }

    fn cancel(&mut self, is_cancelled: impl Fn(&Event) -> bool) {
        self.scheduled.retain(|_, event| !is_cancelled(event));
    }
}

/// Rounds a time up to a whole second. Timers and transfers end on whole seconds, which batches wake-ups and
/// keeps the times in the ledger exact.
pub(super) fn round_up_to_second(time: Timestamp) -> Timestamp {
    Timestamp::from_millis((time.millis() + 999).div_euclid(1000) * 1000)
}
