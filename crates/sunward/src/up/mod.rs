//! `sunward up`: runs a whole fleet on this machine, with the same processes as a real deployment.

mod children;
mod fleet;
mod registry;
mod targets;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use sunward_client::Client;
use sunward_domain::RegionName;
use sunward_protocol::api::{ClientFile, Fleet};
use tokio::signal::unix::{SignalKind, signal};

use self::fleet::{LocalFleet, wait_for_ports};
use self::targets::Targets;
use crate::init::{self, DEFAULT_CLIENT, FleetOptions, FleetSpec};

pub use self::registry::{home, running_fleet};

const LOCK: &str = "up.lock";
const START_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    fleet: FleetOptions,
    /// The folder for the fleet's state and credentials [default: ~/.local/state/sunward/fleet]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Serve each agent's metrics on a spare port, and list the ports in targets.json for
    /// Prometheus
    #[arg(long)]
    metrics: bool,
    /// A jobs file of past jobs, to train the regions' forecasts on
    #[arg(long, value_name = "JOBS.csv")]
    history: Option<PathBuf>,
}

/// Optional settings for the agents of a local fleet.
pub struct AgentOptions<'a> {
    pub history: Option<&'a Path>,
    pub metrics: bool,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let folder = options.dir.map_or_else(|| home().map(|home| home.join("fleet")), Ok)?;
    let spec = options.fleet.with_previous_paths(&folder)?.load(&folder)?;
    serve(&spec, AgentOptions { history: options.history.as_deref(), metrics: options.metrics }, async || {
        let regions: Vec<_> = spec.regions().map(RegionName::as_str).collect();
        note!("Sunward is up in {}, with its state in {}.", regions.join(", "), spec.folder.display());
        note!(
            "In another terminal, try `sunward run -- hostname` or `sunward dashboard`. Ctrl-C stops it all."
        );
        std::future::pending().await
    })
    .await
}

/// Runs the fleet until `once_ready` returns or a signal arrives, then stops the fleet and all its
/// jobs.
pub async fn serve(
    spec: &FleetSpec,
    agent_options: AgentOptions<'_>,
    once_ready: impl AsyncFnOnce() -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let stopped = crate::stop::signal()?;
    let mut hung_up = signal(SignalKind::hangup())?;
    let mut fleet = LocalFleet::claim(spec)?;
    let written = init::write_fleet(spec)?;
    let client = written.default_client;
    let dashboard_port = written.dashboard_port.context("the fleet has no port for its dashboard")?;
    wait_for_ports(&[&written.ports[..], &[dashboard_port]].concat())?;
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", dashboard_port)).await?;
    let dashboard =
        sunward_dashboard::serve(listener, spec.regions().map(|region| spec.clients_of(region)).collect());
    let mut targets = Targets::on(if agent_options.metrics { written.spare_ports } else { Vec::new() });
    fleet.start(agent_options.history, written.ports[0], &mut targets)?;
    targets.write(&spec.folder)?;
    let work = async {
        tokio::time::timeout(START_TIMEOUT, until_ready(&client)).await.with_context(|| {
            format!(
                "the fleet was not ready within {START_TIMEOUT:?}; see the logs in {}",
                spec.folder.join("logs").display()
            )
        })?;
        if let Some(other) = running_fleet() {
            let file = other.join(DEFAULT_CLIENT);
            note!(
                "Commands now use this fleet. To use the one that was already running, set SUNWARD_CLIENT={}",
                file.display()
            );
        }
        let _entry = registry::register(&spec.folder)
            .inspect_err(|error| note!("clients will need SUNWARD_CLIENT: {error:#}"));
        init::write_json(&spec.folder.join(DEFAULT_CLIENT), &client)?;
        once_ready().await
    };
    tokio::select! {
        done = work => done,
        failure = dashboard => failure.context("the dashboard has stopped"),
        failure = fleet.supervise() => failure.map(|never| match never {}),
        () = stopped => Ok(()),
        _ = hung_up.recv() => Ok(()),
    }
}

async fn until_ready(file: &ClientFile) {
    let is_whole = |fleet: &Fleet| {
        let mut clusters = fleet.regions.iter().flat_map(|region| &region.clusters);
        fleet.unreachable.is_empty()
            && clusters.all(|cluster| {
                cluster.purchase.is_rented() || cluster.nodes_ready >= cluster.nodes_max as usize
            })
    };
    while !async { Client::connect(file).await?.fleet().await }.await.is_ok_and(|fleet| is_whole(&fleet)) {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
