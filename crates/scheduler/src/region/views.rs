//! The region's state as users see it.

use sunward_domain::reason::WhyPending;
use sunward_domain::{Gpus, Job, JobId, JobState, TeamName};
use sunward_protocol::agent::{ClusterFact, FactKey, NodeState};
use sunward_protocol::api::{
    AttemptStatus, Caller, ClusterStatus, Departure, Explanation, FaultStatus, JobStatus, JobSummary, Reason,
    RegionStatus, TeamStatus,
};

use super::pool::Pool;
use super::{Region, arrays, restarts};

const PLACES_SHOWN: usize = 100;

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
            is_array: job.is_array(),
            nodes: job.shape().nodes,
            gpus: job.shape().gpus,
            state: self.state_of(job),
            terminal: progress.ending.is_some(),
            reason: self.reason(job),
            region: progress.holder.clone(),
            exit_code: progress.ending.as_ref().and_then(|ending| ending.exit_code),
            submitted_at: job.terms.submitted_at,
            as_of: if self.holds(id) { self.now } else { progress.changed_at },
        }
    }

    /// An array runs from when its first task has started.
    pub(super) fn state_of(&self, job: &Job) -> JobState {
        let has_begun =
            || job.is_array() && self.tasks_of(&job.id).any(|task| task.progress.attempts_made() > 0);
        if job.progress.ending.is_none() && has_begun() { JobState::Running } else { job.progress.state() }
    }

    pub(super) fn status(&self, id: &JobId) -> JobStatus {
        let job = self.job(id);
        let attempts = job.progress.attempts.iter().map(|attempt| AttemptStatus {
            number: attempt.number,
            region: attempt.region.clone(),
            cluster: attempt.cluster.clone(),
            nodes: attempt.nodes,
            started_at: attempt.placed_at,
            resumed_with: attempt.resumed_from.map(|checkpoint| checkpoint.kept),
            ended_at: attempt.ended_at,
            outcome: attempt.outcome,
            exit_code: attempt.exit_code,
            lost: attempt.lost,
        });
        let keeps_files = self.keeps_files(job);
        JobStatus {
            summary: self.summary(id),
            command: job.spec.command.0.clone(),
            image: job.spec.image.clone(),
            can_resume: job.can_resume(),
            time: job.terms.time,
            kept: job.progress.kept(),
            deadline: job.terms.deadline,
            priority: job.terms.priority,
            tasks: job.is_array().then(|| self.count_tasks(id)),
            attempts: attempts.collect(),
            checkpoint: job.progress.checkpoint.map(|checkpoint| checkpoint.files).filter(|_| keeps_files),
            checkpoint_at: job.progress.checkpoint.map(|checkpoint| checkpoint.committed_at),
            outputs: job.progress.outputs.as_deref().copied().filter(|_| keeps_files),
            files_expired: !keeps_files,
        }
    }

    pub(super) fn explain(&self, id: &JobId) -> Explanation {
        let job = self.job(id);
        Explanation {
            summary: self.summary(id),
            waits: self
                .why_pending(job)
                .iter()
                .filter(|_| !job.is_array() || self.gate(job).is_some())
                .map(|why| Reason::new(self.now, why))
                .collect(),
            history: job.progress.notes.iter().map(|(at, note)| Reason::new(*at, note)).collect(),
            regions: Vec::new(),
        }
    }

    fn reason(&self, job: &Job) -> String {
        let progress = &job.progress;
        match (&progress.ending, progress.live()) {
            (Some(ending), _) => ending.reason.clone(),
            _ if progress.cancelled => "being cancelled".into(),
            _ if job.is_array() && self.gate(job).is_none() => arrays::describe(&self.count_tasks(&job.id)),
            (None, Some(attempt)) => match (&attempt.stop, self.moves.get(&job.id)) {
                (Some(why), _) => format!("stopping: {why}"),
                (None, Some(moving)) => {
                    format!("running in {}, while {} gets ready for it", attempt.cluster, moving.to)
                }
                (None, None) => {
                    let doing = if attempt.running_since.is_some() { "running" } else { "starting" };
                    let crash_loop =
                        restarts::crashes(progress, self.now).filter(|crashes| crashes.count > 1);
                    let crash_loop = crash_loop.map(|crashes| format!(", {crashes}")).unwrap_or_default();
                    format!("{doing} in {}{crash_loop}", attempt.cluster)
                }
            },
            (None, None) => self
                .why_pending(job)
                .first()
                .map_or_else(|| format!("waiting in {}", progress.holder), WhyPending::to_string),
        }
    }

    pub(super) fn overview(&self, caller: &Caller) -> RegionStatus {
        let (calendar_time, timezone) = (self.demand.clock.calendar(self.now), self.spec().timezone);
        let leaving = self.moves.iter().filter(|(_, moving)| moving.to != self.name);
        let departures = leaving.take(PLACES_SHOWN).map(|(id, moving)| Departure {
            job: caller.may_see(&self.job(id).owner).then(|| id.clone()),
            to: moving.to.clone(),
            gpus: self.job(id).shape().total_gpus(),
            bytes_copied: moving.bytes_copied,
        });
        let used_by = |team: &TeamName| {
            self.books
                .in_use()
                .filter(|(payer, _)| payer.account.team == *team)
                .map(|(_, amount)| Gpus::from_milli(amount[0] as u64))
                .sum()
        };
        let standings = self.standings();
        let teams = standings.shares().map(|(team, gpus_share)| TeamStatus {
            team: team.clone(),
            gpus_used: used_by(team),
            gpus_share,
        });
        RegionStatus {
            name: self.name.clone(),
            local_time: calendar_time.utc().with_timezone(&timezone).format("%a %H:%M").to_string(),
            timezone,
            as_of: self.now,
            calendar_time,
            pending: self.queue.wants.len(),
            running: self.running.len(),
            departures: departures.collect(),
            clusters: self.pools.iter().map(cluster_status).collect(),
            forecast: self.demand.coming_load(self.now).to_vec(),
            teams: teams.collect(),
            drained: self.drains.keys().take(PLACES_SHOWN).cloned().collect(),
            lost: self.roll(&self.name).lost.iter().cloned().collect(),
            is_recovering: self.is_recovering(),
            awaits: self.awaited(),
        }
    }
}

pub(super) fn cluster_status(pool: &Pool) -> ClusterStatus {
    let gpus_ready: Gpus = pool.table.ready_nodes().map(|(_, node)| Gpus::whole(node.gpus() as u64)).sum();
    let free: Gpus = pool.table.ready_nodes().map(|(_, node)| node.now.free_gpus()).sum();
    let busy = pool.table.ready_nodes().filter_map(|(node, _)| {
        match pool.link.mirrored(&FactKey::Busy(node.clone()))? {
            ClusterFact::Busy { gpus, .. } => Some(gpus.milli()),
            _ => None,
        }
    });
    let faults = pool.table.ready_nodes().flat_map(|(node, _)| {
        let faults = if let Some(NodeState::Ready(hardware)) = pool.node_state(node) {
            &hardware.faults[..]
        } else {
            &[]
        };
        faults.iter().map(|fault| FaultStatus { node: node.clone(), gpu: fault.gpu, why: fault.why.clone() })
    });
    ClusterStatus {
        gpus_busy: busy.reduce(|sum, milli| sum + milli).map(Gpus::from_milli),
        faults: faults.take(PLACES_SHOWN).collect(),
        name: pool.spec.name.clone(),
        purchase: pool.spec.purchase,
        gpu_model: pool.spec.gpu_model.clone(),
        nodes_ready: pool.table.ready_nodes().count(),
        nodes_max: pool.spec.nodes,
        nodes_offered: pool.is_rented().then(|| pool.offer().nodes),
        gpus_ready,
        gpus_used: Gpus::from_milli(gpus_ready.milli() - free.milli()),
        usd_per_gpu_hour: pool.usd_per_gpu_hour(),
        leases: pool.leases.keys().take(PLACES_SHOWN).cloned().collect(),
    }
}
