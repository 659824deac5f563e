//! The importer for the Standard Workload Format (SWF). Each job is a line of 18 numbers, in which -1 means
//! unknown, and a comment starts with `;`.

use sunward_domain::{Class, Duration, Gpus, Timestamp};

use super::{Assumed, ParsedRow, Run, Skipped};
use crate::document::Malformed;

const FIELDS: usize = 18;
/// The largest accepted value of a field. It is far above any real number of seconds or processors, and far
/// below an overflow.
const MAX_VALUE: f64 = 4e9;
/// The start time of a log that states none: Monday 2024-01-01.
const DEFAULT_EPOCH: Timestamp = Timestamp::from_millis(1_704_067_200_000);

fn rows(text: &str) -> impl Iterator<Item = (&str, u64)> {
    text.lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty() && !line.starts_with(';'))
}

fn numbers(line: &str) -> Option<[f64; FIELDS]> {
    let number = |field: &str| field.parse().ok().filter(|number: &f64| number.abs() <= MAX_VALUE);
    line.split_whitespace().map(number).collect::<Option<Vec<_>>>()?.try_into().ok()
}

pub(super) fn is_swf(text: &str) -> bool {
    rows(text).take(5).any(|(line, _)| numbers(line).is_some())
}

pub(super) fn read(text: &str) -> Vec<ParsedRow> {
    let epoch = text.lines().find_map(|line| {
        let (label, value) = line.trim().strip_prefix(';')?.split_once(':')?;
        if !label.trim().eq_ignore_ascii_case("UnixStartTime") {
            return None;
        }
        let seconds: u32 = value.trim().parse().ok()?;
        Some(Timestamp::default() + Duration::seconds(seconds.into()))
    });
    let wrong = |line| {
        Malformed::new(
            Some(line),
            "is not 18 numbers with a submit time; fix the line, or comment it out with ;",
        )
    };
    let read = |(text, line)| numbers(text).and_then(|fields| read_job(fields, line, epoch));
    rows(text).map(|row| read(row).unwrap_or_else(|| ParsedRow::Unreadable(wrong(row.1)))).collect()
}

fn read_job(fields: [f64; FIELDS], line: u64, epoch: Option<Timestamp>) -> Option<ParsedRow> {
    let [id, submit, wait, ran, given, _, _, asked, limit, _, status, _, group, _, queue, ..] =
        fields.map(|field| (field >= 0.0).then_some(field));
    // Skip partial executions. A job that was swapped out has one line for each part, in addition to the line
    // for the whole job.
    if status.is_some_and(|status| (2.0..=4.0).contains(&status)) {
        return Some(ParsedRow::Skipped(Skipped::Step, line));
    }
    let seconds = |seconds: f64| Duration::seconds(1) * seconds;
    let submit = epoch.unwrap_or(DEFAULT_EPOCH) + seconds(submit?);
    let run = Run {
        line,
        id: id.map_or_else(|| line.to_string(), |id| id.to_string()),
        team: group.map(|group| format!("group-{group}")),
        submit,
        start: wait.map(|wait| submit + seconds(wait)),
        ran: ran.map(seconds).unwrap_or_default(),
        limit: limit.filter(|limit| *limit > 0.0).map(seconds),
        gpus: Gpus::whole(given.filter(|given| *given > 0.0).or(asked).unwrap_or(0.0) as u64),
        class: (queue == Some(0.0)).then_some(Class::Development),
        assumed: [Assumed::ProcessorsAreGpus]
            .into_iter()
            .chain(epoch.is_none().then_some(Assumed::Epoch))
            .collect(),
        ..Run::default()
    };
    Some(ParsedRow::Run(run.into()))
}
