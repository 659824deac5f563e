//! What the region has learned: how long its jobs run, how often they end, how many will arrive, and how long
//! on-demand nodes can be sold out.

mod demand;

use sunward_domain::demand::PastJob;
use sunward_domain::{Duration, Job, Timestamp};

use crate::region::env::Env;
use crate::region::outbox::Outbox;
use crate::region::stats::{LimitUse, Outages, RunTimes, Turnover};

pub use self::demand::Demand;

/// The most jobs that the estimate of how much of their limits they use rests on.
const JOBS_REMEMBERED: usize = 10_000;

pub struct Estimates {
    pub demand: Demand,
    run_times: RunTimes,
    limit_use: LimitUse,
    turnover: Turnover,
    /// The longest time for which on-demand nodes have lately been refused.
    pub on_demand_outages: Outages,
}

/// How long a finished job ran. `None` for a cancelled job, whose length says nothing about other jobs.
fn run_time(job: &Job) -> Option<Duration> {
    if job.progress.cancelled || job.progress.ending.is_none() {
        return None;
    }
    let last = job.progress.attempts.last()?;
    Some(last.kept_before() + (last.ended_at? - last.running_since?))
}

impl Estimates {
    pub fn new(demand: Demand) -> Self {
        Self {
            demand,
            run_times: RunTimes::default(),
            limit_use: LimitUse::default(),
            turnover: Turnover::default(),
            on_demand_outages: Outages::default(),
        }
    }

    /// Learns from a job if it has finished. These estimators are not stored, so a restart shows them the
    /// jobs again.
    pub fn learn_from(&mut self, job: &Job) {
        let Some(ran) = run_time(job) else { return };
        self.run_times.learn(job, ran);
        // Only a job that ran once shows exactly how long its work took.
        if job.progress.attempts_made() == 1 {
            self.limit_use.add(ran, job.terms.time);
        }
    }

    /// Learns from the first of `newest_first`. The estimators would have forgotten the others.
    pub fn learn_from_latest(&mut self, newest_first: impl Iterator<Item = Job>) {
        let latest: Vec<_> = newest_first.take(JOBS_REMEMBERED).collect();
        latest.iter().rev().for_each(|job| self.learn_from(job));
    }

    /// Learns from a job that has just finished.
    pub fn on_job_ended(&mut self, env: &Env, job: &Job) {
        self.learn_from(job);
        if let Some(ran) = run_time(job)
            && job.id.home == env.name
        {
            self.demand.add_run(env, job, ran);
        }
    }

    /// Learns from imported jobs, which are given oldest first.
    pub fn import(&mut self, env: &Env, out: &mut Outbox, mut jobs: Vec<PastJob>) {
        jobs.retain(|job| job.submitted_at + job.ran <= env.now);
        self.run_times.learn_older(&jobs);
        jobs.iter().for_each(|job| self.limit_use.add(job.ran, job.limit));
        self.demand.import(env, out, jobs);
    }

    /// Records that an attempt has ended by itself and freed `gpus` GPUs on each of its owned or reserved
    /// nodes.
    pub fn on_gpus_freed(&mut self, now: Timestamp, gpus: usize) {
        self.turnover.count(now, gpus);
    }

    pub fn turnover(&self) -> &Turnover {
        &self.turnover
    }

    /// The likely total run time of a job that has run for `done`. Every load and cost is based on it.
    ///
    /// It is taken from similar jobs, or else from the fraction of their limits that the region's jobs use. A
    /// job that has outlasted both is expected to reach its limit.
    pub fn expected_run_time(&self, env: &Env, job: &Job, done: Duration) -> Duration {
        let usual = job.terms.time * self.demand.usual_share_of_limit(env.policy.part_of(job.spec.class));
        self.run_times.estimate(job, done).unwrap_or(if usual > done { usual } else { job.terms.time })
    }

    /// The longest total run time that deadlines are planned for: the job's time limit, or with
    /// `jobs.learn_limits` the largest fraction of it that recent jobs have needed.
    pub fn longest_run_time(&self, env: &Env, job: &Job) -> Duration {
        if env.policy.jobs.learn_limits { job.terms.time * self.limit_use.bound() } else { job.terms.time }
    }
}
