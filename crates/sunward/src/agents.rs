//! The three agents, as they are deployed.

use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use sunward_domain::wire::Hardware;
use sunward_domain::{ClusterName, NodeName};
use sunward_forecast::{Calendar, Device, DeviceChoice};
use sunward_runtime::{NodeOptions, RegionOptions, Site};
use tracing_subscriber::EnvFilter;

#[derive(Subcommand)]
pub enum Command {
    /// Run the global planner
    Global(Common),
    /// Run a region, with its clusters
    Region {
        #[command(flatten)]
        common: Common,
        /// Where the region keeps its record and its store
        #[arg(long)]
        dir: PathBuf,
        /// A jobs file of past work, for a new region's forecast to learn from
        #[arg(long, value_name = "JOBS.csv")]
        history: Option<PathBuf>,
        /// Holidays and seasons for its forecast, beyond its country's. May be given several times
        #[arg(long = "calendar", value_name = "FILE.ics")]
        calendars: Vec<PathBuf>,
        /// Where its forecasts are made: auto, cpu or cuda
        #[arg(long, default_value = "cpu")]
        device: DeviceChoice,
    },
    /// Run a node's agent. Its jobs go on when it stops
    Node {
        #[command(flatten)]
        common: Common,
        /// Where the node keeps its attempts
        #[arg(long)]
        dir: PathBuf,
        #[arg(long)]
        cluster: ClusterName,
        /// Unique in the region
        #[arg(long)]
        name: NodeName,
        /// The host name or IP address at which the other nodes of a gang reach this one
        #[arg(long, default_value = "127.0.0.1")]
        address: String,
        /// The GPUs or MIG slices to hand out, by index or UUID [default: 0 up to the cluster's count]
        #[arg(long, value_delimiter = ',', value_name = "A,B")]
        devices: Option<Vec<String>>,
        /// Gangs stay within one rack or fabric where they can
        #[arg(long)]
        rack: Option<String>,
    },
}

#[derive(Args)]
pub struct Common {
    /// This agent's folder from `sunward init`
    #[arg(long)]
    site: PathBuf,
    /// Serve Prometheus metrics here, such as 127.0.0.1:9400
    #[arg(long, value_name = "ADDRESS")]
    metrics: Option<SocketAddr>,
}

impl Command {
    /// Stopping needs no tidying up: everything that matters is on disk at all times.
    pub async fn run(self) -> anyhow::Result<()> {
        let stopped = crate::up::stop_signal()?;
        tokio::select! {
            failure = self.serve() => failure.map(|never| match never {}),
            () = stopped => std::process::exit(0),
        }
    }

    async fn serve(self) -> anyhow::Result<std::convert::Infallible> {
        let program = std::env::current_exe()?;
        Ok(match self {
            Self::Global(common) => sunward_runtime::run_global(&common.start(None)?).await?,
            Self::Region { common, dir, history, calendars, device } => {
                let site = common.start(Some(&dir))?;
                let history = match history {
                    Some(path) => {
                        sunward_simulator::read_history(&path, &site.topology, &site.region()?.name)?
                    }
                    None => Vec::new(),
                };
                let (mut calendar, device) = (Calendar::of(site.region()?), Device::open(device)?);
                calendars.iter().try_for_each(|file| calendar.read(file))?;
                let options = RegionOptions { state: dir, program, history, calendar, device };
                sunward_runtime::run_region(&site, options).await?
            }
            Self::Node { common, dir, cluster, name, address, devices, rack } => {
                anyhow::ensure!(
                    (1..=253).contains(&address.len()),
                    "--address must be a host name or an IP address"
                );
                anyhow::ensure!(
                    rack.as_ref().is_none_or(|rack| rack.len() <= 63),
                    "--rack may be at most 63 bytes"
                );
                let are_distinct =
                    |names: &Vec<String>| names.iter().collect::<BTreeSet<_>>().len() == names.len();
                anyhow::ensure!(devices.as_ref().is_none_or(are_distinct), "--devices names a device twice");
                let hardware = Hardware { address, rack, ..Hardware::default() };
                sunward_runtime::run_node(
                    &common.start(Some(&dir))?,
                    NodeOptions { cluster, name, hardware, devices, state: dir, program },
                )
                .await?
            }
        })
    }
}

impl Common {
    fn start(&self, state: Option<&Path>) -> anyhow::Result<Site> {
        // actix would carry on without an actor that panicked. A restart rebuilds it from the disk.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            report(panic);
            std::process::abort();
        }));
        // The NATS library's own debug lines can show what it sends, credentials included.
        let filter = EnvFilter::try_from_env("SUNWARD_LOG")
            .unwrap_or_else(|_| "info".into())
            .add_directive("async_nats=off".parse()?);
        tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_writer(std::io::stderr)
            .with_ansi(std::io::stderr().is_terminal())
            .init();
        self.metrics.map(sunward_runtime::serve_metrics).transpose()?;
        Ok(Site::load(&self.site, state)?)
    }
}
