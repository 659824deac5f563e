//! The choices an operator makes for the fleet. Every field has a default.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::document::{Document, Invalid, Version, ensure};
use crate::{Bytes, Class, Duration, TeamName, UserName};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    pub version: Version,
    #[serde(rename = "team")]
    pub teams: Vec<Team>,
    /// Changes to the built-in rules of each class.
    #[serde(rename = "class")]
    pub classes: BTreeMap<Class, ClassChanges>,
    pub jobs: Jobs,
    pub renting: Renting,
    pub planner: Planner,
    pub timing: Timing,
}

impl Default for Policy {
    fn default() -> Self {
        let team =
            |name: &str| Team { name: name.parse().expect("a valid name"), users: Team::default_users() };
        Self {
            version: Version,
            teams: vec![team("research"), team("product")],
            classes: BTreeMap::new(),
            jobs: Jobs::default(),
            renting: Renting::default(),
            planner: Planner::default(),
            timing: Timing::default(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Team {
    pub name: TeamName,
    /// Each gets a login. Default: one, named `user`.
    #[serde(default = "Team::default_users")]
    pub users: Vec<UserName>,
}

impl Team {
    fn default_users() -> Vec<UserName> {
        vec!["user".parse().expect("a valid name")]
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
    pub max_wait: Option<Duration>,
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
    /// A job with no deadline gets on-demand nodes in time to start within this.
    pub max_wait: Option<Duration>,
}

impl Policy {
    pub fn class(&self, class: Class) -> ClassRules {
        let (priority, preemptible, max_wait) = match class {
            Class::Inference => (500, Preemptible::Never, Some(Duration::ZERO)),
            Class::Development => (400, Preemptible::Never, Some(Duration::minutes(10))),
            Class::Training => (200, Preemptible::IfResumable, Some(Duration::hours(4))),
            Class::Tuning => (100, Preemptible::Always, Some(Duration::hours(12))),
            Class::Batch => (0, Preemptible::Always, None),
        };
        let is_urgent = preemptible == Preemptible::Never;
        let changes = self.classes.get(&class).cloned().unwrap_or_default();
        ClassRules {
            priority: changes.priority.unwrap_or(priority),
            preemptible: changes.preemptible.unwrap_or(preemptible),
            stays_home: changes.stays_home.unwrap_or(is_urgent),
            spot: changes.spot.unwrap_or(!is_urgent),
            max_wait: changes.max_wait.or(max_wait),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Jobs {
    /// The time limit of a job that names none.
    pub time: Duration,
    /// The grace period of a job that names none.
    pub grace: Duration,
    /// Allowed for each save that Sunward asks for, and not counted against the time limit.
    pub save: Duration,
    /// Allowed for each restore, and not counted against the time limit.
    pub restore: Duration,
    /// How long a job may run unsaved before it is asked for a checkpoint.
    pub checkpoint_every: Duration,
    /// The priority of a job that must start now to meet its deadline.
    pub due_priority: u16,
    /// How much earlier than strictly needed a job becomes due.
    pub deadline_margin: Duration,
    /// After this many restarts a job is neither preempted nor moved by the planner.
    pub max_restarts: u32,
    /// The most output kept for each node of each attempt.
    pub log_limit: Bytes,
    /// How long a finished job and its key are remembered. At least 7d.
    pub keep_finished: Duration,
}

impl Default for Jobs {
    fn default() -> Self {
        Self {
            time: Duration::hours(24),
            grace: Duration::minutes(2),
            save: Duration::seconds(30),
            restore: Duration::seconds(30),
            checkpoint_every: Duration::minutes(30),
            due_priority: 300,
            deadline_margin: Duration::minutes(15),
            max_restarts: 50,
            log_limit: Bytes(64 << 20),
            keep_finished: Duration::hours(24 * 30),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Renting {
    /// How long a leased node may stand idle before it is given back.
    pub idle_release: Duration,
    /// The longest job that may run on spot although it cannot resume.
    pub unsaved_on_spot: Duration,
}

impl Default for Renting {
    fn default() -> Self {
        Self { idle_release: Duration::minutes(1), unsaved_on_spot: Duration::hours(1) }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Planner {
    /// When off, each region is a queue of its own.
    pub enabled: bool,
    /// How long a job stays where it started before the planner may move it.
    pub min_stay: Duration,
    /// The share of the cost of staying that a move must save.
    pub min_gain: f64,
    /// What a GPU-hour is worth where none is free and the fleet has no on-demand price.
    pub gpu_hour_usd: f64,
    /// The length of a forecast's hour. Shorter than 1h, it runs the day fast, for demonstrations.
    pub hour: Duration,
}

impl Default for Planner {
    fn default() -> Self {
        Self {
            enabled: true,
            min_stay: Duration::minutes(30),
            min_gain: 0.25,
            gpu_hour_usd: 5.0,
            hour: Duration::hours(1),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Timing {
    /// How often a node says that it is alive.
    pub heartbeat: Duration,
    /// How long a node may be silent before its jobs restart elsewhere.
    pub node_timeout: Duration,
    /// How often regions report and the planner plans.
    pub plan_every: Duration,
    /// How long each step of a handoff may take, beyond boot, grace and transfer times.
    pub handoff_timeout: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        Self {
            heartbeat: Duration::seconds(1),
            node_timeout: Duration::seconds(60),
            plan_every: Duration::seconds(2),
            handoff_timeout: Duration::minutes(2),
        }
    }
}

impl Document for Policy {
    fn check(&self) -> Result<(), Invalid> {
        ensure(!self.teams.is_empty(), "team", "must be given at least once")?;
        let mut names = BTreeSet::new();
        for Team { name, users } in &self.teams {
            let field = format!("team {name}");
            ensure(names.insert(name), &field, "is given twice; merge the two")?;
            ensure(name.as_str() != "operator", &field, "has a name that Sunward uses itself; rename it")?;
            let is_a_set = !users.is_empty() && users.iter().collect::<BTreeSet<_>>().len() == users.len();
            ensure(is_a_set, &field, "needs at least one user, and each user once")?;
        }
        let Self { jobs, planner, timing, .. } = self;
        let periods = [
            ("jobs.time", jobs.time),
            ("jobs.checkpoint_every", jobs.checkpoint_every),
            ("timing.heartbeat", timing.heartbeat),
            ("timing.plan_every", timing.plan_every),
            ("timing.handoff_timeout", timing.handoff_timeout),
        ];
        for (field, period) in periods {
            ensure(period >= Duration::from_millis(100), field, "must be at least 100ms")?;
        }
        ensure(jobs.keep_finished >= Duration::hours(24 * 7), "jobs.keep_finished", "must be at least 7d")?;
        ensure((0.0..=1.0).contains(&planner.min_gain), "planner.min_gain", "must be from 0 to 1")?;
        ensure((0.01..1e6).contains(&planner.gpu_hour_usd), "planner.gpu_hour_usd", "must be at least 0.01")?;
        let is_an_hour = (Duration::seconds(1)..=Duration::hours(1)).contains(&planner.hour);
        ensure(is_an_hour, "planner.hour", "must be from 1s to 1h")?;
        let spans_heartbeats = timing.node_timeout >= timing.heartbeat * 3.0;
        ensure(spans_heartbeats, "timing.node_timeout", "must be at least three times `timing.heartbeat`")
    }
}
