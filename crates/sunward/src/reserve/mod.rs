//! `sunward reserve`: recommends how many GPUs to reserve, by replaying past jobs on fleets of different sizes.

mod estimate;

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Context;
use clap::Args;
use serde::Serialize;
use sunward_domain::{Duration, Policy, Topology, Usd};
use sunward_formats::document;
use sunward_formats::jobs::read_jobs;
use sunward_simulator::{Figures, Scenario, Sizing, Trial};

use self::estimate::Advice;
use crate::format::Format;
use crate::replay_forecaster::learned_forecaster;
use crate::terminal::{Table, with_progress};

pub use self::estimate::advise;

const MONTH: Duration = Duration::hours(730);

#[derive(Args)]
pub struct Options {
    /// A jobs file of past jobs, in the format that `simulate` reads
    #[arg(value_name = "JOBS.csv")]
    jobs: PathBuf,
    /// The topology, which gives the prices of the reserved and on-demand clusters
    #[arg(long, value_name = "FILE")]
    topology: PathBuf,
    /// The fleet's policy. Omit it to use the default policy
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// A market file for the days that are replayed. Without it, no spot nodes are used
    #[arg(long, value_name = "FILE")]
    market: Option<PathBuf>,
    /// The number of days to replay, at the end of the jobs file
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u8).range(1..=56))]
    days: u8,
    /// The most fleet sizes to try. Each takes one replay
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..=1000))]
    trials: u16,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Recommendation {
    #[serde(flatten)]
    advice: Advice,
    hours_replayed: usize,
    /// Whether the search stopped because it had used all of its trials.
    is_cut_short: bool,
    now: Outcome,
    recommended: Outcome,
}

/// How a fleet did in its replay.
#[derive(Serialize)]
struct Outcome {
    /// The cost of paid-for nodes, rent and egress together.
    usd_per_month: f64,
    #[serde(flatten)]
    figures: Figures,
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let topology: Topology = document::load(&options.topology, document::from_toml)?;
    let policy = match &options.policy {
        Some(path) => document::load(path, |text| document::policy_from_toml(text, &topology))?,
        None => Policy::default(),
    };
    let jobs = read_jobs(&options.jobs, &topology)?;
    let inputs = || format!("{} on {}", options.jobs.display(), options.topology.display());
    let advice = advise(&topology, &jobs.iter().collect::<Vec<_>>()).with_context(inputs)?;
    let days = Duration::hours(24 * i64::from(options.days));
    let scenario = Scenario::of_past_jobs(topology, jobs, days, options.market.as_deref())?;
    let recommendation = search(advice, &scenario, &policy, options.trials.into()).with_context(inputs)?;
    options.format.print(&recommendation, show);
    Ok(())
}

/// Improves on the estimate for each region by itself, by replaying the whole fleet.
fn search(
    mut advice: Advice,
    scenario: &Scenario,
    policy: &Policy,
    most_trials: usize,
) -> anyhow::Result<Recommendation> {
    let clusters = advice.regions.iter().map(|it| (it.cluster.clone(), it.reservation.nodes)).collect();
    let sizing = Sizing { scenario, policy, clusters, most_trials };
    let done = AtomicUsize::new(0);
    let [now, best] = with_progress("Replaying".into(), |progress| {
        let on_trial =
            || progress((done.fetch_add(1, Ordering::Relaxed) + 1) as f32 / (most_trials + 1) as f32);
        sizing.search(learned_forecaster(scenario, 1), &on_trial)
    })?;

    let span = scenario.end - scenario.start;
    let per_month = |usd: f64| (usd * MONTH.per(span)).round() + 0.0;
    for (region, nodes) in advice.regions.iter_mut().zip(&best.nodes) {
        region.resize(
            *nodes,
            per_month(now.usd_by_region[&region.region] - best.usd_by_region[&region.region]),
        );
    }
    let outcome = |trial: Trial| Outcome { usd_per_month: per_month(trial.usd()), figures: trial.figures };
    Ok(Recommendation {
        advice,
        hours_replayed: span.as_hours() as usize,
        is_cut_short: done.into_inner() > most_trials,
        now: outcome(now),
        recommended: outcome(best),
    })
}

fn show(Recommendation { advice, hours_replayed, is_cut_short, now, recommended }: &Recommendation) {
    let mut rows = advice.table();
    Table::with_headings(rows.remove(0).iter().map(|heading| heading.to_uppercase()).collect(), rows).print();
    advice
        .unpriced
        .iter()
        .for_each(|region| say!("{region} has no reserved and on-demand prices to compare"));
    say!("\nThe last {hours_replayed} hours were replayed on the whole fleet, with jobs that wait and move.");
    if *is_cut_short {
        say!("The search used all of its trials. A larger --trials may find a cheaper fleet.");
    }
    for (name, Outcome { usd_per_month, figures }) in [("As it is", now), ("As recommended", recommended)] {
        say!(
            "{name}, the fleet costs {} a month, and {}% of jobs miss their deadline.",
            Usd(*usd_per_month),
            figures.missed_pct
        );
    }
}
