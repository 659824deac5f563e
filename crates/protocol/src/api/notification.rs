//! The notifications that a job's home region publishes for the job's team.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sunward_domain::policy::{NotificationKind, Webhook};
use sunward_domain::validation::Version;
use sunward_domain::{RegionName, TeamName, Timestamp};

use super::JobSummary;

const PREFIX: &str = "sunward.notify.v1";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Notification {
    pub version: Version,
    pub kind: NotificationKind,
    pub at: Timestamp,
    /// A message for people. It contains no text that a user wrote, so a chat service can show it without
    /// escaping.
    pub text: String,
    pub deadline: Option<Timestamp>,
    pub job: JobSummary,
}

impl Notification {
    pub fn subject(&self) -> String {
        let JobSummary { id, team, user, .. } = &self.job;
        format!("{PREFIX}.{}.{team}.{user}.{}", id.home, self.kind)
    }

    /// The subject pattern of all the notifications that `home` publishes, for one team or for every team.
    pub fn subjects(home: &RegionName, team: Option<&TeamName>) -> String {
        format!("{PREFIX}.{home}.{}.>", team.map_or("*", TeamName::as_str))
    }

    pub fn is_wanted_by(&self, webhook: &Webhook) -> bool {
        webhook.teams.as_ref().is_none_or(|teams| teams.contains(&self.job.team))
            && webhook.on.as_ref().is_none_or(|kinds| kinds.contains(&self.kind))
    }
}
