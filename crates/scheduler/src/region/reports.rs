//! What the region tells the planner, and what it makes of the planner's advice.

use sunward_domain::demand::HORIZON;
use sunward_domain::reason::Note;
use sunward_domain::wire::{Address, Advice, ClusterReport, JobFigures, JobVersion, Message, Report};
use sunward_domain::{Duration, Job, JobId, Timestamp};

use super::pool::PoolId;
use super::{Region, bids};

/// How many waiting jobs a report names, and how many running ones.
const JOBS_REPORTED: usize = 128;
const PLANS_UNTIL_ADVICE_EXPIRES: f64 = 2.0;

impl Region {
    pub(super) fn report_if_due(&mut self) {
        if !self.policy.planner.enabled {
            return;
        }
        if self.now >= self.next_report {
            // On the clock's round numbers, so that all regions' reports reach the planner together.
            let every = self.policy.timing.plan_every.millis();
            self.next_report = Timestamp::from_millis((self.now.millis() / every + 1) * every);
            self.out.send(Address::Global, Message::Report(self.report().into()));
        }
        self.out.wake_by(self.next_report);
    }

    fn report(&self) -> Report {
        let running: Vec<_> =
            self.running.keys().map(|id| self.job(id)).map(|job| (job, self.expected_work(job))).collect();
        let waiting = self.queue.head_in_order().into_iter();
        let waiting = waiting.filter(|want| want.rent.is_none() && self.queue.is_exhausted(want));
        let waiting = waiting.map(|want| &want.rank.job).filter(|id| self.holds(id)).map(|id| self.job(id));
        let waiting = waiting.filter(|job| self.is_plannable(job)).take(JOBS_REPORTED);
        let mut movable: Vec<_> = running.iter().filter(|(job, _)| self.is_plannable(job)).collect();
        movable.sort_by_key(|(job, work)| std::cmp::Reverse(*work * job.shape().total_gpus().as_f64()));
        Report {
            made_at: self.now,
            clusters: (0..self.pools.len()).map(|pool| self.report_cluster(pool)).collect(),
            arrivals: self.demand.coming_load(self.now).to_vec(),
            running: self.running_load(&running),
            jobs: waiting
                .chain(movable.iter().take(JOBS_REPORTED).map(|(job, _)| *job))
                .map(|job| self.figures(job))
                .collect(),
        }
    }

    fn is_plannable(&self, job: &Job) -> bool {
        let progress = &job.progress;
        let has_stayed = self.now >= progress.settled_at + self.policy.planner.min_stay;
        let is_settled = match progress.live() {
            Some(attempt) => attempt.stop.is_none() && job.can_resume() && has_stayed,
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
        (bids::remaining_limit(job) - self.unsaved_work(job)).at_least_zero() * self.demand.limit_use()
    }

    fn figures(&self, job: &Job) -> JobFigures {
        let is_running = job.progress.live().is_some();
        // A running job with no deadline has already been given the start that it waited for.
        let last_start =
            bids::last_start(job, &self.policy).filter(|_| job.terms.deadline.is_some() || !is_running);
        JobFigures {
            id: job.id.clone(),
            version: JobVersion::from(&job.progress),
            needs: job.needs(&self.policy),
            remaining: self.expected_work(job),
            slack: last_start.map(|last| (last + self.unsaved_work(job) - self.now).at_least_zero()),
            running_in: job.progress.live().map(|attempt| attempt.cluster.clone()),
            checkpoint_bytes: job.progress.checkpoint.map_or(0, |checkpoint| checkpoint.files.bytes),
            input_bytes: job.spec.inputs.map_or(0, |files| files.bytes),
            inputs_in: job.progress.inputs_in.clone(),
        }
    }

    fn report_cluster(&self, index: PoolId) -> ClusterReport {
        let pool = &self.pools[index];
        let open = || {
            pool.floor.ready_nodes().filter(|(name, _)| pool.floor.is_open(name, self.now, Duration::ZERO))
        };
        let mut nodes_by_free_gpus = vec![0; usize::from(pool.spec.gpus_per_node) + 1];
        let count = |free: usize| nodes_by_free_gpus[free] += 1;
        match pool.is_rented() {
            true => self.rentable_room(index).for_each(count),
            false => open().map(|(_, node)| node.soon.whole_gpus()).for_each(count),
        }
        ClusterReport {
            name: pool.spec.name.clone(),
            gpus_ready: open().map(|(_, node)| node.gpus() as u32).sum(),
            nodes_by_free_gpus,
            usd_per_gpu_hour: pool.market().usd_per_gpu_hour,
        }
    }

    fn running_load(&self, running: &[(&Job, Duration)]) -> Vec<f32> {
        let mut load = vec![0.0; HORIZON];
        for (job, work) in running {
            let pool = job.progress.live().and_then(|attempt| self.pool_named(&attempt.cluster));
            if pool.is_some_and(|pool| !self.pools[pool].is_rented()) {
                let (gpus, hours) = (job.shape().total_gpus().as_f64(), work.per(self.demand.clock.hour));
                for (load, hour) in load.iter_mut().zip(0..hours.ceil() as u32) {
                    *load += (gpus * (hours - f64::from(hour)).min(1.0)) as f32;
                }
            }
        }
        load
    }

    /// Advice is only ever about the job as it was reported, so stale or doubled advice does nothing.
    pub(super) fn consider(&mut self, Advice { job: id, version, reported_at, cluster, why }: Advice) {
        let is_fresh = self.now - reported_at <= self.policy.timing.plan_every * PLANS_UNTIL_ADVICE_EXPIRES;
        if !is_fresh || !self.is_as_reported(&id, version) {
            return;
        }
        let Some((region, spec)) = self.topology.cluster(&cluster) else { return };
        let needs = self.job(&id).needs(&self.policy);
        if needs
            .check_region(&self.topology, &id.home, region)
            .and_then(|()| needs.check_cluster(spec))
            .is_err()
        {
            return;
        }
        match self.pool_named(&cluster) {
            None => self.begin_handoff(&id, region.name.clone(), Some(cluster), why),
            Some(pool) if version.running => self.begin_local_move(&id, pool, why),
            Some(pool) if self.pools[pool].is_rented() => {
                self.note(&id, Note::MoveBegun { to: cluster.to_string(), why });
                self.set_rental(&id, Some(pool));
            }
            Some(_) => {}
        }
    }

    fn is_as_reported(&self, id: &JobId, version: JobVersion) -> bool {
        self.policy.planner.enabled
            && self.holds(id)
            && JobVersion::from(&self.job(id).progress) == version
            && self.is_plannable(self.job(id))
            && (version.running || self.is_roomless(id))
    }
}
