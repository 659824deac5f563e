//! One reported job, with the quantities that the planner derives from its figures.

use sunward_domain::{Duration, Policy, Shape, Urgency};
use sunward_protocol::agent::JobFigures;

/// The most work of one job that is costed. Today's prices and free capacity say little about later days.
const MAX_COSTED_WORK: Duration = Duration::hours(24);

pub(super) struct JobModel<'a> {
    pub figures: &'a JobFigures,
    /// The index of the region that holds the job.
    pub holder: usize,
    /// The job's expected remaining work, in forecast hours. A forecast hour lasts `planner.hour`, which is a
    /// real hour except in demonstrations.
    pub hours: f64,
}

impl<'a> JobModel<'a> {
    pub fn new(figures: &'a JobFigures, holder: usize, policy: &Policy) -> Self {
        Self { figures, holder, hours: figures.remaining.per(policy.planner.hour) }
    }

    /// The sort key of the order in which jobs are planned. Jobs that are waiting or have `Urgency::Critical`
    /// come first, and within each group the job with the least slack comes first.
    pub fn planning_order(&self) -> impl Ord + use<> {
        let can_stay = self.is_running() && !self.is_at_last_call();
        let slack = self.figures.slack;
        (can_stay, slack.is_none(), slack, self.figures.id.serial)
    }

    pub fn is_running(&self) -> bool {
        self.figures.running_in.is_some()
    }

    pub fn has_deadline(&self) -> bool {
        self.figures.urgency.is_some()
    }

    /// Whether the job has a deadline that is still far off.
    pub fn is_at_ease(&self) -> bool {
        self.figures.urgency == Some(Urgency::Low)
    }

    /// Whether the job has `Urgency::Critical`: it must start within a few plans to meet its deadline.
    pub fn is_at_last_call(&self) -> bool {
        self.figures.urgency == Some(Urgency::Critical)
    }

    pub fn shape(&self) -> Shape {
        self.figures.needs.shape
    }

    /// The GPUs of all ranks together, in the precision of the hourly loads.
    pub fn gpus(&self) -> f32 {
        self.shape().total_gpus().as_f64() as f32
    }

    /// The GPU-hours that the job uses in `time`.
    pub fn gpu_hours(&self, time: Duration) -> f64 {
        self.shape().total_gpus().as_f64() * time.as_hours()
    }

    /// The part of the job's remaining work over which costs are compared.
    pub fn costed_work(&self) -> Duration {
        self.figures.remaining.min(MAX_COSTED_WORK)
    }
}
