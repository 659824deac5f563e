//! The HTML components that the pages share.

use maud::{Markup, Render, html};
use sunward_domain::text::{pieces_and_times, plain};
use sunward_domain::{JobId, RegionName, Timestamp};
use sunward_protocol::api::{Event, JobSummary, Reason};

/// Renders a time in UTC. The page's script converts it to the reader's time zone.
pub(crate) fn time(at: Timestamp) -> Markup {
    html! { time datetime=(at) { (at.utc().format("%-d %b %H:%M:%S UTC")) } }
}

pub(crate) fn card(title: &str, content: impl Render) -> Markup {
    html! { section.card { h2 { (title) } (content) } }
}

pub(crate) fn empty(text: impl Render) -> Markup {
    html! { p.empty { (text) } }
}

/// Renders a row of headline figures. A tile is (label, figure, remark).
pub(crate) fn tiles<const N: usize>(tiles: [(&str, String, String); N]) -> Markup {
    html! {
        dl.tiles {
            @for (label, figure, remark) in tiles {
                div { dt { (label) } dd.figure { (figure) } dd.muted { (remark) } }
            }
        }
    }
}

/// Renders a table. A leading `#` in a heading marks a numeric column. On a narrow screen the table
/// scrolls, by keyboard too.
pub(crate) fn table<Cell: Render>(
    name: &str,
    headings: &[impl AsRef<str>],
    rows: impl IntoIterator<Item: IntoIterator<Item = Cell>>,
) -> Markup {
    let headings = || headings.iter().map(AsRef::as_ref);
    html! {
        div.scroll tabindex="0" role="group" aria-label=(name) {
            table {
                thead { tr {
                    @for heading in headings() {
                        th.number[heading.starts_with('#')] scope="col" { (heading.trim_start_matches('#')) }
                    }
                } }
                tbody {
                    @for row in rows {
                        tr {
                            @for (cell, heading) in row.into_iter().zip(headings()) {
                                td.number[heading.starts_with('#')] { (cell) }
                            }
                        }
                    }
                }
            }
        }
    }
}

/// Renders a table whose first `names` columns are text, and whose other columns are numeric.
pub(crate) fn figure_table(name: &str, names: usize, headings: &[String], rows: &[Vec<String>]) -> Markup {
    let marked = headings
        .iter()
        .enumerate()
        .map(|(index, it)| if index < names { it.clone() } else { format!("#{it}") });
    let cell = |text: &String| html! { span.indented[text.starts_with(' ')] { (plain(text)) } };
    table(name, &marked.collect::<Vec<_>>(), rows.iter().map(|row| row.iter().map(cell)))
}

/// Renders a stacked bar from (tone, amount) parts. Screen readers skip the bar, so the caller must
/// also show the figures as text.
pub(crate) fn bar(parts: &[(&str, f64)], whole: f64) -> Markup {
    let whole = whole.max(parts.iter().map(|(_, amount)| amount).sum()).max(f64::MIN_POSITIVE);
    let percent = |amount: f64| format!("{:.1}%", 100.0 * amount / whole);
    let starts = parts.iter().scan(0.0, |sum, (_, amount)| Some(std::mem::replace(sum, *sum + amount)));
    html! {
        svg.bar aria-hidden="true" {
            @for ((tone, amount), start) in parts.iter().zip(starts) {
                rect class=(tone) x=(percent(start)) width=(percent(*amount)) height="100%" {}
            }
        }
    }
}

pub(crate) fn legend<'a>(entries: impl IntoIterator<Item = (&'a str, &'a str)>) -> Markup {
    html! { ul.legend { @for (tone, name) in entries { li class=(tone) { (name) } } } }
}

/// Renders a row of tabs. A choice is (link, text, whether it is selected).
pub(crate) fn tabs(name: &str, choices: impl IntoIterator<Item = (String, String, bool)>) -> Markup {
    html! {
        nav.tabs aria-label=(name) {
            @for (link, text, is_shown) in choices { a href=(link) aria-current=[is_shown.then_some("true")] { (text) } }
        }
    }
}

pub(crate) fn region_tabs<'a>(
    path: &str,
    regions: impl Iterator<Item = &'a RegionName>,
    shown: &RegionName,
) -> Markup {
    tabs(
        "Regions",
        regions.map(|region| (format!("{path}?region={region}"), region.to_string(), region == shown)),
    )
}

pub(crate) fn warning(text: impl Render) -> Markup {
    html! { p.warning { (text) } }
}

/// Renders a warning that names the unreachable regions, if there are any.
pub(crate) fn unreachable_warning(regions: &[RegionName]) -> Markup {
    let names: Vec<_> = regions.iter().map(RegionName::as_str).collect();
    html! {
        @if !names.is_empty() {
            (warning(format!("No answer from {}. Jobs there are not shown, and may still be running.", names.join(", "))))
        }
    }
}

/// Renders a job's state or an attempt's outcome as a coloured badge.
pub(crate) fn badge(word: impl ToString) -> Markup {
    let word = word.to_string();
    html! { span class={ "badge " (word) } { (word) } }
}

pub(crate) fn job_link(id: &JobId) -> Markup {
    html! { a.id href={ "/jobs/" (id) } { (id) } }
}

/// Renders text that a user may have written, with control characters escaped and times marked for
/// conversion.
pub(crate) fn user_text(text: &str) -> Markup {
    html! { bdi.prose { @for (piece, at) in pieces_and_times(text) { (plain(piece)) @if let Some(at) = at { (time(at)) } } } }
}

pub(crate) fn job_table(jobs: &[JobSummary]) -> Markup {
    let rows = jobs.iter().map(|job| {
        [
            job_link(&job.id),
            badge(job.state),
            html! { span.name { (user_text(job.name.as_deref().unwrap_or_default())) } },
            html! { span.sentence { (user_text(&job.reason)) } },
            job.size().render(),
            html! { (job.region) },
            html! { (job.team) "." (job.user) },
            time(job.submitted_at),
        ]
    });
    let headings = ["Job", "State", "Name", "Reason", "#GPUs", "Region", "Owner", "Submitted"];
    html! { div.jobs { (table("Jobs", &headings, rows)) } }
}

pub(crate) fn event_list<'a>(events: impl Iterator<Item = &'a Event>) -> Markup {
    html! {
        ol.history {
            @for event in events {
                li {
                    (time(event.reason.at))
                    span {
                        @match &event.job { Some(id) => (job_link(id)), None => b { (event.region) } }
                        " " (user_text(&event.reason.text))
                    }
                }
            }
        }
    }
}

pub(crate) fn history<'a>(notes: impl Iterator<Item = &'a Reason>) -> Markup {
    html! { ol.history { @for note in notes { li { (time(note.at)) (user_text(&note.text)) } } } }
}
