//! Teams and classes: their weights, quotas and rights.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Class, Duration, Gpus, ProjectName, RegionName, TeamName, UserName};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Team {
    pub name: TeamName,
    /// Each gets a login. Default: one, named `user`.
    #[serde(default = "Team::default_users")]
    pub users: Vec<UserName>,
    /// Those of its users who may change any of its jobs, and read its part of the audit log.
    #[serde(default)]
    pub admins: Vec<UserName>,
    /// Its share against other teams. With 0 it gets only what nobody else wants.
    #[serde(default = "Team::default_weight")]
    pub weight: f64,
    /// The projects that its jobs may name, with their weights. Jobs that name none count as one of weight 1.
    #[serde(default)]
    pub projects: BTreeMap<ProjectName, f64>,
    /// Users whose weight is not 1.
    #[serde(default)]
    pub user_weights: BTreeMap<UserName, f64>,
    /// Paid-for GPUs, by region, that others may only borrow.
    #[serde(default)]
    pub guarantee: BTreeMap<RegionName, Gpus>,
    /// The most GPUs that it may use at once, in the whole fleet.
    pub limit: Option<Gpus>,
    /// The most US dollars that its rent and egress may come to in a `renting.cap_period`.
    pub cap: Option<f64>,
    /// The most unfinished jobs that it may have at each home.
    #[serde(default = "Team::default_max_queued")]
    pub max_queued: usize,
    /// The most requests that each of its users may make of a region in a second.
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

keywords!(Preemptible, "a preemption rule", {
    Never => "never",
    /// Only a job that is `resumable` or has committed a checkpoint.
    IfResumable => "if-resumable",
    Always => "always",
});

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

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ClassChanges {
    /// A job starts before, and may preempt, jobs of a lower priority.
    pub priority: Option<u16>,
    pub preemptible: Option<Preemptible>,
    /// The job runs only in the region that it was submitted to.
    pub stays_home: Option<bool>,
    /// The job may run on spot nodes.
    pub spot: Option<bool>,
    /// The job is started again whenever it ends, and by default has no time limit.
    pub restarts: Option<bool>,
    /// A job with no deadline gets on-demand nodes in time to start within this.
    pub max_wait: Option<Duration>,
    /// Paid-for GPUs, by region, that other classes may only borrow.
    pub guarantee: BTreeMap<RegionName, Gpus>,
    /// The most GPUs that the class may use at once, in the whole fleet.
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
        let (is_urgent, none) = (preemptible == Preemptible::Never, ClassChanges::default());
        let changes = changes.unwrap_or(&none);
        Self {
            priority: changes.priority.unwrap_or(priority),
            preemptible: changes.preemptible.unwrap_or(preemptible),
            stays_home: changes.stays_home.unwrap_or(is_urgent),
            spot: changes.spot.unwrap_or(!is_urgent),
            restarts: changes.restarts.unwrap_or(class == Class::Inference),
            max_wait: changes.max_wait.or(max_wait),
            limit: changes.limit,
        }
    }
}
