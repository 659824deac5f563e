//! Follows what the region says of this node's cluster. The last word is kept, for a start during an outage.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sunward_client::Backoff;
use sunward_domain::{ClusterName, Policy, RegionName};
use sunward_protocol::agent::NodeSettings;
use sunward_protocol::api::ApiError;
use tokio::sync::watch::{self, Receiver};
use tokio::time::Instant;

use super::folder::{self, NodeFolder};
use crate::relay::{Call, Relay, from_json};

const ASK_EVERY: Duration = Duration::from_secs(10);

/// Waits for the region only if the node has never heard from it.
pub(super) async fn follow(
    relay: &Relay,
    region: &RegionName,
    cluster: &ClusterName,
    folder: &NodeFolder,
) -> (Receiver<Arc<NodeSettings>>, Receiver<Arc<Policy>>) {
    let (relay, region, call, file) =
        (relay.clone(), region.clone(), Call::Settings { cluster: cluster.clone() }, folder.settings());
    let ask = async move || from_json::<NodeSettings>(&relay.call(&region, &call, Bytes::new()).await?);
    let mut kept: Option<NodeSettings> = folder::read(&file).ok();
    let first = match kept.clone() {
        Some(settings) => settings,
        None => insist(&ask).await,
    };
    let (policies, settings) =
        (watch::Sender::new(Arc::new(first.policy())), watch::Sender::new(Arc::new(first)));
    let receivers = (settings.subscribe(), policies.subscribe());
    actix::spawn(async move {
        loop {
            if let Some(said) = ask().await.ok().filter(|said| kept.as_ref() != Some(said)) {
                kept = folder::write(&file, &said).ok().map(|()| said.clone());
                policies.send_replace(said.policy().into());
                settings.send_replace(said.into());
            }
            tokio::time::sleep(ASK_EVERY).await;
        }
    });
    receivers
}

async fn insist(ask: impl AsyncFn() -> Result<NodeSettings, ApiError>) -> NodeSettings {
    let (mut backoff, mut quiet_since) = (Backoff::default(), Instant::now());
    loop {
        match ask().await {
            Ok(settings) => return settings,
            Err(error) if quiet_since.elapsed() > ASK_EVERY => {
                tracing::warn!("waiting to join: {error}; `sunward doctor --site` says more");
                quiet_since = Instant::now();
            }
            Err(_) => {}
        }
        backoff.pause().await;
    }
}
