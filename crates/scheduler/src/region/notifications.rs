//! What a home tells a team unasked: that a job has ended, or may miss its deadline. The home does it
//! wherever the job runs, and once for a whole array.

use sunward_domain::policy::NotificationKind;
use sunward_domain::validation::Version;
use sunward_domain::{JobId, JobState, Outcome};
use sunward_protocol::api::{Notification, NotificationFilter};

use super::{Region, Task};

impl Region {
    pub(super) fn notify_of_ending(&mut self, id: &JobId) {
        let kind = match self.job(id).progress.state() {
            _ if id.task.is_some() => return,
            JobState::Succeeded => NotificationKind::Succeeded,
            JobState::Cancelled => NotificationKind::Cancelled,
            _ => NotificationKind::Failed,
        };
        self.warned.remove(id);
        self.notify(id, kind);
    }

    /// Once for each deadline that the job is given. A restart forgets, and so says it again.
    pub(super) fn watch_deadline(&mut self, id: &JobId) {
        let job = self.jobs.get(id).map(|record| &record.job).filter(|_| id.home == self.name);
        let Some(job) = job.filter(|job| job.progress.ending.is_none() && !job.is_array()) else { return };
        let Some((deadline, risk_from)) = job.terms.deadline.zip(self.at_risk_from(job)) else { return };
        let whole = id.with_task(None);
        if self.warned.get(&whole).is_none_or(|said| !said.contains(&deadline)) && self.is_time(id, risk_from)
        {
            self.warned.entry(whole).or_default().insert(deadline);
            self.notify(id, NotificationKind::AtRisk);
        }
    }

    fn notify(&mut self, id: &JobId, kind: NotificationKind) {
        let (job, deadline) = (self.summary(id), self.job(id).terms.deadline);
        let last_outcome = self.job(id).progress.attempts.last().and_then(|attempt| attempt.outcome);
        let what = match (kind, job.exit_code) {
            (NotificationKind::Failed, _) if last_outcome == Some(Outcome::TimedOut) => {
                "reached its time limit".into()
            }
            (NotificationKind::AtRisk, _) => {
                format!("may miss its deadline, and is {} in {}", job.state, job.region)
            }
            (NotificationKind::Failed, Some(code)) => format!("failed with code {code}"),
            (NotificationKind::Cancelled, _) => "was cancelled".into(),
            _ => kind.to_string(),
        };
        let text = format!("Job {id} of {}.{} {what}", job.team, job.user);
        let notification = Notification { version: Version, kind, at: self.now, text, deadline, job };
        let webhooks =
            self.policy.webhooks.iter().filter(|webhook| webhook.wants(&notification)).cloned().collect();
        self.out.tasks.push(Task::Notify(notification.into(), webhooks));
    }
}
