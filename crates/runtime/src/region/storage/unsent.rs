//! The changes that one second copy of the state database still lacks.

use std::sync::{Mutex, MutexGuard};

use tokio::sync::Notify;

use super::commit::Changes;

/// The most bytes that wait for a keeper. Beyond that they are dropped, and the whole database is copied again.
const MAX_BYTES: usize = 64 << 20;

pub(crate) struct Unsent {
    /// The jurisdictions that the copy stays within. A record that must stay in another is never added.
    pub jurisdictions: Vec<String>,
    queue: Mutex<Queue>,
    added: Notify,
}

#[derive(Default)]
struct Queue {
    changes: Changes,
    bytes: usize,
    has_overflowed: bool,
}

impl Unsent {
    pub fn new(jurisdictions: Vec<String>) -> Self {
        Self { jurisdictions, queue: Mutex::default(), added: Notify::new() }
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().expect("a panic ends the process")
    }

    pub fn add(&self, changes: &Changes) {
        let mut queue = self.queue();
        for (key, change) in changes.iter().filter(|(_, change)| change.reach.includes(&self.jurisdictions)) {
            queue.bytes += change.json.len();
            if let Some(replaced) = queue.changes.insert(key.clone(), change.clone()) {
                queue.bytes -= replaced.json.len();
            }
        }
        if queue.bytes > 0 {
            self.added.notify_one();
        }
        if queue.bytes > MAX_BYTES {
            *queue = Queue { has_overflowed: true, ..Queue::default() };
        }
    }

    /// Takes every change since the last call. Returns `None` if some were dropped.
    pub fn take(&self) -> Option<Changes> {
        let queue = std::mem::take(&mut *self.queue());
        (!queue.has_overflowed).then_some(queue.changes)
    }

    /// Waits until a change has been added since the last wait.
    pub async fn added(&self) {
        self.added.notified().await;
    }
}
