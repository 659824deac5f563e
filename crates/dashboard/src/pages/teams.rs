//! The teams page: each team's current share, and its usage this month.

use futures::try_join;
use maud::{Markup, html};
use sunward_client::Error;
use sunward_domain::demand::Tz;
use sunward_domain::{Duration, Purchase, Usd};
use sunward_protocol::api::{Fleet, FleetPlan, Grouping, SpendStatus, UsagePage, UsageRequest};

use super::Page;
use crate::chart::{Chart, Layer};
use crate::components::{bar, card, empty, figure_table, legend, table, tabs, time, unreachable_warning};
use crate::visitors::Visitor;

const DAYS_CHARTED: i64 = 30;
const ROWS_SHOWN: usize = 200;

pub(super) async fn page(visitor: &Visitor, by: Option<Grouping>) -> Result<Page, Error> {
    let client = visitor.client().await?;
    let by = by.unwrap_or(Grouping::Team);
    let of_the_month = UsageRequest { by: vec![by], ..UsageRequest::default() };
    let (fleet, plan, month) = try_join!(client.fleet(), client.plan(None), client.usage(&of_the_month))?;
    let from = Some(month.to.plus(1 - DAYS_CHARTED));
    let to = Some(month.to);
    let days = client
        .usage(&UsageRequest { from, to, by: vec![Grouping::Day, Grouping::Purchase], cursor: None })
        .await?;
    let choices = [Grouping::Team, Grouping::Project, Grouping::User, Grouping::Region, Grouping::Purchase];
    let body = html! {
        h1 { "Teams" }
        (unreachable_warning(&month.unreachable))
        div.pair { (card("Shares now", shares(&fleet))) (card("Rent and egress against the caps", caps(&plan))) }
        (card(&format!("Usage in {}", month.to.start().utc().format("%B %Y")), html! {
            (tabs("Group by", choices.map(|other| (format!("/teams?by={other}"), format!("by {other}"), other == by))))
            (usage(&month, &of_the_month.groupings()))
            p.muted {
                "Lost and idle are in GPU-hours. The wait is the mean time from submission to first start. "
                code { "sunward usage" } " reports other periods, and exports CSV."
            }
            (daily(&days))
        }))
    };
    Ok(Page { refresh: Duration::seconds(10), ..Page::new("Teams", body) })
}

fn shares(fleet: &Fleet) -> Markup {
    let teams =
        fleet.regions.iter().flat_map(|region| region.teams.iter().map(move |team| (&region.name, team)));
    let mut teams: Vec<_> =
        teams.filter(|(_, team)| team.gpus_used.max(team.gpus_share).milli() > 0).collect();
    teams.sort_by_key(|(_, team)| &team.team);
    let most = teams.iter().map(|(_, team)| team.gpus_used.max(team.gpus_share).as_f64()).fold(0.0, f64::max);
    let rows = teams.iter().map(|(region, team)| {
        let used = team.gpus_used.as_f64();
        let share = team.gpus_share.as_f64();
        let parts = [("paid", used.min(share)), ("secondary", (used - share).max(0.0))];
        [
            html! { b { (team.team) } },
            html! { (region) },
            html! { (team.gpus_used) },
            html! { (team.gpus_share) },
            bar(&parts, most),
        ]
    });
    html! {
        @if teams.is_empty() {
            (empty("No team is using GPUs or waiting for them."))
        } @else {
            (table("Shares", &["Team", "Region", "#GPUs in use", "#Share", "Use"], rows))
            (legend([("paid", "Within its share"), ("secondary", "Borrowed or rented")]))
        }
    }
}

fn caps(plan: &FleetPlan) -> Markup {
    let rows = plan.spend().into_iter().map(|SpendStatus { team, spent_usd, committed_usd, cap_usd }| {
        let parts = [("on-demand", spent_usd), ("expected", committed_usd)];
        [
            html! { b { (team.as_ref().map_or("The fleet", |team| team.as_str())) } },
            html! { (Usd(spent_usd)) },
            html! { (Usd(committed_usd)) },
            cap_usd.map_or_else(
                || html! { span.muted { "none" } },
                |cap| html! { (Usd(cap)) (bar(&parts, cap)) },
            ),
        ]
    });
    html! {
        (table("Caps", &["Owner", "#Spent", "#Committed", "#Cap"], rows))
        @if let Some(region) = plan.regions.first() { p.muted { "Since " (time(region.spent_since)) "." } }
    }
}

fn usage(page: &UsagePage, groupings: &[Grouping]) -> Markup {
    let (headings, mut rows) = page.table(groupings);
    let left_out = rows.drain(ROWS_SHOWN.min(page.rows.len())..page.rows.len()).count();
    html! {
        @if rows.is_empty() { (empty("Nothing has run this month.")) } @else { (figure_table("Usage", groupings.len(), &headings, &rows)) }
        @if left_out > 0 { p.muted { "The total includes " (left_out) " more rows." } }
    }
}

fn daily(page: &UsagePage) -> Markup {
    let hours_on = |kinds: &[Purchase]| {
        let mut days = vec![0.0; DAYS_CHARTED as usize];
        for row in page.rows.iter().filter(|row| row.group.purchase.is_some_and(|kind| kinds.contains(&kind)))
        {
            let day =
                row.group.day.and_then(|day| days.get_mut((day.number() - page.from.number()) as usize));
            day.into_iter().for_each(|hours| *hours += row.totals.gpu_hours as f32);
        }
        days
    };
    let layers = Layer::stack([
        ("Paid for", "paid", hours_on(&[Purchase::Owned, Purchase::Reserved])),
        ("Spot", "spot", hours_on(&[Purchase::Spot])),
        ("On demand", "on-demand", hours_on(&[Purchase::OnDemand])),
    ]);
    Chart {
        step: Duration::hours(24),
        ..Chart::hourly("GPU-hours per day, over the last 30 days", page.from.start(), Tz::UTC, layers)
    }
    .draw()
}
