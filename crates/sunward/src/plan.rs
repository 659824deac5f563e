//! `sunward plan`: shows the planner's prices and bookings, or changes its mode.

use anyhow::Context;
use clap::{Args, Subcommand};
use sunward_domain::policy::PlannerMode;
use sunward_domain::{RegionName, Usd};
use sunward_protocol::api::{FleetPlan, RegionPlan};

use crate::connect::connect;
use crate::format::Format;
use crate::terminal::{Table, headed_table, local_time, plain, sparkline, with_local_times};

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Options {
    #[command(subcommand)]
    change: Option<Change>,
    /// Show the hourly plan of one region
    #[arg(long)]
    region: Option<RegionName>,
    #[command(flatten)]
    format: Format,
}

#[derive(Subcommand)]
enum Change {
    /// Start no new moves. Each region still schedules its own jobs to meet their deadlines
    /// (operators only)
    Pause,
    /// Record the planner's advice in `events` and `explain` without acting on it (operators only)
    Advise,
    /// Act on the planner's advice again (operators only)
    Resume,
}

pub async fn run(Options { change, region, format }: Options) -> anyhow::Result<()> {
    let client = connect().await?;
    if let Some(change) = change {
        let mode = match change {
            Change::Pause => PlannerMode::Paused,
            Change::Advise => PlannerMode::Advising,
            Change::Resume => PlannerMode::Active,
        };
        return confirm(&client.set_planner_mode(mode).await?, mode);
    }
    let plan = client.plan(region.clone()).await?;
    match region {
        None => format.print(&plan, show),
        Some(name) => {
            let own = plan
                .regions
                .iter()
                .find(|plan| plan.region == name)
                .with_context(|| format!("{name} did not answer"))?;
            format.print(&plan, |_| show_hours(own));
        }
    }
    Ok(())
}

fn confirm(plan: &FleetPlan, mode: PlannerMode) -> anyhow::Result<()> {
    let list =
        |names: Vec<&RegionName>| names.iter().map(|name| name.as_str()).collect::<Vec<_>>().join(", ");
    let of_mode = |is: bool| {
        list(plan.regions.iter().filter(|it| (it.mode == mode) == is).map(|it| &it.region).collect())
    };
    let changed = of_mode(true);
    let off = of_mode(false);
    let unreachable = list(plan.unreachable.iter().collect());
    if !changed.is_empty() {
        say!("The planner is {mode} in {changed}");
    }
    anyhow::ensure!(
        off.is_empty(),
        "the policy turns the planner off in {off}; set `planner.enabled = true`"
    );
    anyhow::ensure!(
        unreachable.is_empty(),
        "{unreachable} did not answer, so its mode may be unchanged; run this again later"
    );
    Ok(())
}

fn why_no_hours(plan: &RegionPlan) -> &'static str {
    if plan.mode == PlannerMode::Paused {
        "no plan while the planner is paused"
    } else {
        "no recent plan from the planner"
    }
}

fn show(plan: &FleetPlan) {
    let max_price =
        plan.regions.iter().flat_map(|plan| &plan.marginal_usd_per_gpu_hour).fold(0.01, |a, b| b.max(a))
            as f32;
    let rows = plan.regions.iter().map(|plan| {
        let prices: Vec<_> = plan.marginal_usd_per_gpu_hour.iter().map(|price| *price as f32).collect();
        let usd = |price: Option<f32>| price.map(|price| Usd(price.into()).to_string()).unwrap_or_default();
        [
            plan.region.to_string(),
            plan.mode.to_string(),
            usd(prices.first().copied()),
            usd(prices.iter().copied().reduce(f32::max)),
            if prices.is_empty() { why_no_hours(plan).into() } else { sparkline(&prices, 0.0..max_price) },
        ]
    });
    let unreachable =
        plan.unreachable.iter().map(|name| [name.as_str(), "unreachable", "", "", ""].map(str::to_owned));
    const PRICES: &str = "ONE MORE GPU-HOUR, OVER THE NEXT 72 HOURS";
    Table::headed(["REGION", "PLANNER", "NOW", "PEAK", PRICES], rows.chain(unreachable))
        .truncating(&[PRICES])
        .print();
    let bookings: Vec<_> = plan.regions.iter().flat_map(|plan| &plan.bookings).collect();
    if !bookings.is_empty() {
        say!("");
        for (job, booking) in bookings.iter().filter_map(|event| Some((event.job.as_ref()?, &event.reason))) {
            say!("{job} is {}", plain(&with_local_times(&booking.text)));
        }
    }
    show_spend(plan);
}

fn show_spend(plan: &FleetPlan) {
    let Some(first) = plan.regions.first() else { return };
    let rows = plan.spend().into_iter().map(|spend| {
        [
            spend.team.map_or("the fleet".into(), |team| format!("team {team}")),
            Usd(spend.spent_usd).to_string(),
            Usd(spend.committed_usd).to_string(),
            spend.cap_usd.map_or("none".into(), |cap| Usd(cap).to_string()),
        ]
    });
    say!("");
    headed_table([&format!("SINCE {}", local_time(first.spent_since)), "SPENT", "COMMITTED", "CAP"], rows);
}

fn show_hours(plan: &RegionPlan) {
    if plan.hours.is_empty() {
        return say!("{}: {}", plan.region, why_no_hours(plan));
    }
    let rows = plan.hours.iter().map(|hour| {
        let gpus = |gpus: f32| format!("{gpus:.1}");
        [
            hour.begins_at.utc().with_timezone(&plan.timezone).format("%a %H:%M").to_string(),
            gpus(hour.gpus_paid),
            gpus(hour.gpus_running),
            gpus(hour.gpus_waiting),
            gpus(hour.gpus_forecast),
            gpus(hour.gpus_headroom),
            Usd(hour.marginal_usd_per_gpu_hour).to_string(),
            hour.grams_per_kwh.map(|grams| format!("{grams:.0} g/kWh")).unwrap_or_default(),
        ]
    });
    let grid = if plan.hours[0].grams_per_kwh.is_some() { "CARBON" } else { "" };
    headed_table(
        [
            &format!("IN {}", plan.region.as_str().to_uppercase()),
            "PAID FOR",
            "RUNNING",
            "WAITING",
            "FORECAST",
            "HEADROOM",
            "ONE MORE",
            grid,
        ],
        rows,
    );
}
