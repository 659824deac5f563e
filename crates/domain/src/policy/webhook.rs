//! Webhooks: the URLs that notifications about jobs are posted to.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Policy;
use crate::validation::{Invalid, ensure, nearest};
use crate::{SecretName, TeamName};

keywords!(NotificationKind, "a kind of notification", {
    Succeeded => "succeeded",
    Failed => "failed",
    Cancelled => "cancelled",
    /// The job may miss its deadline.
    AtRisk => "at-risk",
});

/// A URL that notifications about jobs are posted to.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Webhook {
    /// The webhook's name in logs and metrics.
    pub name: SecretName,
    /// The URL to post to. If it is absent, each region reads the URL from its file `secrets/NAME`.
    pub url: Option<String>,
    /// The teams whose jobs the webhook receives notifications about. Default: all teams.
    pub teams: Option<Vec<TeamName>>,
    /// The kinds of notification to post. Default: all kinds.
    pub on: Option<Vec<NotificationKind>>,
}

impl Webhook {
    pub(super) fn check(&self, policy: &Policy) -> Result<(), Invalid> {
        let field = |name: &str| format!("webhook {}: {name}", self.name);
        let same_name = policy.webhooks.iter().filter(|other| other.name == self.name);
        ensure(same_name.count() == 1, &field("name"), "is used twice; rename one")?;
        let is_web = |url: &String| ["http://", "https://"].iter().any(|scheme| url.starts_with(scheme));
        ensure(self.url.as_ref().is_none_or(is_web), &field("url"), "must begin with https:// or http://")?;
        self.teams.iter().flatten().try_for_each(|team| {
            let near = nearest(team.as_str(), policy.teams.iter().map(|known| known.name.as_str()));
            let problem =
                format!("has {team}, which is not a team; the nearest name is {}", near.unwrap_or_default());
            ensure(policy.team(team).is_some(), &field("teams"), problem)
        })
    }
}
