//! `sunward fleet`, and the operators' commands that change nodes, clusters and regions.

use anyhow::ensure;
use clap::Subcommand;
use sunward_client::Client;
use sunward_domain::{Bytes, ClusterName, NodeName, RegionName, Usd};
use sunward_protocol::api::{Fleet, PriceRequest, RegionStatus};

use crate::connect::connect;
use crate::format::Format;
use crate::terminal::{Table, colour, headed_table, sparkline};

#[derive(Subcommand)]
pub enum Command {
    /// Show each region's local time, queue, forecast and clusters
    Fleet(Format),
    /// Stop placing jobs on a node, cluster or region, and move its resumable jobs away (operators
    /// only)
    Drain {
        /// The name of a node, cluster or region
        place: NodeName,
        /// Also stop jobs that are not resumable and would have to start over
        #[arg(long)]
        force: bool,
    },
    /// Return a drained node, cluster or region to service (operators only)
    Undrain { place: NodeName },
    /// Declare a region lost, so that the other regions take back the jobs they sent there
    /// (operators only)
    DeclareLost {
        region: RegionName,
        /// Proceed even if the region responds. Other regions' jobs there are stopped, and lose the
        /// work they did there
        #[arg(long)]
        force: bool,
    },
    /// Remove a rented node immediately, as a spot reclaim would (operators only)
    Reclaim { node: NodeName },
    /// Set a rented cluster's price, or how many of its nodes are available (operators only)
    #[command(group = clap::ArgGroup::new("quote").required(true).multiple(true), override_usage = "sunward price <CLUSTER> [USD] [--nodes N] [--reset]")]
    Price {
        cluster: ClusterName,
        /// The price of a GPU-hour, before any off-peak discount
        #[arg(group = "quote", value_parser = parse_usd)]
        usd: Option<f64>,
        /// The most nodes that may be rented
        #[arg(long, group = "quote")]
        nodes: Option<u32>,
        /// Return to the price and size in the topology
        #[arg(long, group = "quote", conflicts_with_all = ["usd", "nodes"])]
        reset: bool,
    },
}

fn parse_usd(text: &str) -> Result<f64, &'static str> {
    let usd =
        text.trim().trim_start_matches('$').parse().ok().filter(|usd: &f64| usd.is_finite() && *usd >= 0.0);
    usd.ok_or("give an amount in US dollars, such as 4.50")
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        let client = connect().await?;
        match self {
            Self::Fleet(format) => format.print(&client.fleet().await?, show),
            Self::Drain { place, force } => say!("{} is drained", client.drain(place, force).await?.place),
            Self::Undrain { place } => say!("{} is in use again", client.undrain(place).await?.place),
            Self::DeclareLost { region, force } => declare_lost(&client, region, force).await?,
            Self::Reclaim { node } => say!("{} is being reclaimed", client.reclaim(node).await?.node),
            Self::Price { cluster, usd, nodes, reset } => {
                let now =
                    client.set_price(&PriceRequest { cluster, usd_per_gpu_hour: usd, nodes, reset }).await?;
                let discount =
                    if usd.is_some_and(|usd| now.usd_per_gpu_hour < usd) { " off-peak" } else { "" };
                let price = Usd(now.usd_per_gpu_hour);
                let offered = now.nodes_offered.unwrap_or_default();
                say!(
                    "{} now costs {price} a GPU-hour{discount}, with {offered} of its {} nodes available",
                    now.name,
                    now.nodes_max
                );
            }
        }
        Ok(())
    }
}

async fn declare_lost(client: &Client, region: RegionName, force: bool) -> anyhow::Result<()> {
    let answers = client.fleet().await?.regions.iter().any(|other| other.name == region);
    ensure!(
        force || !answers,
        "{region} still responds; use `sunward drain {region}` to empty it without losing work, or add --force"
    );
    let fleet = client.declare_lost(region.clone()).await?;
    let is_lost = |other: &RegionName| fleet.regions.iter().any(|status| status.lost.contains(other));
    let unreachable: Vec<_> = fleet
        .unreachable
        .iter()
        .filter(|other| **other != region && !is_lost(other))
        .map(RegionName::as_str)
        .collect();
    say!("{region} is declared lost");
    ensure!(
        unreachable.is_empty(),
        "{} did not answer, and no job can be taken back until it does; run this again later, or declare it lost too",
        unreachable.join(" and ")
    );
    Ok(())
}

fn show_regions(fleet: &Fleet) {
    const DEMAND: &str = "NEW DEMAND, NEXT 24 HOURS";
    let answered = fleet.regions.iter().map(|region| {
        let [demand, peak] = outlook(region);
        [
            region.name.to_string(),
            region.local_time.clone(),
            region.running.to_string(),
            region.pending.to_string(),
            demand,
            peak,
        ]
    });
    let unreachable = fleet.unreachable.iter().map(|name| {
        let is_lost = fleet.regions.iter().any(|region| region.lost.contains(name));
        [name.as_str(), if is_lost { "declared lost" } else { "unreachable" }, "", "", "", ""]
            .map(str::to_owned)
    });
    let colours = fleet.regions.iter().map(|_| colour::NONE).chain(std::iter::repeat(colour::BAD));
    Table::headed(
        ["REGION", "LOCAL TIME", "RUNNING", "PENDING", DEMAND, "PEAK"],
        answered.chain(unreachable),
    )
    .truncating(&[DEMAND])
    .optional_columns(&["PEAK"])
    .colouring("LOCAL TIME", colours)
    .print();
}

fn show(fleet: &Fleet) {
    show_regions(fleet);
    say!("");
    let clusters = fleet.regions.iter().flat_map(|region| &region.clusters).map(|cluster| {
        let rent = if cluster.purchase.is_rented() {
            Usd(cluster.usd_per_gpu_hour).to_string()
        } else {
            String::new()
        };
        [
            cluster.name.to_string(),
            cluster.purchase.to_string(),
            cluster.gpu_model.clone(),
            format!("{}/{}", cluster.nodes_ready, cluster.nodes_max),
            format!("{}/{}", cluster.gpus_used, cluster.gpus_ready),
            cluster.gpus_busy.map(|gpus| gpus.to_string()).unwrap_or_default(),
            rent,
            cluster.leases.iter().map(NodeName::as_str).collect::<Vec<_>>().join(" "),
        ]
    });
    headed_table(
        ["CLUSTER", "PURCHASE", "GPU", "NODES UP", "GPUS USED", "BUSY", "PER GPU-HOUR", "LEASED"],
        clusters,
    );
    for cluster in fleet.regions.iter().flat_map(|region| &region.clusters) {
        cluster.refusal.inspect(|why| say!("{} {why}", cluster.name));
        for (limit, nodes) in &cluster.unenforced {
            say!(
                "{} cannot limit plain jobs' {limit} on {nodes} of its nodes; see `sunward doctor` there",
                cluster.name
            );
        }
    }
    let teams = fleet.regions.iter().flat_map(|region| region.teams.iter().map(move |team| (region, team)));
    let teams: Vec<_> = teams
        .map(|(region, team)| {
            [
                team.team.to_string(),
                region.name.to_string(),
                team.gpus_used.to_string(),
                team.gpus_share.to_string(),
            ]
        })
        .collect();
    if !teams.is_empty() {
        say!("");
        headed_table(["TEAM", "REGION", "GPUS USED", "FAIR SHARE"], teams);
    }
    let faults = fleet.regions.iter().flat_map(|region| &region.clusters).flat_map(|cluster| &cluster.faults);
    let faults: Vec<_> =
        faults.map(|fault| [fault.node.to_string(), fault.gpu.to_string(), fault.why.clone()]).collect();
    if !faults.is_empty() {
        say!("");
        headed_table(["NODE", "GPU", "OUT OF USE"], faults);
    }
    let unhealthy =
        fleet.regions.iter().flat_map(|region| &region.clusters).flat_map(|cluster| &cluster.unhealthy);
    let unhealthy: Vec<_> = unhealthy.map(|(node, why)| [node.to_string(), why.clone()]).collect();
    if !unhealthy.is_empty() {
        say!("");
        headed_table(["NODE", "OUT OF SERVICE"], unhealthy);
    }
    let stores: Vec<_> = fleet
        .regions
        .iter()
        .flat_map(|region| store_problems(region).map(|problem| [region.name.to_string(), problem]))
        .collect();
    if !stores.is_empty() {
        say!("");
        headed_table(["REGION", "STORE"], stores);
    }
    let drained: Vec<_> =
        fleet.regions.iter().flat_map(|region| &region.drained).map(NodeName::as_str).collect();
    if !drained.is_empty() {
        say!("\nDrained: {}", drained.join(" "));
    }
    for region in fleet.regions.iter().filter(|region| !region.awaits.is_empty()) {
        let what = if region.is_recovering {
            "has been restored, and accepts no jobs"
        } else {
            "is checking which regions hold its jobs, and moves none"
        };
        say!("\n{} {what} until it gets a reply from: {}", region.name, region.awaits.join(" "));
    }
}

/// Each reason for which the region's store refuses files.
pub fn store_problems(region: &RegionStatus) -> impl Iterator<Item = String> {
    let full_teams = region.store.iter().flat_map(|store| &store.teams).filter(|team| team.is_full());
    let over_quota = full_teams.map(|team| {
        format!("team {} has used its storage quota, with {}", team.team, Bytes(team.used_bytes).rounded())
    });
    region.store.iter().filter_map(|store| store.problem.clone()).chain(over_quota)
}

/// Returns a sparkline of the region's median forecast for the next 24 hours, and the peak of that
/// forecast.
fn outlook(region: &RegionStatus) -> [String; 2] {
    let medians: Vec<_> = region.forecast.iter().take(24).map(|gpus| gpus.p50).collect();
    let Some(peak) = medians.iter().copied().reduce(f32::max) else {
        return ["no history yet".into(), String::new()];
    };
    [sparkline(&medians, 0.0..peak.max(1.0)), format!("{peak:.0} GPUs")]
}
