//! The forecast page: a region's forecast and its actual demand.

use futures::try_join;
use maud::{Markup, html};
use sunward_client::Error;
use sunward_domain::demand::{HORIZON, Part};
use sunward_domain::{Duration, RegionName};
use sunward_protocol::api::RegionForecast;

use super::Page;
use crate::chart::{Chart, Layer};
use crate::components::{card, empty, history, region_tabs};
use crate::visitors::Visitor;

const NOTICES_SHOWN: usize = 8;

pub(super) async fn page(visitor: &Visitor, region: RegionName) -> Result<Page, Error> {
    let client = visitor.client().await?;
    let (fleet, forecast) = try_join!(client.fleet(), client.forecast(Some(region.clone())))?;
    let body = html! {
        h1 { "Forecast" }
        (region_tabs("/forecast", fleet.regions.iter().map(|region| &region.name), &region))
        @if forecast.load.is_empty() {
            section.card {
                (empty(html! {
                    (region) " forecasts once it has an hour of history. To start with weeks of it, give "
                    code { "sunward up" } " or " code { "sunward region" } " a " code { "--history" } ", which " code { "sunward import" } " makes from Slurm's accounting."
                }))
            }
        } @else {
            p.lead { "Times are in " (forecast.timezone) ". Each past hour shows the forecast that was made at its start." }
            (card("Urgent jobs, which stay in their home region", arrivals(&forecast, Part::Urgent)))
            (card("Flexible jobs, which may wait or move", arrivals(&forecast, Part::Flexible)))
            (card("Load", Chart::hourly(
                "GPUs that future jobs of both kinds will use",
                forecast.begins_at,
                forecast.timezone,
                Layer::forecast(forecast.load.iter().copied().map(Some).collect()),
            ).draw()))
        }
        @if !forecast.notices.is_empty() {
            (card("Notices", history(forecast.notices.iter().rev().take(NOTICES_SHOWN))))
        }
    };
    Ok(Page::new(format!("Forecast of {region}"), body))
}

fn arrivals(forecast: &RegionForecast, part: Part) -> Markup {
    let past = forecast.past.part(part);
    let foreseen = forecast.foreseen.part(part);
    let first = past.len().saturating_sub(HORIZON);
    let shown = past.len().min(HORIZON);
    let coming = forecast.arrivals.part(part).iter().copied().map(Some);
    let mut layers = Layer::forecast(foreseen.iter().skip(first).copied().chain(coming).collect());
    layers.push(Layer::actual(&past[first..]));
    let start = forecast.begins_at - Duration::hours(shown as i64);
    let judged: Vec<_> =
        past.iter().zip(foreseen).filter_map(|(gpus, hour)| Some((gpus, (*hour)?))).collect();
    let within =
        judged.iter().filter(|(gpus, hour)| (hour.p10.floor()..=hour.p90.ceil()).contains(gpus)).count();
    html! {
        (Chart { now: Some(shown), ..Chart::hourly("GPUs requested each hour", start, forecast.timezone, layers) }.draw())
        @if !judged.is_empty() {
            p.muted { "Demand was within the likely range, rounded to whole GPUs, in " (within) " of the last " (judged.len()) " hours. The target is 80%." }
        }
    }
}
