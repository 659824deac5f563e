//! The GPUs that submitted jobs have asked for, by class and GPU model, in five-minute steps.
//!
//! A job counts once, at its home, at the time that it was submitted. Counting GPUs in use instead would
//! count known work twice, and would teach the forecast the planner's own moves.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sunward_domain::demand::Part;
use sunward_domain::demand::Step;
use sunward_domain::{Class, Policy};
use sunward_protocol::api::ArrivalTotal;

/// The length of the history: eight weeks.
pub const HOURS_KEPT: i64 = 8 * 168;
const STEPS: usize = Step::FiveMinutes.per_hour();

/// The arrivals of one class and GPU model in one hour.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Arrived {
    class: Class,
    /// The model in capitals, or `None` for jobs that accept any.
    gpu_model: Option<String>,
    gpus: [f32; STEPS],
}

/// The arrivals of each hour, by its number. An hour with no arrivals is empty, and an hour in which the
/// region was not running is absent.
pub struct Arrivals(BTreeMap<i64, Vec<Arrived>>);

impl Arrivals {
    pub fn new(hours: BTreeMap<i64, Vec<Arrived>>) -> Self {
        Self(hours)
    }

    pub fn first_hour(&self) -> Option<i64> {
        self.0.keys().next().copied()
    }

    /// Adds GPUs to the arrivals of the five-minute interval numbered `step`, and returns the number of the
    /// hour that contains it.
    pub fn add(&mut self, step: i64, class: Class, gpu_model: Option<&str>, gpus: f32) -> i64 {
        let hour = step.div_euclid(STEPS as i64);
        let gpu_model = gpu_model.map(str::to_ascii_uppercase);
        let kinds = self.0.entry(hour).or_default();
        let index = kinds.iter().position(|kind| kind.class == class && kind.gpu_model == gpu_model);
        let index = index.unwrap_or_else(|| {
            kinds.push(Arrived { class, gpu_model, gpus: [0.0; STEPS] });
            kinds.len() - 1
        });
        kinds[index].gpus[step.rem_euclid(STEPS as i64) as usize] += gpus;
        hour
    }

    /// Marks `hour` as one that was observed, even if nothing arrived, and returns its arrivals.
    pub fn observe(&mut self, hour: i64) -> &[Arrived] {
        self.0.entry(hour).or_default()
    }

    /// Removes the hours that are too old, and returns their numbers. It also removes hours after `now`,
    /// which were numbered under another `planner.hour`.
    pub fn remove_stale(&mut self, now: i64) -> impl Iterator<Item = i64> {
        self.0.extract_if(.., move |hour, _| !(now - HOURS_KEPT..=now).contains(hour)).map(|(hour, _)| hour)
    }

    /// The GPUs that arrived in each forecast step (an hour or five minutes) before the one numbered `end`,
    /// going back at most `hours`. An hour that was not observed repeats the week before, or else the day
    /// before, so that an outage does not look like low demand.
    pub fn history(&self, part: Part, policy: &Policy, step: Step, end: i64, hours: usize) -> Vec<f32> {
        let per_hour = step.per_hour() as i64;
        let Some(first_hour) = self.first_hour() else { return Vec::new() };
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

    /// For each GPU model that jobs of `part` have named, the fraction of the part's arrivals that named it, by
    /// hour number modulo 24. Each model thus has a daily pattern of its own. An hour with no arrivals gets the
    /// fraction of the whole day.
    pub fn model_shares(&self, part: Part, policy: &Policy) -> BTreeMap<String, [f32; 24]> {
        let mut all = [0.0; 24];
        let mut shares = BTreeMap::new();
        for (hour, kinds) in &self.0 {
            let hour = hour.rem_euclid(24) as usize;
            for kind in kinds.iter().filter(|kind| policy.part_of(kind.class) == part) {
                let gpus: f32 = kind.gpus.iter().sum();
                all[hour] += gpus;
                if let Some(model) = &kind.gpu_model {
                    shares.entry(model.clone()).or_insert([0.0; 24])[hour] += gpus;
                }
            }
        }
        for hours in shares.values_mut() {
            let overall = hours.iter().sum::<f32>() / all.iter().sum::<f32>().max(f32::MIN_POSITIVE);
            *hours =
                std::array::from_fn(|hour| if all[hour] > 0.0 { hours[hour] / all[hour] } else { overall });
        }
        shares
    }

    /// The total arrivals of each class and GPU model, from `hour` on.
    pub fn totals_since(&self, hour: i64) -> Vec<ArrivalTotal> {
        let mut totals = BTreeMap::<_, f32>::new();
        for kind in self.0.range(hour..).flat_map(|(_, kinds)| kinds) {
            *totals.entry((kind.class, &kind.gpu_model)).or_default() += kind.gpus.iter().sum::<f32>();
        }
        let totals = totals.into_iter();
        totals.map(|((class, model), gpus)| ArrivalTotal { class, gpu_model: model.clone(), gpus }).collect()
    }
}
