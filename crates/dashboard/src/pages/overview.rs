//! The overview page, which summarises the fleet.

use futures::try_join;
use maud::{Markup, html};
use sunward_client::Error;
use sunward_domain::text::amount;
use sunward_domain::{Bytes, Usd};
use sunward_protocol::api::{ClusterStatus, Event, Fleet, RegionStatus};

use super::{Page, jobs, timeline};
use crate::components::{
    card, empty, event_list, job_link, job_table, tiles, unreachable_warning, user_text, warning,
};
use crate::visitors::Visitor;

const JOBS_SHOWN: usize = 8;
const EVENTS_SHOWN: usize = 6;

pub(super) async fn page(visitor: &Visitor) -> Result<Page, Error> {
    let client = visitor.client().await?;
    let (fleet, events) = try_join!(client.fleet(), visitor.recent.events(client))?;
    let (latest, _) = jobs::newest(client, &fleet, None, JOBS_SHOWN).await;
    let body = html! {
        h1 { "Overview" }
        (unreachable_warning(&fleet.unreachable))
        @for region in &fleet.regions { (warnings(region)) }
        (totals(&fleet))
        (card("Regions", html! { (timeline::draw(&fleet, &events)) (moves(&fleet)) }))
        (card("Latest jobs", html! {
            @if latest.is_empty() {
                (empty(html! { "No jobs yet. Try " code { "sunward run -- hostname" } "." }))
            } @else {
                (job_table(&latest))
            }
        }))
        (decisions(&events))
    };
    Ok(Page::new("Overview", body))
}

fn totals(fleet: &Fleet) -> Markup {
    let clusters = || fleet.regions.iter().flat_map(|region| &region.clusters);
    let sum = |of: fn(&ClusterStatus) -> f64| clusters().map(of).sum::<f64>() + 0.0;
    let count = |of: fn(&RegionStatus) -> usize| amount(fleet.regions.iter().map(of).sum::<usize>() as f64);
    let rented = sum(|cluster| if cluster.purchase.is_rented() { cluster.gpus_ready.as_f64() } else { 0.0 });
    let rent = sum(|cluster| cluster.usd_per_gpu_hour * cluster.gpus_ready.as_f64());
    tiles([
        (
            "GPUs in use",
            amount(sum(|cluster| cluster.gpus_used.as_f64())),
            format!("of {} that are up", amount(sum(|cluster| cluster.gpus_ready.as_f64()))),
        ),
        ("Running", count(|region| region.running), "jobs of all teams".into()),
        ("Waiting", count(|region| region.pending), "for capacity".into()),
        ("Rent per hour", Usd(rent).to_string(), format!("for {} rented GPUs", amount(rented))),
    ])
}

fn warnings(region: &RegionStatus) -> Markup {
    let drained: Vec<_> = region.drained.iter().map(|place| place.as_str()).collect();
    html! {
        @if !region.awaits.is_empty() {
            (warning(format!("{} is recovering from a restore or a lost region, and is waiting for a reply from {}.", region.name, region.awaits.join(", "))))
        }
        @if !drained.is_empty() { (warning(format!("Drained: {}.", drained.join(", ")))) }
        @for cluster in &region.clusters {
            @if !cluster.purchase.is_rented() && cluster.nodes_ready < cluster.nodes_max as usize {
                (warning(format!("{} has {} of its {} nodes up.", cluster.name, cluster.nodes_ready, cluster.nodes_max)))
            }
            @if let Some((node, why)) = cluster.unhealthy.first_key_value() {
                (warning(html! {
                    "Node " (node) " is out of service: " (user_text(why))
                    @if cluster.unhealthy.len() > 1 { " (and " (cluster.unhealthy.len() - 1) " more in " (cluster.name) ")" }
                }))
            }
            @if let Some(first) = cluster.faults.first() {
                (warning(html! {
                    "GPU " (first.gpu) " of " (first.node) " is out of service: " (user_text(&first.why))
                    @if cluster.faults.len() > 1 { " (and " (cluster.faults.len() - 1) " more in " (cluster.name) ")" }
                }))
            }
        }
    }
}

fn moves(fleet: &Fleet) -> Markup {
    let departures =
        fleet.regions.iter().flat_map(|region| region.departures.iter().map(move |it| (&region.name, it)));
    let departures: Vec<_> = departures.collect();
    html! {
        @if !departures.is_empty() {
            h3 { "Moves in flight: " (departures.len()) }
            ul.moves {
                @for (from, departure) in departures.iter().take(JOBS_SHOWN) {
                    li {
                        b { (from) " → " (departure.to) } " "
                        @match &departure.job { Some(id) => (job_link(id)), None => "another team's job" }
                        ", on " (departure.gpus) " GPUs"
                        @if departure.bytes_copied > 0 { ", " (Bytes(departure.bytes_copied).rounded()) " copied" }
                    }
                }
            }
        }
    }
}

fn decisions(events: &[Event]) -> Markup {
    // Changes of forecast model are shown on the forecast page instead.
    let events: Vec<_> =
        events.iter().filter(|event| event.reason.detail["kind"] != "model_replaced").collect();
    card(
        "Latest decisions",
        if events.is_empty() {
            empty("Moves, rentals and preemptions appear here, each with its reason.")
        } else {
            event_list(events.into_iter().take(EVENTS_SHOWN))
        },
    )
}
