//! `sunward forecast live`: shows a running region's forecast.

use std::path::PathBuf;

use clap::Args;
use sunward_domain::RegionName;
use sunward_domain::demand::{Part, Quantiles, Step};
use sunward_forecast::Risk;
use sunward_protocol::api::RegionForecast;

use super::chart::Chart;
use super::report;
use crate::connect::connect;
use crate::format::Format;
use crate::output;
use crate::terminal::{self, headed_table, local_time, table, with_local_times};

#[derive(Args)]
pub struct Options {
    /// The region [default: the region of your client file]
    region: Option<RegionName>,
    /// Write the chart of the load from future jobs to this SVG file
    #[arg(long, value_name = "FILE.svg")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

pub async fn run(Options { region, svg, format }: Options) -> anyhow::Result<()> {
    svg.iter().try_for_each(|path| output::check(path, []))?;
    let live = connect().await?.forecast(region).await?;
    if let Some(path) = svg {
        anyhow::ensure!(!live.load.is_empty(), "{}", no_forecast(&live));
        load_chart(&live).write_svg(&path)?;
    }
    format.print(&live, show);
    Ok(())
}

fn no_forecast(live: &RegionForecast) -> String {
    format!("{} has no forecast yet; it makes one at the start of the next hour", live.region)
}

fn chart<'a>(
    live: &RegionForecast,
    title: String,
    actual: &'a [f32],
    forecast: &'a [Quantiles],
) -> Chart<'a> {
    let step = Step::Hour;
    let origin = actual.len();
    Chart {
        title,
        start: live.begins_at - step.length() * origin as f64,
        step,
        zone: live.timezone,
        actual,
        origin,
        forecast,
    }
}

fn load_chart(live: &RegionForecast) -> Chart<'_> {
    chart(live, format!("GPUs that future jobs in {} will use", live.region), &[], &live.load)
}

fn show(live: &RegionForecast) {
    if live.load.is_empty() {
        say!("{}", no_forecast(live));
    } else {
        for part in Part::BOTH {
            let title = format!("GPUs requested each hour by {part} jobs");
            let past = live.past.part(part);
            let recent = &past[past.len().saturating_sub(live.load.len())..];
            say!("{}", chart(live, title, recent, live.arrivals.part(part)).for_terminal());
        }
        terminal::write(&load_chart(live).for_terminal());
        report::risk(&Risk::curve(&live.load));
    }
    if !live.last_week.is_empty() {
        say!("");
        let totals = live.last_week.iter().map(|total| {
            [
                total.class.to_string(),
                total.gpu_model.clone().unwrap_or("any".into()),
                format!("{:.0}", total.gpus),
            ]
        });
        headed_table(["CLASS", "GPU", "GPUS ASKED FOR, LAST 7 DAYS"], totals);
    }
    if !live.notices.is_empty() {
        say!("\nNotices:");
        table(live.notices.iter().map(|it| [String::new(), local_time(it.at), with_local_times(&it.text)]));
    }
}
