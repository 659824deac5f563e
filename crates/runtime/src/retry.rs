//! Retries that never give up, and the rate limit on their warnings.

use std::cell::Cell;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use sunward_files::Error;
use tokio::time::Instant;

/// Delays between tries of an unavailable store. With jitter, they grow from about 50 ms to about 2 s.
const STORE_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(33))
    .with_max_delay(Duration::from_millis(1333))
    .with_jitter()
    .without_max_times();
/// How long an operation must fail before the first warning, and the shortest time between two warnings.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

thread_local! {
    /// The limit that all of an agent's transfers share. They run on one thread, and fail together in an outage.
    static STORE_WARNINGS: OutageWarnings = OutageWarnings::default();
}

/// A rate limit on warnings about operations that keep failing.
#[derive(Default)]
pub(crate) struct OutageWarnings {
    last_warning: Cell<Option<Instant>>,
}

impl OutageWarnings {
    /// Returns whether to warn about an operation that began at `started` and has just failed again.
    pub fn should_warn(&self, started: Instant) -> bool {
        let quiet_since = self.last_warning.get().map_or(started, |last| last.max(started));
        let is_due = quiet_since.elapsed() >= WARNING_INTERVAL;
        if is_due {
            self.last_warning.set(Some(Instant::now()));
        }
        is_due
    }
}

/// Repeats `operation` for as long as it fails with [`Error::Unavailable`] or [`Error::Refused`].
pub(crate) async fn retry_forever<T>(operation: impl AsyncFn() -> Result<T, Error>) -> Result<T, Error> {
    let started = Instant::now();
    (|| operation())
        .retry(STORE_BACKOFF)
        .when(|error| matches!(error, Error::Unavailable(_) | Error::Refused(_)))
        .notify(|error, _| {
            if STORE_WARNINGS.with(|warnings| warnings.should_warn(started)) {
                let seconds = started.elapsed().as_secs();
                tracing::warn!("a file transfer has failed for {seconds} s, and is being retried: {error}");
            } else {
                tracing::debug!("retrying a file transfer: {error}");
            }
        })
        .await
}

#[cfg(test)]
mod tests {
    use sunward_domain::Digest;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_outage_is_retried_with_a_warning_and_other_errors_are_returned() {
        let outage_ends = Instant::now() + Duration::from_secs(3600);

        let result: Result<(), _> = retry_forever(async || {
            if Instant::now() < outage_ends {
                Err(Error::Unavailable("the region is down".into()))
            } else {
                Err(Error::Missing(Digest([0; 32])))
            }
        })
        .await;

        assert!(matches!(result, Err(Error::Missing(_))));
        assert!(outage_ends.elapsed() < Duration::from_secs(3));
        assert!(STORE_WARNINGS.with(|warnings| warnings.last_warning.get().is_some()));
    }

    #[tokio::test(start_paused = true)]
    async fn many_failing_operations_share_one_warning_per_interval() {
        let warnings = OutageWarnings::default();
        let started = Instant::now();
        let mut warned_at = Vec::new();

        for second in 1..=35 {
            tokio::time::advance(Duration::from_secs(1)).await;
            for _operation in 0..100 {
                if warnings.should_warn(started) {
                    warned_at.push(second);
                }
            }
        }

        assert_eq!(warned_at, [10, 20, 30]);
    }
}
