//! `sunward simulate`.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::Context;
use clap::{Args, ValueEnum};
use sunward_domain::{Policy, Usd, document};
use sunward_forecast::{Calendar, Device, Forecaster};
use sunward_simulator::{Figures, ForecastMode, Ledger, Scenario, replay};

use crate::jobs::Format;
use crate::terminal::table;

const QUEUE_PER_REGION: &str = include_str!("../../../policies/queue-per-region.toml");

#[derive(Args)]
pub struct Options {
    /// Without it, a generated scenario is run beside a queue per region
    #[arg(value_name = "SCENARIO.toml")]
    scenario: Option<PathBuf>,
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    #[arg(long, value_enum, default_value_t = Forecast::Learned)]
    forecast: Forecast,
    /// The same seed gives the same run
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Write attempts.csv and leases.csv here
    #[arg(long, value_name = "DIR")]
    ledger: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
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

pub fn run(options: &Options) -> anyhow::Result<()> {
    let scenario =
        options.scenario.as_deref().map_or_else(|| Ok(Scenario::generated(options.seed)), Scenario::load)?;
    let read_policy = |path| document::load(path, |text| Policy::from_toml(text, &scenario.topology));
    let policy = options.policy.as_deref().map(read_policy).transpose()?.unwrap_or_default();
    if let Some(folder) = &options.ledger {
        std::fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    }
    let ledger = play(&scenario, &policy, options.forecast, options.seed)?;
    if let Some(folder) = &options.ledger {
        ledger.write(folder).with_context(|| format!("cannot write the ledger to {}", folder.display()))?;
    }
    let figures = Figures::of(&scenario, &ledger);
    if options.format.json {
        crate::terminal::json(&figures);
        return Ok(());
    }
    let (kind, days) = (
        if options.scenario.is_some() { "" } else { "generated " },
        (scenario.end - scenario.start).rounded(),
    );
    say!("{} {kind}jobs in {} regions over {days}\n", figures.jobs, scenario.topology.regions.len());
    if options.scenario.is_some() {
        table(lines(&figures).map(|(label, value)| [label.into(), value]));
        return Ok(());
    }
    let yardstick = Figures::of(
        &scenario,
        &play(&scenario, &document::from_toml(QUEUE_PER_REGION)?, Forecast::None, options.seed)?,
    );
    let rows = lines(&figures)
        .into_iter()
        .zip(lines(&yardstick))
        .map(|((label, ours), (_, theirs))| [label.into(), ours, theirs]);
    crate::terminal::headed_table(["", "Sunward", "A queue per region"], rows);
    Ok(())
}

fn play(scenario: &Scenario, policy: &Policy, forecast: Forecast, seed: u64) -> anyhow::Result<Ledger> {
    let regions = scenario.topology.regions.iter();
    let mut forecasters: BTreeMap<_, _> = regions
        .map(|region| (region.name.clone(), Forecaster::new(Calendar::of(region), Device::CPU, seed, None)))
        .collect();
    let mode = match forecast {
        Forecast::None => ForecastMode::None,
        Forecast::Oracle => ForecastMode::Oracle,
        Forecast::Learned => ForecastMode::Learned(Box::new(move |region, request| {
            forecasters.get_mut(region).map(|forecaster| forecaster.forecast(request))
        })),
    };
    let show = |line: String| {
        if std::io::stderr().is_terminal() {
            eprint!("\r\x1b[K{line}");
        }
    };
    let ledger = replay(scenario, policy, mode, |finished| {
        show(format!("{finished} of {} jobs finished", scenario.jobs.len()))
    });
    show(String::new());
    Ok(ledger?)
}

fn lines(figures: &Figures) -> [(&'static str, String); 12] {
    let usd = |amount| Usd(amount).to_string().replace(".00", "");
    [
        ("Spend", usd(figures.spend_usd)),
        ("  on spot", usd(figures.spot_usd)),
        ("  on demand", usd(figures.on_demand_usd)),
        ("  on egress", usd(figures.egress_usd)),
        ("Egress never used", usd(figures.unused_egress_usd)),
        ("Deadlines missed", format!("{}% ({}% of work)", figures.missed_pct, figures.missed_work_pct)),
        ("Worst overrun", format!("{} h", figures.worst_overrun_h)),
        ("Development late", format!("{}%", figures.development_late_pct)),
        ("Paid-for GPUs useful", figures.fleet_useful_pct.map_or("none".into(), |share| format!("{share}%"))),
        ("Mean completion", format!("{} h", figures.mean_completion_h)),
        ("Restarts", figures.restarts.to_string()),
        ("Moves", figures.moves.to_string()),
    ]
}
