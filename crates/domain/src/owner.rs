//! Who owns a job, and whom its usage is charged to.

use serde::{Deserialize, Serialize};

use crate::{ProjectName, TeamName, UserName};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Owner {
    pub team: TeamName,
    pub user: UserName,
}

/// Whom usage is counted against.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Account {
    pub team: TeamName,
    pub project: Option<ProjectName>,
    pub user: UserName,
}
