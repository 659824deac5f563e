//! Watches a cloud's metadata service for word that this machine is about to be taken back.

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

/// Two of the clouds give only 30 seconds.
const ASK_EVERY: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(3);

struct Service {
    http: reqwest::Client,
    url: String,
    /// AWS's session token, or Azure's name for this machine. It is asked for again after a failure.
    known: Option<String>,
}

/// Nothing is asked unless the cluster has `spot_notices`.
pub(super) fn keep_watch(
    url: String,
    mut settings: watch::Receiver<Arc<NodeSettings>>,
    node: Mailbox<Event>,
) -> Result<(), Error> {
    sunward_connection::install_tls();
    let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(TIMEOUT).build();
    let mut service =
        Service { http: http.map_err(|error| Error::Config(with_causes(error)))?, url, known: None };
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
                    tracing::warn!("{cloud} is about to take this machine back");
                    return node.tell(Event::Notice);
                }
                (true, Err(error)) => {
                    tracing::warn!("cannot ask {cloud} about reclaims: {}", with_causes(error))
                }
                _ => {}
            }
            tokio::time::sleep(ASK_EVERY).await;
        }
    });
    Ok(())
}

impl Service {
    fn get(&self, path: &str, header: &str, value: &str) -> RequestBuilder {
        self.http.get(format!("{}{path}", self.url)).header(header, value)
    }

    async fn has_notice(&mut self, cloud: Cloud) -> reqwest::Result<bool> {
        let known = match (self.known.take(), cloud) {
            (Some(known), _) => known,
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
                &known,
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
                // It also lists what is to befall the other machines of a scale set.
                let is_ours = |event: &Value| {
                    event["Resources"].as_array().is_some_and(|names| names.contains(&known.as_str().into()))
                };
                document["Events"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .any(|event| event["EventType"] == "Preempt" && is_ours(event))
            }
        };
        self.known = Some(known);
        Ok(has_notice)
    }
}

async fn text(request: RequestBuilder) -> reqwest::Result<String> {
    Ok(request.send().await?.error_for_status()?.text().await?.trim().into())
}

fn json(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_default()
}
