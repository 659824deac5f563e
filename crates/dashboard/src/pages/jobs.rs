//! The job lists: the queue, and the latest jobs in any state.

use std::num::NonZeroUsize;

use futures::future::join_all;
use maud::{Markup, html};
use sunward_client::{Client, Error};
use sunward_domain::{JobState, RegionName};
use sunward_protocol::api::{Fleet, JobSummary, ListRequest};

use super::Page;
use crate::components::{empty, job_table, tabs, unreachable_warning};
use crate::visitors::Visitor;

const JOBS_SHOWN: usize = 100;
/// The most pages to read from one region. A region scans a bounded number of jobs for each page,
/// so a page may be empty.
const PAGES_READ: usize = 5;

/// Returns the latest jobs from all regions, newest first, and whether there may be more.
pub(super) async fn newest(
    client: &Client,
    fleet: &Fleet,
    state: Option<JobState>,
    most: usize,
) -> (Vec<JobSummary>, bool) {
    let homes =
        join_all(fleet.regions.iter().map(|region| newest_at(client, &region.name, state, most))).await;
    let is_partial = homes.iter().any(|(_, is_partial)| *is_partial);
    let mut jobs: Vec<_> = homes.into_iter().flat_map(|(jobs, _)| jobs).collect();
    jobs.sort_by(|a, b| {
        (b.submitted_at, b.id.serial).cmp(&(a.submitted_at, a.id.serial)).then(a.id.cmp(&b.id))
    });
    jobs.dedup_by(|a, b| a.id == b.id);
    let is_partial = is_partial || jobs.len() > most;
    jobs.truncate(most);
    (jobs, is_partial)
}

async fn newest_at(
    client: &Client,
    home: &RegionName,
    state: Option<JobState>,
    most: usize,
) -> (Vec<JobSummary>, bool) {
    let home = Some(home.clone());
    let limit = NonZeroUsize::new(most);
    let mut jobs = Vec::new();
    let mut request =
        ListRequest { all: true, state, home, newest_first: true, limit, ..ListRequest::default() };
    for _ in 0..PAGES_READ {
        let Ok(page) = client.list_page(&request).await else { break };
        jobs.extend(page.jobs);
        request.cursor = page.cursor;
        if request.cursor.is_none() || jobs.len() >= most {
            return (jobs, request.cursor.is_some());
        }
    }
    (jobs, true)
}

async fn list(client: &Client, fleet: &Fleet, state: Option<JobState>, if_empty: &str) -> Markup {
    let (jobs, is_partial) = newest(client, fleet, state, JOBS_SHOWN).await;
    html! {
        (unreachable_warning(&fleet.unreachable))
        section.card {
            @if !jobs.is_empty() { (job_table(&jobs)) } @else if !is_partial { (empty(if_empty)) }
            @if is_partial { p.muted { "Only the newest jobs are shown. " code { "sunward list --all" } " has the rest." } }
        }
    }
}

pub(super) async fn queue(visitor: &Visitor) -> Result<Page, Error> {
    let client = visitor.client().await?;
    let fleet = client.fleet().await?;
    let waiting: Vec<_> =
        fleet.regions.iter().map(|region| format!("{} in {}", region.pending, region.name)).collect();
    let body = html! {
        h1 { "Queue" }
        p.lead {
            "Jobs waiting for capacity, across all teams: " (waiting.join(", ")) ". "
            "The list is newest first, and includes jobs that are held or waiting for dependencies."
        }
        (list(client, &fleet, Some(JobState::Pending), "None of your jobs is waiting.").await)
    };
    Ok(Page::new("Queue", body))
}

pub(super) async fn page(visitor: &Visitor, state: Option<JobState>) -> Result<Page, Error> {
    let client = visitor.client().await?;
    let fleet = client.fleet().await?;
    let states = [JobState::Running, JobState::Succeeded, JobState::Failed, JobState::Cancelled];
    let choices =
        states.map(|other| (format!("/jobs?state={other}"), other.to_string(), state == Some(other)));
    let body = html! {
        h1 { "Jobs" }
        div.controls {
            (tabs("States", [("/jobs".into(), "all".into(), state.is_none())].into_iter().chain(choices)))
            form action="/jobs" role="search" {
                input name="id" aria-label="A job's id" placeholder={ (visitor.region) "-42" } required autocomplete="off";
                button { "Open" }
            }
        }
        (list(client, &fleet, state, "No jobs to show.").await)
    };
    Ok(Page::new("Jobs", body))
}
