//! A region's gauges, from the same views that its users get.

use std::time::Duration;

use metrics::gauge;
use sunward_domain::policy::{NotificationKind, PlannerMode};
use sunward_domain::{RegionName, TeamName};
use sunward_protocol::api::{Caller, ClusterStatus, RegionPlan, RegionStatus};
use sunward_scheduler::region::{Request, Response};

use super::api::Api;
use crate::monitoring::Readiness;
use crate::relay::calls;

/// A health check must not wait long for a region that is cut off.
const PEER_PATIENCE: Duration = Duration::from_millis(800);

pub(super) async fn measure(api: &Api) -> Readiness {
    let caller = Caller::Operator(api.policies.borrow().operators[0].clone());
    let Ok(Response::Overview(region)) = api.ask(&caller, Request::Overview).await else {
        return Err("it is stopping".into());
    };
    measure_load(api, &region);
    if let Ok(Response::Plan(plan)) = api.ask(&caller, Request::Plan { with_hours: false }).await {
        measure_plan(api, &plan);
    }
    let peers = api.topology.regions.iter().map(|peer| &peer.name).filter(|peer| **peer != api.region);
    futures::future::join_all(peers.map(|peer| measure_peer(api, peer))).await;
    start_counters(api);
    match region.is_recovering {
        true => Err(format!("it has been restored, and has yet to hear from {}", region.awaits.join(", "))),
        false => Ok(()),
    }
}

fn measure_load(api: &Api, region: &RegionStatus) {
    gauge!("sunward_jobs_pending").set(region.pending as f64);
    gauge!("sunward_jobs_running").set(region.running as f64);
    gauge!("sunward_jobs_departing").set(region.departures.len() as f64);
    gauge!("sunward_gpus_forecast").set(region.forecast.first().map_or(0.0, |hour| hour.p50));
    region.clusters.iter().for_each(measure_cluster);
    // A team that has fallen idle is not in the status, and must not keep its last value.
    for team in &api.policies.borrow().teams {
        let status = region.teams.iter().find(|status| status.team == team.name);
        let labels = [("team", team.name.to_string())];
        gauge!("sunward_team_gpus_used", &labels).set(status.map_or(0.0, |it| it.gpus_used.as_f64()));
        gauge!("sunward_team_gpus_share", &labels).set(status.map_or(0.0, |it| it.gpus_share.as_f64()));
    }
}

fn measure_cluster(cluster: &ClusterStatus) {
    let labels = [("cluster", cluster.name.to_string()), ("purchase", cluster.purchase.to_string())];
    gauge!("sunward_nodes_ready", &labels).set(cluster.nodes_ready as f64);
    gauge!("sunward_gpus_ready", &labels).set(cluster.gpus_ready.as_f64());
    gauge!("sunward_gpus_used", &labels).set(cluster.gpus_used.as_f64());
    gauge!("sunward_gpus_faulty", &labels).set(cluster.faults.len() as f64);
    match cluster.purchase.is_rented() {
        true => gauge!("sunward_gpu_hour_usd", &labels).set(cluster.usd_per_gpu_hour),
        false => gauge!("sunward_nodes_missing", &labels)
            .set((cluster.nodes_max as usize).saturating_sub(cluster.nodes_ready) as f64),
    }
}

fn measure_plan(api: &Api, plan: &RegionPlan) {
    gauge!("sunward_planner_heard")
        .set(u8::from(plan.mode == PlannerMode::Paused || plan.planned_at.is_some()));
    let policy = api.policies.borrow();
    for team in [None].into_iter().chain(policy.teams.iter().map(|team| Some(&team.name))) {
        let spend = plan.spend.iter().find(|spend| spend.team.as_ref() == team);
        let labels = [("team", team.map_or("_fleet", TeamName::as_str).to_owned())];
        gauge!("sunward_spent_usd", &labels).set(spend.map_or(0.0, |spend| spend.spent_usd));
        gauge!("sunward_cap_usd", &labels)
            .set(spend.and_then(|spend| spend.cap_usd).unwrap_or(f64::INFINITY));
    }
}

async fn measure_peer(api: &Api, peer: &RegionName) {
    let answer = tokio::time::timeout(PEER_PATIENCE, api.relay.call(peer, calls::Ping, ())).await;
    gauge!("sunward_peer_reachable", "peer" => peer.to_string()).set(u8::from(matches!(answer, Ok(Ok(_)))));
}

/// Prometheus sees no rise in a counter that first appears at 1, so an alert would miss the first failure.
fn start_counters(api: &Api) {
    use NotificationKind::{AtRisk, Cancelled, Failed, Succeeded};
    for kind in [Succeeded, Failed, Cancelled, AtRisk] {
        metrics::counter!("sunward_notifications_total", "kind" => kind.to_string()).increment(0);
    }
    for webhook in &api.policies.borrow().webhooks {
        metrics::counter!("sunward_webhook_failures_total", "webhook" => webhook.name.to_string())
            .increment(0);
    }
    for name in ["sunward_backup_failures_total", "sunward_provider_failures_total"] {
        metrics::counter!(name).increment(0);
    }
}
