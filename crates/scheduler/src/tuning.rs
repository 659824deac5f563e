//! The constants of the calculation that decides what is rented, moved or preempted to save money.
//!
//! `docs/design/planning.md` explains how they are used, and `docs/design/savings.md` how they were chosen.

use sunward_domain::Duration;

// The worth of a paid-for GPU-hour.

/// The fraction of paid-for GPU time that restarts and fragmentation waste in a busy fleet.
pub const FRICTION: f64 = 0.09;
/// The fraction of the expected spot supply that turns into kept work.
pub const SPOT_YIELD: f64 = 0.6;
/// The standard deviation of the work that falls due in the first hour, as a fraction of that work.
pub const DEMAND_SPREAD: f64 = 0.3;
/// The power of the number of hours by which that fraction shrinks. Independent hours would give 0.5.
pub const SPREAD_DECAY: f64 = 0.3;
/// The least worth of a GPU-hour, as a fraction of the reference price. It stands for the surprises that no
/// forecast contains.
pub const LEAST_WORTH: f64 = 0.07;
/// The worth of a GPU-hour whose model cannot be rented at all, as a multiple of the reference price. A shortfall
/// then costs deadlines, which no rent can put right.
pub const WORTH_WITHOUT_RENT: f64 = 2.0;
/// The worth of a GPU-hour to a planner that does not look ahead, as a fraction of the reference price.
pub const BLIND_WORTH: f64 = 0.9;
/// The fraction of its worth that a GPU-hour loses if no job of its own region wants it. Jobs of other regions
/// still may.
pub const IDLE_DISCOUNT: f64 = 0.6;
/// The standard deviation of a region's load in the first hour, as a fraction of its paid-for GPUs.
pub const LOAD_SPREAD: f64 = 0.07;

// The cost of waiting and of being stopped.

/// The fraction by which waiting costs a job with no slack more than the worth of its GPU-hours.
pub const URGENCY_PREMIUM: f64 = 0.25;
/// The slack over which the effects of urgency fall by a factor of e.
pub const URGENCY_FADE: Duration = Duration::minutes(135);
/// The GPU time that stopping a job with no slack wastes beyond its restart, because the job must soon move
/// or preempt in its turn.
pub const KNOCK_ON: Duration = Duration::hours(2);
/// The slack that a victim must have beyond that of a job which could still wait.
pub const SLACK_GAP: Duration = Duration::hours(2);
/// The multiple of its on-demand rent that a due job's victims may cost, before the job rents instead.
pub const DUE_RENT_MARKUP: f64 = 1.4;
/// The most work of one job that is costed. Today's prices and free capacity say little about later days.
pub const MAX_COSTED_WORK: Duration = Duration::hours(16);
/// The largest fraction of its slack that a job spends waiting for a spot cluster's off-peak hours.
pub const OFF_PEAK_WAIT_FRACTION: f64 = 0.5;

// Markets.

/// The first pause before a provider that has refused is asked for more. It doubles with each refusal.
pub const SHORTEST_BACKOFF: Duration = Duration::seconds(15);
/// The longest such pause.
pub const LONGEST_BACKOFF: Duration = Duration::minutes(8);
/// The shortest pause for a spot zone, as a multiple of the time that its refusal took. Without it, a job would
/// return to a zone that is slow to refuse before it had tried the others.
pub const BACKOFF_PER_ANSWER_TIME: f64 = 10.0;
/// The half-life of a zone's mean supply.
pub const SUPPLY_HALF_LIFE: Duration = Duration::hours(8);
/// The multiple of a sold-out zone's price up to which a job rents elsewhere rather than wait for that zone.
pub const SOLD_OUT_MARKUP: f64 = 2.0;
/// The lowest risk that is assumed for any spot cluster, in reclaims per node-hour.
pub const MIN_SPOT_RISK: f64 = 0.01;
/// The half-life of a zone's recent reclaim rate.
pub const RECENT_RISK_HALF_LIFE: Duration = Duration::hours(6);
/// The half-life of its rate for each hour of the day. A market's daily pattern changes only over weeks.
pub const HOURLY_RISK_HALF_LIFE: Duration = Duration::hours(24 * 14);
/// The weight of the prior that a zone reclaims nothing. It keeps one early reclaim from giving a very high rate.
pub const RISK_PRIOR_NODE_HOURS: f64 = 4.0;
/// The shortest checkpoint interval on spot nodes, as a multiple of the time that a save takes.
pub const MIN_WORK_PER_SAVE: f64 = 10.0;
/// The longest outage of on-demand nodes that deadlines allow for. Renting still earlier would cost more than it
/// could save.
pub const LONGEST_OUTAGE: Duration = Duration::hours(2);
/// How long such an outage is remembered.
pub const OUTAGE_MEMORY: Duration = Duration::hours(7 * 24);

// The stages before a deadline.

/// The number of restarts for which a job still has time at its last call.
pub const LAST_CALL_RESTARTS: f64 = 2.5;
/// The most time that is kept for those restarts, as a fraction of the job's work.
pub const LAST_CALL_FRACTION_OF_WORK: f64 = 0.25;
/// The planning rounds for which a job also still has time at its last call.
pub const LAST_CALL_ROUNDS: f64 = 6.0;
/// The time by which a job is due earlier if its region has no on-demand cluster for it.
pub const WAIT_WITHOUT_RENT: Duration = Duration::minutes(20);
