//! `sunward usage`: reports GPU-hours and cost as a table, CSV or JSON.

use anyhow::ensure;
use clap::Args;
use sunward_domain::Day;
use sunward_domain::policy::Period;
use sunward_protocol::api::{Grouping, UsagePage, UsageRequest, UsageTotals};
use sunward_runtime::wall_clock;

use crate::connect::connect;
use crate::terminal::{self, Table};

#[derive(Args)]
pub struct Options {
    /// Group by any of day, team, project, user, region and purchase
    #[arg(long, value_name = "A,B", value_delimiter = ',', default_value = "team")]
    by: Vec<Grouping>,
    /// Report one calendar month, such as 2027-01, or `last` for the previous month
    #[arg(long, value_parser = first_of_month, conflicts_with_all = ["from", "to"])]
    month: Option<Day>,
    /// The first day, in UTC [default: the first of the month]
    #[arg(long, value_name = "DAY")]
    from: Option<Day>,
    /// The last day, inclusive [default: today]
    #[arg(long, value_name = "DAY")]
    to: Option<Day>,
    /// Print every figure, as CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Print every figure, as JSON
    #[arg(long)]
    json: bool,
}

/// Returns the first and last days of the month that contains `day`.
fn month_of(day: Day) -> (Day, Day) {
    let month = Period::Month.around(day.start());
    (Day::of(month.start), Day::of(month.end).plus(-1))
}

fn first_of_month(text: &str) -> Result<Day, &'static str> {
    match text.trim() {
        "last" => Ok(month_of(month_of(Day::of(wall_clock())).0.plus(-1)).0),
        month => format!("{month}-01").parse().map_err(|_| "give a month, such as 2027-01, or last"),
    }
}

pub async fn run(Options { by, month, from, to, csv, json }: Options) -> anyhow::Result<()> {
    let (first, last) = month.map(month_of).unzip();
    let request = UsageRequest { from: from.or(first), to: to.or(last), by, cursor: None };
    let page = connect().await?.usage(&request).await?;
    if csv {
        terminal::write(&as_csv(&page, &request.groupings()));
    } else if json {
        terminal::json(&page);
    } else {
        show(&page, &request.groupings());
    }
    // Fail if a region is missing, so that a script cannot mistake a partial bill for a complete
    // one.
    let unreachable: Vec<_> = page.unreachable.iter().map(|region| region.as_str()).collect();
    ensure!(
        unreachable.is_empty(),
        "{} did not answer, so these figures are incomplete",
        unreachable.join(", ")
    );
    Ok(())
}

fn show(page: &UsagePage, groupings: &[Grouping]) {
    if page.rows.is_empty() {
        return note!("nothing was used from {} to {}", page.from, page.to);
    }
    let (headings, rows) = page.table(groupings);
    say!("From {} to {}, in UTC. LOST and IDLE are in GPU-hours.\n", page.from, page.to);
    Table::with_headings(headings.iter().map(|heading| heading.to_uppercase()).collect(), rows).print();
}

/// Formats the page as CSV. No cell needs quoting, because a name has only letters, digits, `-` and
/// `_`, and starts with a letter or digit.
fn as_csv(page: &UsagePage, groupings: &[Grouping]) -> String {
    let figures = |it: &UsageTotals| {
        let decimal = |value: f64| format!("{value:.4}");
        [
            ("gpu_hours", decimal(it.gpu_hours)),
            ("lost_gpu_hours", decimal(it.lost_gpu_hours)),
            ("idle_gpu_hours", decimal(it.idle_gpu_hours)),
            ("gpu_usd", decimal(it.gpu_usd)),
            ("idle_usd", decimal(it.idle_usd)),
            ("egress_usd", decimal(it.egress_usd)),
            ("total_usd", decimal(it.usd())),
            ("carbon_kg", it.carbon_kg.map(decimal).unwrap_or_default()),
            ("jobs_started", it.jobs_started.to_string()),
            ("wait_hours", decimal(it.wait_hours)),
            ("deadlines", it.deadlines.to_string()),
            ("deadlines_met", it.deadlines_met.to_string()),
        ]
    };
    let of_figures = figures(&UsageTotals::default()).map(|(name, _)| name.to_owned());
    let header: Vec<_> = groupings.iter().map(Grouping::to_string).chain(of_figures).collect();
    let rows = page.rows.iter().map(|row| {
        let names = groupings.iter().map(|by| row.group.name(*by).unwrap_or_default());
        names.chain(figures(&row.totals).map(|(_, figure)| figure)).collect()
    });
    [header].into_iter().chain(rows).map(|cells| cells.join(",") + "\n").collect()
}
