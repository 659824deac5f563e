//! Polls a cloud's metadata service for a notice that this spot node is about to be reclaimed.

use std::sync::Arc;
use std::time::Duration;

use reqwest::{RequestBuilder, StatusCode};
use serde_json::Value;
use sunward_domain::topology::Cloud;
use sunward_protocol::agent::NodeSettings;
use sunward_scheduler::node::Event;
use tokio::sync::watch;

use crate::driver::Mailbox;
use crate::{Error, with_causes};

/// The time between polls. It is short because GCP and Azure give only 30 seconds' notice.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(3);

struct MetadataService {
    http: reqwest::Client,
    url: String,
    /// The cached AWS session token, or Azure's name for this machine. It is fetched again after any failure.
    identity: Option<String>,
}

/// Starts polling. No request is made unless the cluster sets `spot_notices`.
pub(super) fn monitor(
    url: String,
    mut settings: watch::Receiver<Arc<NodeSettings>>,
    node: Mailbox<Event>,
) -> Result<(), Error> {
    sunward_connection::install_tls();
    let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(TIMEOUT).build();
    let mut service = MetadataService {
        http: http.map_err(|error| Error::Config(with_causes(error)))?,
        url,
        identity: None,
    };
    actix::spawn(async move {
        let mut was_answering = true;
        while let Some(cloud) = settings
            .wait_for(|settings| settings.spot_notices.is_some())
            .await
            .ok()
            .and_then(|settings| settings.spot_notices)
        {
            let answer = service.has_notice(cloud).await;
            match (std::mem::replace(&mut was_answering, answer.is_ok()), answer) {
                (_, Ok(true)) => {
                    tracing::warn!("{cloud} is about to reclaim this machine");
                    return node.tell(Event::Notice);
                }
                (true, Err(error)) => {
                    tracing::warn!("cannot ask {cloud} about reclaims: {}", with_causes(error))
                }
                _ => {}
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    });
    Ok(())
}

impl MetadataService {
    fn get(&self, path: &str, header: &str, value: &str) -> RequestBuilder {
        self.http.get(format!("{}{path}", self.url)).header(header, value)
    }

    async fn has_notice(&mut self, cloud: Cloud) -> reqwest::Result<bool> {
        let identity = match (self.identity.take(), cloud) {
            (Some(identity), _) => identity,
            (None, Cloud::Aws) => {
                let request = self.http.put(format!("{}/latest/api/token", self.url));
                text(request.header("X-aws-ec2-metadata-token-ttl-seconds", "21600")).await?
            }
            (None, Cloud::Azure) => {
                text(self.get(
                    "/metadata/instance/compute/name?api-version=2021-02-01&format=text",
                    "Metadata",
                    "true",
                ))
                .await?
            }
            (None, Cloud::Gcp) => String::new(),
        };
        let has_notice = match cloud {
            Cloud::Aws => match text(self.get(
                "/latest/meta-data/spot/instance-action",
                "X-aws-ec2-metadata-token",
                &identity,
            ))
            .await
            {
                Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => false,
                answer => json(&answer?)["action"].is_string(),
            },
            Cloud::Gcp => {
                text(self.get("/computeMetadata/v1/instance/preempted", "Metadata-Flavor", "Google")).await?
                    == "TRUE"
            }
            Cloud::Azure => {
                let document = json(
                    &text(self.get("/metadata/scheduledevents?api-version=2020-07-01", "Metadata", "true"))
                        .await?,
                );
                // The list also has the events of the other machines in the scale set.
                let is_ours = |event: &Value| {
                    event["Resources"]
                        .as_array()
                        .is_some_and(|names| names.contains(&identity.as_str().into()))
                };
                document["Events"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .any(|event| event["EventType"] == "Preempt" && is_ours(event))
            }
        };
        self.identity = Some(identity);
        Ok(has_notice)
    }
}

async fn text(request: RequestBuilder) -> reqwest::Result<String> {
    Ok(request.send().await?.error_for_status()?.text().await?.trim().into())
}

fn json(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_default()
}
