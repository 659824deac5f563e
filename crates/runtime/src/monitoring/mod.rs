//! An agent's HTTP endpoint for Prometheus and for health checks.
//!
//! It runs on the same thread as the agent's actors, so a reply proves that they are not stuck.

mod catalogue;

use std::net::{SocketAddr, TcpListener};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_nats::connection::State;
use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use metrics_exporter_prometheus::PrometheusBuilder;
use sunward_protocol::agent::Role;
use tokio::sync::{mpsc, oneshot};

use crate::Error;

/// The environment variable that sets the endpoint's address. Only one process can bind that address, so an
/// agent removes the variable from its children's environment.
pub const METRICS_VARIABLE: &str = "SUNWARD_METRICS";

const BUCKETS_SECONDS: [f64; 9] = [0.0001, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0];
/// How often samples are moved into histogram buckets. Otherwise they would accumulate while nobody scrapes.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);
const READINESS_TIMEOUT: Duration = Duration::from_secs(5);

/// `Ok` if the agent is ready, and otherwise the reason that it is not.
pub(crate) type Readiness = Result<(), String>;

/// The channel for asking the agent whether it is ready. It is set once the agent has started, and is global
/// like the metrics recorder.
static READINESS_REQUESTS: OnceLock<mpsc::Sender<oneshot::Sender<Readiness>>> = OnceLock::new();

static IS_STANDING_BY: AtomicBool = AtomicBool::new(false);

/// Records whether the process is a standby that follows its leader. Such a process is ready, although it serves
/// nothing.
pub(crate) fn set_standing_by(is_standing_by: bool) {
    IS_STANDING_BY.store(is_standing_by, Ordering::Relaxed);
    metrics::gauge!("sunward_standing_by").set(u8::from(is_standing_by));
}

/// Starts the endpoint. Call it inside an actix system, before running the agent.
pub fn serve_metrics(address: SocketAddr, role: &Role) -> Result<(), Error> {
    let unusable = |error: &dyn std::fmt::Display| {
        Error::Config(format!("cannot serve metrics on {address}: {error}; give --metrics another address"))
    };
    let listener = TcpListener::bind(address)
        .and_then(|listener| {
            listener.set_nonblocking(true).and_then(|()| tokio::net::TcpListener::from_std(listener))
        })
        .map_err(|error| unusable(&error))?;
    let mut builder = PrometheusBuilder::new().add_global_label("agent", role.command());
    if let Role::Region { region } | Role::Node { region, .. } = role {
        builder = builder.add_global_label("region", region.as_str());
    }
    let recorder = builder.set_buckets(&BUCKETS_SECONDS).and_then(PrometheusBuilder::install_recorder);
    let recorder = recorder.map_err(|error| unusable(&error))?;
    describe();
    let upkeep_handle = recorder.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(UPKEEP_INTERVAL).await;
            upkeep_handle.run_upkeep();
        }
    });
    let scrape = async move || {
        metrics::gauge!("sunward_ready").set(u8::from(check_readiness().await.is_ok()));
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], recorder.render())
    };
    let ready = async || {
        check_readiness()
            .await
            .map(|()| "ready\n")
            .map_err(|why| (StatusCode::SERVICE_UNAVAILABLE, why + "\n"))
    };
    let routes = Router::new()
        .route("/metrics", get(scrape))
        .route("/healthz", get("alive\n"))
        .route("/readyz", get(ready));
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(())
}

fn describe() {
    catalogue::COUNTERS.iter().for_each(|(name, help)| metrics::describe_counter!(*name, *help));
    catalogue::GAUGES.iter().for_each(|(name, help)| metrics::describe_gauge!(*name, *help));
    catalogue::HISTOGRAMS.iter().for_each(|(name, help)| metrics::describe_histogram!(*name, *help));
    metrics::gauge!("sunward_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
}

/// Marks the agent as started, and answers readiness checks from then on. `measure` runs for each check, and
/// sets the gauges that are computed on demand.
pub(crate) fn serve_scrapes(nats: async_nats::Client, measure: impl AsyncFn() -> Readiness + 'static) {
    let (agent, mut requests) = mpsc::channel::<oneshot::Sender<Readiness>>(16);
    _ = READINESS_REQUESTS.set(agent);
    actix::spawn(async move {
        while let Some(reply_to) = requests.recv().await {
            let connected = match nats.connection_state() {
                State::Connected => Ok(()),
                _ => Err("it is not connected to NATS".into()),
            };
            _ = reply_to.send(connected.and(measure().await));
        }
    });
}

async fn check_readiness() -> Readiness {
    if IS_STANDING_BY.load(Ordering::Relaxed) {
        return Ok(());
    }
    let (reply_to, answer) = oneshot::channel();
    READINESS_REQUESTS.get().ok_or("it is starting")?.try_send(reply_to).map_err(|_| "it is busy")?;
    let answer = tokio::time::timeout(READINESS_TIMEOUT, answer).await;
    answer.ok().and_then(Result::ok).ok_or("it does not answer; its disk may have stalled")?
}
