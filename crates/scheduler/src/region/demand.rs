//! Asks for forecasts of what will arrive here, and keeps the load that is therefore to come.

use std::collections::{BTreeMap, VecDeque};

use sunward_domain::demand::{
    ByUrgency, DemandClock, Forecast, ForecastRequest, HORIZON, Notice, Part, PastJob, Quantiles, Step,
};
use sunward_domain::{Duration, Job, JobId, Policy, Timestamp};
use sunward_protocol::api::{Reason, RegionForecast};

use super::arrivals::{Arrivals, Arrived, HOURS_KEPT};
use super::events::Happening;
use super::stays::{DurationProfile, Load};
use super::{Record, Region, Task};

const WEEK_HOURS: usize = 168;
const NOTICES_KEPT: usize = 50;
/// An hour is unusually busy when it is the week's busiest, and this many times as far above p50 as p90 is.
const UNUSUAL_SPREADS: f32 = 4.0;
/// It is unusually quiet below this share of p10.
const UNUSUAL_LULL: f32 = 0.1;
/// A surprise smaller than a node is none.
const UNUSUAL_GPUS: f32 = 8.0;

pub(super) struct Demand {
    pub clock: DemandClock,
    pub arrivals: Arrivals,
    stays: ByUrgency<DurationProfile>,
    /// For each length of step, the step from which a forecast was last asked.
    asked_from: BTreeMap<Step, i64>,
    /// The latest hourly forecast, the GPUs that it has newcomers taking, and how far urgent ones may exceed that.
    latest: Option<(Forecast, Vec<Quantiles>, Vec<f32>)>,
    /// For each hour of the last week, the first step of the forecast that was made as it began.
    foreseen: BTreeMap<i64, ByUrgency<Option<Quantiles>>>,
    notices: VecDeque<Reason>,
    started_at: Timestamp,
}

impl Demand {
    pub fn new(
        policy: &Policy,
        arrivals: BTreeMap<i64, Vec<Arrived>>,
        stays: ByUrgency<DurationProfile>,
        now: Timestamp,
    ) -> Self {
        Self {
            clock: DemandClock { hour: policy.planner.hour },
            arrivals: Arrivals(arrivals),
            stays,
            asked_from: BTreeMap::new(),
            latest: None,
            foreseen: BTreeMap::new(),
            started_at: now,
            notices: VecDeque::new(),
        }
    }

    pub fn count_arrival(&mut self, job: &Job, copies: usize) -> Record {
        let step = self.clock.step_at(Step::FiveMinutes, job.terms.submitted_at);
        let gpus = job.shape().total_gpus().as_f64() as f32 * copies as f32;
        let hour = self.arrivals.add(step, job.spec.class, job.spec.gpus.model.as_deref(), gpus);
        self.arrivals.watch(hour)
    }

    /// GPUs that jobs yet to arrive will take, hour by hour from this one.
    pub fn coming_load(&self, now: Timestamp) -> &[Quantiles] {
        self.latest.as_ref().map_or(&[], |(forecast, load, _)| self.hours_from(now, forecast, load))
    }

    pub fn headroom(&self, now: Timestamp) -> &[f32] {
        self.latest.as_ref().map_or(&[], |(forecast, _, headroom)| self.hours_from(now, forecast, headroom))
    }

    /// GPUs that jobs yet to arrive will ask for, hour by hour from this one.
    pub fn coming_arrivals(&self, now: Timestamp, part: Part) -> &[Quantiles] {
        self.latest
            .as_ref()
            .map_or(&[], |(forecast, ..)| self.hours_from(now, forecast, forecast.arrivals.part(part)))
    }

    fn hours_from<'a, T>(&self, now: Timestamp, forecast: &Forecast, hours: &'a [T]) -> &'a [T] {
        let past = usize::try_from(self.clock.hour_at(now) - forecast.first).ok();
        past.and_then(|past| hours.get(past..)).unwrap_or_default()
    }

    /// The share of their time limits that flexible jobs have used.
    pub fn usual_share_of_limit(&self) -> f64 {
        self.stays.flexible.usual_share_of_limit()
    }

    /// What is to be said of the hour that `request` follows.
    fn surprise(&self, request: &ForecastRequest, part: Part) -> Option<Notice> {
        let forecast = *self.coming_arrivals(self.clock.start_of(request.first - 1), part).first()?;
        let (gpus, before) =
            request.history.part(part).split_last().filter(|(_, before)| before.len() >= 24)?;
        let busiest = before.iter().rev().take(WEEK_HOURS).copied().fold(0.0, f32::max);
        let usual_most = forecast.p50 + (UNUSUAL_SPREADS * (forecast.p90 - forecast.p50)).max(UNUSUAL_GPUS);
        let saw_it_all = self.started_at <= self.clock.start_of(request.first - 1);
        let is_lull = saw_it_all && forecast.p10 >= UNUSUAL_GPUS && *gpus < forecast.p10 * UNUSUAL_LULL;
        (is_lull || *gpus > usual_most.max(busiest)).then_some(Notice::UnusualDemand {
            part,
            gpus: *gpus,
            forecast,
        })
    }
}

impl Region {
    /// Only hours before the region's own record count as arrivals, so importing twice does no harm.
    pub(super) fn import_history(&mut self, mut jobs: Vec<PastJob>) {
        jobs.retain(|job| job.submitted_at + job.ran <= self.now);
        self.run_times.learn_older(&jobs);
        jobs.iter().for_each(|job| self.limit_use.add(job.ran, job.limit));
        let Demand { clock, arrivals, stays, asked_from, .. } = &mut self.demand;
        let hour = clock.hour_at(self.now);
        if stays.urgent.is_empty() && stays.flexible.is_empty() {
            jobs.iter().for_each(|job| stays.part_mut(self.policy.part_of(job.class)).add(job, clock.hour));
        }
        // What is left of it within the hours kept must be enough to fill the gap since.
        if let Some(last) =
            jobs.last().filter(|last| clock.hour_at(last.submitted_at) < hour - HOURS_KEPT / 2)
        {
            return self.announce(Notice::HistoryTooOld { ends_at: last.submitted_at });
        }
        let wanted = hour - HOURS_KEPT..arrivals.0.keys().next().map_or(hour, |own_from| hour.min(*own_from));
        jobs.retain(|job| wanted.contains(&clock.hour_at(job.submitted_at)));
        let Some((first, last)) = jobs.first().zip(jobs.last()) else { return };
        for job in &jobs {
            let step = clock.step_at(Step::FiveMinutes, job.submitted_at);
            arrivals.add(step, job.class, None, job.gpus.as_f64() as f32);
        }
        let covered = clock.hour_at(first.submitted_at)..=clock.hour_at(last.submitted_at);
        self.out.records.extend(covered.map(|hour| arrivals.watch(hour)));
        asked_from.clear();
    }

    pub(super) fn keep_forecasting(&mut self) {
        if let Some(hour) = self.turn(Step::Hour) {
            self.out.records.extend(self.demand.arrivals.forget_stale(hour));
            self.out.records.push(self.demand.arrivals.watch(hour));
            self.out.records.push(Record::DurationProfile(self.demand.stays.clone().into()));
            self.ask_forecast(Step::Hour, hour);
        }
        if self.policy.renting.warm_nodes > 0
            && let Some(first) = self.turn(Step::FiveMinutes)
        {
            self.ask_forecast(Step::FiveMinutes, first);
        }
    }

    /// The number of this step, the first time that it is asked for.
    fn turn(&mut self, step: Step) -> Option<i64> {
        let number = self.demand.clock.step_at(step, self.now);
        self.out.wake_by(self.demand.clock.start_of_step(step, number + 1));
        (self.demand.asked_from.insert(step, number) != Some(number)).then_some(number)
    }

    fn ask_forecast(&mut self, step: Step, first: i64) {
        let Demand { clock, arrivals, .. } = &self.demand;
        let history = ByUrgency::from_fn(|part| match (step, part) {
            (Step::Hour, _) => arrivals.history(part, &self.policy, step, first, HOURS_KEPT as usize),
            (Step::FiveMinutes, Part::Urgent) => {
                arrivals.history(part, &self.policy, step, first, WEEK_HOURS)
            }
            (Step::FiveMinutes, Part::Flexible) => Vec::new(),
        });
        if history.urgent.is_empty() {
            return;
        }
        let begins_at = clock.calendar(clock.start_of_step(step, first));
        let request = ForecastRequest { step, first, begins_at, history };
        if step == Step::Hour {
            let surprises = Part::BOTH.map(|part| self.demand.surprise(&request, part));
            surprises.into_iter().flatten().for_each(|notice| self.announce(notice));
        }
        self.out.tasks.push(Task::Forecast(request));
    }

    pub(super) fn hear_forecast(&mut self, mut forecast: Forecast) {
        std::mem::take(&mut forecast.notices).into_iter().for_each(|notice| self.announce(notice));
        if forecast.step == Step::FiveMinutes {
            return self.warm_for(&forecast);
        }
        self.demand.foreseen.insert(forecast.first, forecast.arrivals.map(|hours| hours.first().copied()));
        self.demand.foreseen.retain(|hour, _| *hour >= forecast.first - WEEK_HOURS as i64);
        let mut load = [Load::default(); HORIZON];
        self.demand.stays.urgent.add_load(&forecast.arrivals.urgent, &mut load);
        let headroom = load.map(Load::quantiles).map(|urgent| urgent.p90 - urgent.p50);
        self.demand.stays.flexible.add_load(&forecast.arrivals.flexible, &mut load);
        self.demand.latest = Some((forecast, load.map(Load::quantiles).into(), headroom.into()));
    }

    fn announce(&mut self, notice: Notice) {
        self.demand.notices.truncate(NOTICES_KEPT - 1);
        self.demand.notices.push_front(Reason::new(self.now, &notice));
        self.record(Happening::Demand(notice.clone()));
        self.out.tasks.push(Task::Announce(notice));
    }

    pub(super) fn live_forecast(&self) -> RegionForecast {
        let (demand, hour) = (&self.demand, self.demand.clock.hour_at(self.now));
        let past = ByUrgency::from_fn(|part| {
            demand.arrivals.history(part, &self.policy, Step::Hour, hour, WEEK_HOURS)
        });
        let foreseen = ByUrgency::from_fn(|part| {
            let hours = hour - past.part(part).len() as i64..hour;
            hours.map(|hour| *demand.foreseen.get(&hour)?.part(part)).collect()
        });
        RegionForecast {
            region: self.name.clone(),
            timezone: self.spec().timezone,
            begins_at: demand.clock.calendar(demand.clock.start_of(hour)),
            past,
            foreseen,
            arrivals: ByUrgency::from_fn(|part| demand.coming_arrivals(self.now, part).to_vec()),
            load: demand.coming_load(self.now).to_vec(),
            last_week: demand.arrivals.totals_since(hour - WEEK_HOURS as i64),
            notices: demand.notices.iter().rev().cloned().collect(),
        }
    }

    pub(super) fn learn_from(&mut self, id: &JobId) {
        let job = &self.jobs[id].job;
        let Some(ran) = run_time(job) else { return };
        self.run_times.learn(job, ran);
        if id.home == self.name {
            let (submitted_at, class, limit) = (job.terms.submitted_at, job.spec.class, job.terms.time);
            let (team, gpus) = (job.owner.team.clone(), job.shape().total_gpus());
            let past = PastJob { submitted_at, team, class, gpus, ran, limit };
            self.demand.stays.part_mut(self.policy.part_of(class)).add(&past, self.demand.clock.hour);
        }
    }
}

/// How long a finished job ran. One that was cancelled says nothing about that.
pub(super) fn run_time(job: &Job) -> Option<Duration> {
    let last = job.progress.attempts.last().filter(|_| !job.progress.cancelled)?;
    Some(last.kept_before() + (last.ended_at? - last.running_since?))
}
