//! `sunward global`, `region` and `node`: the long-running processes of a fleet.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::mem::ManuallyDrop;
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

/// The address of the instance metadata service, which is the same on AWS, GCP and Azure.
const CLOUD_METADATA: &str = "http://169.254.169.254";

#[derive(Subcommand)]
pub enum Command {
    /// Run the planner, which advises the regions where jobs are cheapest to run
    Global(Common),
    /// Run the scheduler of one region and its clusters
    Region {
        #[command(flatten)]
        common: Common,
        /// The folder for the region's state database and store
        #[arg(long)]
        dir: PathBuf,
        /// A jobs file of past jobs, to train a new region's forecast on
        #[arg(long, value_name = "JOBS.csv")]
        history: Option<PathBuf>,
        /// Holidays and seasons for the forecast, in addition to the country's. May be repeated
        #[arg(long = "calendar", value_name = "FILE.ics")]
        calendars: Vec<PathBuf>,
        /// The device that computes forecasts: auto, cpu or cuda
        #[arg(long, default_value = "cpu")]
        device: DeviceChoice,
        /// Ignore the topology's store and providers: keep files in --dir, and run rented nodes as
        /// local processes
        #[arg(long)]
        emulate: bool,
    },
    /// Run a node agent. If it is stopped, its jobs keep running, or on a rented node, save and move
    Node(Node),
}

#[derive(Args)]
pub struct Node {
    #[command(flatten)]
    common: Common,
    /// The folder for the files of this node's attempts
    #[arg(long)]
    dir: PathBuf,
    /// The name of a rented node, as Sunward passed it to the provider
    #[arg(long)]
    name: Option<NodeName>,
    /// The address at which the other nodes of a gang reach this node [default: the local address
    /// of its NATS connection]
    #[arg(long, env = "SUNWARD_ADDRESS")]
    address: Option<String>,
    /// Offer only these GPUs or MIG slices, by UUID or index
    #[arg(long, env = "SUNWARD_DEVICES", value_delimiter = ',', value_name = "A,B")]
    devices: Option<Vec<String>>,
    /// This node's rack or network fabric. Gangs are placed within one rack where possible
    #[arg(long, env = "SUNWARD_RACK")]
    rack: Option<String>,
    /// Report the GPUs, CPUs and memory that the topology lists, without detecting any hardware
    #[arg(long, env = "SUNWARD_EMULATE", value_parser = BoolishValueParser::new())]
    emulate: bool,
    /// The parent cgroup for jobs that do not run in containers [default: /sys/fs/cgroup/sunward,
    /// or none with --emulate]
    #[arg(long, env = "SUNWARD_CGROUP", value_name = "DIR")]
    cgroup: Option<PathBuf>,
    /// Do not create cgroups; run jobs in the agent's own cgroup
    #[arg(long, env = "SUNWARD_NO_CGROUP", value_parser = BoolishValueParser::new())]
    no_cgroup: bool,
    /// The metadata service to poll if the cluster sets `spot_notices` [default: the cloud's own,
    /// or none with --emulate]
    #[arg(long, env = "SUNWARD_METADATA", value_name = "URL")]
    metadata: Option<String>,
}

#[derive(Args)]
pub struct Common {
    /// The configuration folder that `sunward init` wrote for this process
    #[arg(long)]
    site: PathBuf,
    /// Serve /metrics, /healthz and /readyz on this address, such as 127.0.0.1:9400
    #[arg(long, env = METRICS_VARIABLE, value_name = "ADDRESS")]
    metrics: Option<SocketAddr>,
    /// The format of the log on standard error
    #[arg(long, env = "SUNWARD_LOG_FORMAT", value_enum, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

impl Command {
    pub fn site(&self) -> &Path {
        let (Self::Global(common) | Self::Region { common, .. } | Self::Node(Node { common, .. })) = self;
        &common.site
    }

    /// Runs the agent until it fails or is signalled. Only a rented node has a shutdown step, because all
    /// durable state is always on disk.
    pub fn run(self) -> anyhow::Result<()> {
        // Dropping the system would wait for its threads, and would panic if an actor had yet to start.
        let system = ManuallyDrop::new(actix::System::new());
        system.block_on(async { self.serve(crate::stop::signal()?).await })
    }

    async fn serve(self, stopped: impl Future<Output = ()>) -> anyhow::Result<()> {
        let program = std::env::current_exe()?;
        match self {
            Self::Global(common) => until(stopped, sunward_runtime::run_global(&common.load(None)?)).await?,
            Self::Region { common, dir, history, calendars, device, emulate } => {
                let site = common.load(Some(&dir))?;
                let history = match history {
                    Some(path) => {
                        sunward_formats::jobs::read_history(&path, &site.topology, &site.region()?.name)?
                    }
                    None => Vec::new(),
                };
                let mut calendar = Calendar::of(site.region()?);
                let device = Device::open(device)?;
                calendars.iter().try_for_each(|file| calendar.read(file))?;
                let options =
                    RegionOptions { state: dir, program, history, calendar, device, is_emulated: emulate };
                until(stopped, sunward_runtime::run_region(&site, options)).await?
            }
            Self::Node(node) => {
                node.common.start()?;
                sunward_runtime::run_node(&node.common.site.clone(), node.options(program)?, stopped).await?
            }
        }
        Ok(())
    }
}

/// Runs an agent that ends only by failing, and ends the process when `stopped` resolves.
async fn until<E>(
    stopped: impl Future<Output = ()>,
    agent: impl Future<Output = Result<Infallible, E>>,
) -> Result<(), E> {
    tokio::select! {
        Err(failure) = agent => Err(failure),
        () = stopped => std::process::exit(0),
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
        ensure!(devices.as_ref().is_none_or(are_distinct), "--devices lists a device twice");
        let cgroup =
            if self.no_cgroup { None } else { self.cgroup.or((!is_emulated).then(Cgroups::usual_root)) };
        let metadata = self.metadata.or((!is_emulated).then(|| CLOUD_METADATA.into()));
        Ok(NodeOptions { name, address, rack, devices, is_emulated, cgroup, metadata, state, program })
    }
}

impl Common {
    fn load(&self, state: Option<&Path>) -> anyhow::Result<AgentConfig> {
        self.start()?;
        Ok(AgentConfig::load(&self.site, state)?)
    }

    /// Sets up the process: its panic hook, log and metrics endpoint.
    fn start(&self) -> anyhow::Result<()> {
        // Abort on any panic. Otherwise actix would continue without the failed actor, whereas a
        // restart rebuilds it from disk.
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
