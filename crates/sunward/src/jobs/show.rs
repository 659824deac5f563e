//! Formats jobs for the terminal.

use sunward_domain::text::command_line;
use sunward_domain::{Bytes, Duration, JobState, Outcome};
use sunward_protocol::api::{Explanation, JobStatus, JobSummary, Outlook, Prospect, Reason};
use sunward_runtime::wall_clock;

use crate::terminal::colour::{self, Style, paint};
use crate::terminal::{Table, local_time, plain, table, with_local_times};

/// Formats a reason from a region for the terminal, with local times and control characters
/// escaped.
pub fn reason(text: &str) -> String {
    plain(&with_local_times(text))
}

fn state_colour(state: JobState) -> Style {
    match state {
        JobState::Pending => colour::WARNING,
        JobState::Running => colour::ACTIVE,
        JobState::Succeeded => colour::GOOD,
        JobState::Failed => colour::BAD,
        JobState::Cancelled => colour::FAINT,
    }
}

fn outcome_colour(outcome: Option<Outcome>) -> Style {
    match outcome {
        None => colour::ACTIVE,
        Some(Outcome::Succeeded) => colour::GOOD,
        Some(Outcome::Failed | Outcome::TimedOut) => colour::BAD,
        Some(_) => colour::NONE,
    }
}

fn one_line(job: &JobSummary) -> String {
    format!("{} {}: {}", job.id, paint(state_colour(job.state), &job.state.to_string()), reason(&job.reason))
}

pub fn brief(job: &JobStatus) {
    say!("{}", one_line(&job.summary));
}

pub fn no_jobs(has_finished_ones: bool) -> &'static str {
    if has_finished_ones { "no jobs" } else { "no jobs are pending or running; --all shows finished ones" }
}

pub fn list(jobs: &[JobSummary], has_finished_ones: bool) {
    if jobs.is_empty() { note!("{}", no_jobs(has_finished_ones)) } else { job_table(jobs).print() }
}

pub fn job_table(jobs: &[JobSummary]) -> Table {
    let rows = jobs.iter().map(|job| {
        let name = job.name.clone().unwrap_or_default();
        let user = job.user.to_string();
        let class = job.class.to_string();
        let state = job.state.to_string();
        let region = job.region.to_string();
        [job.id.to_string(), name, user, class, job.size(), state, region, with_local_times(&job.reason)]
    });
    Table::headed(["ID", "NAME", "USER", "CLASS", "GPUS", "STATE", "REGION", "REASON"], rows)
        .truncating(&["NAME", "REASON"])
        .optional_columns(&["CLASS", "USER", "GPUS", "REGION", "NAME"])
        .colouring("STATE", jobs.iter().map(|job| state_colour(job.state)))
}

pub fn status(status: &JobStatus) {
    let job = &status.summary;
    let checkpoint = match status.checkpoint.zip(status.checkpoint_at) {
        Some((files, at)) => {
            let age = (wall_clock() - at).at_least_zero().rounded();
            Some(format!("{}, committed {age} ago", Bytes(files.bytes).rounded()))
        }
        None => (status.can_resume && !job.terminal && !job.is_array).then(|| "none yet".into()),
    };
    let fields = [
        ("id", Some(job.id.to_string())),
        ("name", job.name.clone()),
        ("state", Some(job.state.to_string())),
        ("reason", Some(with_local_times(&job.reason))),
        ("region", Some(job.region.to_string())),
        ("owner", Some(format!("{} of {}", job.user, job.team))),
        ("command", Some(command_line(&status.command))),
        ("image", status.image.clone()),
        ("class", Some(job.class.to_string())),
        ("priority", (status.priority != 0).then(|| status.priority.to_string())),
        ("gpus", Some(job.size())),
        (
            "time limit",
            Some(if status.time == Duration::LONGEST { "none".into() } else { status.time.to_string() }),
        ),
        ("submitted", Some(local_time(job.submitted_at))),
        ("deadline", status.deadline.map(local_time)),
        ("checkpoint", checkpoint),
        (
            "time used",
            status.checkpoint.map(|_| {
                format!("{} of the limit at that checkpoint, not counting restarts", status.kept.rounded())
            }),
        ),
        ("work lost", status.lost_work()),
        ("outputs", status.outputs.map(|files| Bytes(files.bytes).rounded())),
    ];
    Table::new(fields.into_iter().filter_map(|(label, value)| Some([label.to_owned(), value?])))
        .colouring_value("state", state_colour(job.state))
        .print();
    if status.attempts.is_empty() {
        return;
    }
    say!("");
    let rows = status.attempts.iter().map(|attempt| {
        let ran = attempt.ran(wall_clock()).rounded();
        let outcome = attempt.outcome.map_or("running".into(), |outcome| outcome.to_string());
        let code = attempt.exit_code.map(|code| code.to_string()).unwrap_or_default();
        let region = attempt.region.to_string();
        let cluster = attempt.cluster.to_string();
        [
            attempt.number.to_string(),
            region,
            cluster,
            local_time(attempt.started_at),
            ran.to_string(),
            outcome,
            code,
        ]
    });
    Table::headed(["ATTEMPT", "REGION", "CLUSTER", "STARTED", "RAN", "OUTCOME", "CODE"], rows)
        .optional_columns(&["CLUSTER"])
        .colouring("OUTCOME", status.attempts.iter().map(|attempt| outcome_colour(attempt.outcome)))
        .print();
}

pub fn explanation(explanation: &Explanation) {
    say!("{}", one_line(&explanation.summary));
    if !explanation.regions.is_empty() {
        say!("");
        prospects(&explanation.regions);
    } else if !explanation.waits.is_empty() {
        say!("\n{}", paint(colour::HEADING, "Why the job is waiting"));
        indented(&explanation.waits);
    }
    if !explanation.history.is_empty() {
        say!("\n{}", paint(colour::HEADING, "History"));
        let row = |note: &Reason| [String::new(), local_time(note.at), with_local_times(&note.text)];
        table(explanation.history.iter().map(row));
    }
}

fn indented(reasons: &[Reason]) {
    table(reasons.iter().map(|why| [String::new(), with_local_times(&why.text)]));
}

pub fn prospects(regions: &[Prospect]) {
    for Prospect { region, outlook, estimated_start, reasons } in regions {
        match (outlook, estimated_start) {
            (Outlook::Now, _) => say!("{region}: can start now"),
            (Outlook::NotYet, Some(start)) => {
                say!("{region}: not yet; estimated start {}", local_time(*start))
            }
            (Outlook::NotYet, None) => say!("{region}: not yet"),
            (Outlook::Never, _) => say!("{region}: never"),
            (Outlook::Unknown, _) => say!("{region}: did not answer"),
        }
        indented(reasons);
    }
}
