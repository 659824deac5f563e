//! An agent's endpoint for Prometheus and for health checks. It is served by the thread of the agent's
//! actors, so an answer shows that they are not stuck.

mod catalogue;

use std::net::{SocketAddr, TcpListener};
use std::sync::OnceLock;
use std::time::Duration;

use async_nats::connection::State;
use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use metrics_exporter_prometheus::PrometheusBuilder;
use sunward_protocol::agent::Role;
use tokio::sync::{mpsc, oneshot};

use crate::Error;

/// Its address is for one process, so an agent that starts another must not pass it on.
pub const METRICS_VARIABLE: &str = "SUNWARD_METRICS";

const BUCKETS_SECONDS: [f64; 9] = [0.0001, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0];
/// Histograms keep each sample until they are folded, whether or not anyone scrapes.
const FOLD_EVERY: Duration = Duration::from_secs(5);
const LONGEST_LOOK: Duration = Duration::from_secs(5);

/// Why the agent is not ready, if it is not.
pub(crate) type Readiness = Result<(), String>;

/// Like the recorder of metrics, it is one for the process. It is set when the agent has started.
static AGENT: OnceLock<mpsc::Sender<oneshot::Sender<Readiness>>> = OnceLock::new();

/// Call it inside an actix system, before the agent is run.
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
    let folder = recorder.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(FOLD_EVERY).await;
            folder.run_upkeep();
        }
    });
    let scrape = async move || {
        metrics::gauge!("sunward_ready").set(u8::from(look().await.is_ok()));
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], recorder.render())
    };
    let ready = async || {
        look().await.map(|()| "ready\n").map_err(|why| (StatusCode::SERVICE_UNAVAILABLE, why + "\n"))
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

/// Says that the agent has started. `measure` sets the gauges that are worked out only when they are asked for.
pub(crate) fn serve_scrapes(nats: async_nats::Client, measure: impl AsyncFn() -> Readiness + 'static) {
    let (agent, mut asked) = mpsc::channel::<oneshot::Sender<Readiness>>(16);
    _ = AGENT.set(agent);
    actix::spawn(async move {
        while let Some(asker) = asked.recv().await {
            let connected = match nats.connection_state() {
                State::Connected => Ok(()),
                _ => Err("it is not connected to NATS".into()),
            };
            _ = asker.send(connected.and(measure().await));
        }
    });
}

async fn look() -> Readiness {
    let (asker, answer) = oneshot::channel();
    AGENT.get().ok_or("it is starting")?.try_send(asker).map_err(|_| "it is busy")?;
    let answer = tokio::time::timeout(LONGEST_LOOK, answer).await;
    answer.ok().and_then(Result::ok).ok_or("it does not answer; its disk may have stalled")?
}
