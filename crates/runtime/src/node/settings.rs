//! Follows what the region says of this node's cluster. The last word is kept, for a start during an outage.

use std::sync::Arc;
use std::time::Duration;

use backon::Retryable;
use sunward_connection::QUICK_BACKOFF;
use sunward_domain::{ClusterName, Policy, RegionName};
use sunward_protocol::agent::NodeSettings;
use sunward_protocol::api::ApiError;
use tokio::sync::watch::{self, Receiver};
use tokio::time::Instant;

use super::folder::{self, NodeFolder};
use crate::relay::{Relay, calls};
use crate::retry::OutageWarnings;

const ASK_EVERY: Duration = Duration::from_secs(10);

/// Waits for the region only if the node has never heard from it.
pub(super) async fn follow(
    relay: &Relay,
    region: &RegionName,
    cluster: &ClusterName,
    folder: &NodeFolder,
) -> (Receiver<Arc<NodeSettings>>, Receiver<Arc<Policy>>) {
    let (relay, region, call, file) =
        (relay.clone(), region.clone(), calls::GetSettings { cluster: cluster.clone() }, folder.settings());
    let ask = async move || relay.call(&region, call.clone(), ()).await.map_err(ApiError::from);
    let mut kept: Option<NodeSettings> = folder::read(&file).ok();
    let first = match kept.clone() {
        Some(settings) => settings,
        None => wait_for_region(&ask).await,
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

async fn wait_for_region(ask: impl AsyncFn() -> Result<NodeSettings, ApiError>) -> NodeSettings {
    let started = Instant::now();
    let warnings = OutageWarnings::default();
    let retrying = (|| ask()).retry(QUICK_BACKOFF).notify(|error, _| {
        if warnings.should_warn(started) {
            tracing::warn!("waiting to join: {error}; run `sunward doctor --site` to find the cause");
        }
    });
    retrying.await.expect("the retries end only with a success")
}
