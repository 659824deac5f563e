//! What a job's home tells its team, unasked.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::JobSummary;
use crate::document::Version;
use crate::{RegionName, TeamName, Timestamp};

const PREFIX: &str = "sunward.notify.v1";

keywords!(NotificationKind, "a kind of notification", {
    Succeeded => "succeeded",
    Failed => "failed",
    Cancelled => "cancelled",
    /// It may miss its deadline.
    AtRisk => "at-risk",
});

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
