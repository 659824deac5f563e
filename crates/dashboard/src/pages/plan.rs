//! The plan page: current prices, and the plan for the coming hours.

use futures::try_join;
use maud::{Markup, Render, html};
use sunward_client::Error;
use sunward_domain::policy::PlannerMode;
use sunward_domain::{RegionName, Usd};
use sunward_protocol::api::{Fleet, PlannedHour, RegionPlan};

use super::Page;
use crate::chart::{Chart, Layer};
use crate::components::{
    bar, card, empty, event_list, region_tabs, table, unreachable_warning, user_text, warning,
};
use crate::visitors::Visitor;

pub(super) async fn page(visitor: &Visitor, region: RegionName) -> Result<Page, Error> {
    let client = visitor.client().await?;
    let (fleet, plan) = try_join!(client.fleet(), client.plan(Some(region.clone())))?;
    let body = html! {
        h1 { "Prices and the plan" }
        (unreachable_warning(&plan.unreachable))
        (card("Clusters", clusters(&fleet)))
        (region_tabs("/plan", plan.regions.iter().map(|plan| &plan.region), &region))
        @if let Some(plan) = plan.regions.iter().find(|plan| plan.region == region) { (coming_hours(plan)) }
    };
    Ok(Page::new(format!("Plan of {region}"), body))
}

fn clusters(fleet: &Fleet) -> Markup {
    let clusters =
        fleet.regions.iter().flat_map(|region| region.clusters.iter().map(move |it| (&region.name, it)));
    let rows = clusters.map(|(region, cluster)| {
        let is_rented = cluster.purchase.is_rented();
        let tone = if is_rented { cluster.purchase.to_string() } else { "paid".into() };
        [
            html! { b { (cluster.name) } },
            if is_rented {
                Usd(cluster.usd_per_gpu_hour).to_string().render()
            } else {
                html! { span.muted { "paid for" } }
            },
            html! { (cluster.gpus_used) " of " (cluster.gpus_ready) },
            bar(&[(&tone, cluster.gpus_used.as_f64())], cluster.gpus_ready.as_f64()),
            html! { (region) },
            html! { (cluster.purchase) },
            user_text(&cluster.gpu_model),
            html! { (cluster.nodes_ready) " of " (cluster.nodes_offered.unwrap_or(cluster.nodes_max)) },
        ]
    });
    table(
        "Clusters",
        &["Cluster", "#Price per GPU-hour", "#GPUs used", "Use", "Region", "Purchase", "Model", "#Nodes up"],
        rows,
    )
}

fn coming_hours(plan: &RegionPlan) -> Markup {
    let Some(first) = plan.hours.first() else {
        let why = match plan.mode {
            PlannerMode::Paused => {
                "The planner is paused or off, so each region schedules only its own queue."
            }
            _ => {
                "There is no recent plan from the planner. Jobs still start, and nodes are still rented to meet deadlines."
            }
        };
        return html! { section.card { (empty(why)) } };
    };
    let each = |of: fn(&PlannedHour) -> f32| plan.hours.iter().map(of).collect::<Vec<_>>();
    let line = |name, tone, of| Layer::line(name, tone, each(of).into_iter().map(Some));
    let chart = |title, layers| Chart::hourly(title, first.begins_at, plan.timezone, layers);
    let mut gpus = Layer::stack([
        ("Running", "paid", each(|hour| hour.gpus_running)),
        ("Waiting", "secondary", each(|hour| hour.gpus_waiting)),
        ("Forecast arrivals", "expected", each(|hour| hour.gpus_forecast)),
        ("Headroom for urgent work", "band", each(|hour| hour.gpus_headroom)),
    ]);
    gpus.push(line("Paid for", "limit", |hour| hour.gpus_paid));
    let price = line("Expected cost to the fleet", "forecast", |hour| hour.marginal_usd_per_gpu_hour as f32);
    let carbon = Layer::line(
        "Grid carbon intensity",
        "actual",
        plan.hours.iter().map(|hour| hour.grams_per_kwh.map(|grams| grams as f32)),
    );
    html! {
        @if plan.mode == PlannerMode::Advising { (warning("The planner is in advise mode: its advice is recorded, but the regions do not act on it.")) }
        (card(&format!("The next {} hours in {}", plan.hours.len(), plan.region), html! {
            (chart("GPUs", gpus).draw())
            (Chart { is_money: true, ..chart("Marginal price of a GPU-hour", vec![price]) }.draw())
            @if first.grams_per_kwh.is_some() { (chart("Grams of CO₂ per kWh", vec![carbon]).draw()) }
            p.muted { "Times are in " (plan.timezone) ". The marginal price is zero while paid-for GPUs are certain to be idle." }
        }))
        @if !plan.bookings.is_empty() { (card("Waiting for a cheaper hour", event_list(plan.bookings.iter()))) }
    }
}
