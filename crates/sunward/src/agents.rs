//! The three agents, as they are deployed.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use clap::builder::BoolishValueParser;
use clap::{Args, Subcommand};
use sunward_domain::NodeName;
use sunward_executor::Cgroups;
use sunward_forecast::{Calendar, Device, DeviceChoice};
use sunward_runtime::{AgentConfig, AgentFile, METRICS_VARIABLE, NodeOptions, RegionOptions};

use crate::logging::{self, LogFormat};

/// The same on AWS, GCP and Azure.
const CLOUD_METADATA: &str = "http://169.254.169.254";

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
        /// Keep files in its folder and lease local processes, whatever the topology says
        #[arg(long)]
        emulate: bool,
    },
    /// Run a node's agent. Its jobs go on when it stops
    Node(Node),
}

#[derive(Args)]
pub struct Node {
    #[command(flatten)]
    common: Common,
    /// Where the node keeps its attempts
    #[arg(long)]
    dir: PathBuf,
    /// For a leased node, the name that its provider was given
    #[arg(long)]
    name: Option<NodeName>,
    /// Where the other nodes of a gang reach this one [default: the address from which it reaches NATS]
    #[arg(long, env = "SUNWARD_ADDRESS")]
    address: Option<String>,
    /// The only GPUs or MIG slices to hand out, by UUID or index
    #[arg(long, env = "SUNWARD_DEVICES", value_delimiter = ',', value_name = "A,B")]
    devices: Option<Vec<String>>,
    /// Gangs stay within one rack or fabric where they can
    #[arg(long, env = "SUNWARD_RACK")]
    rack: Option<String>,
    /// Pretend to have the cluster's GPUs, CPUs and memory
    #[arg(long, env = "SUNWARD_EMULATE", value_parser = BoolishValueParser::new())]
    emulate: bool,
    /// The cgroup under which plain jobs get theirs [default: /sys/fs/cgroup/sunward, unless emulating]
    #[arg(long, env = "SUNWARD_CGROUP", value_name = "DIR")]
    cgroup: Option<PathBuf>,
    /// Leave jobs in the agent's own cgroup
    #[arg(long, env = "SUNWARD_NO_CGROUP", value_parser = BoolishValueParser::new())]
    no_cgroup: bool,
    /// Where a cluster with `spot_notices` asks [default: the cloud's own service, unless emulating]
    #[arg(long, env = "SUNWARD_METADATA", value_name = "URL")]
    metadata: Option<String>,
}

#[derive(Args)]
pub struct Common {
    /// This agent's folder from `sunward init`
    #[arg(long)]
    site: PathBuf,
    /// Serve /metrics, /healthz and /readyz here, such as 127.0.0.1:9400
    #[arg(long, env = METRICS_VARIABLE, value_name = "ADDRESS")]
    metrics: Option<SocketAddr>,
    #[arg(long, env = "SUNWARD_LOG_FORMAT", value_enum, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

impl Command {
    pub fn site(&self) -> &Path {
        let (Self::Global(common) | Self::Region { common, .. } | Self::Node(Node { common, .. })) = self;
        &common.site
    }

    /// Stopping needs no tidying up: everything that matters is on disk at all times.
    pub async fn run(self) -> anyhow::Result<()> {
        let stopped = crate::stop::signal()?;
        tokio::select! {
            failure = self.serve() => failure.map(|never| match never {}),
            () = stopped => std::process::exit(0),
        }
    }

    async fn serve(self) -> anyhow::Result<std::convert::Infallible> {
        let program = std::env::current_exe()?;
        Ok(match self {
            Self::Global(common) => sunward_runtime::run_global(&common.load(None)?).await?,
            Self::Region { common, dir, history, calendars, device, emulate } => {
                let site = common.load(Some(&dir))?;
                let history = match history {
                    Some(path) => {
                        sunward_formats::jobs::read_history(&path, &site.topology, &site.region()?.name)?
                    }
                    None => Vec::new(),
                };
                let (mut calendar, device) = (Calendar::of(site.region()?), Device::open(device)?);
                calendars.iter().try_for_each(|file| calendar.read(file))?;
                let options =
                    RegionOptions { state: dir, program, history, calendar, device, is_emulated: emulate };
                sunward_runtime::run_region(&site, options).await?
            }
            Self::Node(node) => {
                node.common.start()?;
                sunward_runtime::run_node(&node.common.site.clone(), node.options(program)?).await?
            }
        })
    }
}

impl Node {
    fn options(self, program: PathBuf) -> anyhow::Result<NodeOptions> {
        let Self { dir: state, name, address, devices, rack, emulate: is_emulated, .. } = self;
        ensure!(
            address.as_ref().is_none_or(|address| (1..=253).contains(&address.len())),
            "--address must be a host name or an IP address"
        );
        ensure!(rack.as_ref().is_none_or(|rack| rack.len() <= 63), "--rack may be at most 63 bytes");
        let are_distinct = |names: &Vec<String>| names.iter().collect::<BTreeSet<_>>().len() == names.len();
        ensure!(devices.as_ref().is_none_or(are_distinct), "--devices names a device twice");
        let cgroup =
            self.cgroup.or((!is_emulated).then(|| Cgroups::USUAL.into())).filter(|_| !self.no_cgroup);
        let metadata = self.metadata.or((!is_emulated).then(|| CLOUD_METADATA.into()));
        Ok(NodeOptions { name, address, rack, devices, is_emulated, cgroup, metadata, state, program })
    }
}

impl Common {
    fn load(&self, state: Option<&Path>) -> anyhow::Result<AgentConfig> {
        self.start()?;
        Ok(AgentConfig::load(&self.site, state)?)
    }

    fn start(&self) -> anyhow::Result<()> {
        // actix would carry on without an actor that panicked. A restart rebuilds it from the disk.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            report(panic);
            std::process::abort();
        }));
        logging::start(self.log_format)?;
        if let Some(address) = self.metrics {
            sunward_runtime::serve_metrics(address, &AgentFile::read(&self.site)?.role)?;
        }
        Ok(())
    }
}
