//! What a job's home tells its team, unasked.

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
    /// For people. It holds nothing that a user wrote, so a chat may show it as it is.
    pub text: String,
    pub deadline: Option<Timestamp>,
    pub job: JobSummary,
}

impl Notification {
    pub fn subject(&self) -> String {
        let JobSummary { id, team, user, .. } = &self.job;
        format!("{PREFIX}.{}.{team}.{user}.{}", id.home, self.kind)
    }

    /// The pattern of all that `home` sends, to one team or to any.
    pub fn subjects(home: &RegionName, team: Option<&TeamName>) -> String {
        format!("{PREFIX}.{home}.{}.>", team.map_or("*", TeamName::as_str))
    }
}

/// A receiver's choice of notifications.
pub trait NotificationFilter {
    fn wants(&self, notification: &Notification) -> bool;
}

impl NotificationFilter for Webhook {
    fn wants(&self, notification: &Notification) -> bool {
        self.teams.as_ref().is_none_or(|teams| teams.contains(&notification.job.team))
            && self.on.as_ref().is_none_or(|kinds| kinds.contains(&notification.kind))
    }
}
