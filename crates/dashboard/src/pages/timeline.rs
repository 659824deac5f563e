//! The overview's timeline: each region's day and night, its GPU usage, and the jobs that are
//! moving between regions.

use std::collections::BTreeSet;

use chrono::Timelike;
use maud::{Markup, html};
use sunward_domain::text::amount;
use sunward_domain::{Duration, Purchase};
use sunward_protocol::api::{ClusterStatus, Event, Fleet, RegionStatus};

use crate::components::{bar, legend};

const HOURS_BEFORE: f32 = 6.0;
const HOURS_SHOWN: f32 = 24.0;
/// How long a route stays drawn after a move. Otherwise a small job could move between two
/// refreshes and never be shown.
const ROUTE_SHOWN_FOR: Duration = Duration::seconds(12);

pub(super) fn draw(fleet: &Fleet, events: &[Event]) -> Markup {
    html! {
        div.timeline {
            (routes(fleet, events))
            ul {
                @for region in &fleet.regions { (row(region)) }
                @for region in &fleet.unreachable {
                    li.silent { div.place { b { (region) } span.muted { "no answer" } } div.strip {} }
                }
            }
        }
        (legend([
            ("paid", "Paid for"),
            ("spot", "Spot"),
            ("on-demand", "On demand"),
            ("present", "Now"),
            ("coming", "Forecast load of future jobs, relative to the paid-for GPUs"),
        ]))
    }
}

/// Returns the region's local time of day, in fractional hours.
fn local_hour(region: &RegionStatus) -> f32 {
    region.calendar_time.utc().with_timezone(&region.timezone).num_seconds_from_midnight() as f32 / 3600.0
}

/// Returns the CSS class for a local hour. The bands ignore the season, because demand follows
/// working hours and not daylight.
fn light_at(hour: f32) -> &'static str {
    match hour.rem_euclid(24.0) {
        7.5..17.0 => "day",
        5.5..7.5 | 17.0..19.0 => "dusk",
        _ => "night",
    }
}

fn row(region: &RegionStatus) -> Markup {
    let sum = |kinds: &[Purchase], of: fn(&ClusterStatus) -> f64| {
        region.clusters.iter().filter(|cluster| kinds.contains(&cluster.purchase)).map(of).sum::<f64>() + 0.0
    };
    let paid_for = [Purchase::Owned, Purchase::Reserved];
    let kinds = [("paid", &paid_for[..]), ("spot", &[Purchase::Spot]), ("on-demand", &[Purchase::OnDemand])];
    let used = kinds.map(|(tone, kinds)| (tone, sum(kinds, |cluster| cluster.gpus_used.as_f64())));
    let ready = kinds.map(|(_, kinds)| sum(kinds, |cluster| cluster.gpus_ready.as_f64()));
    let light = light_at(local_hour(region));
    html! {
        li {
            div.place {
                a href={ "/plan?region=" (region.name) } { b { (region.name) } }
                span.muted { span class={ "orb " (light) } role="img" aria-label=(light) {} (region.local_time) }
            }
            (strip(region, ready[0] as f32))
            div.use {
                span { b { (amount(used.iter().map(|(_, gpus)| gpus).sum())) } " of " (amount(ready.iter().sum())) " GPUs" }
                (bar(&used, ready.iter().sum()))
                span.muted { (region.running) " running, " (region.pending) " waiting" }
            }
        }
    }
}

fn strip(region: &RegionStatus, paid_gpus: f32) -> Markup {
    let first = local_hour(region) - HOURS_BEFORE;
    let across = |hour: f32| format!("{:.2}%", 100.0 * (hour - first) / HOURS_SHOWN);
    let hours = || (first.floor() as i32..=(first + HOURS_SHOWN).ceil() as i32).map(|hour| hour as f32);
    let is_labelled =
        |hour: &f32| hour % 3.0 == 0.0 && (first + 0.8..first + HOURS_SHOWN - 0.8).contains(hour);
    // Forecast hours begin on the hour in UTC, which may not be on the hour locally.
    let this_hour = first + HOURS_BEFORE - region.calendar_time.utc().minute() as f32 / 60.0;
    let coming =
        || region.forecast.iter().take((HOURS_SHOWN - HOURS_BEFORE) as usize + 1).map(|hour| hour.p50);
    let full = coming().fold(paid_gpus.max(1.0), f32::max);
    html! {
        svg.strip aria-hidden="true" {
            linearGradient id={ "daylight-" (region.name) } {
                @for hour in hours() { stop class=(light_at(hour)) offset=(across(hour)) {} }
            }
            rect width="100%" height="100%" fill={ "url(#daylight-" (region.name) ")" } {}
            @for (gpus, ahead) in coming().zip(0_u8..) {
                @let height = 58.0 * gpus / full;
                rect.coming x=(across(this_hour + f32::from(ahead) + 0.08)) width="3.5%"
                    y={ (format!("{:.1}", 100.0 - height)) "%" } height={ (format!("{height:.1}")) "%" } {}
            }
            @for hour in hours().filter(is_labelled) {
                text class={ "on-" (light_at(hour)) @if hour % 6.0 != 0.0 { " spare" } } x=(across(hour)) y="16" text-anchor="middle" {
                    (format!("{:02}", hour.rem_euclid(24.0).abs()))
                }
            }
            line.present x1=(across(first + HOURS_BEFORE)) x2=(across(first + HOURS_BEFORE)) y2="100%" {}
        }
    }
}

/// Draws an arc in the margin for each pair of regions between which a job is moving. The arcs
/// assume that all rows have the same height.
fn routes(fleet: &Fleet, events: &[Event]) -> Markup {
    let names: Vec<_> = fleet.regions.iter().map(|region| &region.name).chain(&fleet.unreachable).collect();
    let middle = |name: &str| names.iter().position(|other| other.as_str() == name).map(|row| 2 * row + 1);
    let departures = fleet.regions.iter().flat_map(|region| {
        region.departures.iter().filter_map(|it| middle(region.name.as_str()).zip(middle(it.to.as_str())))
    });
    let now = fleet.regions.iter().map(|region| region.as_of).max().unwrap_or_default();
    let lately = events.iter().map(|event| &event.reason).take_while(|it| now - it.at < ROUTE_SHOWN_FOR);
    let arrivals = lately
        .filter(|it| it.detail["kind"] == "arrived")
        .filter_map(|it| middle(it.detail["from"].as_str()?).zip(middle(it.detail["to"].as_str()?)));
    let routes: BTreeSet<_> = departures.chain(arrivals).collect();
    html! {
        svg.routes aria-hidden="true" {
            svg viewBox={ "0 0 10 " (2 * names.len()) } preserveAspectRatio="none" {
                @for (from, to) in &routes {
                    @let bulge = if from.abs_diff(*to) > 2 { -2 } else { 1 };
                    path d=(format!("M8 {from}C{bulge} {from} {bulge} {to} 8 {to}")) {}
                }
            }
            @for row in 0..names.len() {
                circle.target[routes.iter().any(|(_, to)| *to == 2 * row + 1)] cx="80%" r="2.5"
                    cy={ (format!("{:.2}", 100.0 * (row as f32 + 0.5) / names.len() as f32)) "%" } {}
            }
        }
    }
}
