//! What a job asks of a queue at this moment: how soon it must start, and what that entitles it to.
//! Time limits guard deadlines here; estimated run times only ever weigh load and cost.

use sunward_domain::policy::Preemptible;
use sunward_domain::{Duration, Gpus, Job, Needs, Policy, Purchase, SchedulingRequest, Timestamp, Urgency};

use super::Region;
use super::pool::PoolId;

/// Ranks a job that can wait for ever behind those that cannot, in order of arrival.
const NO_HURRY: Duration = Duration::hours(24 * 365);
/// Share of a class's `max_wait` kept in hand for a slow boot.
pub(super) const WAIT_MARGIN: f64 = 0.1;
/// A job that can resume starts before a maintenance window only if it gets this much done.
const WORTHWHILE_RUN: Duration = Duration::minutes(5);

/// What is left of the time limit, counting only work that is safe in a checkpoint.
pub(super) fn remaining_limit(job: &Job) -> Duration {
    (job.terms.time - job.progress.kept()).at_least_zero()
}

pub(super) fn restore_time(job: &Job, policy: &Policy) -> Duration {
    if job.progress.checkpoint.is_some() { policy.jobs.restore } else { Duration::ZERO }
}

pub(super) struct QueueTerms {
    pub request: SchedulingRequest,
    /// Orders one user's jobs: the latest safe start, or without a deadline the order of arrival.
    pub start_by: Timestamp,
    /// From when it is worth on-demand prices. `None` if never.
    pub due_at: Option<Timestamp>,
    /// It may displace jobs on spot nodes too, being tight and still able to bear a reclaim.
    pub may_take_spot: bool,
    /// When the bid changes with nothing but time.
    pub changes_at: Option<Timestamp>,
}

impl Region {
    pub(super) fn queue_terms(&self, job: &Job, time: Timestamp) -> QueueTerms {
        let (policy, class, needs) =
            (&self.policy, self.policy.class(job.spec.class), job.needs(&self.policy));
        let (last_start, stages) = (self.last_start(job), self.stages(job, &needs));
        let has_deadline = stages.is_some();
        let due_at = stages
            .map(|stages| stages.due)
            .or_else(|| Some(last_start? - class.max_wait? * WAIT_MARGIN - self.longest_boot(&needs)));
        let is_pressed = stages.is_some_and(|stages| stages.pressed <= time);
        let is_due = stages.is_some_and(|stages| stages.due <= time);
        let urgency = self.urgency(job, stages, time);
        let could_rent_instead = last_start.filter(|_| {
            job.progress.live().is_none()
                && (urgency == Some(Urgency::Critical) || (class.stays_home && !has_deadline))
        });

        let preempts_below =
            if is_due { class.priority.max(policy.jobs.due_priority) } else { class.priority };
        let patient_until = self.waits_for_a_gap_until(job, &needs);
        let pressed = if is_pressed { policy.queue.aged_priority.min(policy.jobs.due_priority) } else { 0 };
        let (aged, ages_at) = self.aged_priority(job, class.priority);
        let limit = remaining_limit(job) + restore_time(job, policy);
        let rental = could_rent_instead.and_then(|last| self.most_evicted(job, &needs, last));
        let mut request = SchedulingRequest {
            account: job.account(),
            class: job.spec.class,
            most_evicted: None,
            is_pinned: needs.is_pinned(&self.topology, &job.id.home),
            needs,
            most_nodes: job.spec.nodes.most,
            priority: preempts_below.max(pressed).max(aged),
            preempts_below: if patient_until.is_some_and(|until| time < until) { 0 } else { preempts_below },
            urgency,
            is_non_preemptible: !self.is_preemptible(job),
            // One that has time to spare does not keep GPUs idle: it will preempt when it is due.
            may_reserve: is_pressed || !has_deadline,
            estimate: (self.run_times.estimate(job) - job.progress.kept()).clamp(Duration::ZERO, limit),
            limit,
            least_run: job.terms.grace
                + if self.outlives_a_stop(job) { limit.min(WORTHWHILE_RUN) } else { limit },
        };
        let is_affordable =
            |(pool, _): &(PoolId, Gpus)| self.over_cap(Some(&job.id), &request, *pool).is_none();
        request.most_evicted = rental.filter(is_affordable).map(|(_, gpus)| gpus);
        let safe_start = last_start.filter(|_| has_deadline).map(|last| last - policy.jobs.deadline_margin);
        let by_arrival = job.terms.submitted_at + class.max_wait.unwrap_or(NO_HURRY);
        let steps = stages
            .into_iter()
            .flat_map(|stages| [stages.pressed, stages.tight, stages.last_spot, stages.last_call]);
        let changes = steps.chain([due_at, ages_at, patient_until, could_rent_instead].into_iter().flatten());
        let changes_at = changes.filter(|change| *change > time).min();
        let may_take_spot =
            urgency == Some(Urgency::High) && stages.is_some_and(|stages| time < stages.last_spot);
        QueueTerms { request, may_take_spot, start_by: safe_start.unwrap_or(by_arrival), due_at, changes_at }
    }

    /// The GPUs whose restart would waste as much as renting in that on-demand pool does, if that can be done in time.
    fn most_evicted(&self, job: &Job, needs: &Needs, last_start: Timestamp) -> Option<(PoolId, Gpus)> {
        let (index, pool) =
            self.pools_for(needs).map(|index| (index, &self.pools[index])).find(|(_, pool)| {
                pool.spec.purchase == Purchase::OnDemand
                    && (pool.leasable() >= needs.shape.nodes.into() || pool.renters.contains(&job.id))
                    && job.progress.waiting_since() + pool.spec.boot() <= last_start
                    && self.now < last_start
            })?;
        let Policy { jobs, renting, .. } = &*self.policy;
        let own = needs.shape.total_gpus().as_f64();
        let leased = f64::from(needs.shape.nodes) * f64::from(pool.spec.gpus_per_node);
        let run = remaining_limit(job).as_hours() * self.demand.usual_share_of_limit();
        let idle = (leased - own) * run + leased * (pool.spec.boot() + renting.idle_release).as_hours();
        // Work that is displaced can be rented for where that is cheapest.
        let on_demand = self.topology.clusters().filter(|(_, other)| other.purchase == Purchase::OnDemand);
        let alike = on_demand.filter(|(_, other)| other.gpu_model.eq_ignore_ascii_case(&pool.spec.gpu_model));
        let lowest = alike.map(|(_, other)| other.list_rent()).fold(pool.usd_per_gpu_hour(), f64::min);
        let dearness = if lowest > 0.0 { pool.usd_per_gpu_hour() / lowest } else { 1.0 };
        let gpus = (own * run * (renting.premium + dearness - 1.0) + idle * dearness)
            / (jobs.save + jobs.restore).as_hours();
        Some((index, Gpus::from_milli((1000.0 * gpus) as u64)))
    }

    /// The priority that waiting has earned, and when it next rises.
    fn aged_priority(&self, job: &Job, base: u16) -> (u16, Option<Timestamp>) {
        let (queue, since) = (&self.policy.queue, job.progress.waiting_since());
        let steps = if job.progress.live().is_some() {
            0.0
        } else {
            (self.now - since).per(queue.aging).floor().max(0.0)
        };
        let priority =
            base.saturating_add((steps * f64::from(queue.aging_step)) as u16).min(queue.aged_priority);
        let rises = priority < queue.aged_priority && queue.aging_step > 0 && job.progress.live().is_none();
        (priority, rises.then(|| since + queue.aging * (steps + 1.0)))
    }

    pub(super) fn is_preemptible(&self, job: &Job) -> bool {
        let by_class = match self.policy.class(job.spec.class).preemptible {
            Preemptible::Never => false,
            Preemptible::IfResumable => job.can_resume(),
            Preemptible::Always => true,
        };
        let restarts = job.progress.attempts_made() - u32::from(job.progress.live().is_some());
        // Only a preemptible job may borrow, so sparing one that must would keep it from running at all.
        by_class && (restarts < self.policy.jobs.max_restarts || self.must_borrow(job))
    }

    /// Whether stopping it loses no more than the time to start again.
    pub(super) fn outlives_a_stop(&self, job: &Job) -> bool {
        job.can_resume() || self.policy.class(job.spec.class).restarts
    }
}
