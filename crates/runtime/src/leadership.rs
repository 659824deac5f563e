//! The right of a region's process to act, while another machine stands by to replace it.
//!
//! A write is fenced by the shared log itself. An action that writes nothing, such as a reply, a message or
//! a deletion, waits here. The leader may act for [`TERM`] after it began its last successful write, and a
//! standby waits for longer than that before it takes over.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

pub(crate) const TERM: Duration = Duration::from_secs(4);
const CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// A moment by both clocks. The monotonic one stops while a machine is suspended, and the wall clock can be
/// set back.
#[derive(Clone, Copy)]
pub(crate) struct Moment(Instant, SystemTime);

impl Moment {
    pub fn now() -> Self {
        Self(Instant::now(), SystemTime::now())
    }

    pub fn elapsed(self) -> Duration {
        self.0.elapsed().max(self.1.elapsed().unwrap_or_default())
    }
}

/// A handle to the time of the last renewal. The default is that of a process with no standby, which always leads.
#[derive(Clone, Default)]
pub(crate) struct Leadership(Option<Arc<Mutex<Moment>>>);

impl Leadership {
    pub fn since(began: Moment) -> Self {
        Self(Some(Arc::new(Mutex::new(began))))
    }

    pub fn renew(&self, began: Moment) {
        self.0.iter().for_each(|renewed| *renewed.lock().expect("a panic ends the process") = began);
    }

    /// The time since the last renewal.
    pub fn age(&self) -> Duration {
        self.0
            .as_ref()
            .map_or(Duration::ZERO, |renewed| renewed.lock().expect("a panic ends the process").elapsed())
    }

    pub fn is_held(&self) -> bool {
        self.age() < TERM
    }

    /// Waits until the process may act. If another has taken over, this one ends instead.
    pub async fn held(&self) {
        while !self.is_held() {
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
    }
}
