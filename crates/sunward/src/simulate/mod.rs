//! `sunward simulate`.

mod results;
mod what_if;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::{Args, ValueEnum};
use sunward_domain::Policy;
use sunward_forecast::{Calendar, Device, Forecaster};
use sunward_formats::document;
use sunward_simulator::{Figures, ForecastMode, Ledger, Scenario, Timeline, replay, round_for};

use self::results::{Results, Run};
use self::what_if::WhatIf;
use crate::jobs::Format;
use crate::output;
use crate::terminal::{self, with_progress};

const BASELINE: &str = "queue-per-region";
/// It cannot finish a scenario whose jobs need rented nodes, so it runs only when it is asked for.
const NEVER_RENTS: &str = "queues-alone";
/// Each with its heading, and its file under `policies/`.
const BUILT_IN: [(&str, &str, &str); 5] = [
    ("default", "Sunward", ""),
    ("reactive", "Reactive", include_str!("../../../../policies/reactive.toml")),
    ("cheapest", "Cheapest at once", include_str!("../../../../policies/cheapest.toml")),
    (BASELINE, "A queue per region", include_str!("../../../../policies/queue-per-region.toml")),
    (NEVER_RENTS, "Queues alone", include_str!("../../../../policies/queues-alone.toml")),
];

#[derive(Args)]
pub struct Options {
    /// Without it, a generated scenario is run beside a queue per region
    #[arg(value_name = "SCENARIO.toml")]
    scenario: Option<PathBuf>,
    /// A file, or default, reactive, cheapest, queue-per-region or queues-alone. Several are shown side by side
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
    /// Write a page with charts, to read or pass on. Without --policy, it implies --compare
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    what_if: WhatIf,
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

impl Options {
    pub fn beside_separate_sites(scenario: PathBuf, report: PathBuf) -> Self {
        Self {
            scenario: Some(scenario),
            policy: vec![BUILT_IN[0].0.into(), BASELINE.into(), NEVER_RENTS.into()],
            compare: false,
            forecast: Forecast::Learned,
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
        let plain = BUILT_IN[1..].iter().filter(|(name, ..)| {
            (wants_all && *name != NEVER_RENTS) || (is_a_first_look && *name == BASELINE)
        });
        let plain: Vec<PathBuf> =
            plain.map(|(name, ..)| name.into()).filter(|name| !names.contains(name)).collect();
        names.extend(plain);
        names
    }
}

/// With its heading.
fn read_policy(path: &Path, scenario: &Scenario) -> anyhow::Result<(String, Policy)> {
    let parse = |text: &str| document::policy_from_toml(text, &scenario.topology);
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
    options
        .report
        .iter()
        .try_for_each(|report| output::check(report, options.scenario.iter().chain(&options.policy)))?;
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
        let (figures, timeline) = (Figures::of(scenario, &ledger), Timeline::of(scenario, &ledger));
        runs.push(Run { heading, policy: name, what_if, figures, timeline });
    }
    let title = title(&scenario, options.scenario.is_none());
    let what_if = changed.map(|changed| format!("What if: {}", options.what_if.describe(&changed)));
    if let Some(report) = &options.report {
        let foresight = matches!(options.forecast, Forecast::Oracle)
            .then(|| "The planner was told the true future arrivals.".into());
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
    let (regions, days) = (scenario.topology.regions.len(), (scenario.end - scenario.start).rounded());
    let (kind, plural) = (if is_generated { "generated " } else { "" }, if regions == 1 { "" } else { "s" });
    format!("{} {kind}jobs in {regions} region{plural} over {days}", scenario.jobs.len())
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
