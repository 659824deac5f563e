//! The contract between a state machine and its driver.

use std::sync::Arc;

use sunward_domain::{Policy, Timestamp};
use sunward_protocol::agent::{Address, Message};

pub trait Machine {
    /// What the driver reports: the end of a task, or a request.
    type Event;
    /// A change to what the machine keeps on disk.
    type Record;
    /// Work for the driver, such as starting a process.
    type Task;

    /// `now` never runs backwards. The first input is a [`Input::Tick`].
    fn handle(&mut self, now: Timestamp, input: Input<Self::Event>) -> Effects<Self::Record, Self::Task>;
}

#[derive(Debug)]
pub enum Input<E> {
    /// Time has passed. An early or extra tick does no harm.
    Tick,
    /// Messages may be lost, repeated, reordered or late.
    Message(Address, Message),
    /// The operator has changed the policy, and it is valid.
    Policy(Arc<Policy>),
    Event(E),
}

/// The driver makes `records` durable, all or none, before it sends `messages` or starts `tasks`,
/// and keeps that order across calls.
#[derive(Debug)]
#[must_use]
pub struct Effects<R, T> {
    pub records: Vec<R>,
    pub messages: Vec<Envelope>,
    pub tasks: Vec<T>,
    /// When the next tick is due. It replaces any earlier wish.
    pub wake_at: Option<Timestamp>,
}

#[derive(Debug, Clone)]
pub struct Envelope {
    pub to: Address,
    pub message: Message,
}

impl<R, T> Default for Effects<R, T> {
    fn default() -> Self {
        Self { records: Vec::new(), messages: Vec::new(), tasks: Vec::new(), wake_at: None }
    }
}

impl<R, T> Effects<R, T> {
    pub(crate) fn send(&mut self, to: Address, message: Message) {
        self.messages.push(Envelope { to, message });
    }

    pub(crate) fn wake_by(&mut self, time: impl Into<Option<Timestamp>>) {
        self.wake_at = self.wake_at.into_iter().chain(time.into()).min();
    }
}

/// A session above every earlier one: the clock covers a wiped disk, and the count a clock set back.
pub(crate) fn next_session(last: u64, now: Timestamp) -> u64 {
    (last + 1).max(now.millis().max(0).unsigned_abs())
}
