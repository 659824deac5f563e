//! One reported job, with the quantities that the planner derives from its figures.

use sunward_domain::{Duration, Policy, Shape, Urgency};
use sunward_protocol::agent::JobFigures;

use crate::cost::Run;

pub(super) struct JobModel<'a> {
    pub figures: &'a JobFigures,
    /// The index of the region that holds the job.
    pub holder: usize,
    /// The job's expected remaining work, in forecast hours. A forecast hour lasts `planner.hour`, which is a
    /// real hour except in demonstrations.
    pub hours: f64,
    /// The job's slack in whole forecast hours, or 0 if it has no deadline.
    pub slack_hours: usize,
    /// The part of the job's remaining work over which costs are compared.
    pub run: Run<'a>,
}

impl<'a> JobModel<'a> {
    pub fn new(figures: &'a JobFigures, holder: usize, policy: &'a Policy) -> Self {
        let slack = figures.urgency.and(figures.slack).unwrap_or_default();
        Self {
            figures,
            holder,
            hours: figures.remaining.per(policy.planner.hour),
            slack_hours: slack.per(policy.planner.hour) as usize,
            run: Run::new(policy, figures.needs.shape, figures.remaining),
        }
    }

    /// The job's slack, or zero if it has no deadline and so gains nothing by waiting.
    pub fn slack(&self) -> Duration {
        self.figures.urgency.and(self.figures.slack).unwrap_or_default()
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
}
