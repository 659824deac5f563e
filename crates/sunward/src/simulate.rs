//! `sunward simulate`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::{Args, ValueEnum};
use serde::Serialize;
use sunward_domain::{ClusterName, Policy, Usd, document};
use sunward_forecast::{Calendar, Device, Forecaster};
use sunward_simulator::{Figures, ForecastMode, Ledger, Scenario, replay, round_for};

use crate::jobs::Format;
use crate::terminal::{self, table, with_progress};

/// Each with its heading, and its file under `policies/`.
const BUILT_IN: [(&str, &str, &str); 4] = [
    ("default", "Sunward", ""),
    ("reactive", "Reactive", include_str!("../../../policies/reactive.toml")),
    ("cheapest", "Cheapest at once", include_str!("../../../policies/cheapest.toml")),
    ("queue-per-region", "A queue per region", include_str!("../../../policies/queue-per-region.toml")),
];
const MAX_LOAD: f64 = 10.0;

#[derive(Args)]
pub struct Options {
    /// Without it, a generated scenario is run beside a queue per region
    #[arg(value_name = "SCENARIO.toml")]
    scenario: Option<PathBuf>,
    /// A file, or default, reactive, cheapest or queue-per-region. Several are shown side by side
    #[arg(long, value_name = "FILE")]
    policy: Vec<PathBuf>,
    /// Also run the three plain policies
    #[arg(long)]
    compare: bool,
    #[arg(long, value_enum, default_value_t = Forecast::Learned)]
    forecast: Forecast,
    /// The same seed gives the same run. Others show how much is chance
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Write the first run's attempts.csv and leases.csv here
    #[arg(long, value_name = "DIR")]
    ledger: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    what_if: WhatIf,
}

#[derive(Args, Default)]
#[command(next_help_heading = "What if, shown beside the scenario as it is")]
struct WhatIf {
    /// The fleet were this one
    #[arg(long, value_name = "FILE")]
    topology: Option<PathBuf>,
    /// A cluster had this many nodes. May be repeated
    #[arg(long, value_name = "CLUSTER=N", value_parser = parse_nodes)]
    nodes: Vec<(ClusterName, u32)>,
    /// There were this many times as many jobs, such as 0.8 or 1.25
    #[arg(long, value_name = "TIMES", value_parser = parse_load)]
    load: Option<f64>,
}

fn parse_nodes(text: &str) -> anyhow::Result<(ClusterName, u32)> {
    const FORM: &str = "give a cluster and a number of nodes, such as tokyo-a=12";
    let (cluster, nodes) = text.split_once('=').context(FORM)?;
    Ok((cluster.parse()?, nodes.trim().parse().ok().context(FORM)?))
}

fn parse_load(text: &str) -> Result<f64, String> {
    let load = text.trim().parse().ok().filter(|load| *load > 0.0 && *load <= MAX_LOAD);
    load.ok_or_else(|| format!("give a number above 0 and up to {MAX_LOAD}"))
}

impl WhatIf {
    fn describe(&self, changed: &Scenario) -> String {
        let topology = self.topology.iter().map(|path| format!("the fleet were {}", path.display()));
        let nodes = self.nodes.iter().map(|(cluster, nodes)| format!("{cluster} had {nodes} nodes"));
        let load = self.load.map(|_| format!("there were {} jobs", changed.jobs.len()));
        topology.chain(nodes).chain(load).collect::<Vec<_>>().join(", ")
    }

    fn apply(&self, scenario: &Scenario, seed: u64) -> anyhow::Result<Option<Scenario>> {
        if self.topology.is_none() && self.nodes.is_empty() && self.load.is_none() {
            return Ok(None);
        }
        let mut changed = scenario.clone();
        if let Some(path) = &self.topology {
            changed = changed.on_topology(path)?;
        }
        for (cluster, nodes) in &self.nodes {
            changed = changed.with_nodes(cluster, *nodes).map_err(anyhow::Error::msg).context("--nodes")?;
        }
        Ok(Some(self.load.into_iter().fold(changed, |changed, load| changed.with_load(load, seed))))
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Forecast {
    /// Each region's flat average
    None,
    /// The pretrained model, adapted to each region's own past
    Learned,
    /// The true future arrivals
    Oracle,
}

#[derive(Serialize)]
struct Run {
    #[serde(skip)]
    heading: String,
    policy: String,
    what_if: bool,
    #[serde(flatten)]
    figures: Figures,
}

/// The first run's figures stand at the top, however many there are.
#[derive(Serialize)]
struct Results<'a> {
    #[serde(flatten)]
    first: &'a Figures,
    runs: &'a [Run],
}

impl Options {
    pub fn beside_a_queue_per_region(scenario: PathBuf) -> Self {
        Self {
            scenario: Some(scenario),
            policy: vec![BUILT_IN[0].0.into(), BUILT_IN[3].0.into()],
            compare: false,
            forecast: Forecast::Learned,
            seed: 1,
            ledger: None,
            format: Format { json: false },
            what_if: WhatIf::default(),
        }
    }

    fn policies(&self) -> Vec<PathBuf> {
        let mut names = if self.policy.is_empty() { vec![BUILT_IN[0].0.into()] } else { self.policy.clone() };
        let is_a_first_look = self.scenario.is_none() && names.len() == 1;
        let plain = BUILT_IN.iter().skip(if self.compare {
            1
        } else if is_a_first_look {
            3
        } else {
            4
        });
        let plain: Vec<PathBuf> =
            plain.map(|(name, ..)| name.into()).filter(|name| !names.contains(name)).collect();
        names.extend(plain);
        names
    }
}

/// With its heading.
fn read_policy(path: &Path, scenario: &Scenario) -> anyhow::Result<(String, Policy)> {
    let parse = |text: &str| Policy::from_toml(text, &scenario.topology);
    if let Some((_, heading, text)) = BUILT_IN.iter().find(|(name, ..)| path == Path::new(name)) {
        return Ok((heading.to_string(), parse(text)?));
    }
    let names = BUILT_IN.map(|(name, ..)| name).join(", ");
    ensure!(path.exists(), "--policy {} is no file, and none of {names}", path.display());
    Ok((path.display().to_string(), document::load(path, parse)?))
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let scenario =
        options.scenario.as_deref().map_or_else(|| Ok(Scenario::generated(options.seed)), Scenario::load)?;
    let changed = options.what_if.apply(&scenario, options.seed)?;
    let mut wanted = Vec::new();
    for path in options.policies() {
        for (what_if, scenario) in [(false, &scenario)].into_iter().chain(changed.iter().map(|it| (true, it)))
        {
            wanted.push((path.display().to_string(), what_if, scenario, read_policy(&path, scenario)?));
        }
    }
    if let Some(folder) = &options.ledger {
        std::fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    }
    let (count, mut runs) = (wanted.len(), Vec::new());
    for (name, what_if, scenario, (heading, mut policy)) in wanted {
        policy.timing.plan_every = policy.timing.plan_every.max(round_for(options.seed));
        let heading = if what_if { format!("{heading}, what if") } else { heading };
        let label = format!("{} of {count}: {}", runs.len() + 1, terminal::plain(&heading));
        let ledger = with_progress(label, |progress| play(scenario, &policy, options, progress));
        let ledger = if count > 1 { ledger.with_context(|| heading.clone())? } else { ledger? };
        if let Some(folder) = options.ledger.as_ref().filter(|_| runs.is_empty()) {
            ledger
                .write(folder)
                .with_context(|| format!("cannot write the ledger to {}", folder.display()))?;
        }
        runs.push(Run { heading, policy: name, what_if, figures: Figures::of(scenario, &ledger) });
    }
    options.format.print(&Results { first: &runs[0].figures, runs: &runs }, |_| {
        let kind = if options.scenario.is_some() { "" } else { "generated " };
        let (regions, days) = (scenario.topology.regions.len(), (scenario.end - scenario.start).rounded());
        let plural = if regions == 1 { "" } else { "s" };
        say!("{} {kind}jobs in {regions} region{plural} over {days}\n", scenario.jobs.len());
        show(&runs);
        if let Some(changed) = &changed {
            say!("\nWhat if: {}", terminal::plain(&options.what_if.describe(changed)));
        }
    });
    Ok(())
}

fn play(
    scenario: &Scenario,
    policy: &Policy,
    options: &Options,
    progress: &dyn Fn(f32),
) -> anyhow::Result<Ledger> {
    let regions = scenario.topology.regions.iter();
    let mut forecasters: BTreeMap<_, _> = regions
        .map(|region| {
            (region.name.clone(), Forecaster::new(Calendar::of(region), Device::CPU, options.seed, None))
        })
        .collect();
    let mode = match options.forecast {
        // A policy that would not read a forecast is spared the training.
        _ if !(policy.planner.enabled && policy.planner.looks_ahead) && policy.renting.warm_nodes == 0 => {
            ForecastMode::None
        }
        Forecast::None => ForecastMode::None,
        Forecast::Oracle => ForecastMode::Oracle,
        Forecast::Learned => ForecastMode::Learned(Box::new(move |region, request| {
            forecasters.get_mut(region).map(|forecaster| forecaster.forecast(request))
        })),
    };
    Ok(replay(scenario, policy, mode, |finished| progress(finished as f32 / scenario.jobs.len() as f32))?)
}

fn show(runs: &[Run]) {
    let header = [String::new()].into_iter().chain(runs.iter().map(|run| run.heading.clone())).collect();
    let has_paid_for = runs.iter().any(|run| run.figures.paid_for_usd > 0.0);
    let columns: Vec<_> = runs.iter().map(|run| lines(&run.figures, has_paid_for)).collect();
    let rows = (0..columns[0].len()).filter(|row| columns.iter().any(|column| column[*row].1.is_some())).map(
        |row| {
            let cells = columns.iter().map(|column| column[row].1.clone().unwrap_or_default());
            [columns[0][row].0.to_owned()].into_iter().chain(cells).collect::<Vec<_>>()
        },
    );
    table((runs.len() > 1).then_some(header).into_iter().chain(rows));
}

fn lines(figures: &Figures, has_paid_for: bool) -> [(&'static str, Option<String>); 15] {
    let usd = |amount| Some(Usd(amount).to_string().replace(".00", ""));
    let paid_for = |amount| usd(amount).filter(|_| has_paid_for);
    [
        ("Spend", usd(figures.spend_usd)),
        ("  on spot", usd(figures.spot_usd)),
        ("  on demand", usd(figures.on_demand_usd)),
        ("  on egress", usd(figures.egress_usd)),
        ("Egress never used", usd(figures.unused_egress_usd)),
        ("Already paid for", paid_for(figures.paid_for_usd)),
        ("Both together", paid_for(figures.paid_for_usd + figures.spend_usd)),
        ("Carbon", figures.carbon_tonnes.map(|tonnes| format!("{tonnes} t"))),
        ("Deadlines missed", Some(format!("{}% ({}% of work)", figures.missed_pct, figures.missed_work_pct))),
        ("Worst overrun", Some(format!("{} h", figures.worst_overrun_h))),
        ("Development late", Some(format!("{}%", figures.development_late_pct))),
        ("Paid-for GPUs useful", figures.fleet_useful_pct.map(|share| format!("{share}%"))),
        ("Mean completion", Some(format!("{} h", figures.mean_completion_h))),
        ("Restarts", Some(figures.restarts.to_string())),
        ("Moves", Some(figures.moves.to_string())),
    ]
}
