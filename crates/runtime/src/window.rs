//! How many chunks may be on their way over one link.
//!
//! Between two NATS servers everything shares one connection, so whatever is queued there is ahead of every
//! ping and of the regions' own messages. On a slow link that must stay at about a second's worth.

use std::cell::Cell;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::Instant;

const WIDEST: usize = 32;
const LONGEST_WAIT: Duration = Duration::from_secs(1);

pub(crate) struct Window {
    turns: Semaphore,
    width: Cell<usize>,
}

impl Default for Window {
    fn default() -> Self {
        Self { turns: Semaphore::new(1), width: Cell::new(1) }
    }
}

impl Window {
    /// Each call that is slow or fails narrows it by one, and each that is quick widens it, if it was full.
    pub async fn pass<T, E>(&self, call: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        let turn = self.turns.acquire().await.expect("it is never closed");
        let began = Instant::now();
        let reply = call.await;
        let (took, width) = (if reply.is_ok() { began.elapsed() } else { Duration::MAX }, self.width.get());
        if took > LONGEST_WAIT && width > 1 {
            turn.forget();
            self.width.set(width - 1);
        } else if took < LONGEST_WAIT / 2 && width < WIDEST && self.turns.available_permits() == 0 {
            self.turns.add_permits(1);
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
    async fn it_opens_on_a_fast_link_and_closes_when_that_slows_down() {
        let (window, link) = (Window::default(), Mutex::new(()));
        let send = async |millis| {
            let _turn = link.lock().await;
            tokio::time::sleep(Duration::from_millis(millis)).await;
            Ok::<_, ()>(())
        };
        let mut widths = Vec::new();

        for millis in [5, 400, 3000] {
            stream::iter(0..200)
                .for_each_concurrent(64, async |_| window.pass(send(millis)).await.unwrap())
                .await;
            widths.push(window.width.get());
        }

        assert_eq!(widths, [WIDEST, 2, 1]);
    }
}
