//! The three destinations to which every part of the world writes.

use sunward_domain::Timestamp;

use super::events::EventQueue;
use super::observer::{Observer, TraceEvent};
use crate::Ledger;

/// The event queue, the ledger and the trace. Parts of the world cause later events only through this queue.
pub(super) struct Outputs {
    pub events: EventQueue,
    pub ledger: Ledger,
    observer: Option<Observer>,
}

impl Outputs {
    pub fn starting_at(start: Timestamp) -> Self {
        Self { events: EventQueue::starting_at(start), ledger: Ledger::default(), observer: None }
    }

    pub fn now(&self) -> Timestamp {
        self.events.now()
    }

    pub fn set_observer(&mut self, observer: Observer) {
        self.observer = Some(observer);
    }

    pub fn trace(&mut self, event: TraceEvent) {
        if let Some(observer) = &mut self.observer {
            observer(self.events.now(), event);
        }
    }
}
