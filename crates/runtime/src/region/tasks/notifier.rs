//! Delivers notifications: one publication on NATS, and a post to each webhook, with retries.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use bytes::Bytes;
use reqwest::header::CONTENT_TYPE;
use reqwest::{StatusCode, redirect};
use sunward_domain::SecretName;
use sunward_domain::policy::{NotificationKind, Webhook};
use sunward_protocol::api::Notification;
use tokio::sync::mpsc;

use crate::AgentConfig;
use crate::config::read_secret;
use crate::relay::to_json;

/// The length of the queue for NATS, and of each webhook's queue. A full queue drops new notifications.
const QUEUE_LENGTH: usize = 10_000;
const POST_TIMEOUT: Duration = Duration::from_secs(10);
/// The delays before the three retries of a post. With jitter, they are about 1, 5 and 30 seconds on average.
const POST_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(660))
    .with_factor(5.5)
    .with_max_times(3)
    .with_jitter();

pub(crate) struct Notifier {
    /// The folder of the region's configuration, which holds the URLs that are secrets.
    config_folder: PathBuf,
    nats_queue: mpsc::Sender<Publication>,
    /// One queue for each webhook, so that a webhook that is down delays no other.
    webhook_queues: BTreeMap<SecretName, mpsc::Sender<(Webhook, Bytes)>>,
}

/// A notification as a NATS message.
struct Publication {
    kind: NotificationKind,
    subject: String,
    body: Bytes,
}

/// The failure of one post to a webhook.
struct PostError {
    /// The cause. It never includes the URL, which is often a webhook's only secret.
    message: String,
    is_retryable: bool,
}

impl Notifier {
    pub fn new(nats: async_nats::Client, config_folder: PathBuf) -> Self {
        let (nats_queue, mut queued) = mpsc::channel::<Publication>(QUEUE_LENGTH);
        tokio::spawn(async move {
            while let Some(Publication { kind, subject, body }) = queued.recv().await {
                let result = nats.publish(subject.clone(), body).await;
                record_publication(kind, &subject, result);
            }
        });
        Self { config_folder, nats_queue, webhook_queues: BTreeMap::new() }
    }

    /// Queues a notification for NATS and for each of `webhooks`.
    pub fn send(&mut self, notification: &Notification, webhooks: Vec<Webhook>) {
        let body = to_json(notification);
        let publication =
            Publication { kind: notification.kind, subject: notification.subject(), body: body.clone() };
        enqueue_publication(&self.nats_queue, publication);
        for webhook in webhooks {
            let name = webhook.name.clone();
            let queue = self.webhook_queues.entry(name.clone()).or_insert_with(|| {
                let (queue, queued) = mpsc::channel(QUEUE_LENGTH);
                tokio::spawn(serve_webhook_queue(self.config_folder.clone(), queued));
                queue
            });
            if queue.try_send((webhook, body.clone())).is_err() {
                record_webhook_failure(&name, "the webhook's queue is full");
            }
        }
    }
}

fn enqueue_publication(queue: &mpsc::Sender<Publication>, publication: Publication) {
    if let Err(rejected) = queue.try_send(publication) {
        let Publication { kind, subject, .. } = rejected.into_inner();
        record_publication(kind, &subject, Err("the queue for NATS is full"));
    }
}

/// Counts a notification that the NATS client has accepted, or logs one that was dropped.
fn record_publication(kind: NotificationKind, subject: &str, result: Result<(), impl Display>) {
    match result {
        Ok(()) => metrics::counter!("sunward_notifications_total", "kind" => kind.to_string()).increment(1),
        Err(error) => tracing::warn!("a notification on {subject} was dropped: {error}"),
    }
}

fn record_webhook_failure(webhook: &SecretName, cause: &str) {
    tracing::warn!(%webhook, "a notification was not delivered: {cause}");
    metrics::counter!("sunward_webhook_failures_total", "webhook" => webhook.to_string()).increment(1);
}

/// Posts one webhook's notifications, in order.
async fn serve_webhook_queue(config_folder: PathBuf, mut queued: mpsc::Receiver<(Webhook, Bytes)>) {
    sunward_connection::install_tls();
    let client = reqwest::Client::builder().timeout(POST_TIMEOUT).redirect(redirect::Policy::none()).build();
    let client = client.map_err(crate::with_causes);
    while let Some((webhook, body)) = queued.recv().await {
        let result = match &client {
            Ok(client) => with_retries(|| post(client, &config_folder, &webhook, body.clone())).await,
            Err(problem) => Err(problem.clone()),
        };
        if let Err(cause) = result {
            record_webhook_failure(&webhook.name, &cause);
        }
    }
}

/// Repeats a post after a retryable failure, and returns the cause of the last failure if it never succeeds.
async fn with_retries<Post: Future<Output = Result<(), PostError>>>(
    post: impl FnMut() -> Post,
) -> Result<(), String> {
    post.retry(POST_BACKOFF).when(|error| error.is_retryable).await.map_err(|error| error.message)
}

async fn post(
    client: &reqwest::Client,
    config_folder: &Path,
    webhook: &Webhook,
    body: Bytes,
) -> Result<(), PostError> {
    let url = url_of(webhook, config_folder).map_err(|message| PostError { message, is_retryable: false })?;
    let request = client.post(url.trim()).header(CONTENT_TYPE, "application/json").body(body);
    match request.send().await.map(|response| response.status()) {
        Ok(status) if status.is_success() => Ok(()),
        Ok(status) => Err(PostError {
            message: format!("it answered {status}"),
            is_retryable: status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS,
        }),
        Err(error) => Err(PostError {
            is_retryable: !error.is_builder(),
            message: crate::with_causes(error.without_url()),
        }),
    }
}

/// Returns a webhook's URL from the policy, or else from the secret that has the webhook's name.
fn url_of(webhook: &Webhook, config_folder: &Path) -> Result<String, String> {
    if let Some(url) = &webhook.url {
        return Ok(url.clone());
    }
    read_secret(config_folder, &webhook.name).map_err(|problem| {
        let file = config_folder.join(AgentConfig::SECRETS).join(webhook.name.as_str());
        format!("it has no `url`, so it needs {}, but {problem}", file.display())
    })
}

#[cfg(test)]
mod tests {
    use metrics_exporter_prometheus::PrometheusBuilder;
    use tokio::time::Instant;

    use super::*;

    /// Runs `work`, and returns the metrics that it has recorded, as Prometheus text.
    fn metrics_of(work: impl FnOnce()) -> String {
        let recorder = PrometheusBuilder::new().build_recorder();
        metrics::with_local_recorder(&recorder, work);
        recorder.handle().render()
    }

    /// Posts to a webhook that always fails, and returns the time of each try in seconds from the first.
    async fn times_of_tries(is_retryable: bool) -> Vec<f64> {
        let start = Instant::now();
        let mut times = Vec::new();
        let result = with_retries(|| {
            times.push(start.elapsed().as_secs_f64());
            async move { Err(PostError { message: "down".into(), is_retryable }) }
        });
        assert_eq!(result.await.unwrap_err(), "down");
        times
    }

    #[test]
    fn only_a_notification_that_nats_accepts_is_counted() {
        let metrics = metrics_of(|| {
            record_publication(NotificationKind::Failed, "a", Ok::<(), &str>(()));
            record_publication(NotificationKind::Failed, "b", Err("the connection is closed"));
        });

        assert!(metrics.contains("sunward_notifications_total{kind=\"failed\"} 1\n"), "{metrics}");
    }

    #[test]
    fn a_notification_that_finds_the_queue_full_is_dropped_and_not_counted() {
        let (queue, mut queued) = mpsc::channel(1);

        let metrics = metrics_of(|| {
            for subject in ["first", "second"].map(String::from) {
                let publication = Publication { kind: NotificationKind::Failed, subject, body: Bytes::new() };
                enqueue_publication(&queue, publication);
            }
        });

        assert_eq!(metrics, "");
        assert_eq!(queued.try_recv().unwrap().subject, "first");
        assert!(queued.is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn a_post_is_retried_three_times_after_about_1_5_and_30_seconds() {
        let times = times_of_tries(true).await;

        assert_eq!(times.len(), 4);
        for (tries, expected) in times.windows(2).zip([0.6..1.4, 3.6..7.3, 19.9..40.0]) {
            assert!(expected.contains(&(tries[1] - tries[0])), "{times:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_permanent_failure_is_not_retried() {
        assert_eq!(times_of_tries(false).await.len(), 1);
    }
}
