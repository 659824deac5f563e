//! What the region tells the planner.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use sunward_domain::demand::{HORIZON, shares_of_hours};
use sunward_domain::policy::PlannerMode;
use sunward_domain::reason::Note;
use sunward_domain::{Daily, Duration, Gpus, Job, JobId, Purchase, Timestamp, Urgency};
use sunward_protocol::agent::{Address, ClusterReport, JobFigures, JobVersion, Message, Report};

use super::pool::PoolId;
use super::restarts::can_stop_without_loss;
use super::{Region, bids};
use crate::allocation::{Allocation, AllocationId, AllocationState, Node};

/// How many waiting jobs a report names, and how many on rented nodes.
const JOBS_REPORTED: usize = 128;
/// Of those on paid-for nodes. Each round names the largest that are still there.
const SETTLED_JOBS_REPORTED: usize = 8;

impl Region {
    pub(super) fn report_if_due(&mut self) {
        if self.planner_mode() == PlannerMode::Paused || self.is_recovering() {
            return;
        }
        if self.now >= self.next_report {
            // On the clock's round numbers, so that all regions' reports reach the planner together.
            let every = self.policy.timing.plan_every.millis();
            self.next_report = Timestamp::from_millis((self.now.millis() / every + 1) * every);
            self.pools.iter_mut().for_each(|pool| pool.pass(self.now));
            self.out.send(Address::Global, Message::Report(self.report().into()));
        }
        self.out.wake_by(self.next_report);
    }

    fn report(&self) -> Report {
        let (spending, mut backlog_gpu_hours) = (self.fleet_spending(None), 0.0);
        let mut jobs = Vec::with_capacity(2 * JOBS_REPORTED + SETTLED_JOBS_REPORTED);
        let waiting = self.queue.head_in_order().into_iter();
        for want in waiting.filter(|want| want.rent.is_none() && self.queue.is_exhausted(want)) {
            let request = &want.request;
            match (jobs.len() < JOBS_REPORTED).then(|| self.plannable(&want.rank.job)).flatten() {
                Some(job) => jobs.push(JobFigures {
                    urgency: request.urgency,
                    most_usd_per_node_hour: spending
                        .as_ref()
                        .and_then(|sums| self.most_usd_per_node_hour(sums, request)),
                    ..self.figures(job)
                }),
                None => {
                    backlog_gpu_hours += request.needs.shape.total_gpus().as_f64()
                        * request.estimate.per(self.demand.clock.hour)
                }
            }
        }
        jobs.extend(
            self.largest_running(true, JOBS_REPORTED)
                .chain(self.largest_running(false, SETTLED_JOBS_REPORTED)),
        );
        Report {
            made_at: self.now,
            clusters: (0..self.pools.len()).map(|pool| self.report_cluster(pool)).collect(),
            arrivals: self.demand.coming_load(self.now).to_vec(),
            headroom: self.demand.headroom(self.now).to_vec(),
            running: self.running_load(),
            jobs,
            backlog_gpu_hours: backlog_gpu_hours as f32,
            fetched: self.datasets.fetched.keys().filter(|name| self.has_dataset(name)).cloned().collect(),
            fetching: self.datasets.under_way.iter().cloned().collect(),
            inbound: self.inbound_bytes(),
            grams_per_kwh: self.grams_per_kwh.clone(),
        }
    }

    /// The attempts on rented or on paid-for nodes, with the work that each is expected to have left.
    fn attempts(&self, are_rented: bool) -> impl Iterator<Item = (PoolId, &JobId, &Allocation, Duration)> {
        let (pools, usual_share) = (self.pools.iter().enumerate(), self.demand.usual_share_of_limit());
        pools.filter(move |(_, pool)| pool.is_rented() == are_rented).flat_map(move |(index, pool)| {
            pool.table.allocations().filter_map(move |(id, allocation)| {
                let AllocationId::Attempt(job) = id else { return None };
                Some((
                    index,
                    job,
                    allocation,
                    (allocation.preemption.ends_by - self.now).at_least_zero() * usual_share,
                ))
            })
        })
    }

    fn largest_running(&self, are_rented: bool, most: usize) -> impl Iterator<Item = JobFigures> {
        let sized = self.attempts(are_rented).map(|(pool, id, allocation, work)| {
            (work * allocation.shape.total_gpus().as_f64(), Reverse(id), pool)
        });
        let mut sized: BinaryHeap<_> = sized.collect();
        let figures = std::iter::from_fn(move || sized.pop()).filter_map(|(_, Reverse(id), pool)| {
            let (job, allocation) =
                (self.plannable(id)?, self.pools[pool].table.allocation(&AllocationId::Attempt(id.clone()))?);
            // A move is asked for with this haste, so the planner must count on no more.
            let urgency = self.urgency(job, self.stages(job, &job.needs(&self.policy)), self.now);
            Some(JobFigures { urgency, rented_gpus: self.rented_gpus(pool, allocation), ..self.figures(job) })
        });
        figures.take(most)
    }

    fn rented_gpus(&self, pool: PoolId, allocation: &Allocation) -> f64 {
        let (pool, own) = (&self.pools[pool], allocation.shape.gpus.as_f64());
        let nodes = allocation
            .slots
            .iter()
            .filter_map(|slot| pool.table.node(&slot.node))
            .filter(|_| pool.is_rented());
        let part = |node: &Node| {
            let all = node.gpus() as f64;
            all * own / (all - node.soon.free_gpus().as_f64()).max(own).max(f64::MIN_POSITIVE)
        };
        nodes.map(part).sum()
    }

    pub(super) fn plannable(&self, id: &JobId) -> Option<&Job> {
        let job = &self.jobs.get(id)?.job;
        (job.progress.holder == self.name && self.is_plannable(job)).then_some(job)
    }

    fn is_plannable(&self, job: &Job) -> bool {
        let progress = &job.progress;
        let has_stayed = self.now >= progress.settled_at + self.policy.planner.min_stay;
        let is_settled = match progress.live() {
            Some(attempt) => attempt.stop.is_none() && can_stop_without_loss(job, self.now) && has_stayed,
            // A job that has just arrived and waits gets its chance here before it is sent on.
            None => has_stayed || !matches!(progress.notes.last(), Some((_, Note::Arrived { .. }))),
        };
        is_settled
            && !self.policy.class(job.spec.class).stays_home
            && !progress.cancelled
            // A move would start it again on its least number of nodes.
            && job.shape().nodes == job.spec.nodes.least
            && (progress.live().is_none() || progress.attempts_made() <= self.policy.jobs.max_restarts)
            && !self.moves.contains_key(&job.id)
            && self.setbacks.get(&job.id).is_none_or(|(_, next_try)| *next_try <= self.now)
    }

    /// Work done by the live attempt, which a stop would save.
    fn unsaved_work(&self, job: &Job) -> Duration {
        let Some((attempt, since)) =
            job.progress.live().and_then(|attempt| Some((attempt, attempt.running_since?)))
        else {
            return Duration::ZERO;
        };
        let before = attempt.kept_before();
        (before + (self.now - since) - self.restore_allowance(attempt) - job.progress.kept()).at_least_zero()
    }

    fn expected_work(&self, job: &Job) -> Duration {
        (bids::remaining_limit(job) - self.unsaved_work(job)).at_least_zero()
            * self.demand.usual_share_of_limit()
    }

    fn figures(&self, job: &Job) -> JobFigures {
        let is_running = job.progress.live().is_some();
        // A running job with no deadline has already been given the start that it waited for.
        let last_start = self.last_start(job).filter(|_| job.terms.deadline.is_some() || !is_running);
        JobFigures {
            id: job.id.clone(),
            version: JobVersion::from(&job.progress),
            needs: job.needs(&self.policy),
            remaining: self.expected_work(job),
            slack: last_start.map(|last| (last + self.unsaved_work(job) - self.now).at_least_zero()),
            waited: self.now - job.progress.waiting_since(),
            urgency: None,
            rented_gpus: 0.0,
            most_usd_per_node_hour: None,
            running_in: job.progress.live().map(|attempt| attempt.cluster.clone()),
            checkpoint_bytes: job.progress.checkpoint.map_or(0, |checkpoint| checkpoint.files.bytes),
            input_bytes: job.spec.inputs().map_or(0, |files| files.bytes),
            inputs_in: job.progress.inputs_in.clone(),
        }
    }

    fn report_cluster(&self, index: PoolId) -> ClusterReport {
        let pool = &self.pools[index];
        let open = || {
            pool.table.ready_nodes().filter(|(name, _)| pool.table.is_open(name, self.now, Duration::ZERO))
        };
        let mut nodes_by_free_gpus = Urgency::ALL.map(|_| vec![0; usize::from(pool.spec.gpus_per_node) + 1]);
        let count = |free: [usize; 3]| {
            nodes_by_free_gpus.iter_mut().zip(free).for_each(|(nodes, free)| nodes[free] += 1)
        };
        match pool.is_rented() {
            true => self.rentable_room(index).map(|free| [free; 3]).for_each(count),
            false => open().map(|(_, node)| self.room_by_haste(node)).for_each(count),
        }
        let offer = pool.offer();
        ClusterReport {
            name: pool.spec.name.clone(),
            gpus_ready: open().map(|(_, node)| node.gpus() as u32).sum(),
            nodes_by_free_gpus,
            nodes_leased: pool.leases.len() as u32,
            nodes_offered: offer.nodes,
            usd_per_gpu_hour: Daily::from_fn(|ahead| {
                offer.usd_per_gpu_hour * pool.spec.tariff((pool.hour + ahead) % 24)
            }),
            reclaims_per_hour: match pool.spec.purchase {
                Purchase::Spot => pool.reclaims.coming_day(pool.hour),
                _ => Daily::Flat(0.0),
            },
        }
    }

    /// Only jobs with deadlines are counted on to give way: nothing bounds how long others would wait.
    fn room_by_haste(&self, node: &Node) -> [usize; 3] {
        let free = node.soon.whole_gpus();
        Urgency::ALL.map(|urgency| {
            let yielding =
                node.ranks.iter().map(|rank_allocation| &rank_allocation.allocation).filter(|allocation| {
                    allocation.preemption.urgency.is_some_and(|own| own < urgency)
                        && allocation.state == AllocationState::Running
                        && allocation.preemption.yields_above.is_some()
                });
            let yielded: Gpus = yielding.map(|allocation| allocation.shape.gpus).sum();
            (free + yielded.as_f64() as usize).min(node.gpus())
        })
    }

    fn running_load(&self) -> Vec<f32> {
        let mut load = vec![0.0; HORIZON];
        for (.., allocation, work) in self.attempts(false) {
            let (gpus, hours) =
                (allocation.shape.total_gpus().as_f64() as f32, work.per(self.demand.clock.hour) as f32);
            load.iter_mut().zip(shares_of_hours(hours)).for_each(|(load, share)| *load += gpus * share);
        }
        load
    }
}
