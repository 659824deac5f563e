//! The load that known and forecast jobs will put on each of the region's GPU models.

use std::collections::BTreeMap;

use sunward_domain::demand::{HORIZON, Part};
use sunward_domain::{Class, Duration, Purchase};
use sunward_protocol::agent::Load;

use crate::allocation::AllocationId;
use crate::region::env::Env;
use crate::region::state::{Capacity, Demand, Jobs, Queue};
use crate::region::stats::HourlyLoad;

/// The load of the known jobs that have one GPU model, or that accept any.
#[derive(Default)]
struct KnownLoad {
    stay_home: HourlyLoad,
    earliest: HourlyLoad,
    latest: HourlyLoad,
}

impl KnownLoad {
    /// Adds a job that has `work` left, and can put it off for `slack`.
    fn add(&mut self, env: &Env, class: Class, gpus: f64, work: Duration, slack: Duration) {
        let hours = work.at_least_zero().per(env.clock.hour);
        if env.policy.part_of(class) == Part::Urgent {
            return self.stay_home.add(gpus, 0.0, hours);
        }
        self.earliest.add(gpus, 0.0, hours);
        self.latest.add(gpus, slack.per(env.clock.hour), hours);
    }

    /// Adds the fraction `share` of this load to `load`.
    fn add_to(&self, load: &mut Load, share: f32) {
        let Load { stay_home, earliest, latest } = load;
        for (total, own) in [(stay_home, &self.stay_home), (earliest, &self.earliest), (latest, &self.latest)]
        {
            total.resize(HORIZON, 0.0);
            total.iter_mut().zip(own.hours()).for_each(|(total, gpus)| *total += gpus as f32 * share);
        }
    }
}

/// The load on each GPU model, by its name in capitals. Jobs on on-demand nodes are left out, because they need
/// no other GPUs. A running job with no deadline is not expected to wait again.
pub fn by_model(
    env: &Env,
    capacity: &Capacity,
    queue: &Queue,
    jobs: &Jobs,
    demand: &Demand,
) -> BTreeMap<String, Load> {
    let mut known: BTreeMap<Option<String>, KnownLoad> = BTreeMap::new();
    for cluster in env.clusters().filter(|cluster| env.cluster(*cluster).purchase != Purchase::OnDemand) {
        let load = known.entry(Some(env.cluster(cluster).gpu_model.to_ascii_uppercase())).or_default();
        for (id, allocation) in capacity.table(cluster).allocations() {
            let Some(job) = jobs.held(id.job()) else { continue };
            // The claim of a running job is for work that its attempt already counts.
            if matches!(id, AllocationId::Attempt(_)) || job.progress.live().is_none() {
                let info = &allocation.preemption;
                let slack = info.slack.unwrap_or_default();
                load.add(
                    env,
                    job.spec.class,
                    allocation.shape.total_gpus().as_f64(),
                    info.ends_at - env.now,
                    slack,
                );
            }
        }
    }
    for (entry, count) in queue.sample().into_iter().filter(|(entry, _)| !entry.sub_queue.is_running) {
        let request = &entry.request;
        let gpus = request.needs.shape.total_gpus().as_f64() * count;
        let slack = entry.key.start_by - env.now;
        for (model, fraction) in env.divide_among(request.needs.gpu_models.as_ref()) {
            let load = known.entry(model).or_default();
            load.add(env, request.class, gpus * f64::from(fraction), request.estimate, slack);
        }
    }
    let with_known = |(model, share): (String, f32)| {
        let mut load = demand.coming_load_on(env, &model);
        known.get(&Some(model.clone())).iter().for_each(|own| own.add_to(&mut load, 1.0));
        known.get(&None).iter().for_each(|any| any.add_to(&mut load, share));
        (model, load)
    };
    env.gpu_models().into_iter().map(with_known).collect()
}
