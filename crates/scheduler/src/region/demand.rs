//! What arrives at this region, how long it stays, and the load that is therefore to come.
//!
//! Only jobs submitted here count, at the hour of their arrival. GPUs in use would count known work
//! twice, and would teach the forecast the planner's own moves.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sunward_domain::demand::{
    ByUrgency, DemandClock, Forecast, ForecastRequest, HORIZON, PastJob, Quantiles, Tz,
};
use sunward_domain::{Duration, Job, JobId, Policy, Timestamp};

use super::{Record, Region, Task};

const HISTORY_HOURS: i64 = 8 * 168;

/// How long finished jobs ran, weighted by their GPUs.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Stays {
    gpus: f64,
    /// GPU-hours spent in the first hour after starting, the second, and so on.
    gpu_hours_by_age: Vec<f64>,
    gpu_hours_used: f64,
    gpu_hours_allowed: f64,
}

impl Stays {
    fn add(&mut self, job: &PastJob, hour: Duration) {
        let (gpus, hours) = (job.gpus.as_f64(), job.ran.per(hour));
        self.gpu_hours_by_age.resize(HORIZON, 0.0);
        for (total, age) in self.gpu_hours_by_age.iter_mut().zip(0..hours.ceil() as u32) {
            *total += gpus * (hours - f64::from(age)).min(1.0);
        }
        self.gpus += gpus;
        self.gpu_hours_used += gpus * hours;
        self.gpu_hours_allowed += gpus * job.limit.per(hour);
    }

    /// The share of an hour's arrivals that is still running at each age. With nothing learned, one hour.
    fn survival(&self) -> Vec<f32> {
        if self.gpus == 0.0 {
            return vec![1.0];
        }
        self.gpu_hours_by_age.iter().map(|gpu_hours| (gpu_hours / self.gpus) as f32).collect()
    }
}

pub(super) struct Demand {
    pub clock: DemandClock,
    timezone: Tz,
    arrivals: BTreeMap<i64, ByUrgency<f32>>,
    stays: ByUrgency<Stays>,
    /// The hour for which a forecast was last asked.
    asked_for: Option<i64>,
    /// The hour at which the latest forecast begins, and the GPUs that it has newcomers taking.
    load: Option<(i64, Vec<Quantiles>)>,
}

impl Demand {
    pub fn new(
        policy: &Policy,
        timezone: Tz,
        arrivals: BTreeMap<i64, ByUrgency<f32>>,
        stays: ByUrgency<Stays>,
    ) -> Self {
        Self {
            clock: DemandClock { hour: policy.planner.hour },
            timezone,
            arrivals,
            stays,
            asked_for: None,
            load: None,
        }
    }

    pub fn count_arrival(&mut self, job: &Job, copies: usize, policy: &Policy) -> Record {
        let hour = self.clock.hour_at(job.terms.submitted_at);
        let gpus = self.arrivals.entry(hour).or_default();
        *gpus.part_mut(policy.class(job.spec.class).stays_home) +=
            job.shape().total_gpus().as_f64() as f32 * copies as f32;
        Record::Arrivals(hour, *gpus)
    }

    pub fn import(&mut self, jobs: &[PastJob], policy: &Policy, now: Timestamp, records: &mut Vec<Record>) {
        if !self.arrivals.is_empty() {
            return;
        }
        for job in jobs.iter().filter(|job| job.submitted_at + job.ran <= now) {
            let is_urgent = policy.class(job.class).stays_home;
            let gpus = self.arrivals.entry(self.clock.hour_at(job.submitted_at)).or_default();
            *gpus.part_mut(is_urgent) += job.gpus.as_f64() as f32;
            self.stays.part_mut(is_urgent).add(job, self.clock.hour);
        }
        records.extend(self.arrivals.iter().map(|(hour, gpus)| Record::Arrivals(*hour, *gpus)));
        records.push(Record::Stays(self.stays.clone().into()));
        self.asked_for = None;
    }

    /// Asks for a forecast once an hour, and forgets the oldest hours.
    fn turn_hour(&mut self, now: Timestamp, records: &mut Vec<Record>) -> Option<ForecastRequest> {
        let hour = self.clock.hour_at(now);
        if self.asked_for.replace(hour) == Some(hour) {
            return None;
        }
        let stale = self.arrivals.extract_if(.., |past, _| !(hour - HISTORY_HOURS..=hour).contains(past));
        records.extend(stale.map(|(past, _)| Record::ForgetArrivals(past)));
        let first = *self.arrivals.keys().next().filter(|first| **first < hour)?;
        records.push(Record::Stays(self.stays.clone().into()));
        let hours = (first..hour).map(|past| self.arrivals.get(&past).copied().unwrap_or_default());
        let (urgent, flexible) = hours.map(|gpus| (gpus.urgent, gpus.flexible)).unzip();
        let begins_at = self.clock.calendar(self.clock.start_of(hour));
        Some(ForecastRequest {
            hour,
            begins_at,
            timezone: self.timezone,
            history: ByUrgency { urgent, flexible },
        })
    }

    pub fn hear_forecast(&mut self, Forecast { hour, arrivals }: Forecast) {
        let mut load = vec![Quantiles::default(); HORIZON];
        for (arrivals, stays) in
            [(arrivals.urgent, &self.stays.urgent), (arrivals.flexible, &self.stays.flexible)]
        {
            let survival = stays.survival();
            for (arrival_hour, gpus) in arrivals.iter().enumerate().take(HORIZON) {
                for (load, share) in load[arrival_hour..].iter_mut().zip(&survival) {
                    load.p10 += gpus.p10 * share;
                    load.p50 += gpus.p50 * share;
                    load.p90 += gpus.p90 * share;
                }
            }
        }
        self.load = Some((hour, load));
    }

    /// GPUs that jobs yet to arrive will take, hour by hour from this one.
    pub fn coming_load(&self, now: Timestamp) -> &[Quantiles] {
        let Some((hour, load)) = &self.load else { return &[] };
        usize::try_from(self.clock.hour_at(now) - hour)
            .ok()
            .and_then(|past| load.get(past..))
            .unwrap_or_default()
    }

    /// The share of their time limits that jobs have used.
    pub fn limit_use(&self) -> f64 {
        let Stays { gpu_hours_used, gpu_hours_allowed, .. } = self.stays.flexible;
        if gpu_hours_allowed > 0.0 { (gpu_hours_used / gpu_hours_allowed).min(1.0) } else { 1.0 }
    }
}

impl Region {
    pub(super) fn keep_forecasting(&mut self) {
        let request = self.demand.turn_hour(self.now, &mut self.out.records);
        self.out.tasks.extend(request.map(Task::Forecast));
        self.out.wake_by(self.demand.clock.start_of(self.demand.clock.hour_at(self.now) + 1));
    }

    pub(super) fn learn_from(&mut self, id: &JobId) {
        let job = &self.jobs[id].job;
        let Some(ran) = run_time(job) else { return };
        self.run_times.learn(job, ran);
        if id.home == self.name {
            let (submitted_at, class, limit) = (job.terms.submitted_at, job.spec.class, job.terms.time);
            let past = PastJob { submitted_at, class, gpus: job.shape().total_gpus(), ran, limit };
            self.demand
                .stays
                .part_mut(self.policy.class(class).stays_home)
                .add(&past, self.demand.clock.hour);
        }
    }
}

/// How long a finished job ran. One that was cancelled says nothing about that.
pub(super) fn run_time(job: &Job) -> Option<Duration> {
    let last = job.progress.attempts.last().filter(|_| !job.progress.cancelled)?;
    Some(last.kept_before() + (last.ended_at? - last.running_since?))
}
