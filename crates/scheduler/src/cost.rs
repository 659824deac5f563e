//! The cost of getting GPUs for a job in each possible way, in US dollars.
//!
//! The planner compares these costs over the whole fleet. A region compares the same costs when a job that
//! cannot wait must either preempt or rent. Every cost rests on the *worth* of a paid-for GPU-hour, which
//! `planner::worth` works out.

use sunward_domain::{Duration, Gpus, Policy, RestartTimes, Shape, topology};

use crate::tuning;

/// How much a job's slack still matters: 1 with no slack, and falling towards 0.
pub fn urgency(slack: Duration) -> f64 {
    (-slack.at_least_zero().per(tuning::URGENCY_FADE)).exp()
}

/// The length of the restart that a [weight](victim_weight) of one GPU stands for.
pub fn unit_restart(policy: &Policy) -> Duration {
    RestartTimes::allowed_by(policy).total().max(Duration::from_millis(1))
}

/// The cost of stopping a running job, as the number of GPUs whose [ordinary restart](unit_restart) would cost
/// as much. `slack` is what the job has left after the restart, or `None` if it has no deadline.
pub fn victim_weight(policy: &Policy, gpus: Gpus, restart: RestartTimes, slack: Option<Duration>) -> Gpus {
    let wasted = restart.total() + tuning::KNOCK_ON * slack.map_or(0.0, urgency);
    Gpus::from_milli((gpus.milli() as f64 * wasted.per(unit_restart(policy))) as u64)
}

/// A stretch of one job's work, whose cost is compared across the ways of running it.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    policy: &'a Policy,
    shape: Shape,
    pub length: Duration,
}

impl<'a> Run<'a> {
    /// A run of `work`, or of as much of it as is costed.
    pub fn new(policy: &'a Policy, shape: Shape, work: Duration) -> Self {
        Self { policy, shape, length: work.clamp(Duration::from_millis(1), tuning::MAX_COSTED_WORK) }
    }

    /// The job's GPUs. A job with none counts as a small fraction of one, so that its options still differ.
    pub fn gpus(self) -> f64 {
        self.shape.total_gpus().max(Gpus::from_milli(1)).as_f64()
    }

    pub fn gpu_hours(self) -> f64 {
        self.gpus() * self.length.as_hours()
    }

    /// The cost of one restart of the job, if a GPU-hour is worth `worth`.
    pub fn restart(self, times: RestartTimes, worth: f64) -> f64 {
        self.gpus() * times.total().as_hours() * worth
    }

    /// The rent of new nodes in `cluster`, from their boot to their release. The job bears the fraction `share`
    /// of each node, and holds the nodes for `idle` before it can start.
    pub fn rent(self, cluster: &topology::Cluster, usd_per_gpu_hour: f64, share: f64, idle: Duration) -> f64 {
        let gpus = f64::from(self.shape.nodes) * f64::from(cluster.gpus_per_node) * share;
        let time = idle.max(cluster.boot()) + self.length + self.policy.renting.idle_release;
        gpus * time.as_hours() * usd_per_gpu_hour
    }

    /// The cost of preempting victims of this total `weight`: their restarts, and the work that they cannot do
    /// while the job has their GPUs.
    pub fn preemption(self, weight: Gpus, worth: f64) -> f64 {
        (self.gpu_hours() + weight.as_f64() * unit_restart(self.policy).as_hours()) * worth
    }

    /// The total weight of victims at which [preemption](Self::preemption) costs `usd`.
    pub fn affordable_weight(self, usd: f64, worth: f64) -> Gpus {
        let gpu_hours_for_restarts = usd / worth.max(f64::MIN_POSITIVE) - self.gpu_hours();
        let gpus = (gpu_hours_for_restarts / unit_restart(self.policy).as_hours()).clamp(0.0, 1e9);
        Gpus::from_milli((gpus * 1000.0) as u64)
    }
}

#[cfg(test)]
mod tests {
    use sunward_domain::{Bytes, Cpus};

    use super::*;

    #[test]
    fn victims_of_the_affordable_weight_cost_what_the_alternative_does() {
        let policy = Policy::default();
        let shape = Shape { nodes: 2, gpus: Gpus::whole(8), cpus: Cpus::default(), memory: Bytes(0) };
        let run = Run::new(&policy, shape, Duration::hours(3));

        assert_eq!(run.preemption(run.affordable_weight(500.0, 4.0), 4.0).round(), 500.0);
        assert_eq!(run.affordable_weight(100.0, 4.0), Gpus::default());
    }

    #[test]
    fn a_victim_weighs_its_gpus_and_more_if_it_is_slow_to_restart_or_short_of_slack() {
        let policy = Policy::default();
        let usual = RestartTimes::allowed_by(&policy);
        let slow = RestartTimes { save: usual.save * 3.0, ..usual };
        let weight = |restart, slack| victim_weight(&policy, Gpus::whole(8), restart, slack).as_f64();

        assert_eq!([weight(usual, None), weight(slow, None)], [8.0, 16.0]);
        assert!(weight(usual, Some(Duration::hours(1))) > weight(usual, Some(Duration::hours(9))));
    }
}
