//! The GPUs that jobs have asked for here, by class and GPU model, in five-minute steps.
//!
//! Only jobs submitted here count, at the time of their arrival. GPUs in use would count known work
//! twice, and would teach the forecast the planner's own moves.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sunward_domain::demand::{Part, Step};
use sunward_domain::{Class, Policy};
use sunward_protocol::api::ArrivalTotal;

use super::Record;

pub(super) const HOURS_KEPT: i64 = 8 * 168;
const STEPS: usize = Step::FiveMinutes.per_hour();

/// One kind of job's arrivals in one hour.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Arrived {
    class: Class,
    /// In capitals. `None` for jobs that any model will do for.
    gpu_model: Option<String>,
    gpus: [f32; STEPS],
}

/// By the number of the hour. An hour in which nothing arrived is empty; one that nobody watched is absent.
pub(super) struct Arrivals(pub BTreeMap<i64, Vec<Arrived>>);

impl Arrivals {
    /// `step` is the number of a five-minute step. Returns the hour that it is in.
    pub fn add(&mut self, step: i64, class: Class, gpu_model: Option<&str>, gpus: f32) -> i64 {
        let (hour, gpu_model) = (step.div_euclid(STEPS as i64), gpu_model.map(str::to_ascii_uppercase));
        let kinds = self.0.entry(hour).or_default();
        let index = kinds.iter().position(|kind| kind.class == class && kind.gpu_model == gpu_model);
        let index = index.unwrap_or_else(|| {
            kinds.push(Arrived { class, gpu_model, gpus: [0.0; STEPS] });
            kinds.len() - 1
        });
        kinds[index].gpus[step.rem_euclid(STEPS as i64) as usize] += gpus;
        hour
    }

    /// Notes that someone was watching in `hour`, and returns its record.
    pub fn watch(&mut self, hour: i64) -> Record {
        Record::Arrivals(hour, self.0.entry(hour).or_default().clone())
    }

    /// Hours after `now` go too: they were numbered by another `planner.hour`.
    pub fn forget_stale(&mut self, now: i64) -> impl Iterator<Item = Record> {
        let stale = self.0.extract_if(.., move |hour, _| !(now - HOURS_KEPT..=now).contains(hour));
        stale.map(|(hour, _)| Record::ForgetArrivals(hour))
    }

    /// Each step before number `end`, for at most `hours`. An outage, or the gap after an imported history,
    /// is not a lull: it repeats the week before, or else the day.
    pub fn history(&self, part: Part, policy: &Policy, step: Step, end: i64, hours: usize) -> Vec<f32> {
        let per_hour = step.per_hour() as i64;
        let Some(first_hour) = self.0.keys().next() else { return Vec::new() };
        let first = (first_hour * per_hour).max(end - hours as i64 * per_hour);
        let mut history = vec![0.0; (end - first).max(0) as usize];
        for (hour, kinds) in self.0.range(first.div_euclid(per_hour)..) {
            for kind in kinds.iter().filter(|kind| policy.part_of(kind.class) == part) {
                for (gpus, number) in kind.gpus.chunks(STEPS / step.per_hour()).zip(hour * per_hour..) {
                    if (first..end).contains(&number) {
                        history[(number - first) as usize] += gpus.iter().sum::<f32>();
                    }
                }
            }
        }
        for (index, number) in (first..end).enumerate() {
            if !self.0.contains_key(&number.div_euclid(per_hour)) {
                let earlier = [7, 1].into_iter().find_map(|days| index.checked_sub(days * step.per_day()));
                history[index] = earlier.map_or(0.0, |earlier| history[earlier]);
            }
        }
        history
    }

    /// Of each class and GPU model, from `hour` on.
    pub fn totals_since(&self, hour: i64) -> Vec<ArrivalTotal> {
        let mut totals = BTreeMap::<_, f32>::new();
        for kind in self.0.range(hour..).flat_map(|(_, kinds)| kinds) {
            *totals.entry((kind.class, &kind.gpu_model)).or_default() += kind.gpus.iter().sum::<f32>();
        }
        let totals = totals.into_iter();
        totals.map(|((class, model), gpus)| ArrivalTotal { class, gpu_model: model.clone(), gpus }).collect()
    }
}
