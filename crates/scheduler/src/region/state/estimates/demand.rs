//! The history of arrivals in this region, the forecasts made from it, and the load that those imply.

use std::collections::{BTreeMap, VecDeque};

use sunward_domain::demand::Part;
use sunward_domain::demand::{
    ByUrgency, Forecast, ForecastRequest, HORIZON, Notice, PastJob, Quantiles, Step,
};
use sunward_domain::{Duration, Job, Timestamp};
use sunward_protocol::agent;
use sunward_protocol::api::{ArrivalTotal, Reason, RegionForecast};

use crate::region::env::Env;
use crate::region::interface::{Record, Task};
use crate::region::outbox::{FeedEntry, Outbox};
use crate::region::stats::{Arrivals, Arrived, DurationProfile, HOURS_KEPT, Load};

const WEEK_HOURS: usize = 168;
const NOTICES_KEPT: usize = 50;
/// An hour is unusually busy if it is the busiest of the week, and exceeds p50 by this many times p90 − p50.
const UNUSUAL_SPREADS: f32 = 4.0;
/// An hour is unusually quiet if its arrivals are below this fraction of p10.
const UNUSUAL_LULL: f32 = 0.1;
/// The smallest difference from the forecast, in GPUs, that can be unusual. It is about one node.
const UNUSUAL_GPUS: f32 = 8.0;

/// An hourly forecast, and what follows from it for each of its hours.
struct HourlyForecast {
    forecast: Forecast,
    /// The GPUs that jobs yet to arrive will hold.
    load: Vec<Quantiles>,
    /// The GPUs by which stay-home jobs (`Part::Urgent`) may exceed their expected load: p90 − p50.
    headroom: Vec<f32>,
    /// For each GPU model of the region, the GPUs that are expected to arrive for it in each hour.
    arrivals_by_model: BTreeMap<String, ByUrgency<Vec<f32>>>,
}

pub struct Demand {
    arrivals: Arrivals,
    durations: ByUrgency<DurationProfile>,
    /// For each forecast step (an hour or five minutes), the number of the latest such interval in which a
    /// forecast was requested.
    requested_in: BTreeMap<Step, i64>,
    latest: Option<HourlyForecast>,
    /// For each hour of the last week, the forecast for that hour that was made as it began.
    past_forecasts: BTreeMap<i64, ByUrgency<Option<Quantiles>>>,
    /// The latest notices, newest first.
    notices: VecDeque<Reason>,
    started_at: Timestamp,
}

/// Methods that record the demand that the region has seen.
impl Demand {
    pub fn new(
        arrivals: BTreeMap<i64, Vec<Arrived>>,
        durations: ByUrgency<DurationProfile>,
        now: Timestamp,
    ) -> Self {
        Self {
            arrivals: Arrivals::new(arrivals),
            durations,
            requested_in: BTreeMap::new(),
            latest: None,
            past_forecasts: BTreeMap::new(),
            notices: VecDeque::new(),
            started_at: now,
        }
    }

    /// Counts a submitted job, `copies` times.
    pub fn count_arrival(&mut self, env: &Env, out: &mut Outbox, job: &Job, copies: usize) {
        let step = env.clock.step_at(Step::FiveMinutes, job.terms.submitted_at);
        let gpus = job.shape().total_gpus().as_f64() as f32 * copies as f32;
        for (model, fraction) in env.divide_among(job.spec.gpus.models.as_ref()) {
            let hour = self.arrivals.add(step, job.spec.class, model.as_deref(), gpus * fraction);
            self.store_hour(out, hour);
        }
    }

    fn store_hour(&mut self, out: &mut Outbox, hour: i64) {
        out.store(Record::Arrivals(hour, self.arrivals.observe(hour).to_vec()));
    }

    pub(super) fn add_run(&mut self, env: &Env, job: &Job, ran: Duration) {
        let past = PastJob {
            submitted_at: job.terms.submitted_at,
            team: job.owner.team.clone(),
            class: job.spec.class,
            gpus: job.shape().total_gpus(),
            ran,
            limit: job.terms.time,
            due_in: job.terms.deadline.map(|deadline| deadline - job.terms.submitted_at),
        };
        self.add_duration(env, &past);
    }

    fn add_duration(&mut self, env: &Env, job: &PastJob) {
        let slack = job.due_in.map(|time| time - job.limit).or(env.policy.class(job.class).max_wait);
        self.durations.part_mut(env.policy.part_of(job.class)).add(job, slack, env.clock.hour);
    }

    /// Counts imported jobs as arrivals, but only in hours before the region's own history. So importing the
    /// same jobs twice changes nothing.
    pub(super) fn import(&mut self, env: &Env, out: &mut Outbox, mut jobs: Vec<PastJob>) {
        let hour_of = |job: &PastJob| env.clock.hour_at(job.submitted_at);
        let this_hour = env.clock.hour_at(env.now);
        if self.durations.urgent.is_empty() && self.durations.flexible.is_empty() {
            jobs.iter().for_each(|job| self.add_duration(env, job));
        }
        // The hours since the last job are filled by repeating the import, so enough of it must be recent.
        if let Some(last) = jobs.last().filter(|last| hour_of(last) < this_hour - HOURS_KEPT / 2) {
            return self.announce(env, out, Notice::HistoryTooOld { ends_at: last.submitted_at });
        }
        let own_from = self.arrivals.first_hour().map_or(this_hour, |first| first.min(this_hour));
        jobs.retain(|job| (this_hour - HOURS_KEPT..own_from).contains(&hour_of(job)));
        let Some((first, last)) = jobs.first().zip(jobs.last()) else { return };
        for job in &jobs {
            let step = env.clock.step_at(Step::FiveMinutes, job.submitted_at);
            self.arrivals.add(step, job.class, None, job.gpus.as_f64() as f32);
        }
        (hour_of(first)..=hour_of(last)).for_each(|hour| self.store_hour(out, hour));
        self.requested_in.clear();
    }
}

/// Methods that request and receive forecasts.
impl Demand {
    /// Requests a forecast at the start of each hour, and for a warm pool also every five minutes.
    pub fn request_due_forecasts(&mut self, env: &Env, out: &mut Outbox) {
        if let Some(hour) = self.take_new_step(env, out, Step::Hour) {
            self.arrivals.remove_stale(hour).for_each(|stale| out.store(Record::ForgetArrivals(stale)));
            self.store_hour(out, hour);
            out.store(Record::DurationProfile(self.durations.clone().into()));
            self.request_forecast(env, out, Step::Hour, hour);
        }
        if env.policy.renting.warm_nodes > 0
            && let Some(first) = self.take_new_step(env, out, Step::FiveMinutes)
        {
            self.request_forecast(env, out, Step::FiveMinutes, first);
        }
    }

    /// Returns the number of the current forecast step (an hour or five minutes), or `None` if it was already
    /// returned. Sets a wake-up for the next step.
    fn take_new_step(&mut self, env: &Env, out: &mut Outbox, step: Step) -> Option<i64> {
        let number = env.clock.step_at(step, env.now);
        out.wake_by(env.clock.start_of_step(step, number + 1));
        (self.requested_in.insert(step, number) != Some(number)).then_some(number)
    }

    fn request_forecast(&mut self, env: &Env, out: &mut Outbox, step: Step, first: i64) {
        let history = ByUrgency::from_fn(|part| match (step, part) {
            (Step::Hour, _) => self.arrivals.history(part, &env.policy, step, first, HOURS_KEPT as usize),
            (Step::FiveMinutes, Part::Urgent) => {
                self.arrivals.history(part, &env.policy, step, first, WEEK_HOURS)
            }
            (Step::FiveMinutes, Part::Flexible) => Vec::new(),
        });
        if history.urgent.is_empty() {
            return;
        }
        let begins_at = env.clock.calendar(env.clock.start_of_step(step, first));
        let request = ForecastRequest { step, first, begins_at, history };
        if step == Step::Hour {
            let notices = Part::BOTH.map(|part| self.unusual_demand(env, &request, part));
            notices.into_iter().flatten().for_each(|notice| self.announce(env, out, notice));
        }
        out.start(Task::Forecast(request));
    }

    /// A notice that the hour before `request` was far from its forecast. `None` if it was not, or there is
    /// too little history to judge.
    fn unusual_demand(&self, env: &Env, request: &ForecastRequest, part: Part) -> Option<Notice> {
        let began_at = env.clock.start_of(request.first - 1);
        let forecast = *self.arrivals_from(env, began_at, part).first()?;
        let (gpus, before) =
            request.history.part(part).split_last().filter(|(_, before)| before.len() >= 24)?;
        let busiest = before.iter().rev().take(WEEK_HOURS).copied().fold(0.0, f32::max);
        let usual_most = forecast.p50 + (UNUSUAL_SPREADS * (forecast.p90 - forecast.p50)).max(UNUSUAL_GPUS);
        let was_observed = self.started_at <= began_at;
        let is_lull = was_observed && forecast.p10 >= UNUSUAL_GPUS && *gpus < forecast.p10 * UNUSUAL_LULL;
        (is_lull || *gpus > usual_most.max(busiest)).then_some(Notice::UnusualDemand {
            part,
            gpus: *gpus,
            forecast,
        })
    }

    pub fn set_hourly_forecast(&mut self, env: &Env, forecast: Forecast) {
        self.past_forecasts.insert(forecast.first, forecast.arrivals.map(|hours| hours.first().copied()));
        self.past_forecasts.retain(|hour, _| *hour >= forecast.first - WEEK_HOURS as i64);
        let mut load = [Load::default(); HORIZON];
        self.durations.urgent.add_load(&forecast.arrivals.urgent, &mut load);
        let headroom = load.map(Load::quantiles).map(|urgent| urgent.p90 - urgent.p50).into();
        self.durations.flexible.add_load(&forecast.arrivals.flexible, &mut load);
        let arrivals_by_model = self.split_by_model(env, &forecast);
        let load = load.map(Load::quantiles).into();
        self.latest = Some(HourlyForecast { forecast, load, headroom, arrivals_by_model });
    }

    /// Divides the forecast's mean arrivals among the region's GPU models, as past arrivals at the same hour of
    /// the day were divided.
    fn split_by_model(&self, env: &Env, forecast: &Forecast) -> BTreeMap<String, ByUrgency<Vec<f32>>> {
        let named = ByUrgency::from_fn(|part| self.arrivals.model_shares(part, &env.policy));
        let arrivals = |model: &String, share_of_rest: f32, part: Part| {
            let named = named.part(part);
            let hours = forecast.arrivals.part(part).iter().zip(forecast.first..);
            let gpus = hours.map(|(gpus, hour)| {
                let share_of = |shares: &[f32; 24]| shares[hour.rem_euclid(24) as usize];
                let rest = 1.0 - named.values().map(share_of).sum::<f32>();
                gpus.expect(|gpus| gpus) * (named.get(model).map_or(0.0, share_of) + rest * share_of_rest)
            });
            gpus.collect()
        };
        let models = env.gpu_models().into_iter();
        models
            .map(|(model, share)| (model.clone(), ByUrgency::from_fn(|part| arrivals(&model, share, part))))
            .collect()
    }

    pub fn announce(&mut self, env: &Env, out: &mut Outbox, notice: Notice) {
        self.notices.truncate(NOTICES_KEPT - 1);
        self.notices.push_front(Reason::new(env.now, &notice));
        out.emit(env, FeedEntry::Demand(notice.clone()));
        out.start(Task::Announce(notice));
    }
}

/// Methods that read the recorded demand and the forecast.
impl Demand {
    /// One of the latest forecast's series, from the hour of `time` on.
    fn series_from<T>(
        &self,
        env: &Env,
        time: Timestamp,
        series: impl Fn(&HourlyForecast) -> &Vec<T>,
    ) -> &[T] {
        let Some(latest) = &self.latest else { return &[] };
        let past = usize::try_from(env.clock.hour_at(time) - latest.forecast.first).ok();
        past.and_then(|past| series(latest).get(past..)).unwrap_or_default()
    }

    /// The GPUs that jobs yet to arrive will hold, for each hour from this one.
    pub fn coming_load(&self, env: &Env) -> &[Quantiles] {
        self.series_from(env, env.now, |latest| &latest.load)
    }

    /// The GPUs by which stay-home jobs (`Part::Urgent`) may exceed their expected load, for each hour from
    /// this one.
    pub fn headroom(&self, env: &Env) -> &[f32] {
        self.series_from(env, env.now, |latest| &latest.headroom)
    }

    /// The load that jobs yet to arrive will put on one GPU model, for each hour from this moment. It is empty
    /// if there is no forecast.
    pub fn coming_load_on(&self, env: &Env, model: &str) -> agent::Load {
        let Some(latest) = &self.latest else { return agent::Load::default() };
        let Some(arrivals) = latest.arrivals_by_model.get(model) else { return agent::Load::default() };
        let elapsed =
            (env.now - env.clock.start_of(latest.forecast.first)).at_least_zero().per(env.clock.hour);
        let from_now = arrivals.map(|hours| {
            let pairs = hours.windows(2).skip(elapsed as usize);
            pairs.map(|pair| pair[0] + (pair[1] - pair[0]) * elapsed.fract() as f32).collect::<Vec<_>>()
        });
        agent::Load {
            stay_home: self.durations.urgent.earliest_load(&from_now.urgent),
            earliest: self.durations.flexible.earliest_load(&from_now.flexible),
            latest: self.durations.flexible.latest_load(&from_now.flexible),
        }
    }

    fn arrivals_from(&self, env: &Env, time: Timestamp, part: Part) -> &[Quantiles] {
        self.series_from(env, time, |latest| latest.forecast.arrivals.part(part))
    }

    /// The mean fraction of its time limit that a job of this part of demand uses.
    pub(super) fn usual_share_of_limit(&self, part: Part) -> f64 {
        self.durations.part(part).usual_share_of_limit()
    }

    /// The arrivals of each class and GPU model in the last `hours`.
    pub fn recent_arrivals(&self, env: &Env, hours: i64) -> Vec<ArrivalTotal> {
        self.arrivals.totals_since(env.clock.hour_at(env.now) - hours)
    }

    /// The last week and the forecast, as `sunward forecast` shows them.
    pub fn status(&self, env: &Env) -> RegionForecast {
        let hour = env.clock.hour_at(env.now);
        let past =
            ByUrgency::from_fn(|part| self.arrivals.history(part, &env.policy, Step::Hour, hour, WEEK_HOURS));
        let foreseen = ByUrgency::from_fn(|part| {
            let hours = hour - past.part(part).len() as i64..hour;
            hours.map(|hour| *self.past_forecasts.get(&hour)?.part(part)).collect()
        });
        let load_on = |model: String| {
            let load = self.coming_load_on(env, &model);
            (
                model,
                load.stay_home
                    .iter()
                    .zip(load.earliest)
                    .map(|(urgent, flexible)| urgent + flexible)
                    .collect(),
            )
        };
        RegionForecast {
            load_by_model: env.gpu_models().into_keys().map(load_on).collect(),
            region: env.name.clone(),
            timezone: env.spec().timezone,
            begins_at: env.clock.calendar(env.clock.start_of(hour)),
            past,
            foreseen,
            arrivals: ByUrgency::from_fn(|part| self.arrivals_from(env, env.now, part).to_vec()),
            load: self.coming_load(env).to_vec(),
            last_week: self.recent_arrivals(env, WEEK_HOURS as i64),
            notices: self.notices.iter().rev().cloned().collect(),
        }
    }
}
