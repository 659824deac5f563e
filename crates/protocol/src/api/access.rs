//! Callers, their logins and rights, and the audit log of their requests.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sunward_domain::validation::Version;
use sunward_domain::{Owner, Policy, RegionName, TeamName, Timestamp, UserName};

use super::{ApiError, ErrorCode, PREFIX};

/// The subject token that operators have in place of a team.
const OPERATORS: &str = "_admin";

/// The sender of an API request. The request's subject identifies the caller, because NATS permissions
/// restrict each login to its own subjects.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Caller {
    Member(Owner),
    Operator(UserName),
}

impl Caller {
    /// Every caller that the policy names: the members of teams, then the operators.
    pub fn all(policy: &Policy) -> impl Iterator<Item = Self> {
        let members = policy.teams.iter().flat_map(|team| {
            team.users.iter().map(|user| Self::Member(Owner { team: team.name.clone(), user: user.clone() }))
        });
        members.chain(policy.operators.iter().cloned().map(Self::Operator))
    }

    /// Whether the caller may change the jobs of `owner`, and see the audit entries of `owner`.
    pub fn oversees(&self, policy: &Policy, owner: &Owner) -> bool {
        let Self::Member(member) = self else { return true };
        let is_admin = || policy.team(&member.team).is_some_and(|team| team.admins.contains(&member.user));
        member == owner || (member.team == owner.team && is_admin())
    }

    pub fn from_tokens(team: &str, user: &str) -> Option<Self> {
        let user = user.parse().ok()?;
        Some(match team {
            OPERATORS => Self::Operator(user),
            _ => Self::Member(Owner { team: team.parse().ok()?, user }),
        })
    }

    pub fn user(&self) -> &UserName {
        match self {
            Self::Member(Owner { user, .. }) | Self::Operator(user) => user,
        }
    }

    pub fn subject_prefix(&self, region: &RegionName) -> String {
        format!("{PREFIX}.{region}.{self}")
    }

    pub fn inbox_prefix(&self, region: &RegionName) -> String {
        format!("_INBOX.{region}.{self}")
    }

    pub fn may_see(&self, owner: &Owner) -> bool {
        self.may_see_team(&owner.team)
    }

    pub fn may_see_team(&self, team: &TeamName) -> bool {
        match self {
            Self::Member(member) => member.team == *team,
            Self::Operator(_) => true,
        }
    }

    pub fn check_operator(&self) -> Result<(), ApiError> {
        match self {
            Self::Operator(_) => Ok(()),
            Self::Member(_) => {
                Err(ErrorCode::Forbidden
                    .because("only an operator may do this; set SUNWARD_CLIENT to an operator's client file, such as the fleet's clients/operator.json"))
            }
        }
    }
}

/// Writes the two subject tokens that identify the caller.
impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Member(Owner { team, user }) => write!(f, "{team}.{user}"),
            Self::Operator(user) => write!(f, "{OPERATORS}.{user}"),
        }
    }
}

/// The server addresses and credentials of one NATS login.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Login {
    pub urls: Vec<String>,
    pub user: String,
    pub password: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub creds: Option<String>,
}

/// A client file: everything that a client needs to connect to one region as one user.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ClientFile {
    #[serde(default)]
    pub version: Version,
    pub urls: Vec<String>,
    pub user: String,
    pub password: String,
    pub subject_prefix: String,
    pub inbox_prefix: String,
    /// The only certificate authority to trust, as PEM text or as a path relative to this file. If it is set,
    /// TLS is required.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca: Option<String>,
    /// NATS credentials to use instead of the password, as text or as a path relative to this file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub creds: Option<String>,
    /// A link that signs this user in to a running dashboard. Keep it as secret as the password.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dashboard_url: Option<String>,
}

impl ClientFile {
    pub fn new(
        Login { urls, user, password, ca, creds }: Login,
        region: &RegionName,
        caller: &Caller,
    ) -> Self {
        Self {
            version: Version,
            urls,
            user,
            password,
            subject_prefix: caller.subject_prefix(region),
            inbox_prefix: caller.inbox_prefix(region),
            ca,
            creds,
            dashboard_url: None,
        }
    }

    /// The region that receives this client's requests, and the caller that they come from.
    pub fn identity(&self) -> Option<(RegionName, Caller)> {
        match self.subject_prefix.strip_prefix(PREFIX)?.split('.').collect::<Vec<_>>()[..] {
            ["", region, team, user] => region.parse().ok().zip(Caller::from_tokens(team, user)),
            _ => None,
        }
    }

    pub fn login(&self) -> Login {
        let Self { urls, user, password, ca, creds, .. } = self.clone();
        Login { urls, user, password, ca, creds }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AuditRequest {
    /// Return only the entries from this time on.
    pub since: Option<Timestamp>,
    pub cursor: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AuditPage {
    /// The entries, oldest first.
    pub entries: Vec<AuditEntry>,
    /// The cursor of the next page, or null on the last page. A page before the last may be empty.
    pub cursor: Option<String>,
}

/// The record of a request that changed something, or that tried to and was refused.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AuditEntry {
    pub at: Timestamp,
    /// The caller's team, or null for an operator.
    pub team: Option<TeamName>,
    pub user: UserName,
    /// The kind of request, such as job.cancel.
    pub action: String,
    /// The job, node or cluster that the request was about, and its arguments. Commands and environments are
    /// never recorded.
    pub details: serde_json::Map<String, serde_json::Value>,
    /// The reason for a refusal, or null if the request succeeded.
    pub error: Option<ErrorCode>,
}
