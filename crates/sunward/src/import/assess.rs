//! `sunward assess`: imports each site's history, and simulates what Sunward would have saved.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::Args;
use sunward_domain::{RegionName, Topology, Usd};
use sunward_formats::document;
use sunward_formats::import::{Prices, Site, StartingFleet};
use sunward_formats::jobs::jobs_file;

use super::assumption_flags::{AssumptionFlags, amount};
use crate::terminal::{local_time, plain};
use crate::{output, simulate};

/// The longest region name that leaves space for a cluster suffix within the 40-character limit on
/// names.
const LONGEST_REGION: usize = 40 - "-on-demand".len();
const SCENARIO: &str = "scenario.toml";

#[derive(Args)]
pub struct Options {
    /// A site's name, its time zone, and its history in a format that `import` reads. Repeat for
    /// each site
    #[arg(long, num_args = 3, value_names = ["NAME", "TZ", "FILE"], required = true)]
    site: Vec<String>,
    /// A new folder for the report, the topology, the jobs and the scenario
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The on-demand price of a GPU-hour, for jobs that a site cannot finish in time
    #[arg(long, value_name = "USD", default_value_t = 4.0, value_parser = amount)]
    usd_per_gpu_hour: f64,
    /// The price of moving one GB between sites
    #[arg(long, value_name = "USD", default_value_t = 0.05, value_parser = amount)]
    usd_per_gb: f64,
    #[command(flatten)]
    assumption_flags: AssumptionFlags,
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let out = &options.out;
    let assumptions = options.assumption_flags.assumptions();
    let mut sites = Vec::<Site>::new();
    let is_new = !out.exists() || out.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    ensure!(is_new, "{} is there already, and may hold your changes; give --out a new folder", out.display());
    let mut assumed = Vec::new();
    for [name, zone, file] in options.site.as_chunks().0 {
        let region: RegionName = name.parse().context("--site")?;
        ensure!(
            region.as_str().len() <= LONGEST_REGION,
            "--site {region}: use at most {LONGEST_REGION} letters"
        );
        ensure!(
            sites.iter().all(|site| site.region != region),
            "--site {region} is given twice; join its files"
        );
        let zone = sunward_domain::zone::parse(zone).with_context(|| format!("--site {region}"))?;
        let (history, summary) = super::read(Path::new(file), Some(&region), zone, &assumptions)?;
        note!("{}\n", summary.text());
        assumed.extend(summary.assumed.iter().map(|it| {
            format!("Assumed for {} of the {} jobs of {region}: {}.", it.count, summary.jobs, it.text)
        }));
        sites.push(Site { region, zone, history });
    }
    let prices = Prices { usd_per_gpu_hour: options.usd_per_gpu_hour, usd_per_gb: options.usd_per_gb };
    let fleet = StartingFleet::of(&sites, assumptions.gpus_per_node, prices).map_err(anyhow::Error::msg)?;
    document::from_toml::<Topology>(&fleet.topology).context("these sites do not form a valid topology")?;

    std::fs::create_dir_all(out).with_context(|| format!("cannot make {}", out.display()))?;
    output::write(&out.join("topology.toml"), &fleet.topology)?;
    output::write(&out.join("jobs.csv"), jobs_file(&fleet.jobs))?;
    output::write(&out.join("history.csv"), jobs_file(&fleet.history))?;
    let of_the_fleet = describe(&sites, &fleet, prices);
    say!("The fleet is assumed to be\n  {}", of_the_fleet.join("\n  "));
    let outside = sites.iter().map(|site| site.history.jobs.len()).sum::<usize>() - fleet.jobs.len();
    let from = local_time(fleet.span.0);
    let until = local_time(fleet.span.1);
    say!(
        "Replaying {from} to {until}, which every file covers. Jobs submitted outside that period: {outside}\n"
    );
    assumed.insert(0, format!("The fleet is assumed to be {}.", of_the_fleet.join("; ")));
    output::write(&out.join(SCENARIO), fleet.scenario(&assumed))?;
    simulate::run(&simulate::Options::for_assessment(out.join(SCENARIO), out.join("report.html")))?;
    say!(
        "The baseline \"A queue per region\" rents at the last moment to meet the assumed deadlines. \"Queues alone\" never rents."
    );
    let folder = plain(&out.display().to_string());
    say!(
        "Correct {folder}/topology.toml, and run `sunward simulate {folder}/{SCENARIO} --report {folder}/corrected.html`."
    );
    Ok(())
}

fn describe(sites: &[Site], fleet: &StartingFleet, prices: Prices) -> Vec<String> {
    let own = sites.iter().zip(&fleet.nodes).map(|(site, nodes)| {
        let ground = if site.history.peak.is_some() { "its peak usage" } else { "its mean load" };
        format!("{}: {nodes} nodes of {} GPUs, based on {ground}", site.region, fleet.gpus_per_node)
    });
    let rent = Usd(prices.usd_per_gpu_hour);
    let egress = prices.usd_per_gb;
    let rented = format!(
        "the same number of nodes on demand, at {rent} a GPU-hour, and no spot; all GPUs alike; ${egress} a GB between sites"
    );
    own.chain([rented]).collect()
}
