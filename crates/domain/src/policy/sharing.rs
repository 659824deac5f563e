//! Teams and classes: their weights, quotas and preemption rules.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Bytes, Class, Duration, Gpus, ProjectName, RegionName, TeamName, UserName};

/// A group of users. Fair share, quotas and spending caps apply to teams.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Team {
    pub name: TeamName,
    /// The team's users, each of whom gets a login. Default: one, named `user`.
    #[serde(default = "Team::default_users")]
    pub users: Vec<UserName>,
    /// The users who may change any of the team's jobs, and read the team's part of the audit log.
    #[serde(default)]
    pub admins: Vec<UserName>,
    /// The team's fair-share weight, relative to other teams. With 0, the team gets only the GPUs that no
    /// other team wants.
    #[serde(default = "Team::default_weight")]
    pub weight: f64,
    /// The projects that the team's jobs may name, with their weights. All jobs without a project together
    /// count as one project of weight 1.
    #[serde(default)]
    pub projects: BTreeMap<ProjectName, f64>,
    /// The fair-share weights of individual users. A user who is not listed has weight 1.
    #[serde(default)]
    pub user_weights: BTreeMap<UserName, f64>,
    /// The number of paid-for GPUs that are set aside for the team in each region. Other teams may only
    /// borrow them.
    #[serde(default)]
    pub guarantee: BTreeMap<RegionName, Gpus>,
    /// The most GPUs that the team may use at the same time, in the whole fleet.
    pub limit: Option<Gpus>,
    /// The team's spending cap: the most US dollars of rent and egress in each `renting.cap_period`.
    pub cap: Option<f64>,
    /// The most that the team's files may take in each region's store. Default: half of the store's disk, or
    /// 10 TiB of a bucket. A fleet's only team has no limit by default.
    pub storage: Option<Bytes>,
    /// The most unfinished jobs that the team may have submitted to any one region.
    #[serde(default = "Team::default_max_queued")]
    pub max_queued: usize,
    /// The most API requests that each of the team's users may send to each region in a second.
    #[serde(default = "Team::default_requests_per_second")]
    pub requests_per_second: u32,
}

impl Team {
    pub fn named(name: TeamName) -> Self {
        Self {
            name,
            users: Self::default_users(),
            admins: Vec::new(),
            weight: Self::default_weight(),
            projects: BTreeMap::new(),
            user_weights: BTreeMap::new(),
            guarantee: BTreeMap::new(),
            limit: None,
            cap: None,
            storage: None,
            max_queued: Self::default_max_queued(),
            requests_per_second: Self::default_requests_per_second(),
        }
    }

    fn default_users() -> Vec<UserName> {
        vec!["user".parse().expect("a valid name")]
    }

    fn default_weight() -> f64 {
        1.0
    }

    pub fn default_requests_per_second() -> u32 {
        20_000
    }

    fn default_max_queued() -> usize {
        1_000_000
    }
}

keywords!(
    /// Which jobs of a class can be preempted.
    Preemptible, "a preemption rule", {
        Never => "never",
        /// Only a job that is `resumable` or has committed a checkpoint.
        IfResumable => "if-resumable",
        Always => "always",
    }
);

/// The rules in force for a class: the built-in rules with the policy's overrides applied. `ClassChanges`
/// describes each field.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ClassRules {
    pub priority: u16,
    pub preemptible: Preemptible,
    pub stays_home: bool,
    pub spot: bool,
    pub restarts: bool,
    pub max_wait: Option<Duration>,
    pub limit: Option<Gpus>,
}

/// Overrides of a class's built-in rules. A field that is absent keeps its built-in value.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ClassChanges {
    /// The priority of the class's jobs. A job starts before jobs of a lower priority, and may preempt them.
    pub priority: Option<u16>,
    /// Which of the class's jobs can be preempted.
    pub preemptible: Option<Preemptible>,
    /// If true, a job runs only in the region that it was submitted to.
    pub stays_home: Option<bool>,
    /// If true, a job may run on spot nodes.
    pub spot: Option<bool>,
    /// If true, a job is started again whenever it ends, as for a service, and by default has no time limit.
    pub restarts: Option<bool>,
    /// The longest that a job without a deadline should wait. Sunward rents on-demand nodes early enough for
    /// the job to start within this time.
    pub max_wait: Option<Duration>,
    /// The number of paid-for GPUs that are set aside for the class in each region. Other classes may only
    /// borrow them.
    pub guarantee: BTreeMap<RegionName, Gpus>,
    /// The most GPUs that the class may use at the same time, in the whole fleet.
    pub limit: Option<Gpus>,
}

impl ClassRules {
    pub(super) fn of(class: Class, changes: Option<&ClassChanges>) -> Self {
        let (priority, preemptible, max_wait) = match class {
            Class::Inference => (500, Preemptible::Never, Some(Duration::ZERO)),
            Class::Development => (400, Preemptible::Never, Some(Duration::minutes(10))),
            Class::Training => (200, Preemptible::IfResumable, Some(Duration::hours(4))),
            Class::Tuning => (100, Preemptible::Always, Some(Duration::hours(12))),
            Class::Batch => (0, Preemptible::Always, None),
        };
        let is_never_preempted = preemptible == Preemptible::Never;
        let no_changes = ClassChanges::default();
        let changes = changes.unwrap_or(&no_changes);
        Self {
            priority: changes.priority.unwrap_or(priority),
            preemptible: changes.preemptible.unwrap_or(preemptible),
            stays_home: changes.stays_home.unwrap_or(is_never_preempted),
            spot: changes.spot.unwrap_or(!is_never_preempted),
            restarts: changes.restarts.unwrap_or(class == Class::Inference),
            max_wait: changes.max_wait.or(max_wait),
            limit: changes.limit,
        }
    }
}
