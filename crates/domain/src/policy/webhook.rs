//! Where notifications are posted.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Policy;
use crate::api::{Notification, NotificationKind};
use crate::document::{Invalid, ensure, nearest};
use crate::{SecretName, TeamName};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Webhook {
    /// For logs and metrics. Without a `url`, each region reads that from its file `secrets/NAME`.
    pub name: SecretName,
    pub url: Option<String>,
    /// Default: all.
    pub teams: Option<Vec<TeamName>>,
    /// Default: all.
    pub on: Option<Vec<NotificationKind>>,
}

impl Webhook {
    pub fn wants(&self, notification: &Notification) -> bool {
        self.teams.as_ref().is_none_or(|teams| teams.contains(&notification.job.team))
            && self.on.as_ref().is_none_or(|kinds| kinds.contains(&notification.kind))
    }

    pub(super) fn check(&self, policy: &Policy) -> Result<(), Invalid> {
        let field = |name: &str| format!("webhook {}: {name}", self.name);
        let namesakes = policy.webhooks.iter().filter(|other| other.name == self.name);
        ensure(namesakes.count() == 1, &field("name"), "is used twice; rename one")?;
        let is_web = |url: &String| ["http://", "https://"].iter().any(|scheme| url.starts_with(scheme));
        ensure(self.url.as_ref().is_none_or(is_web), &field("url"), "must begin with https:// or http://")?;
        self.teams.iter().flatten().try_for_each(|team| {
            let near = nearest(team.as_str(), policy.teams.iter().map(|known| known.name.as_str()));
            let problem =
                format!("has {team}, which is no team; the nearest is {}", near.unwrap_or_default());
            ensure(policy.team(team).is_some(), &field("teams"), problem)
        })
    }
}
