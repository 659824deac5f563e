//! Renders the tail of a job's log as a terminal would show it.

use maud::{Markup, html};
use sunward_client::Error;
use sunward_domain::JobId;
use sunward_domain::text::{after_style, plain};

use crate::components::{empty, user_text, warning};
use crate::recent::Tail;

pub(super) fn draw(id: &JobId, tail: Result<Tail, Error>) -> Markup {
    let tail = match tail {
        Ok(tail) if tail.parts.is_empty() && !tail.is_behind => return empty("The job has printed nothing."),
        Ok(tail) => tail,
        Err(error) => return warning(user_text(&error.to_string())),
    };
    let is_a_gang = tail.parts.iter().any(|part| part.rank > 0);
    html! {
        pre.log tabindex="0" role="group" aria-label="Log" {
            @for part in &tail.parts {
                b { "attempt " (part.attempt) " in " (part.region) @if is_a_gang { ", rank " (part.rank) } }
                span { (as_plain_text(&part.text)) }
            }
        }
        @if tail.is_behind { p.muted { "Loading the rest of the log…" } }
        @if tail.is_cut { p.muted { "Only the end of the log is shown. " code { "sunward logs " (id) } " has all of it." } }
    }
}

/// Converts terminal output to plain text. Colours are dropped, a progress bar keeps its last
/// state, and other control characters are escaped.
fn as_plain_text(text: &str) -> String {
    let line = |line: &str| {
        let last = line.trim_end_matches('\r').rsplit('\r').next().unwrap_or_default();
        last.split('\t').map(plain).collect::<Vec<_>>().join("\t")
    };
    without_styles(text).split('\n').map(line).collect::<Vec<_>>().join("\n")
}

fn without_styles(mut text: &str) -> String {
    let mut kept = String::new();
    while let Some(first) = text.chars().next() {
        text = after_style(text).unwrap_or_else(|| {
            kept.push(first);
            &text[first.len_utf8()..]
        });
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_reads_as_a_terminal_would_have_left_it() {
        let log = "\x1b[1;31mred\x1b[0m\tcell\r\n 10%\r\x1b[K100%\n\x1b]0;title\x07";

        assert_eq!(as_plain_text(log), "red\tcell\n100%\n\\u{1b}]0;title\\u{7}");
    }
}
