//! Polls the region for the settings of this node's cluster. They are cached on disk, so that the agent can
//! start while the region is down.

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

const POLL_INTERVAL: Duration = Duration::from_secs(10);

/// Returns channels of the current settings and policy. It waits for the region only if nothing is cached.
pub(super) async fn follow(
    relay: &Relay,
    region: &RegionName,
    cluster: &ClusterName,
    folder: &NodeFolder,
) -> (Receiver<Arc<NodeSettings>>, Receiver<Arc<Policy>>) {
    let relay = relay.clone();
    let region = region.clone();
    let call = calls::GetSettings { cluster: cluster.clone() };
    let file = folder.settings();
    let fetch = async move || relay.call(&region, call.clone(), ()).await.map_err(ApiError::from);
    let mut cached: Option<NodeSettings> = folder::read(&file).ok();
    let first = match cached.clone() {
        Some(settings) => settings,
        None => wait_for_region(&fetch).await,
    };
    let policies = watch::Sender::new(Arc::new(first.policy()));
    let settings = watch::Sender::new(Arc::new(first));
    let receivers = (settings.subscribe(), policies.subscribe());
    actix::spawn(async move {
        loop {
            if let Ok(latest) = fetch().await
                && cached.as_ref() != Some(&latest)
            {
                cached = folder::write(&file, &latest).ok().map(|()| latest.clone());
                policies.send_replace(latest.policy().into());
                settings.send_replace(latest.into());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    });
    receivers
}

async fn wait_for_region(fetch: impl AsyncFn() -> Result<NodeSettings, ApiError>) -> NodeSettings {
    let started = Instant::now();
    let warnings = OutageWarnings::default();
    let retrying = (|| fetch()).retry(QUICK_BACKOFF).notify(|error, _| {
        if warnings.should_warn(started) {
            tracing::warn!("waiting to join: {error}; run `sunward doctor --site` to find the cause");
        }
    });
    retrying.await.expect("the retries end only with a success")
}
