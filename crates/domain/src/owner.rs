//! Who owns a job, and whom its usage is charged to.

use serde::{Deserialize, Serialize};

use crate::{ProjectName, TeamName, UserName};

/// The team and user that submitted a job.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Owner {
    pub team: TeamName,
    pub user: UserName,
}

/// The team, project and user that a job's usage is charged to.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Account {
    pub team: TeamName,
    pub project: Option<ProjectName>,
    pub user: UserName,
}
