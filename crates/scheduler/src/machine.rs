//! The contract between a state machine and its driver.

use std::sync::Arc;

use sunward_domain::{Policy, Timestamp};
use sunward_protocol::agent::{Address, Message};

/// A deterministic state machine: the same inputs at the same times always give the same effects.
pub trait Machine {
    /// An input from the driver itself, such as the result of a task or a user's request.
    type Event;
    /// A change to the state that the machine stores on disk.
    type Record;
    /// Work for the driver, such as starting a process.
    type Task;

    /// Handles one input. The driver must begin with an [`Input::Tick`], and `now` must never decrease.
    fn handle(&mut self, now: Timestamp, input: Input<Self::Event>) -> Effects<Self::Record, Self::Task>;
}

#[derive(Debug)]
pub enum Input<E> {
    /// A wake-up call. A tick that is early or was not requested is harmless.
    Tick,
    /// A message from the machine at that address. Messages may be lost, repeated, reordered or delayed.
    Message(Address, Message),
    /// A new policy, which has been validated.
    Policy(Arc<Policy>),
    Event(E),
}

/// The actions that the driver must carry out after one input.
///
/// The driver stores `records` atomically and durably before it sends `messages` or starts `tasks`. The
/// messages and tasks of later inputs must wait for those records too.
#[derive(Debug)]
#[must_use]
pub struct Effects<R, T> {
    pub records: Vec<R>,
    pub messages: Vec<Envelope>,
    pub tasks: Vec<T>,
    /// When the machine needs its next tick. This replaces the time in any earlier effects.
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

    /// Requests a tick no later than `time`.
    pub(crate) fn wake_by(&mut self, time: impl Into<Option<Timestamp>>) {
        self.wake_at = self.wake_at.into_iter().chain(time.into()).min();
    }
}

/// The session number for a machine that is starting, which is higher than all of its earlier ones. The time
/// in milliseconds ensures that if the disk was wiped, and `last + 1` ensures it if the clock was set back.
pub(crate) fn next_session(last: u64, now: Timestamp) -> u64 {
    (last + 1).max(now.millis().max(0).unsigned_abs())
}
