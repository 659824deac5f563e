//! Builds the region's report to the planner.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use sunward_domain::{Duration, Gpus, Job, JobId, Purchase, RestartTimes, Urgency};
use sunward_protocol::agent::{ClusterReport, JobFigures, JobVersion, Report, Within};

use super::caps::Caps;
use super::scale_up::RentedCluster;
use super::{advice, deadlines, load, victims, work};
use crate::allocation::{Allocation, AllocationId, Node};
use crate::region::env::ClusterId;
use crate::region::state::{Datasets, Estimates, Inbound, Jobs, Outbound, PlanState, QueueEntry};
use crate::region::stats::HourlyLoad;

/// The most waiting jobs that a report names, and the most jobs on rented nodes.
const JOBS_REPORTED: usize = 128;
/// The most jobs on owned or reserved nodes that a report names. Each report names the largest that are still
/// here.
const PAID_FOR_JOBS_REPORTED: usize = 8;

pub struct Reporter<'a> {
    pub caps: Caps<'a>,
    pub estimates: &'a Estimates,
    pub jobs: &'a Jobs,
    pub outbound: &'a Outbound,
    pub inbound: &'a Inbound,
    pub datasets: &'a Datasets,
    pub plan: &'a PlanState,
}

/// A live attempt, with the work that it is expected to have left.
struct Running<'a> {
    cluster: ClusterId,
    job: &'a JobId,
    allocation: &'a Allocation,
    work_left: Duration,
}

impl Reporter<'_> {
    pub fn report(&self) -> Report {
        let env = self.caps.env;
        let (mut jobs, backlog_gpu_hours) = self.waiting_jobs();
        jobs.extend(self.largest_running(true).take(JOBS_REPORTED));
        jobs.extend(self.largest_running(false).take(PAID_FOR_JOBS_REPORTED));
        Report {
            made_at: env.now,
            clusters: env.clusters().map(|cluster| self.cluster(cluster)).collect(),
            arrivals: self.estimates.demand.coming_load(env).to_vec(),
            headroom: self.estimates.demand.headroom(env).to_vec(),
            running: self.running_load(),
            jobs,
            backlog_gpu_hours: backlog_gpu_hours as f32,
            fetched: self.datasets.fetched(env),
            fetching: self.datasets.under_way(),
            inbound: self.inbound.pending_bytes(),
            grams_per_kwh: self.caps.billing.carbon.coming_day().cloned(),
            loads: load::by_model(
                env,
                self.caps.capacity,
                self.caps.queue,
                self.jobs,
                &self.estimates.demand,
            ),
        }
    }

    fn plannable(&self, id: &JobId) -> Option<&Job> {
        advice::plannable(self.caps.env, self.jobs, self.outbound, id)
    }

    /// The ranked waiting jobs that nothing here can place. Returns the figures of those that the planner may
    /// move, and the total expected GPU-hours of those that it may not move or that do not fit in the report.
    fn waiting_jobs(&self) -> (Vec<JobFigures>, f64) {
        let Caps { env, queue, .. } = self.caps;
        let spending = self.caps.fleet_spending(None);
        let mut figures = Vec::with_capacity(2 * JOBS_REPORTED + PAID_FOR_JOBS_REPORTED);
        let mut backlog_gpu_hours = 0.0;
        let teams: BTreeSet<_> =
            self.caps.capacity.usage().in_use().map(|(owner, _)| &owner.account.team).collect();
        let is_contested = |entry: &QueueEntry| teams.iter().any(|team| **team != entry.request.account.team);
        let head = queue.head_in_order().into_iter();
        for entry in head.filter(|entry| entry.renting_in.is_none() && queue.is_exhausted(entry)) {
            let request = &entry.request;
            if figures.len() < JOBS_REPORTED
                && let Some(job) = self.plannable(entry.job())
            {
                let most_usd_per_node_hour =
                    spending.as_ref().and_then(|sums| self.caps.most_usd_per_node_hour(sums, request));
                let own = self.figures(job, request.estimate);
                // Other teams would reclaim whatever a job preempts beyond its team's share. And a job that still
                // waits although it was advised to preempt has failed to, and needs other advice.
                let is_over_share = is_contested(entry) && !self.is_within_share(entry);
                let cannot_preempt = (is_over_share && own.urgency != Some(Urgency::Critical))
                    || !queue.may_use_paid_gpus(entry.job())
                    || self
                        .plan
                        .preemption(env, entry.job())
                        .is_some_and(|advised| advised.cluster.is_some());
                figures.push(JobFigures { most_usd_per_node_hour, cannot_preempt, ..own });
            } else {
                backlog_gpu_hours +=
                    request.needs.shape.total_gpus().as_f64() * request.estimate.per(env.clock.hour);
            }
        }
        (figures, backlog_gpu_hours)
    }

    fn is_within_share(&self, entry: &QueueEntry) -> bool {
        let place = self.caps.queue.head().entries.get(entry.job());
        place.is_some_and(|place| place.admission.within != Within::Nothing)
    }

    /// The attempts on rented nodes if `are_rented`, and otherwise those on owned or reserved nodes.
    fn running(&self, are_rented: bool) -> impl Iterator<Item = Running<'_>> {
        let Caps { env, capacity, .. } = self.caps;
        env.clusters().filter(move |cluster| env.is_rented(*cluster) == are_rented).flat_map(move |cluster| {
            capacity.table(cluster).allocations().filter_map(move |(id, allocation)| {
                let AllocationId::Attempt(job) = id else { return None };
                let work_left = (allocation.preemption.ends_at - env.now).at_least_zero();
                Some(Running { cluster, job, allocation, work_left })
            })
        })
    }

    /// The figures of the running jobs that the planner may move, those with the most GPU-hours left first.
    fn largest_running(&self, are_rented: bool) -> impl Iterator<Item = JobFigures> {
        let size = |running: Running| running.work_left * running.allocation.shape.total_gpus().as_f64();
        let mut by_size: BinaryHeap<_> = self
            .running(are_rented)
            .map(|running @ Running { job, cluster, .. }| (size(running), Reverse(job), cluster))
            .collect();
        std::iter::from_fn(move || by_size.pop()).filter_map(move |(_, Reverse(id), cluster)| {
            let job = self.plannable(id)?;
            let table = self.caps.capacity.table(cluster);
            let allocation = table.allocation(&AllocationId::Attempt(id.clone()))?;
            let remaining = (allocation.preemption.ends_at - self.caps.env.now).at_least_zero();
            let rented_slots = if are_rented { &allocation.slots[..] } else { &[] };
            let nodes = rented_slots.iter().filter_map(|slot| table.node(&slot.node));
            let rented_gpus = nodes.map(|node| gpus_paid_for(allocation.shape.gpus, node)).sum();
            Some(JobFigures { rented_gpus, ..self.figures(job, remaining) })
        })
    }

    fn figures(&self, job: &Job, remaining: Duration) -> JobFigures {
        let env = self.caps.env;
        let unsaved = work::since_checkpoint(env, job);
        // A running job with no deadline has already had the start that `max_wait` promised it.
        let has_last_start = job.terms.deadline.is_some() || job.progress.live().is_none();
        let last_start = if has_last_start { deadlines::last_start(env, self.estimates, job) } else { None };
        let urgency = deadlines::urgency_for_planner(env, self.estimates, job);
        let mut needs = job.needs(&env.policy);
        if advice::has_just_arrived(env, job) && urgency != Some(Urgency::Critical) {
            needs.regions = vec![env.name.clone()];
        }
        JobFigures {
            id: job.id.clone(),
            version: JobVersion::from(&job.progress),
            needs,
            remaining,
            slack: last_start.map(|last| (last + unsaved - env.now).at_least_zero()),
            waited: env.now - job.progress.waiting_since(),
            urgency,
            rented_gpus: 0.0,
            most_usd_per_node_hour: None,
            running_in: job.progress.live().map(|attempt| attempt.cluster.clone()),
            checkpoint_bytes: job.progress.checkpoint.map_or(0, |checkpoint| checkpoint.files.bytes),
            input_bytes: job.spec.inputs().map_or(0, |files| files.bytes),
            inputs_in: job.progress.inputs_in.clone(),
            restart: RestartTimes::of(job, &env.policy),
            cannot_preempt: false,
        }
    }

    fn cluster(&self, cluster: ClusterId) -> ClusterReport {
        let Caps { env, capacity, leases, queue, .. } = self.caps;
        let spec = env.cluster(cluster);
        let open_nodes = || capacity.table(cluster).open_nodes(env.now, Duration::ZERO);
        let histogram = |free_gpus: &mut dyn Iterator<Item = usize>| {
            let mut nodes = vec![0; usize::from(spec.gpus_per_node) + 1];
            free_gpus.for_each(|free| nodes[free] += 1);
            nodes
        };
        let nodes_by_free_gpus = if env.is_rented(cluster) {
            let nodes =
                histogram(&mut RentedCluster { env, capacity, leases, queue, cluster }.free_gpus_by_node());
            Urgency::ALL.map(|_| nodes.clone())
        } else {
            Urgency::ALL.map(|urgency| {
                histogram(&mut open_nodes().map(|node| victims::gpus_available_to(urgency, node)))
            })
        };
        let leases = &leases[cluster];
        ClusterReport {
            name: spec.name.clone(),
            gpus_ready: open_nodes().map(|node| node.gpus() as u32).sum(),
            nodes_by_free_gpus,
            nodes_leased: leases.count() as u32,
            nodes_offered: leases.limit(env.now),
            usd_per_gpu_hour: leases.market().coming_prices(),
            nodes_expected: leases.expected_nodes(env.now) as f32,
            reclaims_per_hour: leases.reclaims_per_hour(),
            victims: if spec.purchase == Purchase::OnDemand {
                Vec::new()
            } else {
                victims::cheapest(open_nodes())
            },
        }
    }

    /// The owned or reserved GPUs that running jobs are expected to hold, for each hour from now.
    fn running_load(&self) -> Vec<f32> {
        let mut load = HourlyLoad::default();
        for Running { allocation, work_left, .. } in self.running(false) {
            load.add(allocation.shape.total_gpus().as_f64(), 0.0, work_left.per(self.caps.env.clock.hour));
        }
        load.hours().map(|gpus| gpus as f32).collect()
    }
}

/// The GPUs of a rented node whose rent one rank bears: its `own`, and its part of the idle ones.
fn gpus_paid_for(own: Gpus, node: &Node) -> f64 {
    let all = node.gpus() as f64;
    let used = (all - node.soon.free_gpus().as_f64()).max(own.as_f64());
    all * own.as_f64() / used.max(f64::MIN_POSITIVE)
}
