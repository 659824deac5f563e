//! Formats the runs side by side, for the terminal, as JSON and as an HTML report.

use serde::Serialize;
use sunward_dashboard::Report;
use sunward_domain::Usd;
use sunward_simulator::{Figures, Scenario, Timeline};

use super::BASELINE;
use crate::reserve;
use crate::terminal::Table;

#[derive(Serialize)]
pub struct Run {
    #[serde(skip)]
    pub heading: String,
    pub policy: String,
    pub what_if: bool,
    #[serde(flatten)]
    pub figures: Figures,
    #[serde(skip)]
    pub timeline: Timeline,
}

/// The JSON output. The first run's figures are repeated at the top level, so their place does not
/// depend on the number of runs.
#[derive(Serialize)]
pub struct Results<'a> {
    #[serde(flatten)]
    pub first: &'a Figures,
    pub runs: &'a [Run],
}

pub fn show(runs: &[Run]) {
    let headings = [String::new()].into_iter().chain(runs.iter().map(|run| run.heading.clone()));
    match runs.len() {
        1 => Table::new(rows(runs)).print(),
        _ => Table::with_headings(headings.collect(), rows(runs)).print(),
    }
}

pub fn page(title: String, scenario: &Scenario, runs: &[Run], assumed: &[String]) -> String {
    let saving = scenario.checkpoint.save;
    let restoring = scenario.checkpoint.restore;
    let method = [
        "These are the scheduler's own decisions, replayed on virtual time. It knew each job's time limit, but not its actual run time.".into(),
        format!("Every job except a development job is assumed to checkpoint in {saving}, and to resume in {restoring}."),
        "Spend is rent and egress. Owned and reserved nodes are already paid for.".into(),
        "No node or network fails, and a job runs equally fast on every GPU model.".into(),
    ];
    let jobs: Vec<_> = scenario.history.iter().chain(&scenario.jobs).collect();
    let advice = reserve::advise(&scenario.topology, &jobs);
    let others = || runs.iter().enumerate().skip(1);
    let baseline = others().find(|(_, run)| run.policy == BASELINE && !run.what_if).or(others().next());
    let runs_shown = runs.iter().map(|Run { heading, figures, timeline, .. }| sunward_dashboard::Run {
        heading,
        figures,
        timeline,
    });
    let report = Report {
        title,
        assumptions: &[assumed, &method].concat(),
        scenario,
        runs: runs_shown.collect(),
        baseline: baseline.map(|(index, _)| index),
        caveat: baseline.filter(|(_, run)| run.policy == BASELINE).map(|_| {
            "A queue per region represents separate sites that rent on demand at the last moment to meet the same \
             deadlines. Sites that only queue spend nothing, and miss them."
        }),
        figures: rows(runs),
        reservations: advice.map(|advice| advice.table()).map_err(|why| why.to_string()),
    };
    report.html()
}

/// Returns a row for each figure, with a column for each run. A figure that no run has is omitted.
fn rows(runs: &[Run]) -> Vec<Vec<String>> {
    let has_paid_for = runs.iter().any(|run| run.figures.paid_for_usd > 0.0);
    let columns: Vec<_> = runs.iter().map(|run| lines(&run.figures, has_paid_for)).collect();
    let row = |row: usize| {
        let cells = columns.iter().map(|column| column[row].1.clone().unwrap_or_default());
        [columns[0][row].0.to_owned()].into_iter().chain(cells).collect()
    };
    (0..columns[0].len())
        .filter(|row| columns.iter().any(|column| column[*row].1.is_some()))
        .map(row)
        .collect()
}

fn lines(figures: &Figures, has_paid_for: bool) -> [(&'static str, Option<String>); 17] {
    let usd = |amount| Some(Usd(amount).to_string().replace(".00", ""));
    let paid_for = |amount| if has_paid_for { usd(amount) } else { None };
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
        ("Median wait", Some(format!("{} h", figures.median_wait_h))),
        ("95% waited at most", Some(format!("{} h", figures.p95_wait_h))),
        ("Mean completion", Some(format!("{} h", figures.mean_completion_h))),
        ("Restarts", Some(figures.restarts.to_string())),
        ("Moves by checkpoint", Some(figures.moves.to_string())),
    ]
}
