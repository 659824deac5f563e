//! Delivers notifications: once on NATS, and to each webhook until it takes them or is given up on.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use reqwest::header::CONTENT_TYPE;
use reqwest::{StatusCode, redirect};
use sunward_domain::SecretName;
use sunward_domain::policy::Webhook;
use sunward_protocol::api::Notification;
use tokio::sync::mpsc;

use crate::config::read_secret;
use crate::relay::to_json;

/// For NATS, and for each webhook. Beyond this, they are dropped.
const BACKLOG: usize = 10_000;
const TIMEOUT: Duration = Duration::from_secs(10);
const PAUSES_BEFORE_RETRIES: [Duration; 3] =
    [Duration::from_secs(1), Duration::from_secs(5), Duration::from_secs(30)];

pub(crate) struct Notifier {
    site: PathBuf,
    to_publish: mpsc::Sender<(String, Bytes)>,
    /// A queue for each, so that a dead one holds up no other.
    to_post: BTreeMap<SecretName, mpsc::Sender<(Webhook, Bytes)>>,
}

struct Refusal {
    why: String,
    may_pass: bool,
}

impl Notifier {
    pub fn new(nats: async_nats::Client, site: PathBuf) -> Self {
        let (to_publish, mut queued) = mpsc::channel::<(String, Bytes)>(BACKLOG);
        tokio::spawn(async move {
            while let Some((subject, body)) = queued.recv().await {
                _ = nats.publish(subject, body).await;
            }
        });
        Self { site, to_publish, to_post: BTreeMap::new() }
    }

    pub fn send(&mut self, notification: &Notification, webhooks: Vec<Webhook>) {
        metrics::counter!("sunward_notifications_total", "kind" => notification.kind.to_string())
            .increment(1);
        let body = to_json(notification);
        _ = self.to_publish.try_send((notification.subject(), body.clone()));
        for webhook in webhooks {
            let name = webhook.name.clone();
            let queue = self.to_post.entry(name.clone()).or_insert_with(|| {
                let (queue, queued) = mpsc::channel(BACKLOG);
                tokio::spawn(keep_posting(self.site.clone(), queued));
                queue
            });
            if queue.try_send((webhook, body.clone())).is_err() {
                count_failure(&name);
            }
        }
    }
}

fn count_failure(webhook: &SecretName) {
    metrics::counter!("sunward_webhook_failures_total", "webhook" => webhook.to_string()).increment(1);
}

async fn keep_posting(site: PathBuf, mut queued: mpsc::Receiver<(Webhook, Bytes)>) {
    sunward_connection::install_tls();
    let client = reqwest::Client::builder().timeout(TIMEOUT).redirect(redirect::Policy::none()).build();
    let client = client.map_err(crate::with_causes);
    while let Some((webhook, body)) = queued.recv().await {
        let mut pauses = PAUSES_BEFORE_RETRIES.into_iter();
        while let Err(Refusal { why, may_pass }) = post(&client, &site, &webhook, body.clone()).await {
            let Some(pause) = pauses.next().filter(|_| may_pass) else {
                tracing::warn!(webhook = %webhook.name, "a notification was not delivered: {why}");
                count_failure(&webhook.name);
                break;
            };
            tokio::time::sleep(pause).await;
        }
    }
}

/// A refusal never quotes the URL, which is often the only secret that a webhook has.
async fn post(
    client: &Result<reqwest::Client, String>,
    site: &Path,
    webhook: &Webhook,
    body: Bytes,
) -> Result<(), Refusal> {
    let for_good = |why| Refusal { why, may_pass: false };
    let url = webhook.url.clone().map_or_else(|| read_secret(site, &webhook.name), Ok);
    let file = site.join(crate::AgentConfig::SECRETS).join(webhook.name.as_str());
    let url = url.map_err(|problem| {
        for_good(format!("it has no `url`, so it needs {}, but {problem}", file.display()))
    })?;
    let request = client.clone().map_err(for_good)?.post(url.trim()).header(CONTENT_TYPE, "application/json");
    match request.body(body).send().await.map(|reply| reply.status()) {
        Ok(status) if status.is_success() => Ok(()),
        Ok(status) => Err(Refusal {
            why: format!("it answered {status}"),
            may_pass: status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS,
        }),
        Err(error) => {
            Err(Refusal { may_pass: !error.is_builder(), why: crate::with_causes(error.without_url()) })
        }
    }
}
