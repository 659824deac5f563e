//! The holder's half of a move: to another cluster here, or by handoff to another region.
//!
//! Until the hand-over is stored a move lives only in memory, and whatever goes wrong, a restart
//! included, leaves the job where it was.

use sunward_domain::reason::{Note, Stop, WhyMove};
use sunward_domain::{ClusterName, Duration, Job, JobId, JobState, RegionName, Timestamp, Urgency, topology};
use sunward_protocol::agent::{PeerEntry, PeerKey, Preparation, Prepare, Reply};

use super::Region;
use super::pool::PoolId;

/// The wait after a move that came to nothing, as a share of the handoff timeout.
const PAUSE_AFTER_SETBACK: f64 = 0.5;

/// For a save that is still being uploaded. The target holds room all that while.
const LONGEST_PATIENCE: Duration = Duration::hours(1);

pub(super) struct Move {
    pub to: RegionName,
    route: Route,
    expires_at: Timestamp,
    /// What the target last said of its copy.
    pub bytes_copied: u64,
}

enum Route {
    Local(PoolId),
    Handoff(Box<Prepare>),
}

impl Move {
    pub fn local_pool(&self) -> Option<PoolId> {
        match self.route {
            Route::Local(pool) => Some(pool),
            Route::Handoff(_) => None,
        }
    }
}

impl Region {
    /// Moves a running job to another of this region's clusters.
    pub(super) fn begin_local_move(&mut self, id: &JobId, pool: PoolId, why: WhyMove) {
        self.note(id, Note::MoveBegun { to: self.pools[pool].spec.name.to_string(), why });
        self.hold_local_move(id, pool);
    }

    /// Lets a running job look for, and keep, a claim in `pool`.
    pub(super) fn hold_local_move(&mut self, id: &JobId, pool: PoolId) {
        let expires_at = self.now + self.policy.timing.handoff_timeout + self.job(id).terms.grace;
        self.moves.insert(
            id.clone(),
            Move { to: self.name.clone(), route: Route::Local(pool), expires_at, bytes_copied: 0 },
        );
        self.mark(id);
    }

    pub(super) fn begin_handoff(
        &mut self,
        id: &JobId,
        to: RegionName,
        cluster: Option<ClusterName>,
        why: WhyMove,
    ) {
        let ticket = self.new_ticket();
        let job = self.job(id);
        let has_inputs = to == id.home || job.progress.inputs_in.contains(&to);
        let request = self.queue_terms(job, self.now).request;
        // Jobs that are to make way need not stop until the files have crossed, if there is time for that.
        let can_queue = matches!(why, WhyMove::Deadline { .. }) && request.urgency < Some(Urgency::Critical);
        let prepare = Prepare {
            job: id.clone(),
            ticket,
            request: request.into(),
            is_running: job.progress.live().is_some(),
            hold_room: (cluster.is_some() && !can_queue) || job.progress.live().is_some(),
            inputs: job.spec.inputs().filter(|_| !has_inputs),
            checkpoint: None,
            timeout: self.timeout(job, &to, cluster.is_some()),
            cluster,
        };
        let place =
            prepare.cluster.as_ref().map_or_else(|| to.to_string(), |cluster| format!("{cluster} in {to}"));
        self.note(id, Note::MoveBegun { to: place, why });
        let expires_at = self.now + prepare.timeout;
        self.moves.insert(
            id.clone(),
            Move { to, route: Route::Handoff(prepare.into()), expires_at, bytes_copied: 0 },
        );
        self.mark(id);
    }

    /// Time enough for the target to boot nodes and clear them, the job to save, and the files to cross.
    /// The planner sends a job only where its datasets are already.
    fn timeout(&self, job: &Job, to: &RegionName, is_planned: bool) -> Duration {
        let boots = self
            .topology
            .region(to)
            .into_iter()
            .flat_map(|region| &region.clusters)
            .map(|cluster| cluster.boot());
        let inputs =
            self.topology.transfer(&job.id.home, to, job.spec.inputs().map_or(0, |files| files.bytes));
        let waits = boots.max().unwrap_or_default() + self.policy.jobs.grace + job.terms.grace;
        let datasets =
            job.spec.datasets.iter().filter_map(|name| self.topology.dataset(name)).filter(|_| !is_planned);
        let copying = datasets
            .map(|dataset| dataset.source_for(to, &self.topology).1.time)
            .fold(inputs.time, Duration::max);
        self.policy.timing.handoff_timeout + waits + copying * 2.0
    }

    pub(super) fn advance_move(&mut self, id: &JobId) {
        let progress = &self.job(id).progress;
        if progress.cancelled || progress.ending.is_some() {
            return self.drop_move(id);
        }
        match self.moves.get(id).map(|moving| (moving.expires_at, moving.local_pool())) {
            None => self.leave_if_unrunnable(id),
            Some((expires_at, _)) if self.is_time(id, expires_at) => {
                self.abandon_move(id, "it was not ready in time".into())
            }
            Some((_, Some(pool))) => self.advance_local_move(id, pool),
            Some((_, None)) => self.advance_handoff(id),
        }
    }

    /// A job that can only run elsewhere goes there by itself, with or without a planner.
    fn leave_if_unrunnable(&mut self, id: &JobId) {
        let job = self.job(id);
        if job.progress.state() != JobState::Pending
            || self.queue.get(id).is_some_and(|want| !want.lane.pools.is_empty())
            || self.gate(job).is_some()
        {
            return;
        }
        let needs = job.needs(&self.policy);
        let can_run =
            |region: &&topology::Region| needs.obstacles(&self.topology, &id.home, region).is_empty();
        let can_run_here = can_run(&self.spec());
        if can_run_here && self.has_datasets(&needs.datasets) {
            return;
        }
        // A job is smaller than its data, so it tries each replica before any is made.
        let has_replicas = |region: &&topology::Region| {
            let mut datasets = needs.datasets.iter().filter_map(|name| self.topology.dataset(name));
            datasets.all(|dataset| dataset.replicas.contains_key(&region.name))
        };
        let able = || self.topology.regions.iter().filter(can_run);
        let must_fetch = !able().any(|region| has_replicas(&region));
        let others: Vec<_> = able()
            .filter(|region| must_fetch || has_replicas(region))
            .map(|region| region.name.clone())
            .collect();
        let (tries, next_try) = self.setbacks.get(id).copied().unwrap_or_default();
        if can_run_here && (must_fetch || tries >= others.len()) {
            self.fetch(&needs.datasets).into_iter().for_each(|next_try| self.alarms.set(id, next_try));
        } else if !others.is_empty() && self.is_time(id, next_try) {
            self.begin_handoff(id, others[tries % others.len()].clone(), None, WhyMove::CannotRunHere);
        }
    }

    fn advance_local_move(&mut self, id: &JobId, pool: PoolId) {
        if self.has_vacant_claim(id) {
            return self.stop(id, Stop::Moving { to: self.pools[pool].spec.name.to_string() });
        }
        // It is out of room only once it has had its chance to rent.
        self.advance_placing(id);
        if self.is_roomless(id) {
            self.abandon_move(id, "the room had gone".into());
        }
    }

    fn advance_handoff(&mut self, id: &JobId) {
        if let Some(why) = self.bar_to_handoff(id, &self.moves[id].to) {
            return self.abandon_move(id, why);
        }
        let Some(Move { to, route: Route::Handoff(prepare), expires_at, .. }) = self.moves.get_mut(id) else {
            return;
        };
        let (to, progress) = (to.clone(), &self.jobs[id].job.progress);
        let is_stopped = progress.live().is_none();
        let checkpoint = progress.checkpoint.map(|checkpoint| checkpoint.files);
        if is_stopped && prepare.checkpoint != checkpoint {
            let crossing = self.topology.transfer(&self.name, &to, checkpoint.map_or(0, |files| files.bytes));
            prepare.checkpoint = checkpoint;
            prepare.timeout =
                (*expires_at - self.now).max(self.policy.timing.handoff_timeout) + crossing.time * 2.0;
            *expires_at = self.now + prepare.timeout;
        }
        // Its node may need longer to upload than any grace allows for, and giving up would not undo the stop.
        if progress.live().is_some_and(|attempt| attempt.stop.is_some()) && prepare.timeout < LONGEST_PATIENCE
        {
            if self.now + prepare.timeout * 0.5 >= *expires_at {
                prepare.timeout = prepare.timeout * 1.5;
                *expires_at = self.now + prepare.timeout;
            }
            self.alarms.set(id, *expires_at - prepare.timeout * 0.5);
        }
        let timeout = prepare.timeout;
        let link = self.peers.get_mut(&to).expect("moves go to peers");
        link.set(PeerEntry::Prepare(prepare.clone()));
        let state = match link.mirrored(&PeerKey::Reply(id.clone())) {
            Some(PeerEntry::Reply { reply: Reply::Preparation { ticket, state }, .. })
                if *ticket == prepare.ticket =>
            {
                state.clone()
            }
            _ => return,
        };
        match state {
            Preparation::Refused { message } => self.abandon_move(id, message.chars().take(300).collect()),
            Preparation::Ready { .. } if !is_stopped => self.stop(id, Stop::Moving { to: to.to_string() }),
            Preparation::Ready { checkpoint: verified } if verified == checkpoint => self.hand_over(id, to),
            Preparation::Ready { .. } => {}
            Preparation::Copying { bytes } => self.wait_for_copy(id, bytes, timeout),
        }
    }

    /// A copy that gets on is waited for, unless the job's deadline can wait no longer.
    fn wait_for_copy(&mut self, id: &JobId, bytes: u64, timeout: Duration) {
        let can_wait = self.queue_terms(self.job(id), self.now).request.urgency < Some(Urgency::Critical);
        let moving = self.moves.get_mut(id).expect("it is moving");
        if std::mem::replace(&mut moving.bytes_copied, bytes) != bytes && can_wait {
            moving.expires_at = self.now + timeout;
        }
    }

    fn hand_over(&mut self, id: &JobId, to: RegionName) {
        self.moves.remove(id);
        self.setbacks.remove(id);
        let has_inputs = self.job(id).spec.inputs().is_some();
        let (from, sync_number) = (self.name.clone(), self.roll(&id.home).number);
        let progress = self.change(id);
        progress.leave_checkpoint_in(&from);
        progress.sync_number = sync_number;
        if progress.previous_checkpoint.is_some() {
            progress.previous_in.get_or_insert(from);
        }
        if has_inputs && to != id.home && !progress.inputs_in.contains(&to) {
            progress.inputs_in.push(to.clone());
        }
        progress.epoch += 1;
        progress.holder = to;
        self.jobs.get_mut(id).expect("it was held").is_offered = true;
    }

    /// An offer has no timeout: only the target's stored answer says who holds the job.
    pub(super) fn read_answer(&mut self, id: &JobId) {
        let Some(record) = self.jobs.get_mut(id).filter(|record| record.is_offered) else { return };
        let (to, offered) = (record.job.progress.holder.clone(), record.job.progress.epoch);
        let accepted = match self.peers.get(&to).and_then(|link| link.mirrored(&PeerKey::Reply(id.clone()))) {
            Some(PeerEntry::Reply { reply: Reply::Answer { epoch, accepted }, .. }) if *epoch == offered => {
                *accepted
            }
            _ => return,
        };
        record.is_offered = false;
        self.changed.insert(id.clone());
        if !accepted {
            (record.job.progress.holder, record.job.progress.epoch) = (self.name.clone(), offered + 1);
            self.record_setback(id, to, "it declined the offer".into());
        } else if id.home != self.name {
            self.forget(id);
        }
    }

    fn abandon_move(&mut self, id: &JobId, message: String) {
        let to = self.moves[id].to.clone();
        self.drop_move(id);
        self.record_setback(id, to, message);
    }

    fn record_setback(&mut self, id: &JobId, to: RegionName, message: String) {
        let tries = self.setbacks.get(id).map_or(0, |(tries, _)| *tries) + 1;
        self.setbacks
            .insert(id.clone(), (tries, self.now + self.policy.timing.handoff_timeout * PAUSE_AFTER_SETBACK));
        self.note(id, Note::MoveAbandoned { to, message });
        self.mark(id);
    }

    pub(super) fn drop_move(&mut self, id: &JobId) {
        if let Some(link) = self.moves.remove(id).and_then(|moving| self.peers.get_mut(&moving.to)) {
            link.remove(PeerKey::Handoff(id.clone()));
        }
    }
}
