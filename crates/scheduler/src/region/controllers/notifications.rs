//! Notifies a team that a job has ended, or may miss its deadline. The job's home does it, once for a whole
//! array.

use sunward_domain::policy::NotificationKind;
use sunward_domain::validation::Version;
use sunward_domain::{Job, JobState, Outcome};
use sunward_protocol::api::{JobSummary, Notification};

use crate::region::env::Env;
use crate::region::interface::Task;
use crate::region::outbox::Outbox;
use crate::region::rules::deadlines;
use crate::region::state::{DeadlineWarnings, Estimates};

/// The kind of notification for a job that has ended. A task of an array gets none.
pub fn kind_of_ending(job: &Job) -> Option<NotificationKind> {
    job.id.task.is_none().then(|| match job.progress.state() {
        JobState::Succeeded => NotificationKind::Succeeded,
        JobState::Cancelled => NotificationKind::Cancelled,
        _ => NotificationKind::Failed,
    })
}

/// Returns true, and records the warning, the first time that the job's current deadline is at risk. Before
/// then it returns false, and sets the job's timer for that time.
pub fn take_due_warning(
    env: &Env,
    out: &mut Outbox,
    warnings: &mut DeadlineWarnings,
    estimates: &Estimates,
    job: &Job,
) -> bool {
    if job.id.home != env.name || job.progress.ending.is_some() || job.is_array() {
        return false;
    }
    let Some((deadline, risk_from)) = job.terms.deadline.zip(deadlines::at_risk_from(env, estimates, job))
    else {
        return false;
    };
    let is_due = !warnings.contains(&job.id, deadline) && out.is_due_else_wait(env, &job.id, risk_from);
    if is_due {
        warnings.insert(&job.id, deadline);
    }
    is_due
}

pub fn send(env: &Env, out: &mut Outbox, job: &Job, summary: JobSummary, kind: NotificationKind) {
    let has_timed_out =
        job.progress.attempts.last().and_then(|attempt| attempt.outcome) == Some(Outcome::TimedOut);
    let what = match (kind, summary.exit_code) {
        (NotificationKind::Failed, _) if has_timed_out => "reached its time limit".into(),
        (NotificationKind::Failed, Some(code)) => format!("failed with code {code}"),
        (NotificationKind::AtRisk, _) => {
            format!("may miss its deadline, and is {} in {}", summary.state, summary.region)
        }
        (NotificationKind::Cancelled, _) => "was cancelled".into(),
        _ => kind.to_string(),
    };
    let text = format!("Job {} of {}.{} {what}", job.id, summary.team, summary.user);
    let notification = Notification {
        version: Version,
        kind,
        at: env.now,
        text,
        deadline: job.terms.deadline,
        job: summary,
    };
    let webhooks =
        env.policy.webhooks.iter().filter(|webhook| notification.is_wanted_by(webhook)).cloned().collect();
    out.start(Task::Notify(notification.into(), webhooks));
}
