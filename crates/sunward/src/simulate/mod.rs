//! `sunward simulate`: replays a scenario under one or more policies.

mod results;
mod what_if;

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::{Args, ValueEnum};
use sunward_domain::Policy;
use sunward_formats::document;
use sunward_simulator::{Figures, ForecastMode, Ledger, MarketView, Scenario, Timeline, replay, round_for};

use self::results::{Results, Run};
use self::what_if::WhatIf;
use crate::format::Format;
use crate::output;
use crate::replay_forecaster::learned_forecaster;
use crate::terminal::{self, with_progress};

const BASELINE: &str = "queue-per-region";
/// The baseline that never rents. It runs only on request, because it cannot finish a scenario
/// whose jobs need rented nodes.
const NEVER_RENTS: &str = "queues-alone";
/// The built-in policies, as (name, column heading, TOML text).
const BUILT_IN: [(&str, &str, &str); 5] = [
    ("default", "Sunward", ""),
    ("reactive", "Reactive", include_str!("../../../../policies/reactive.toml")),
    ("cheapest", "Cheapest at once", include_str!("../../../../policies/cheapest.toml")),
    (BASELINE, "A queue per region", include_str!("../../../../policies/queue-per-region.toml")),
    (NEVER_RENTS, "Queues alone", include_str!("../../../../policies/queues-alone.toml")),
];

#[derive(Args)]
pub struct Options {
    /// The scenario to replay. Omit it to compare Sunward with queue-per-region on a generated
    /// scenario
    #[arg(value_name = "SCENARIO.toml")]
    scenario: Option<PathBuf>,
    /// A policy file, or one of default, reactive, cheapest, queue-per-region and queues-alone.
    /// Repeat it to compare policies
    #[arg(long, value_name = "FILE")]
    policy: Vec<PathBuf>,
    /// Also run the baseline policies: reactive, cheapest and queue-per-region
    #[arg(long)]
    compare: bool,
    /// The forecast that the planner uses
    #[arg(long, value_enum, default_value_t = Forecast::Learned)]
    forecast: Forecast,
    /// What the providers tell the scheduler about their markets
    #[arg(long, value_enum, default_value_t = Market::Observed)]
    market: Market,
    /// The random seed. The same seed gives the same result; try several to see how much results
    /// vary
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Write the first run's attempts.csv and leases.csv to this folder
    #[arg(long, value_name = "DIR")]
    ledger: Option<PathBuf>,
    /// Write a self-contained HTML report with charts. Implies --compare unless --policy is given
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    what_if: WhatIf,
}

#[derive(Clone, Copy, ValueEnum)]
enum Forecast {
    /// Each region's average demand, with no daily pattern
    None,
    /// The pretrained model, adapted to each region's history
    Learned,
    /// The true future arrivals
    Oracle,
}

#[derive(Clone, Copy, ValueEnum)]
enum Market {
    /// Prices only, as in a real cloud. Supply is learned from refused requests and reclaims
    Observed,
    /// Prices, and the number of nodes on offer
    Announced,
}

impl Options {
    /// Returns the options for `assess`, which compares Sunward with both baselines for separate
    /// sites.
    pub fn for_assessment(scenario: PathBuf, report: PathBuf) -> Self {
        Self {
            scenario: Some(scenario),
            policy: vec![BUILT_IN[0].0.into(), BASELINE.into(), NEVER_RENTS.into()],
            compare: false,
            forecast: Forecast::Learned,
            market: Market::Observed,
            seed: 1,
            ledger: None,
            report: Some(report),
            format: Format { json: false },
            what_if: WhatIf::default(),
        }
    }

    fn policies(&self) -> Vec<PathBuf> {
        let mut names = if self.policy.is_empty() { vec![BUILT_IN[0].0.into()] } else { self.policy.clone() };
        let is_a_first_look = self.scenario.is_none() && names.len() == 1;
        let wants_all = self.compare || (self.report.is_some() && self.policy.is_empty());
        let baselines = BUILT_IN[1..].iter().filter(|(name, ..)| {
            (wants_all && *name != NEVER_RENTS) || (is_a_first_look && *name == BASELINE)
        });
        let baselines: Vec<PathBuf> =
            baselines.map(|(name, ..)| name.into()).filter(|name| !names.contains(name)).collect();
        names.extend(baselines);
        names
    }
}

/// Loads a built-in policy or a policy file, and returns its column heading with it.
fn read_policy(path: &Path, scenario: &Scenario) -> anyhow::Result<(String, Policy)> {
    let parse = |text: &str| document::policy_from_toml(text, &scenario.topology);
    if let Some((_, heading, text)) = BUILT_IN.iter().find(|(name, ..)| path == Path::new(name)) {
        return Ok((heading.to_string(), parse(text)?));
    }
    let names = BUILT_IN.map(|(name, ..)| name).join(", ");
    ensure!(path.exists(), "--policy {} is neither a file nor one of {names}", path.display());
    Ok((path.display().to_string(), document::load(path, parse)?))
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let mut scenario =
        options.scenario.as_deref().map_or_else(|| Ok(Scenario::generated(options.seed)), Scenario::load)?;
    if let Market::Announced = options.market {
        scenario.market_view = MarketView::Announced;
        scenario.assumptions.push("The scheduler was told how many nodes each market had.".into());
    }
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
    options
        .report
        .iter()
        .try_for_each(|report| output::check(report, options.scenario.iter().chain(&options.policy)))?;
    let count = wanted.len();
    let mut runs = Vec::new();
    for (name, what_if, scenario, (heading, mut policy)) in wanted {
        policy.timing.plan_every = policy.timing.plan_every.max(round_for(options.seed));
        let heading = if what_if { format!("{heading}, what if") } else { heading };
        let label = format!("{} of {count}: {}", runs.len() + 1, terminal::plain(&heading));
        let ledger = with_progress(label, |progress| replay_policy(scenario, &policy, options, progress));
        let ledger = if count > 1 { ledger.with_context(|| heading.clone())? } else { ledger? };
        if let Some(folder) = &options.ledger
            && runs.is_empty()
        {
            ledger
                .write(folder)
                .with_context(|| format!("cannot write the ledger to {}", folder.display()))?;
        }
        let figures = Figures::of(scenario, &ledger);
        let timeline = Timeline::of(scenario, &ledger);
        runs.push(Run { heading, policy: name, what_if, figures, timeline });
    }
    let title = title(&scenario, options.scenario.is_none());
    let what_if = changed.map(|changed| format!("What if: {}", options.what_if.describe(&changed)));
    if let Some(report) = &options.report {
        let foresight = matches!(options.forecast, Forecast::Oracle)
            .then(|| "The planner was given the true future arrivals.".into());
        let assumed: Vec<_> =
            scenario.assumptions.iter().chain(&what_if).chain(&foresight).cloned().collect();
        output::write(report, results::page(title.clone(), &scenario, &runs, &assumed))?;
    }
    options.format.print(&Results { first: &runs[0].figures, runs: &runs }, |_| {
        say!("{title}\n");
        results::show(&runs);
        what_if.iter().for_each(|what_if| say!("\n{}", terminal::plain(what_if)));
        options
            .report
            .iter()
            .for_each(|report| say!("\nThe report is in {}.", terminal::plain(&report.to_string_lossy())));
    });
    Ok(())
}

fn title(scenario: &Scenario, is_generated: bool) -> String {
    let regions = scenario.topology.regions.len();
    let days = (scenario.end - scenario.start).rounded();
    let kind = if is_generated { "generated " } else { "" };
    let plural = if regions == 1 { "" } else { "s" };
    format!("{} {kind}jobs in {regions} region{plural} over {days}", scenario.jobs.len())
}

fn replay_policy(
    scenario: &Scenario,
    policy: &Policy,
    options: &Options,
    progress: &dyn Fn(f32),
) -> anyhow::Result<Ledger> {
    let mode = match options.forecast {
        // Skip training for a policy that never reads a forecast.
        _ if !(policy.planner.enabled && policy.planner.looks_ahead) && policy.renting.warm_nodes == 0 => {
            ForecastMode::None
        }
        Forecast::None => ForecastMode::None,
        Forecast::Oracle => ForecastMode::Oracle,
        Forecast::Learned => ForecastMode::Learned(learned_forecaster(scenario, options.seed)),
    };
    Ok(replay(scenario, policy, mode, |finished| progress(finished as f32 / scenario.jobs.len() as f32))?)
}
