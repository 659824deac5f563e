//! The region's state as users see it.

use sunward_domain::api::{
    AttemptStatus, ClusterStatus, Explanation, JobStatus, JobSummary, Reason, RegionStatus,
};
use sunward_domain::reason::WhyPending;
use sunward_domain::{Gpus, Job, JobId, JobState, Needs, Usd};

use super::Region;
use super::pool::{Pool, PoolId};

const LEASES_SHOWN: usize = 100;

impl Region {
    pub(super) fn summary(&self, id: &JobId) -> JobSummary {
        let job = self.job(id);
        let progress = &job.progress;
        JobSummary {
            id: id.clone(),
            name: job.spec.name.clone(),
            team: job.owner.team.clone(),
            user: job.owner.user.clone(),
            class: job.spec.class,
            nodes: job.shape().nodes,
            gpus: job.shape().gpus,
            state: progress.state(),
            terminal: progress.ending.is_some(),
            reason: self.reason(job),
            region: progress.holder.clone(),
            exit_code: progress.ending.as_ref().and_then(|ending| ending.exit_code),
            submitted_at: job.terms.submitted_at,
            as_of: if self.holds(id) { self.now } else { progress.changed_at },
        }
    }

    pub(super) fn status(&self, id: &JobId) -> JobStatus {
        let job = self.job(id);
        let attempts = job.progress.attempts.iter().map(|attempt| AttemptStatus {
            number: attempt.number,
            region: attempt.region.clone(),
            cluster: attempt.cluster.clone(),
            nodes: attempt.nodes,
            started_at: attempt.placed_at,
            ended_at: attempt.ended_at,
            outcome: attempt.outcome,
            exit_code: attempt.exit_code,
        });
        JobStatus {
            summary: self.summary(id),
            command: job.spec.command.0.clone(),
            can_resume: job.can_resume(),
            time: job.terms.time,
            kept: job.progress.kept(),
            deadline: job.terms.deadline,
            attempts: attempts.collect(),
            checkpoint: job.progress.checkpoint.map(|checkpoint| checkpoint.files),
            outputs: job.progress.outputs,
        }
    }

    pub(super) fn explain(&self, id: &JobId) -> Explanation {
        let job = self.job(id);
        Explanation {
            summary: self.summary(id),
            waits: self.why_pending(job).iter().map(|why| Reason::new(self.now, why)).collect(),
            history: job.progress.notes.iter().map(|(at, note)| Reason::new(*at, note)).collect(),
        }
    }

    fn reason(&self, job: &Job) -> String {
        let progress = &job.progress;
        match (&progress.ending, progress.live()) {
            (Some(ending), _) => ending.reason.clone(),
            _ if progress.cancelled => "being cancelled".into(),
            (None, Some(attempt)) => match (&attempt.stop, self.moves.get(&job.id)) {
                (Some(why), _) => format!("stopping: {why}"),
                (None, Some(moving)) => {
                    format!("running in {}, while {} gets ready for it", attempt.cluster, moving.to)
                }
                (None, None) if attempt.running_since.is_none() => format!("starting in {}", attempt.cluster),
                (None, None) => format!("running in {}", attempt.cluster),
            },
            (None, None) => self
                .why_pending(job)
                .first()
                .map_or_else(|| format!("waiting in {}", progress.holder), WhyPending::to_string),
        }
    }

    /// The most telling reason comes first.
    pub(super) fn why_pending(&self, job: &Job) -> Vec<WhyPending> {
        let id = &job.id;
        if self.jobs[id].is_offered {
            return vec![WhyPending::Moving { to: job.progress.holder.clone() }];
        }
        if !self.holds(id) || job.progress.state() != JobState::Pending {
            return Vec::new();
        }
        if let Some((pool, _)) = self.claim_of(id) {
            return vec![WhyPending::Clearing { cluster: self.pools[pool].spec.name.clone() }];
        }
        let needs = job.needs(&self.policy);
        let mut reasons: Vec<_> = match self.moves.get(id) {
            Some(moving) => vec![WhyPending::Moving { to: moving.to.clone() }],
            None if self.queue.get(id).is_none() => Vec::new(),
            None => self.pools_for(&needs).map(|pool| self.why_not_in(pool, job, &needs)).collect(),
        };
        reasons.sort_by_key(|why| match why {
            WhyPending::Renting { .. } => 0,
            WhyPending::NotRented { .. } => 2,
            _ => 1,
        });
        let obstacles =
            self.topology.regions.iter().flat_map(|region| needs.obstacles(&self.topology, &id.home, region));
        reasons.extend(obstacles.map(|(place, why)| WhyPending::Never { place, why }));
        reasons
    }

    fn why_not_in(&self, index: PoolId, job: &Job, needs: &Needs) -> WhyPending {
        let (pool, shape) = (&self.pools[index], needs.shape);
        let cluster = pool.spec.name.clone();
        let want = self.queue.get(&job.id).expect("only queued jobs are asked about");
        if want.rent == Some(index) {
            let booting = pool.leases.values().filter(|lease| lease.is_booting()).count();
            return WhyPending::Renting { cluster, booting, available: pool.leasable() };
        }
        if pool.is_rented() && !want.is_unsupplied {
            let from = self.rents_from(job, needs).into_iter().chain(self.urgency(job, needs).due_at).min();
            return WhyPending::NotRented {
                cluster,
                usd_per_gpu_hour: Usd(pool.market().usd_per_gpu_hour),
                from,
            };
        }
        let free: Gpus = pool.floor.ready_nodes().map(|(_, node)| node.soon.free_gpus()).sum();
        let nodes_with_room = pool.floor.ready_nodes().filter(|(_, node)| node.soon.fits(shape)).count();
        if free < shape.total_gpus() {
            WhyPending::Busy { cluster, asked: shape.total_gpus(), free }
        } else if nodes_with_room < shape.nodes.into() {
            WhyPending::Fragmented {
                cluster,
                per_node: shape.gpus,
                nodes_asked: shape.nodes,
                nodes_with_room,
            }
        } else {
            WhyPending::Queued { cluster, ahead: self.queue.ahead_of(&want.rank) }
        }
    }

    pub(super) fn overview(&self) -> RegionStatus {
        let local = self.demand.clock.calendar(self.now).utc().with_timezone(&self.spec().timezone);
        let (pending, running) = self.load();
        RegionStatus {
            name: self.name.clone(),
            local_time: local.naive_local().format("%a %H:%M").to_string(),
            pending,
            running,
            clusters: self.pools.iter().map(cluster_status).collect(),
            forecast: self.demand.coming_load(self.now).to_vec(),
        }
    }
}

fn cluster_status(pool: &Pool) -> ClusterStatus {
    let gpus_ready: Gpus = pool.floor.ready_nodes().map(|(_, node)| Gpus::whole(node.gpus() as u64)).sum();
    let free: Gpus = pool.floor.ready_nodes().map(|(_, node)| node.now.free_gpus()).sum();
    ClusterStatus {
        name: pool.spec.name.clone(),
        purchase: pool.spec.purchase,
        gpu_model: pool.spec.gpu_model.clone(),
        nodes_ready: pool.floor.ready_nodes().count(),
        nodes_max: pool.spec.nodes,
        gpus_ready,
        gpus_used: Gpus::from_milli(gpus_ready.milli() - free.milli()),
        usd_per_gpu_hour: pool.market().usd_per_gpu_hour,
        leases: pool.leases.keys().take(LEASES_SHOWN).cloned().collect(),
    }
}
