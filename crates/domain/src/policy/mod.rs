//! The choices an operator makes for the fleet. Every field has a default.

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

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    pub version: Version,
    /// Each gets a login that may see and change every job, and the fleet. Default: one, named `operator`.
    pub operators: Vec<UserName>,
    #[serde(rename = "team")]
    pub teams: Vec<Team>,
    /// Changes to the built-in rules of each class.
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
    pub fn class(&self, class: Class) -> ClassRules {
        ClassRules::of(class, self.classes.get(&class))
    }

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

    /// The GPUs in `region` that this team's jobs of this class may only borrow.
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

    /// Checks the policy against the fleet that it is for.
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
                format!("is not in {}", region.name),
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
                    format!("adds up to {promised} GPUs in {name}, which has {has} paid for"),
                )?;
            }
        }
        Ok(())
    }
}

keywords!(Backfill, "a kind of backfill", {
    /// The first waiting job of each priority has a reservation.
    Easy => "easy",
    /// The first 64 waiting jobs have one.
    Conservative => "conservative",
    /// None has, and a large job may wait for ever.
    Off => "off",
});

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Queue {
    pub backfill: Backfill,
    /// Past usage counts half as much after this long.
    pub half_life: Duration,
    /// A team takes its weighted share back by preemption. When off, only its guarantee.
    pub reclaim_shares: bool,
    /// A waiting job gains `aging_step` in priority after each such wait, up to `aged_priority`.
    pub aging: Duration,
    pub aging_step: u16,
    pub aged_priority: u16,
    /// A job with a limit up to this goes first in its priority, if its user has no other that short.
    pub express: Duration,
    /// Where jobs end often, one that must stay at home waits up to half its `max_wait` for a gap before it preempts.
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
    /// How long a resumable job's files must be left alone before a save counts as finished.
    pub settle: Duration,
    /// The priority of a job that must start now to meet its deadline.
    pub due_priority: u16,
    /// How much earlier than strictly needed a job becomes due.
    pub deadline_margin: Duration,
    /// A job with less than this to spare may displace one that has clearly more.
    pub tight: Duration,
    /// Plan deadlines for the most of its time limit that any recent job has used, rather than for all of it.
    pub learn_limits: bool,
    /// After this many restarts a job is not moved by the planner, nor preempted unless it can only run by borrowing.
    pub max_restarts: u32,
    /// How much output is kept whole for each node of each attempt. Past it, a log grows slowly.
    pub log_limit: Bytes,
    /// How long a finished job and its key are remembered. At least 7d.
    pub keep_finished: Duration,
    /// How long a finished job's logs, outputs and checkpoint are kept. Default: as long as the job.
    pub keep_files: Option<Duration>,
    /// How long stored data that no job has is kept, at least. An upload or a copy must take less.
    pub keep_unused: Duration,
    /// How long a node keeps an attempt's folder if its files could not all be stored.
    pub keep_unstored: Duration,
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
            deadline_margin: Duration::minutes(15),
            tight: Duration::hours(2),
            learn_limits: true,
            max_restarts: 50,
            log_limit: Bytes(64 << 20),
            keep_finished: Duration::hours(24 * 30),
            keep_files: None,
            keep_unused: Duration::hours(6),
            keep_unstored: Duration::hours(24 * 7),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Renting {
    /// The share of on-demand rent that is a loss. The rest is made up by the paid-for GPUs that it frees.
    pub premium: f64,
    /// How long a leased node may stand idle before it is given back.
    pub idle_release: Duration,
    /// The longest job that may run on spot although it cannot resume.
    pub unsaved_on_spot: Duration,
    /// The most on-demand nodes that a region keeps empty for urgent jobs that are forecast to come.
    pub warm_nodes: u32,
    /// The most US dollars that the fleet's rent and egress may come to in a `cap_period`.
    pub cap: Option<f64>,
    pub cap_period: Period,
}

keywords!(
    /// By the calendar, in UTC. A week begins on Monday.
    Period, "a period", {
        Day => "day",
        Week => "week",
        Month => "month",
    }
);

impl Period {
    /// The one that `time` lies in.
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
            premium: 0.1,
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
    /// When off, each region is a queue of its own.
    pub enabled: bool,
    /// When off, a job rents on demand as soon as there is nothing cheaper, however far off its deadline.
    pub waits: bool,
    /// When off, it goes by the present alone: it neither follows the sun nor books later hours.
    pub looks_ahead: bool,
    /// How long a job runs before the planner may move it, or it may be grown.
    pub min_stay: Duration,
    /// The share of the cost of staying that a move must save.
    pub min_gain: f64,
    /// Egress counts this many times its price, since room often turns up without it.
    pub egress_weight: f64,
    /// No move is added to a link whose copies would take longer than this, except for a job at its last call.
    pub link_budget: Duration,
    /// The share of the on-demand price that a paid-for GPU counts as, while forecast jobs would lack it.
    pub toll: f64,
    /// What a GPU-hour is worth where none is free and the fleet has no on-demand price.
    pub gpu_hour_usd: f64,
    /// What a tonne of CO₂ counts as, beside the money.
    pub carbon_usd_per_tonne: f64,
    /// The length of a forecast's hour. Shorter than 1h, it runs the day fast, for demonstrations.
    pub hour: Duration,
}

impl Default for Planner {
    fn default() -> Self {
        Self {
            enabled: true,
            waits: true,
            looks_ahead: true,
            min_stay: Duration::minutes(30),
            min_gain: 0.25,
            egress_weight: 3.0,
            link_budget: Duration::hours(1),
            toll: 0.25,
            gpu_hour_usd: 5.0,
            carbon_usd_per_tonne: 0.0,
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

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Backups {
    /// How often each region copies its record to its store.
    pub every: Duration,
    /// How many of those it keeps.
    pub keep: u16,
    /// How long finished jobs stay in the archive, once their home has forgotten them.
    pub keep_archive: Duration,
}

impl Default for Backups {
    fn default() -> Self {
        Self { every: Duration::minutes(10), keep: 36, keep_archive: Duration::hours(24 * 400) }
    }
}

impl Document for Policy {
    fn check(&self) -> Result<(), Invalid> {
        ensure(!self.teams.is_empty(), "team", "must be given at least once")?;
        let operators: BTreeSet<_> = self.operators.iter().collect();
        let is_a_set = !operators.is_empty() && operators.len() == self.operators.len();
        ensure(is_a_set, "operators", "needs at least one name, and each name once")?;
        let mut names = BTreeSet::new();
        for Team { name, users, admins, weight, projects, user_weights, .. } in &self.teams {
            let field = format!("team {name}");
            ensure(names.insert(name), &field, "is given twice; merge the two")?;
            ensure(name.as_str() != "operator", &field, "has a name that Sunward uses itself; rename it")?;
            let is_a_set = !users.is_empty() && users.iter().collect::<BTreeSet<_>>().len() == users.len();
            ensure(is_a_set, &field, "needs at least one user, and each user once")?;
            ensure(
                admins.iter().all(|user| users.contains(user)),
                &field,
                "has `admins` who are not in `users`; add them there",
            )?;
            let mut weights = projects.values().chain(user_weights.values()).chain([weight]);
            ensure(
                weights.all(|weight| (0.0..=1e12).contains(weight)),
                &field,
                "has a weight that is not from 0 to 1e12",
            )?;
            ensure(
                user_weights.keys().all(|user| users.contains(user)),
                &field,
                "has `user_weights` for someone not in `users`",
            )?;
        }
        ensure(self.webhooks.len() <= 100, "webhook", "may be given at most 100 times")?;
        self.webhooks.iter().try_for_each(|webhook| webhook.check(self))?;
        let lasts_a_while =
            |window: &Window| (Duration::seconds(1)..=Duration::hours(6 * 24)).contains(&window.lasts);
        ensure(self.maintenance.iter().all(lasts_a_while), "maintenance.lasts", "must be from 1s to 6d")?;
        let Self { jobs, planner, timing, .. } = self;
        let periods = [
            ("queue.half_life", self.queue.half_life),
            ("queue.aging", self.queue.aging),
            ("jobs.time", jobs.time),
            ("jobs.checkpoint_every", jobs.checkpoint_every),
            ("jobs.settle", jobs.settle),
            ("jobs.keep_unused", jobs.keep_unused),
            ("backups.every", self.backups.every),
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
        ensure((0.0..=1.0).contains(&self.renting.premium), "renting.premium", "must be from 0 to 1")?;
        ensure((0.0..=1.0).contains(&planner.toll), "planner.toll", "must be from 0 to 1")?;
        ensure((0.0..=1.0).contains(&planner.min_gain), "planner.min_gain", "must be from 0 to 1")?;
        ensure(
            (0.0..=1e6).contains(&planner.egress_weight),
            "planner.egress_weight",
            "must be from 0 to 1e6",
        )?;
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
