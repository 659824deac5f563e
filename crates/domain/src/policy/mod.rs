//! The policy: the teams, users and scheduling settings that an operator chooses for the fleet. Every field
//! has a default.

mod maintenance;
mod planner_mode;
mod sharing;
mod webhook;

use std::collections::{BTreeMap, BTreeSet};

use chrono::Datelike;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::demand::Part;
use crate::validation::{Document, Invalid, Version, ensure};
use crate::{
    Bytes, Class, ClusterName, Day, Duration, Gpus, RegionName, TeamName, Timestamp, Topology, UserName,
};

pub use self::maintenance::{Weekday, Window};
pub use self::planner_mode::PlannerMode;
pub use self::sharing::{ClassChanges, ClassRules, Preemptible, Team};
pub use self::webhook::{NotificationKind, Webhook};

/// The teams, users and scheduling settings of a fleet. Every field has a default.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    pub version: Version,
    /// The operators. Each gets a login that may see and change every job, and the fleet. Default: one, named
    /// `operator`.
    pub operators: Vec<UserName>,
    #[serde(rename = "team")]
    pub teams: Vec<Team>,
    /// Overrides of the built-in rules of each class.
    #[serde(rename = "class")]
    pub classes: BTreeMap<Class, ClassChanges>,
    pub queue: Queue,
    pub maintenance: Vec<Window>,
    pub jobs: Jobs,
    pub renting: Renting,
    pub planner: Planner,
    pub timing: Timing,
    pub backups: Backups,
    #[serde(rename = "webhook")]
    pub webhooks: Vec<Webhook>,
}

impl Default for Policy {
    fn default() -> Self {
        let team = |name: &str| Team::named(name.parse().expect("a valid name"));
        Self {
            version: Version,
            operators: vec!["operator".parse().expect("a valid name")],
            teams: vec![team("research"), team("product")],
            classes: BTreeMap::new(),
            queue: Queue::default(),
            maintenance: Vec::new(),
            jobs: Jobs::default(),
            renting: Renting::default(),
            planner: Planner::default(),
            timing: Timing::default(),
            backups: Backups::default(),
            webhooks: Vec::new(),
        }
    }
}

impl Policy {
    /// The settings that earlier releases had, each with what has taken its place.
    pub const REMOVED_SETTINGS: [(&str, &str); 4] = [
        ("tight", "a job now preempts one with more slack whenever that is cheaper than waiting"),
        ("premium", "renting and preempting are now compared at the marginal price"),
        ("egress_weight", "egress now counts at its price"),
        ("toll", "the price of a paid-for GPU now follows from the backlog and the forecast"),
    ];

    pub fn class(&self, class: Class) -> ClassRules {
        ClassRules::of(class, self.classes.get(&class))
    }

    /// The part of demand that jobs of `class` are forecast in.
    pub fn part_of(&self, class: Class) -> Part {
        if self.class(class).stays_home { Part::Urgent } else { Part::Flexible }
    }

    pub fn team(&self, name: &TeamName) -> Option<&Team> {
        self.teams.iter().find(|team| team.name == *name)
    }

    pub fn has_quotas(&self) -> bool {
        self.teams.iter().any(|team| team.limit.is_some() || !team.guarantee.is_empty())
            || self.classes.values().any(|class| class.limit.is_some() || !class.guarantee.is_empty())
    }

    pub fn has_caps(&self) -> bool {
        self.renting.cap.is_some() || self.teams.iter().any(|team| team.cap.is_some())
    }

    /// The number of GPUs in `region` that are guaranteed to other teams or to other classes, whichever is
    /// larger. A job of this team and class may only borrow them.
    pub fn guaranteed_to_others(&self, region: &RegionName, team: &TeamName, class: Class) -> Gpus {
        let teams = self
            .teams
            .iter()
            .filter(|other| other.name != *team)
            .filter_map(|other| other.guarantee.get(region));
        let classes = self
            .classes
            .iter()
            .filter(|(other, _)| **other != class)
            .filter_map(|(_, other)| other.guarantee.get(region));
        teams.copied().sum::<Gpus>().max(classes.copied().sum())
    }

    /// Checks the policy against the topology: its regions and clusters must exist, and its guarantees must
    /// fit.
    pub fn check_places(&self, topology: &Topology) -> Result<(), Invalid> {
        let wrong =
            |field: &str, problem| Invalid { field: field.into(), problem: format!("is wrong: {problem}") };
        for window in &self.maintenance {
            let region = topology
                .known_region(&window.region)
                .map_err(|problem| wrong("maintenance.region", problem))?;
            let is_there = |name: &ClusterName| region.clusters.iter().any(|cluster| cluster.name == *name);
            ensure(
                window.cluster.as_ref().is_none_or(is_there),
                "maintenance.cluster",
                format!("is not a cluster of region {}", region.name),
            )?;
        }
        let by_team: Vec<_> = self.teams.iter().flat_map(|team| &team.guarantee).collect();
        let by_class: Vec<_> = self.classes.values().flat_map(|class| &class.guarantee).collect();
        for (field, guarantees) in [("team.guarantee", by_team), ("class.guarantee", by_class)] {
            for (name, _) in &guarantees {
                let has = topology.known_region(name).map_err(|problem| wrong(field, problem))?.paid_gpus();
                let promised: Gpus =
                    guarantees.iter().filter(|(other, _)| other == name).map(|(_, gpus)| **gpus).sum();
                ensure(
                    promised <= has,
                    field,
                    format!(
                        "adds up to {promised} GPUs in {name}, which has only {has} owned or reserved GPUs"
                    ),
                )?;
            }
        }
        Ok(())
    }
}

keywords!(
    /// Which waiting jobs get a reservation that later jobs may not delay.
    Backfill, "a kind of backfill", {
        /// The first waiting job of each priority has a reservation.
        Easy => "easy",
        /// Each of the first 64 waiting jobs has a reservation.
        Conservative => "conservative",
        /// No job has a reservation, so a large job may wait forever.
        Off => "off",
    }
);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Queue {
    /// Which waiting jobs get a reservation that later jobs may not delay.
    pub backfill: Backfill,
    /// The time after which past usage counts half as much toward fair share.
    pub half_life: Duration,
    /// If true, a team may preempt other teams' jobs to get its weighted share. If false, it may do so only
    /// to get its guarantee.
    pub reclaim_shares: bool,
    /// The aging period. A waiting job gains `aging_step` in priority after each period, up to
    /// `aged_priority`.
    pub aging: Duration,
    pub aging_step: u16,
    pub aged_priority: u16,
    /// The longest time limit of an express job. An express job goes ahead of other jobs of its priority, if
    /// its user has no other job that short.
    pub express: Duration,
    /// If true, a job that must run in its home region waits for another job to end before it preempts one.
    /// It waits for up to half of its `max_wait`, and only in a region where jobs end often.
    pub gaps_first: bool,
}

impl Default for Queue {
    fn default() -> Self {
        Self {
            backfill: Backfill::Easy,
            half_life: Duration::hours(24),
            reclaim_shares: true,
            aging: Duration::hours(4),
            aging_step: 50,
            aged_priority: 250,
            express: Duration::minutes(15),
            gaps_first: true,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Jobs {
    /// The time limit of a job that does not set one.
    pub time: Duration,
    /// The grace period of a job that does not set one.
    pub grace: Duration,
    /// The time allowed for each save that Sunward asks for. It does not count against the time limit. Plans
    /// assume it for a job until that job's own save has been measured.
    pub save: Duration,
    /// The time allowed for loading a checkpoint. It does not count against the time limit. Plans assume it
    /// for a job unless that job has been measured to take longer.
    pub restore: Duration,
    /// How long a job may run without saving before Sunward asks it for a checkpoint.
    pub checkpoint_every: Duration,
    /// How long a resumable job's files must stay unchanged before a save counts as finished.
    pub settle: Duration,
    /// The priority of a job that is due, which means that it must start now to meet its deadline.
    pub due_priority: u16,
    /// A safety margin: a job becomes due this much earlier than strictly necessary.
    pub deadline_margin: Duration,
    /// If true, deadline planning assumes that a job needs only the largest fraction of its time limit that
    /// any recent job has used. If false, it assumes the whole time limit.
    pub learn_limits: bool,
    /// The number of restarts after which a job is no longer moved by the planner or preempted. A job that
    /// can run only on borrowed GPUs can still be preempted.
    pub max_restarts: u32,
    /// How much output is kept in full from each node of each attempt. Past this size, the log grows by at
    /// most 1 KiB per second.
    pub log_limit: Bytes,
    /// How long a region remembers a finished job and its idempotency key. At least 7d.
    pub keep_finished: Duration,
    /// How long a finished job's logs, outputs and checkpoint are kept. Default: as long as the job is
    /// remembered.
    pub keep_files: Option<Duration>,
    /// The minimum time for which stored data that belongs to no job is kept. Every upload or copy must
    /// finish in less time than this.
    pub keep_unused: Duration,
    /// How long a node keeps an attempt's folder if some of its files could not be stored.
    pub keep_unstored: Duration,
    /// How long a job that has exited waits for a full or failing store to take its files. It holds no GPUs
    /// meanwhile.
    pub wait_for_store: Duration,
    /// How long garbage collection waits for a region that does not answer, before it goes on without it.
    pub wait_for_region: Duration,
}

impl Default for Jobs {
    fn default() -> Self {
        Self {
            time: Duration::hours(24),
            grace: Duration::minutes(2),
            save: Duration::seconds(30),
            restore: Duration::seconds(30),
            checkpoint_every: Duration::minutes(30),
            settle: Duration::seconds(5),
            due_priority: 300,
            deadline_margin: Duration::minutes(5),
            learn_limits: true,
            max_restarts: 50,
            log_limit: Bytes(64 << 20),
            keep_finished: Duration::hours(24 * 30),
            keep_files: None,
            keep_unused: Duration::hours(6),
            keep_unstored: Duration::hours(24 * 7),
            wait_for_store: Duration::hours(24),
            wait_for_region: Duration::hours(24 * 7),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Renting {
    /// How long a leased node may be idle before it is released.
    pub idle_release: Duration,
    /// The longest time limit with which a job that cannot resume may run on spot nodes.
    pub unsaved_on_spot: Duration,
    /// The most on-demand nodes that a region keeps empty for urgent jobs that its forecast expects.
    pub warm_nodes: u32,
    /// The fleet's spending cap: the most US dollars of rent and egress in each `cap_period`.
    pub cap: Option<f64>,
    pub cap_period: Period,
}

keywords!(
    /// A calendar day, week or month, in UTC. A week begins on Monday.
    Period, "a period", {
        Day => "day",
        Week => "week",
        Month => "month",
    }
);

impl Period {
    /// The start and end of the period that contains `time`.
    pub fn around(self, time: Timestamp) -> std::ops::Range<Timestamp> {
        let date = time.utc();
        let (days_in, days) = match self {
            Self::Day => (0, 1),
            Self::Week => (date.weekday().num_days_from_monday(), 7),
            Self::Month => (date.day0(), date.num_days_in_month()),
        };
        let first = Day::of(time).plus(-i64::from(days_in));
        first.start()..first.plus(days.into()).start()
    }
}

impl Default for Renting {
    fn default() -> Self {
        Self {
            idle_release: Duration::minutes(1),
            unsaved_on_spot: Duration::hours(1),
            warm_nodes: 0,
            cap: None,
            cap_period: Period::Month,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Planner {
    /// If false, the planner is off and each region works as a separate queue.
    pub enabled: bool,
    /// If false, a job rents on-demand nodes as soon as nothing cheaper is available, however distant its
    /// deadline is.
    pub waits: bool,
    /// If false, the planner ignores the backlog and the forecast, and assumes that GPUs are always short.
    pub looks_ahead: bool,
    /// The move cool-down: how long a job must run before it may be moved by the planner or given more nodes.
    pub min_stay: Duration,
    /// The fraction of the cost of staying that a move must save.
    pub min_gain: f64,
    /// The limit on the transfer backlog of a link. The planner adds no move to a link whose copies would
    /// take longer than this, unless the job is about to be due.
    pub link_budget: Duration,
    /// The reference price of a GPU-hour in US dollars, for a fleet that has no on-demand price. It is what a
    /// GPU-hour is worth while GPUs are short.
    pub gpu_hour_usd: f64,
    /// The cost that the planner gives to one tonne of CO₂, in US dollars.
    pub carbon_usd_per_tonne: f64,
    /// The length of one forecast hour. A value below 1h runs the day faster than real time, for demos.
    pub hour: Duration,
}

impl Default for Planner {
    fn default() -> Self {
        Self {
            enabled: true,
            waits: true,
            looks_ahead: true,
            min_stay: Duration::minutes(10),
            min_gain: 0.1,
            link_budget: Duration::hours(1),
            gpu_hour_usd: 5.0,
            carbon_usd_per_tonne: 0.0,
            hour: Duration::hours(1),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Timing {
    /// How often a node reports that it is alive.
    pub heartbeat: Duration,
    /// How long a node may be silent before its jobs restart elsewhere.
    pub node_timeout: Duration,
    /// How often regions report to the planner and the planner makes a plan.
    pub plan_every: Duration,
    /// How long each step of a handoff may take, in addition to the boot, grace and transfer times.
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

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Backups {
    /// How often each region backs up its state database to its store.
    pub every: Duration,
    /// How many backups each region keeps.
    pub keep: u16,
    /// How long a finished job stays in the archive after `jobs.keep_finished` has passed.
    pub keep_archive: Duration,
    /// Whether jobs' files are copied to a second region: small working directories, long jobs' checkpoints,
    /// and the outputs and logs of jobs that ran away from home.
    pub copy_files: bool,
    /// How often a job's checkpoint is copied to a second region.
    pub copy_checkpoint_every: Duration,
}

impl Default for Backups {
    fn default() -> Self {
        Self {
            every: Duration::minutes(10),
            keep: 36,
            keep_archive: Duration::hours(24 * 400),
            copy_files: true,
            copy_checkpoint_every: Duration::hours(24),
        }
    }
}

impl Document for Policy {
    fn check(&self) -> Result<(), Invalid> {
        ensure(!self.teams.is_empty(), "team", "must list at least one team")?;
        let operators: BTreeSet<_> = self.operators.iter().collect();
        let is_valid = !operators.is_empty() && operators.len() == self.operators.len();
        ensure(is_valid, "operators", "must list at least one name, with no duplicates")?;
        let mut names = BTreeSet::new();
        for Team { name, users, admins, weight, projects, user_weights, .. } in &self.teams {
            let field = format!("team {name}");
            ensure(names.insert(name), &field, "is given twice; merge the two")?;
            ensure(name.as_str() != "operator", &field, "has a name that Sunward reserves; rename it")?;
            let is_valid = !users.is_empty() && users.iter().collect::<BTreeSet<_>>().len() == users.len();
            ensure(is_valid, &field, "must list at least one user, with no duplicates")?;
            ensure(
                admins.iter().all(|user| users.contains(user)),
                &field,
                "has `admins` who are not in `users`; add them there",
            )?;
            let mut weights = projects.values().chain(user_weights.values()).chain([weight]);
            ensure(
                weights.all(|weight| (0.0..=1e12).contains(weight)),
                &field,
                "has a weight outside the range 0 to 1e12",
            )?;
            ensure(
                user_weights.keys().all(|user| users.contains(user)),
                &field,
                "has `user_weights` for someone not in `users`; add them there",
            )?;
        }
        ensure(self.webhooks.len() <= 100, "webhook", "may list at most 100 webhooks")?;
        self.webhooks.iter().try_for_each(|webhook| webhook.check(self))?;
        let has_valid_length =
            |window: &Window| (Duration::seconds(1)..=Duration::hours(6 * 24)).contains(&window.lasts);
        ensure(self.maintenance.iter().all(has_valid_length), "maintenance.lasts", "must be from 1s to 6d")?;
        let Self { jobs, planner, timing, .. } = self;
        let periods = [
            ("queue.half_life", self.queue.half_life),
            ("queue.aging", self.queue.aging),
            ("jobs.time", jobs.time),
            ("jobs.checkpoint_every", jobs.checkpoint_every),
            ("jobs.settle", jobs.settle),
            ("jobs.keep_unused", jobs.keep_unused),
            ("backups.every", self.backups.every),
            ("backups.copy_checkpoint_every", self.backups.copy_checkpoint_every),
            ("timing.heartbeat", timing.heartbeat),
            ("timing.plan_every", timing.plan_every),
            ("timing.handoff_timeout", timing.handoff_timeout),
        ];
        for (field, period) in periods {
            ensure(period >= Duration::from_millis(100), field, "must be at least 100ms")?;
        }
        ensure((1..=1000).contains(&self.backups.keep), "backups.keep", "must be from 1 to 1000")?;
        let has_a_rate = self.teams.iter().all(|team| team.requests_per_second > 0);
        ensure(has_a_rate, "team.requests_per_second", "must be at least 1")?;
        ensure(jobs.keep_finished >= Duration::hours(24 * 7), "jobs.keep_finished", "must be at least 7d")?;
        ensure((0.0..=1.0).contains(&planner.min_gain), "planner.min_gain", "must be from 0 to 1")?;
        ensure((0.01..1e6).contains(&planner.gpu_hour_usd), "planner.gpu_hour_usd", "must be at least 0.01")?;
        let caps = self.teams.iter().map(|team| ("team.cap", team.cap));
        let amounts = [
            ("renting.cap", self.renting.cap),
            ("planner.carbon_usd_per_tonne", Some(planner.carbon_usd_per_tonne)),
        ];
        for (field, usd) in caps.chain(amounts) {
            ensure(usd.is_none_or(|usd| (0.0..=1e12).contains(&usd)), field, "must be from 0 to 1e12")?;
        }
        let is_an_hour = (Duration::seconds(1)..=Duration::hours(1)).contains(&planner.hour);
        ensure(is_an_hour, "planner.hour", "must be from 1s to 1h")?;
        let spans_heartbeats = timing.node_timeout >= timing.heartbeat * 3.0;
        ensure(spans_heartbeats, "timing.node_timeout", "must be at least three times `timing.heartbeat`")
    }
}
