//! Who is asking, how they log in, and the record of what they did.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sunward_domain::validation::Version;
use sunward_domain::{Owner, Policy, RegionName, TeamName, Timestamp, UserName};

use super::{ApiError, ErrorCode, PREFIX};

const OPERATORS: &str = "_admin";

/// Who sent a request. NATS permissions bind each login to its own subjects, so the subject says.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Caller {
    Member(Owner),
    Operator(UserName),
}

impl Caller {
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

/// The two subject tokens that name the caller.
impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Member(Owner { team, user }) => write!(f, "{team}.{user}"),
            Self::Operator(user) => write!(f, "{OPERATORS}.{user}"),
        }
    }
}

/// The callers that a policy defines, and their rights over jobs.
pub trait AccessPolicy {
    /// Every caller: the members of teams, then the operators.
    fn callers(&self) -> impl Iterator<Item = Caller>;

    /// Whether `caller` may change the jobs of `owner`, and see what they have done.
    fn oversees(&self, caller: &Caller, owner: &Owner) -> bool;
}

impl AccessPolicy for Policy {
    fn callers(&self) -> impl Iterator<Item = Caller> {
        let members = self.teams.iter().flat_map(|team| {
            team.users
                .iter()
                .map(|user| Caller::Member(Owner { team: team.name.clone(), user: user.clone() }))
        });
        members.chain(self.operators.iter().cloned().map(Caller::Operator))
    }

    fn oversees(&self, caller: &Caller, owner: &Owner) -> bool {
        let Caller::Member(member) = caller else { return true };
        let is_admin = || self.team(&member.team).is_some_and(|team| team.admins.contains(&member.user));
        member == owner || (member.team == owner.team && is_admin())
    }
}

/// What it takes to connect to NATS as someone.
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

/// What a client needs to reach one region as one user.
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
    /// The only authority to trust, as PEM text or as a path relative to this file. With it, TLS is required.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca: Option<String>,
    /// NATS credentials to use instead of the password, as text or as a path relative to this file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub creds: Option<String>,
    /// Signs this user in to a dashboard that is running already. It is as secret as the password.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dashboard_url: Option<String>,
}

impl ClientFile {
    pub fn new(
        Login { urls, user, password, ca, creds }: Login,
        region: &RegionName,
        caller: &Caller,
    ) -> Self {
        let (subject_prefix, inbox_prefix) = (caller.subject_prefix(region), caller.inbox_prefix(region));
        Self {
            version: Version,
            urls,
            user,
            password,
            subject_prefix,
            inbox_prefix,
            ca,
            creds,
            dashboard_url: None,
        }
    }

    /// Where its requests enter, and whose they are.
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
    /// Leave out what is older.
    pub since: Option<Timestamp>,
    pub cursor: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AuditPage {
    /// Oldest first.
    pub entries: Vec<AuditEntry>,
    /// Null on the last page. A page before that may be empty.
    pub cursor: Option<String>,
}

/// A request that changed something, or was refused the chance.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AuditEntry {
    pub at: Timestamp,
    /// Null for an operator.
    pub team: Option<TeamName>,
    pub user: UserName,
    /// The request, such as job.cancel.
    pub action: String,
    /// The job, node or cluster, and what was asked for it. Never a command or an environment.
    pub details: serde_json::Map<String, serde_json::Value>,
    /// Null if it was done.
    pub error: Option<ErrorCode>,
}
