//! A congestion window: an adaptive limit on the number of chunks in flight to one region.
//!
//! All traffic between two NATS servers shares one connection, so queued chunks delay pings and the regions'
//! own messages. The window keeps that queue to about one second of data, even on a slow link.

use std::cell::Cell;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::Instant;

const MAX_WIDTH: usize = 32;
const MAX_LATENCY: Duration = Duration::from_secs(1);

pub(crate) struct Window {
    slots: Semaphore,
    width: Cell<usize>,
}

impl Default for Window {
    fn default() -> Self {
        Self { slots: Semaphore::new(1), width: Cell::new(1) }
    }
}

impl Window {
    /// Runs `call` when the window has a free slot.
    ///
    /// A call that fails or takes over [`MAX_LATENCY`] narrows the window by one. A call that takes under
    /// half of that widens it by one, if the window was full.
    pub async fn run<T, E>(&self, call: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        let slot = self.slots.acquire().await.expect("the semaphore is never closed");
        let began = Instant::now();
        let reply = call.await;
        let latency = if reply.is_ok() { began.elapsed() } else { Duration::MAX };
        let width = self.width.get();
        if latency > MAX_LATENCY && width > 1 {
            slot.forget();
            self.width.set(width - 1);
        } else if latency < MAX_LATENCY / 2 && width < MAX_WIDTH && self.slots.available_permits() == 0 {
            self.slots.add_permits(1);
            self.width.set(width + 1);
        }
        reply
    }
}

#[cfg(test)]
mod tests {
    use futures::{StreamExt, stream};
    use tokio::sync::Mutex;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_window_widens_on_a_fast_link_and_narrows_when_the_link_slows_down() {
        let window = Window::default();
        let link = Mutex::new(());
        let send = async |millis| {
            let _guard = link.lock().await;
            tokio::time::sleep(Duration::from_millis(millis)).await;
            Ok::<_, ()>(())
        };
        let mut widths = Vec::new();

        for millis in [5, 400, 3000] {
            stream::iter(0..200)
                .for_each_concurrent(64, async |_| window.run(send(millis)).await.unwrap())
                .await;
            widths.push(window.width.get());
        }

        assert_eq!(widths, [MAX_WIDTH, 2, 1]);
    }
}
