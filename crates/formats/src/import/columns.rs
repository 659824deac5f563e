//! The importer for tables of jobs: the output of `sacct`, a jobs file, or any CSV file with commonly used
//! column names.

use sunward_domain::demand::Tz;
use sunward_domain::{Duration, Gpus, Timestamp};

use super::{Assumed, ParsedRow, Run, RunState, Skipped};
use crate::document::Malformed;
use crate::jobs::gigabytes;
use crate::table::{CsvTable, LocalTimes, Row, unquoted};

const SACCT: &str = "sacct --allusers --allocations --duplicates --parsable2 --starttime now-30days \
    --format JobID,Account,Partition,QOS,State,Submit,Start,Elapsed,Timelimit,NNodes,AllocTRES,JobName > jobs.txt";

const SLURM_ID: &[&str] = &["jobid", "jobidraw"];
const ID: &[&str] = &["jobid", "jobidraw", "id", "job_id", "job"];
const SUBMIT: &[&str] =
    &["submit", "submit_time", "submitted", "submitted_at", "submission_time", "arrival_time"];
const START: &[&str] = &["start", "start_time", "started", "started_at"];
const END: &[&str] = &["end", "end_time", "ended", "ended_at", "finish_time"];
const RAN_SECONDS: &[&str] = &["runtime_s", "elapsedraw", "duration_s"];
const RAN: &[&str] = &["elapsed", "runtime", "run_time", "duration"];
const TRES: &[&str] = &["alloctres", "reqtres"];
const GPUS: &[&str] = &["gpus", "gpu_num", "num_gpus", "num_gpu", "ngpus", "gpu_count"];
const NODES: &[&str] = &["nodes", "nnodes", "allocnodes", "reqnodes", "node_num", "num_nodes"];
const TEAM: &[&str] = &["team", "account", "project", "group", "user"];
/// The columns of `sacct` that contain free text, and so may contain its separator.
const FREE_TEXT: &[&str] = &[
    "jobname",
    "comment",
    "admincomment",
    "systemcomment",
    "constraints",
    "workdir",
    "submitline",
    "extra",
    "licenses",
    "stdin",
    "stdout",
    "stderr",
];
const MAX_SECONDS: f64 = 4e9;
/// The latest plausible time: the start of the year 2100.
const LATEST: Timestamp = Timestamp::from_millis(4_102_444_800_000);

/// Parses every row, and returns the rows with the name of the detected format.
pub(super) fn read(text: &str, zone: Tz) -> Result<(&'static str, Vec<ParsedRow>), Malformed> {
    let is_ruler = |line: &str| line.contains("- -") && line.chars().all(|c| "- ".contains(c));
    if let Some(line) = text.lines().take(5).position(is_ruler) {
        let problem =
            "this is a table aligned for people to read, which truncates cells and may lack columns";
        return Err(Malformed::new(Some(line as u64 + 1), format!("{problem}; run\n  {SACCT}")));
    }
    let ran = [RAN, RAN_SECONDS, END].concat();
    let gpus = [GPUS, TRES, &["gpus_per_node"]].concat();
    let table = CsvTable::find(text, &[SUBMIT, &ran, &gpus]).map_err(|problem| {
        Malformed::new(problem.line, format!("{}; for Slurm, run\n  {SACCT}", problem.message))
    })?;
    let is_slurm = table.has_any(SLURM_ID);
    let read = |row: &Row| match read_row(row, zone, is_slurm) {
        Err(_) if row.is_total() => Ok(ParsedRow::Skipped(Skipped::Total, row.line())),
        parsed => parsed,
    };
    let parsed_rows = if is_slurm && table.is_unquoted_with_pipes() {
        unquoted::read_rows(&table, FREE_TEXT, read)
    } else {
        table.read(|row| Ok(read(row)))?
    };
    let parsed_rows = parsed_rows.into_iter().map(|parsed| parsed.unwrap_or_else(ParsedRow::Unreadable));
    Ok((if is_slurm { "sacct" } else { "CSV" }, parsed_rows.collect()))
}

/// The name and text of the first of `columns` that has a known value in this row.
fn first_value<'a>(row: &'a Row, columns: &[&'static str]) -> Option<(&'static str, &'a str)> {
    let is_known = |cell: &&str| !["unknown", "invalid"].iter().any(|word| cell.eq_ignore_ascii_case(word));
    columns.iter().find_map(|column| Some((*column, row.text(column).filter(is_known)?)))
}

fn read_row(row: &Row, zone: Tz, is_slurm: bool) -> Result<ParsedRow, Malformed> {
    let cell = |columns| first_value(row, columns).map(|(_, cell)| cell.to_owned());
    let id = cell(ID).unwrap_or_else(|| row.line().to_string());
    if is_slurm && id.contains('.') {
        return Ok(ParsedRow::Skipped(Skipped::Step, row.line()));
    }
    let mut assumed = Vec::new();
    let mut time = |columns| read_time(row, columns, zone, &mut assumed);
    let submit = time(SUBMIT)?;
    let start = time(START)?;
    let end = time(END)?;
    let deadline = time(&["deadline"])?;
    let bytes = |column| row.has_any(&[column]).then(|| gigabytes(row, column)).transpose();
    let ran = read_run_time(row, start.zip(end), &mut assumed)?;
    let nodes = first_value(row, NODES).map(|(column, _)| read_nodes(row, column)).transpose()?;
    let nodes = nodes
        .or_else(|| amount_in(first_value(row, TRES)?.1, "node")?.parse().ok())
        .filter(|nodes| *nodes > 0);
    let is_open = row.has_any(END) && end.is_none() && start.is_some();
    let run = Run {
        line: row.line(),
        cluster: cell(&["region", "cluster"]),
        team: cell(TEAM),
        submit: submit.ok_or_else(|| row.empty_error(row.first_of(SUBMIT)))?,
        start,
        ran,
        state: cell(&["state", "status"])
            .map_or(if is_open { RunState::Unfinished } else { RunState::Ended }, |state| run_state(&state)),
        limit: read_limit(row)?,
        nodes,
        gpus: read_gpus(row, nodes)?,
        queues: [&["partition", "queue"][..], &["qos"]]
            .map(|columns| cell(columns).unwrap_or_default())
            .join(" "),
        name: cell(&["jobname", "name", "job_name"]).unwrap_or_default(),
        is_task: is_slurm && id.contains('_'),
        class: row.parse("class")?,
        deadline: row.has_any(&["deadline"]).then_some(deadline),
        residency: cell(&["residency"]),
        checkpoint_bytes: bytes("checkpoint_gb")?,
        data_bytes: bytes("data_gb")?,
        id,
        assumed,
    };
    Ok(ParsedRow::Run(run.into()))
}

fn read_time(
    row: &Row,
    columns: &[&'static str],
    zone: Tz,
    assumed: &mut Vec<Assumed>,
) -> Result<Option<Timestamp>, Malformed> {
    let Some((column, _)) = first_value(row, columns) else { return Ok(None) };
    let mut times = LocalTimes::new(zone);
    let time = times.read(row, column)?;
    if times.has_local && !assumed.contains(&Assumed::TimeZone) {
        assumed.push(Assumed::TimeZone);
    }
    let is_likely = (Timestamp::default()..LATEST).contains(&time);
    is_likely.then_some(Some(time)).ok_or_else(|| row.error(column, "is not between 1970 and 2100"))
}

fn seconds(row: &Row, column: &str) -> Result<Duration, Malformed> {
    Ok(Duration::seconds(1) * row.number(column, MAX_SECONDS)?.unwrap_or(0.0))
}

fn is_bare_number(cell: &str) -> bool {
    !cell.contains(|c: char| c.is_alphabetic() || ":-".contains(c))
}

/// Reads a duration. `1:30` is refused unless the file is from Slurm, because it means a minute and a half to
/// Slurm but an hour and a half to a spreadsheet.
fn read_duration(row: &Row, column: &str, cell: &str) -> Result<Duration, Malformed> {
    let is_slurm = row.has_any(SLURM_ID) || row.has_any(TRES);
    if !is_slurm && cell.matches(':').count() == 1 && !cell.contains('-') {
        return Err(
            row.value_error(column, "may be hours and minutes, or minutes and seconds; write it as 1:30:00")
        );
    }
    row.require(column, Row::parse)
}

fn read_run_time(
    row: &Row,
    span: Option<(Timestamp, Timestamp)>,
    assumed: &mut Vec<Assumed>,
) -> Result<Duration, Malformed> {
    match (first_value(row, RAN_SECONDS), first_value(row, RAN), span) {
        (Some((column, _)), ..) => seconds(row, column),
        (_, Some((column, cell)), _) if is_bare_number(cell) => {
            assumed.push(Assumed::Seconds);
            seconds(row, column)
        }
        (_, Some((column, cell)), _) => read_duration(row, column, cell),
        (.., Some((start, end))) if end >= start => Ok(end - start),
        (.., Some(_)) => {
            Err(row.error(row.first_of(END), "is before the start; give the run time in `runtime_s`"))
        }
        _ if [START, RAN, RAN_SECONDS].iter().any(|columns| row.has_any(columns)) => Ok(Duration::ZERO),
        _ => Err(row.error(
            row.first_of(END),
            "gives no run time without a `start` column; add one, or a `runtime_s` column",
        )),
    }
}

fn read_limit(row: &Row) -> Result<Option<Duration>, Malformed> {
    let is_none =
        |cell: &str| ["unlimited", "partition_limit", "infinite"].contains(&cell.to_lowercase().as_str());
    let limit = match first_value(row, &["time_limit_s", "timelimit", "timelimitraw", "time_limit"]) {
        Some((column @ "time_limit_s", _)) => seconds(row, column)?,
        Some((column @ "time_limit", cell)) if is_bare_number(cell) => {
            return Err(row.error(
                column,
                "may be seconds or minutes; rename the column to time_limit_s, or write 90m",
            ));
        }
        // A bare number is minutes, as in Slurm.
        Some((column, cell)) if !is_none(cell) => read_duration(row, column, cell)?,
        _ => Duration::ZERO,
    };
    Ok((limit > Duration::ZERO).then_some(limit))
}

/// Reads a node count. `sacct` writes 2048 as `2K`, and a request may be a range, whose minimum is used.
fn read_nodes(row: &Row, column: &str) -> Result<u32, Malformed> {
    let cell = row.text(column).unwrap_or_default();
    let thousands = || Some((cell.strip_suffix('K')?.parse::<f64>().ok()? * 1024.0) as u32);
    let least = || cell.split_once('-')?.0.parse().ok();
    thousands()
        .or_else(least)
        .map_or_else(|| row.require(column, |row, column| row.count(column, 1 << 24)), Ok)
}

/// The value of `name` in a Slurm TRES list, such as `cpu=8,node=2`.
fn amount_in<'a>(tres: &'a str, name: &str) -> Option<&'a str> {
    tres.split(',').find_map(|entry| entry.trim().strip_prefix(name)?.strip_prefix('='))
}

fn read_gpus(row: &Row, nodes: Option<u32>) -> Result<Gpus, Malformed> {
    let number = |column| row.number(column, 1e7).map(|gpus| (gpus.unwrap_or(0.0) * 1000.0).round() as u64);
    let milli = match (row.text("gpus_per_node"), first_value(row, GPUS), first_value(row, TRES)) {
        (Some(_), ..) if nodes.is_none() && row.has_any(NODES) => {
            return Err(row.error(row.first_of(NODES), "must be at least 1"));
        }
        (Some(_), ..) => number("gpus_per_node")?.saturating_mul(nodes.unwrap_or(1).into()),
        (_, Some((column, _)), _) => number(column)?,
        (.., Some((column, tres))) => {
            let wrong = || row.error(column, "is not a list such as cpu=8,gres/gpu=2");
            gpus_in(&tres.to_lowercase()).ok_or_else(wrong)? * 1000
        }
        _ => 0,
    };
    Ok(Gpus::from_milli(milli.min(1 << 40)))
}

/// The number of GPUs in a Slurm TRES list. Slurm may list the same GPUs twice, as a total and by model, so
/// this takes the larger of the two sums.
fn gpus_in(tres: &str) -> Option<u64> {
    let entries = tres.split(',').map(|entry| entry.trim().split_once('=')).collect::<Option<Vec<_>>>()?;
    let sum = |is_wanted: fn(&str) -> bool| -> Option<u64> {
        let wanted = entries.iter().filter(|(name, _)| is_wanted(name));
        wanted.map(|(_, count)| count.parse::<u32>().ok().map(u64::from)).sum()
    };
    Some(sum(|name| name == "gres/gpu")?.max(sum(|name| name.starts_with("gres/gpu:"))?))
}

fn run_state(state: &str) -> RunState {
    match state.to_uppercase().split([' ', '+']).next().unwrap_or_default() {
        "PENDING" | "QUEUED" | "RUNNING" | "SUSPENDED" => RunState::Unfinished,
        "REQUEUED" | "RESIZING" => RunState::Requeued,
        "PREEMPTED" | "NODE_FAIL" | "BOOT_FAIL" => RunState::Interrupted,
        _ => RunState::Ended,
    }
}
