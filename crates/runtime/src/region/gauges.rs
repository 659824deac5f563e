//! A region's Prometheus gauges, computed at each scrape from the same views that the API returns.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use metrics::gauge;
use sunward_domain::policy::{NotificationKind, PlannerMode};
use sunward_domain::{Policy, RegionName, TeamName, Topology};
use sunward_protocol::api::{Caller, ClusterStatus, RegionPlan, RegionStatus, StoreStatus};
use sunward_scheduler::region::{Request, Response};
use tokio::sync::watch;

use super::handle::RegionHandle;
use super::storage::meter::disk_of;
use super::storage::store::RegionStore;
use crate::monitoring::Readiness;
use crate::relay::{Relay, calls};

/// The timeout of a ping to another region. It is short, because a health check waits for the pings.
const PING_TIMEOUT: Duration = Duration::from_millis(800);

pub(super) struct Gauges {
    region: RegionHandle,
    topology: Arc<Topology>,
    policies: watch::Receiver<Arc<Policy>>,
    relay: Relay,
    store: RegionStore,
    state: PathBuf,
}

impl Gauges {
    pub fn new(
        region: RegionHandle,
        topology: Arc<Topology>,
        policies: watch::Receiver<Arc<Policy>>,
        relay: Relay,
        store: RegionStore,
        state: PathBuf,
    ) -> Self {
        Self { region, topology, policies, relay, store, state }
    }

    /// Updates every gauge, and returns whether the region is ready to serve.
    pub async fn measure(&self) -> Readiness {
        let policy = self.policies.borrow().clone();
        let caller = Caller::Operator(policy.operators[0].clone());
        let Ok(status) = self.region.status(&caller).await else {
            return Err("it is stopping".into());
        };
        measure_load(&policy, &status);
        measure_store(&policy, &self.store.meter().status());
        disk_of(&self.state)
            .inspect(|disk| gauge!("sunward_state_disk_free_ratio").set(disk.free as f64 / disk.size as f64));
        let has_gap =
            self.topology.region(self.region.name()).and_then(|own| self.topology.gap_in_second_copy(own));
        gauge!("sunward_second_copy_impossible").set(u8::from(has_gap.is_some()));
        if let Ok(Response::Plan(plan)) = self.region.ask(&caller, Request::Plan { with_hours: false }).await
        {
            measure_plan(&policy, &plan);
        }
        let peers =
            self.topology.regions.iter().map(|peer| &peer.name).filter(|peer| *peer != self.region.name());
        futures::future::join_all(peers.map(|peer| measure_peer(&self.relay, peer))).await;
        register_counters(&policy);
        if status.is_recovering {
            return Err(format!(
                "the region has been restored from a backup, and is waiting for {}",
                status.awaits.join(", ")
            ));
        }
        Ok(())
    }
}

fn measure_load(policy: &Policy, region: &RegionStatus) {
    gauge!("sunward_jobs_pending").set(region.pending as f64);
    gauge!("sunward_jobs_running").set(region.running as f64);
    gauge!("sunward_jobs_departing").set(region.departures.len() as f64);
    gauge!("sunward_gpus_forecast").set(region.forecast.first().map_or(0.0, |hour| hour.p50));
    region.clusters.iter().for_each(measure_cluster);
    // The status leaves out idle teams, whose gauges must still drop to zero.
    for team in &policy.teams {
        let status = region.teams.iter().find(|status| status.team == team.name);
        let labels = [("team", team.name.to_string())];
        gauge!("sunward_team_gpus_used", &labels).set(status.map_or(0.0, |it| it.gpus_used.as_f64()));
        gauge!("sunward_team_gpus_share", &labels).set(status.map_or(0.0, |it| it.gpus_share.as_f64()));
    }
}

fn measure_store(policy: &Policy, store: &StoreStatus) {
    gauge!("sunward_store_refusing").set(u8::from(store.problem.is_some()));
    store.free_bytes.inspect(|bytes| gauge!("sunward_store_free_bytes").set(*bytes as f64));
    for team in &policy.teams {
        let storage = store.teams.iter().find(|storage| storage.team == team.name);
        let labels = [("team", team.name.to_string())];
        gauge!("sunward_team_storage_bytes", &labels).set(storage.map_or(0.0, |it| it.used_bytes as f64));
        let quota = storage.and_then(|it| it.quota_bytes);
        gauge!("sunward_team_storage_quota_bytes", &labels)
            .set(quota.map_or(f64::INFINITY, |bytes| bytes as f64));
    }
}

fn measure_cluster(cluster: &ClusterStatus) {
    let labels = [("cluster", cluster.name.to_string()), ("purchase", cluster.purchase.to_string())];
    gauge!("sunward_nodes_ready", &labels).set(cluster.nodes_ready as f64);
    gauge!("sunward_nodes_unhealthy", &labels).set(cluster.unhealthy.len() as f64);
    gauge!("sunward_gpus_ready", &labels).set(cluster.gpus_ready.as_f64());
    gauge!("sunward_gpus_used", &labels).set(cluster.gpus_used.as_f64());
    gauge!("sunward_gpus_faulty", &labels).set(cluster.faults.len() as f64);
    if cluster.purchase.is_rented() {
        gauge!("sunward_gpu_hour_usd", &labels).set(cluster.usd_per_gpu_hour);
    } else {
        let missing = (cluster.nodes_max as usize).saturating_sub(cluster.nodes_ready);
        gauge!("sunward_nodes_missing", &labels).set(missing as f64);
    }
}

fn measure_plan(policy: &Policy, plan: &RegionPlan) {
    gauge!("sunward_planner_heard")
        .set(u8::from(plan.mode == PlannerMode::Paused || plan.planned_at.is_some()));
    // `None` selects the spend of the whole fleet.
    for team in [None].into_iter().chain(policy.teams.iter().map(|team| Some(&team.name))) {
        let spend = plan.spend.iter().find(|spend| spend.team.as_ref() == team);
        let labels = [("team", team.map_or("_fleet", TeamName::as_str).to_owned())];
        gauge!("sunward_spent_usd", &labels).set(spend.map_or(0.0, |spend| spend.spent_usd));
        gauge!("sunward_cap_usd", &labels)
            .set(spend.and_then(|spend| spend.cap_usd).unwrap_or(f64::INFINITY));
    }
}

async fn measure_peer(relay: &Relay, peer: &RegionName) {
    let answer = tokio::time::timeout(PING_TIMEOUT, relay.call(peer, calls::Ping, ())).await;
    gauge!("sunward_peer_reachable", "peer" => peer.to_string()).set(u8::from(matches!(answer, Ok(Ok(_)))));
}

/// Exports the counters that alerts watch, at zero if nothing has been counted.
/// Prometheus sees no increase in a counter that first appears at 1, so an alert would miss the first failure.
fn register_counters(policy: &Policy) {
    use NotificationKind::{AtRisk, Cancelled, Failed, Succeeded};
    for kind in [Succeeded, Failed, Cancelled, AtRisk] {
        metrics::counter!("sunward_notifications_total", "kind" => kind.to_string()).increment(0);
    }
    for webhook in &policy.webhooks {
        metrics::counter!("sunward_webhook_failures_total", "webhook" => webhook.name.to_string())
            .increment(0);
    }
    for name in [
        "sunward_backup_failures_total",
        "sunward_file_copy_failures_total",
        "sunward_provider_failures_total",
        "sunward_provider_sold_out_total",
    ] {
        metrics::counter!(name).increment(0);
    }
}
