//! The recent changes to files other than logs, in time order, with the pauses between them.

use std::collections::VecDeque;

use sunward_domain::Duration;

const MAX_EVENTS: usize = 1024;

/// A change to a file that is not a log.
pub(super) struct Event {
    pub at: Duration,
    /// The time since the previous event, or zero if both belong to one write of an open file.
    pub pause_before: Duration,
    /// The pattern that identifies the file's series.
    pub pattern: String,
    /// The file's size if the event began a write, and `None` if it was an append.
    pub initial_bytes: Option<u64>,
}

/// The last [`MAX_EVENTS`] events.
#[derive(Default)]
pub(super) struct History {
    events: VecDeque<Event>,
}

impl History {
    pub fn push(&mut self, event: Event) {
        if self.events.len() == MAX_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(event);
    }

    pub fn last(&self) -> Option<&Event> {
        self.events.back()
    }

    pub fn newest_first(&self) -> impl Iterator<Item = &Event> {
        self.events.iter().rev()
    }

    /// The longest pause before any event that is later than `time`.
    pub fn longest_pause_since(&self, time: Duration) -> Duration {
        let later = self.newest_first().take_while(|event| event.at > time);
        later.map(|event| event.pause_before).max().unwrap_or_default()
    }

    /// The initial size of each write that began later than `after`, and no later than `until`.
    pub fn sizes_of_new_writes(&self, after: Duration, until: Duration) -> impl Iterator<Item = u64> {
        let between = self.events.iter().filter(move |event| event.at > after && event.at <= until);
        between.filter_map(|event| event.initial_bytes)
    }
}
