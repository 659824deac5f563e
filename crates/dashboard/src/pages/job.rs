//! The page of one job: its details, why it is waiting, its attempts, its checkpoints and its log.

use std::num::NonZeroUsize;

use futures::join;
use maud::{Markup, Render, html};
use sunward_client::{Client, Error};
use sunward_domain::text::{command_line, plain_lines};
use sunward_domain::{Bytes, Duration, JobId, JobState};
use sunward_protocol::api::{Explanation, JobStatus, ListRequest, Outlook, Reason};

use super::{Page, log};
use crate::components::{badge, card, empty, history, job_table, table, time, user_text, warning};
use crate::visitors::Visitor;

const ATTEMPTS_SHOWN: usize = 50;
const TASKS_SHOWN: usize = 100;

pub(super) async fn page(visitor: &Visitor, id: &JobId) -> Result<Page, Error> {
    let client = visitor.client().await?;
    let status = client.status(id).await?;
    let job = &status.summary;
    let has_a_log = !status.summary.is_array && !status.attempts.is_empty();
    let tail = async { if has_a_log { Some(visitor.recent.log(client, id).await) } else { None } };
    // These may fail without failing the page: the home reports a job's status even while the
    // holder is unreachable.
    let (explanation, tail) = join!(client.explain(id), tail);
    let notes = explanation.as_ref().map_or(&[][..], |explanation| &explanation.history);
    let body = html! {
        h1 { (id) " " @if let Some(name) = &job.name { span.muted { (user_text(name)) } " " } (badge(job.state)) }
        p.lead { (user_text(&job.reason)) }
        @match &explanation {
            Ok(explanation) => (waits(explanation)),
            Err(error) => (warning(html! { "This is as of " (time(job.as_of)) ": " (user_text(&error.to_string())) })),
        }
        (card("Details", facts(&status)))
        @if !status.attempts.is_empty() { (card("Attempts", attempts(&status))) }
        @if let Some(tail) = tail { (card("Log", log::draw(id, tail))) }
        @if job.is_array {
            (card("Tasks", tasks(client, id).await?))
        } @else {
            div.pair { (card("History", decisions(notes))) (card("Checkpoints", checkpoints(&status, notes))) }
        }
    };
    Ok(Page::new(id.to_string(), body))
}

fn facts(status: &JobStatus) -> Markup {
    let job = &status.summary;
    let text = |text: String| Some(text.render());
    let tasks = status.tasks.iter().flatten().map(|(state, count)| format!("{count} {state}"));
    let facts = [
        ("Owner", text(format!("{} of {}", job.user, job.team))),
        ("Region", text(job.region.to_string())),
        ("GPUs", text(job.size())),
        ("Class", text(job.class.to_string())),
        ("Tasks", job.is_array.then(|| tasks.collect::<Vec<_>>().join(", ").render())),
        ("Submitted", Some(time(job.submitted_at))),
        ("Time limit", (status.time != Duration::LONGEST).then(|| status.time.to_string().render())),
        ("Deadline", status.deadline.map(time)),
        ("Outputs", status.outputs.map(|files| Bytes(files.bytes).rounded().render())),
        ("Exit code", job.exit_code.map(|code| code.render())),
        ("Image", status.image.as_deref().map(user_text)),
    ];
    html! {
        dl.facts {
            @for (name, fact) in facts { @if let Some(fact) = fact { div { dt { (name) } dd { (fact) } } } }
            div.wide { dt { "Command" } dd { pre.command { (plain_lines(&command_line(&status.command))) } } }
        }
    }
}

/// Lists an array's tasks. Failed tasks come first, whatever their index.
async fn tasks(client: &Client, array: &JobId) -> Result<Markup, Error> {
    let array = Some(array.clone());
    let limit = NonZeroUsize::new(TASKS_SHOWN);
    let any = ListRequest { all: true, array, limit, ..ListRequest::default() };
    let mut tasks =
        client.list_page(&ListRequest { state: Some(JobState::Failed), ..any.clone() }).await?.jobs;
    let first = client.list_page(&any).await?;
    tasks.extend(first.jobs.into_iter().filter(|task| task.state != JobState::Failed));
    Ok(html! {
        (job_table(&tasks))
        @if first.cursor.is_some() { p.muted { "Only the first tasks are shown. " code { "sunward list --all" } " has the rest." } }
    })
}

fn reasons(reasons: &[Reason]) -> Markup {
    html! { @for why in reasons { div.sentence { (user_text(&why.text)) } } }
}

fn waits(Explanation { waits, regions, .. }: &Explanation) -> Markup {
    let rows = regions.iter().map(|prospect| {
        let outlook = match prospect.outlook {
            Outlook::Now => "can start now",
            Outlook::NotYet => "not yet",
            Outlook::Never => "never",
            Outlook::Unknown => "did not answer",
        };
        let start = prospect.estimated_start.map(time).unwrap_or_default();
        [html! { b { (prospect.region) } }, outlook.render(), start, reasons(&prospect.reasons)]
    });
    html! {
        @if !regions.is_empty() {
            (card("Why the job is waiting", table("Regions", &["Region", "Outlook", "Estimated start", "Reasons"], rows)))
        } @else if !waits.is_empty() {
            (card("Why the job is waiting", reasons(waits)))
        }
    }
}

fn attempts(status: &JobStatus) -> Markup {
    let rows = status.attempts.iter().rev().take(ATTEMPTS_SHOWN).rev().map(|attempt| {
        let ran = attempt.ran(chrono::Utc::now().into());
        [
            attempt.number.render(),
            attempt.outcome.map_or_else(|| badge("running"), badge),
            html! { (attempt.region) },
            html! { (attempt.cluster) },
            time(attempt.started_at),
            html! { @if let Some(work) = attempt.resumed_with { (work.rounded()) } },
            html! { (ran.rounded()) },
            attempt.exit_code.map(|code| code.render()).unwrap_or_default(),
        ]
    });
    table(
        "Attempts",
        &["Attempt", "Outcome", "Region", "Cluster", "Started", "#Limit used before", "#Ran", "#Code"],
        rows,
    )
}

fn is_about_a_checkpoint(note: &Reason) -> bool {
    matches!(note.detail["kind"].as_str(), Some("saved" | "checkpoint_refused" | "salvaged"))
}

fn decisions(notes: &[Reason]) -> Markup {
    if notes.is_empty() {
        return empty("Nothing yet.");
    }
    history(notes.iter().rev().filter(|note| !is_about_a_checkpoint(note)))
}

fn checkpoints(status: &JobStatus, notes: &[Reason]) -> Markup {
    html! {
        @if let Some(at) = status.checkpoint_at {
            p {
                "The last checkpoint was committed at " (time(at))
                @if let Some(files) = status.checkpoint { ", with " (Bytes(files.bytes).rounded()) } ". "
                "Its work counts as " (status.kept.rounded()) " of the time limit, after the allowances for saving and restoring."
            }
        } @else {
            (empty(if status.can_resume { "The job has not saved yet." } else { "The job is not resumable, and has not saved." }))
        }
        @if let Some(lost) = status.lost_work() { p { "Work lost: " (lost) "." } }
        (history(notes.iter().rev().filter(|note| is_about_a_checkpoint(note))))
    }
}
