//! An attempt from its start to its outcome, and what that outcome means for the job.

use std::collections::BTreeSet;

use sunward_domain::reason::{Note, Stop};
use sunward_domain::{
    Attempt, AttemptId, Duration, Ending, Job, JobId, JobState, NodeName, Outcome, Placement, Purchase,
    Timestamp,
};
use sunward_protocol::agent::{
    AttemptOrder, Autosave, ClusterOrder, Exit, NodeState, OrderKey, Permits, PreemptionInfo, RankStatus,
    RunOrder, StopOrder,
};

use super::Region;
use super::books::Payer;
use super::pool::{Pool, PoolId};
use super::restarts::{self, AfterFailure};
use crate::allocation::{Allocation, AllocationId, AllocationState, RankAllocation};

/// A job that needs exactly its limit must not lose a race with it.
const LIMIT_SLACK: Duration = Duration::seconds(1);
/// For clocks that run at different rates, and the time that a kill takes.
pub(super) const PERMIT_MARGIN: f64 = 1.1;
/// Ends a job that takes its node down with it every time.
const MAX_ATTEMPTS: u32 = 1000;
/// In settle times: how long a signal waits for a save to settle. It never waits for over half the grace period.
const SETTLE_TIMES_BEFORE_SIGNAL: f64 = 3.0;
/// The same where the node is about to be reclaimed, which may leave a job only 30 seconds to save.
const WAIT_BEFORE_RECLAIM: Duration = Duration::seconds(1);
/// How long a node has to say where it keeps files that could not be committed.
const WAIT_FOR_KEPT_FOLDER: Duration = Duration::seconds(10);
/// Rendezvous ports, below the range that Linux hands out by itself.
const MASTER_PORTS: std::ops::Range<u16> = 22_000..32_000;

impl Region {
    pub(super) fn begin_attempt(&mut self, id: &JobId) {
        let Some((pool, claim)) = self.claim_of(id) else { return };
        let (job, slots) = (self.job(id), claim.slots.clone());
        let number = job.progress.attempts_made() + 1;
        // Its slack stays as it is while it runs. If one more restart would make it due, it counts as due now.
        let one_restart = self.policy.jobs.save + self.policy.jobs.restore;
        let priority = self.queue_terms(job, self.now + one_restart).request.priority;
        let safe_from = self.teams_owed(&job.owner.team);
        let first_node = slots[0].node.clone();
        let Some(NodeState::Ready(hardware)) = self.pools[pool].node_state(&first_node) else {
            self.mark(id);
            return self.drop_claim(id);
        };
        let (master_addr, master_port) =
            (hardware.address.clone(), self.master_port(pool, &first_node, id, number));
        let cluster = self.pools[pool].spec.name.clone();
        let placement = Placement { slots, priority, safe_from, master_addr, master_port };
        let attempt = Attempt {
            resumed_from: job.progress.checkpoint,
            ..Attempt::new(number, self.name.clone(), cluster.clone(), placement, self.now)
        };
        let (waited, resumes) = (self.now - job.progress.waiting_since(), attempt.resumed_from.is_some());
        self.note(id, Note::Placed { attempt: number, cluster, first_node, waited, resumes });
        let progress = self.change(id);
        (progress.settled_at, progress.outputs) = (attempt.placed_at, None);
        progress.add_attempt(attempt);
        if number == 1 {
            self.count_first_start(id);
        }
        self.moves.remove(id);
        self.setbacks.remove(id);
        self.drop_claim(id);
        self.advance_attempt(id);
    }

    /// Spread by job and region, since emulated nodes of several regions share one host.
    fn master_port(&self, pool: PoolId, node: &NodeName, id: &JobId, attempt: u32) -> u16 {
        let neighbours = self.pools[pool].table.node(node).into_iter().flat_map(|node| &node.ranks);
        let port_of = |rank_allocation: &RankAllocation| match &rank_allocation.id {
            AllocationId::Attempt(job) => {
                Some(self.job(job).progress.live()?.placement.as_ref()?.master_port)
            }
            AllocationId::Claim(_) => None,
        };
        let taken: BTreeSet<_> = neighbours.filter_map(port_of).collect();
        let seed =
            id.home.as_str().bytes().fold(
                id.serial * 7 + u64::from(attempt) + 13 * u64::from(id.task.unwrap_or(0)),
                |seed, byte| seed.wrapping_mul(31).wrapping_add(byte.into()),
            );
        let mut ports =
            MASTER_PORTS.cycle().skip(seed as usize % MASTER_PORTS.len()).take(MASTER_PORTS.len());
        ports.find(|port| !taken.contains(port)).unwrap_or(MASTER_PORTS.start)
    }

    /// What a replaced attempt says or saves counts for nothing.
    pub(super) fn is_live(&self, attempt: &AttemptId) -> bool {
        self.holds(&attempt.job) && self.job(&attempt.job).live_attempt_id().as_ref() == Some(attempt)
    }

    pub(super) fn hear_rank(&mut self, status: RankStatus) {
        let id = status.attempt.job.clone();
        let is_live = self.is_live(&status.attempt);
        if let Some(ranks) =
            self.running.get_mut(&id).filter(|ranks| is_live && !ranks.lost.contains(&status.rank))
        {
            ranks.hear(status, self.now);
            self.mark(&id);
        }
    }

    pub(super) fn lose_rank(&mut self, id: &JobId, rank: usize, why: Stop) {
        let Some(ranks) = self.running.get_mut(id) else { return };
        if !ranks.statuses.get(&(rank as u16)).is_some_and(|status| status.collected) {
            ranks.lose(rank as u16, self.now);
            self.stop(id, why);
            self.mark(id);
        }
    }

    /// Records why the live attempt must stop. The first reason stands, except that losing a node
    /// explains a failure or spoils a save that was under way.
    pub(super) fn stop(&mut self, id: &JobId, why: Stop) {
        let Some(attempt) = self.job(id).progress.live() else { return };
        let is_loss = matches!(why, Stop::Reclaimed { .. } | Stop::NodeLost { .. } | Stop::GpuFault { .. });
        let gives_way =
            |earlier: &Stop| is_loss && (earlier.wants_save() || earlier.outcome() == Outcome::Failed);
        if attempt.stop.as_ref().is_none_or(gives_way) {
            self.note(id, Note::Stopping { attempt: attempt.number, why: why.clone() });
            self.change(id).live_mut().expect("found above").stop = Some(why);
            self.mark(id);
        }
    }

    pub(super) fn advance_attempt(&mut self, id: &JobId) {
        let Some(attempt) = self.job(id).progress.live() else { return };
        let (nodes, has_started) = (attempt.nodes, attempt.running_since.is_some());
        let Some(pool) = self.pool_named(&attempt.cluster) else {
            // Its cluster has been taken out of the topology.
            return self.end_attempt(id, Outcome::Lost, None);
        };
        if self.running.entry(id.clone()).or_default().all(nodes, |status| status.started) && !has_started {
            let now = self.now;
            self.change(id).live_mut().expect("found above").running_since = Some(now);
        }
        if let Some(why) = self
            .reason_to_stop(id)
            .or_else(|| self.reason_to_leave(id, pool))
            .or_else(|| self.reason_to_grow(id, pool))
        {
            self.stop(id, why);
        }
        self.advance_rounds(id);
        self.seal_snapshot(id);
        let is_over = self.running[id].are_over(nodes) && self.permits_have_lapsed(id);
        if is_over && self.seal_leftovers(id) && self.are_uncommitted_files_kept(id) {
            self.conclude(id);
        } else {
            self.order_attempt(pool, id);
        }
    }

    fn settle_time(&self, job: &Job) -> Duration {
        job.spec.settle.unwrap_or(self.policy.jobs.settle)
    }

    fn advance_rounds(&mut self, id: &JobId) {
        let job = &self.jobs[id].job;
        let Some(attempt) = job.progress.live().filter(|_| job.is_watched()) else { return };
        let longest = (self.settle_time(job) * SETTLE_TIMES_BEFORE_SIGNAL).min(job.terms.grace * 0.5);
        let patience = attempt.stop.as_ref().map(|why| match why {
            _ if !why.is_ours() || job.saves_on_signal() => Duration::ZERO,
            Stop::Notice { .. } => longest.min(WAIT_BEFORE_RECLAIM),
            _ => longest,
        });
        let ranks = self.running.get_mut(id).expect("it is running");
        ranks.advance_rounds(attempt, self.now, patience);
        if let Some(until) = ranks.rounds().holds_signal_until() {
            self.alarms.set(id, until);
        }
    }

    /// A node deletes an attempt's folder once its order is withdrawn, unless it has been told to keep it.
    fn are_uncommitted_files_kept(&mut self, id: &JobId) -> bool {
        let ranks = &self.running[id];
        let Some((_, since)) = ranks.uncommitted else { return true };
        ranks.statuses.values().all(|status| status.kept.is_some())
            || self.is_time(id, since + WAIT_FOR_KEPT_FOLDER)
    }

    /// A rank that is lost may be running still. An exclusive job's attempt lasts until it cannot be.
    fn permits_have_lapsed(&mut self, id: &JobId) -> bool {
        let wait = self.running[id].last_lost_at().zip(self.job(id).terms.permit);
        wait.is_none_or(|(lost_at, permit)| self.is_time(id, lost_at + permit * PERMIT_MARGIN))
    }

    fn reason_to_stop(&mut self, id: &JobId) -> Option<Stop> {
        let job = self.job(id);
        let attempt = job.progress.live()?;
        let node = |rank: u16| Some(attempt.placement.as_ref()?.slots.get(usize::from(rank))?.node.clone());
        let trouble = self.running[id].exits().filter_map(|(rank, exit)| match exit {
            Exit::Vanished => Some(Stop::NodeLost { node: node(rank)? }),
            // Someone else signalled its supervisor, as a host does when it shuts down.
            Exit::Stopped { .. } if attempt.stop.is_none() => Some(Stop::NodeLost { node: node(rank)? }),
            Exit::FilledDisk { bytes } => Some(Stop::FilledDisk { node: node(rank)?, bytes: *bytes }),
            Exit::Finished { code, by_signal } if *code != 0 => {
                Some(Stop::RankFailed { rank, code: *code, by_signal: *by_signal })
            }
            Exit::Unprepared { message, damaged_checkpoint } => Some(Stop::Unprepared {
                rank,
                message: message.clone(),
                damaged_checkpoint: *damaged_checkpoint,
            }),
            _ => None,
        });
        if let Some(why) = trouble.min_by_key(|why| why.outcome() == Outcome::Failed) {
            return Some(why);
        }
        if job.progress.cancelled {
            return Some(Stop::Cancelled);
        }
        let (limit, allowance) = (job.terms.time, self.restore_allowance(attempt));
        let kept_before = attempt.kept_before();
        let limit_at = attempt.running_since? + (limit - kept_before) + allowance + LIMIT_SLACK;
        self.is_time(id, limit_at).then_some(Stop::TimeLimit { limit })
    }

    pub(super) fn restore_allowance(&self, attempt: &Attempt) -> Duration {
        if attempt.resumed_from.is_some() { self.policy.jobs.restore } else { Duration::ZERO }
    }

    /// When the job's work would have begun, had it never stopped.
    pub(super) fn work_began(&self, attempt: &Attempt) -> Timestamp {
        attempt.running_since.unwrap_or(attempt.placed_at) + self.restore_allowance(attempt)
            - attempt.kept_before()
    }

    fn preemption(&self, job: &Job, attempt: &Attempt, placement: &Placement) -> PreemptionInfo {
        let began = self.work_began(attempt);
        PreemptionInfo {
            team: job.owner.team.clone(),
            ends_at: began + self.run_times.estimate(job),
            ends_by: began + job.terms.time,
            yields_above: self.is_preemptible(job).then_some(placement.priority),
            urgency: self.haste_of_running(job, began),
            is_pinned: job.needs(&self.policy).is_pinned(&self.topology, &job.id.home),
            safe_from: placement.safe_from.clone(),
            spare_nodes: attempt.nodes.saturating_sub(job.spec.nodes.least),
            unsaved_since: (!job.saves_on_signal()).then(|| restarts::last_saved_at(attempt)),
            restarts: attempt.number - 1,
        }
    }

    fn order_attempt(&mut self, pool: PoolId, id: &JobId) {
        let job = self.job(id);
        let attempt = job.progress.live().expect("only live attempts are ordered");
        let placement = attempt.placement.as_ref().expect("a live attempt has a placement");
        let ranks = &self.running[id];
        let (take, release) = ranks.gang_handshake(attempt.nodes);
        let is_signal_held = job.is_watched() && ranks.rounds().holds_signal_until().is_some();
        let will_run_again = |why: &Stop| why.wants_save() && !job.progress.cancelled;
        let Pool { spec, reclaims, hour, .. } = &self.pools[pool];
        let order = AttemptOrder {
            run: RunOrder {
                attempt: job.live_attempt_id().expect("it is live"),
                owner: job.owner.clone(),
                spec: job.spec.clone(),
                shape: job.shape(),
                grace: job.terms.grace,
                resume: attempt.resumed_from.map(|checkpoint| checkpoint.files),
                datasets: job
                    .spec
                    .datasets
                    .iter()
                    .filter_map(|name| {
                        Some((name.clone(), self.topology.dataset(name)?.place_in(&self.name)?.clone()))
                    })
                    .collect(),
                checkpoint_every: (spec.purchase == Purchase::Spot)
                    .then(|| reclaims.checkpoint_every(*hour, &self.policy.jobs))
                    .flatten(),
                master_addr: placement.master_addr.clone(),
                master_port: placement.master_port,
                has_started: attempt.running_since.is_some(),
                stop: attempt
                    .stop
                    .as_ref()
                    .filter(|_| !is_signal_held)
                    .map(|why| if will_run_again(why) { StopOrder::Save } else { StopOrder::End }),
                take,
                release,
                permits: job
                    .terms
                    .permit
                    .map(|length| Permits { length, granted: ranks.permits_wanted(attempt.nodes) }.into()),
                autosave: job.is_watched().then(|| Autosave {
                    settle: self.settle_time(job),
                    is_urgent: is_signal_held,
                    round: ranks.rounds().latest(),
                }),
                continues: job.progress.continues.as_deref().cloned(),
                keep_files: ranks.uncommitted.is_some(),
            },
            slots: placement.slots.clone(),
            preemption: self.preemption(job, attempt, placement),
        };
        let payer = Payer {
            account: job.account(),
            class: job.spec.class,
            is_non_preemptible: order.preemption.yields_above.is_none(),
        };
        self.set_tenant(pool, AllocationId::Attempt(id.clone()), Some((Allocation::from(&order), payer)));
        self.pools[pool].link.set(ClusterOrder::Attempt(order.into()));
    }

    /// Every rank is over and its files are committed.
    fn conclude(&mut self, id: &JobId) {
        let (job, ranks) = (self.job(id), &self.running[id]);
        let attempt = job.progress.live().expect("only live attempts conclude");
        let (outcome, code) = match attempt.stop.clone() {
            _ if job.progress.cancelled => (Outcome::Cancelled, ranks.exit_code()),
            _ if ranks.have_succeeded(attempt.nodes) => (Outcome::Succeeded, Some(0)),
            Some(Stop::RankFailed { code, .. }) => (Outcome::Failed, Some(code)),
            why => (why.as_ref().map_or(Outcome::Lost, Stop::outcome), ranks.exit_code()),
        };
        // What an attempt leaves matters if the job goes on from it, or ends with it.
        let may_end = match outcome {
            Outcome::Failed => job.progress.failures >= job.spec.retries,
            _ => matches!(outcome, Outcome::Succeeded | Outcome::Cancelled | Outcome::TimedOut),
        };
        if let Some(unstored) = ranks.unstored(attempt).filter(|_| may_end || ranks.has_committed_leftovers) {
            self.change(id).unstored = Some(unstored.into());
        }
        self.end_attempt(id, outcome, code);
    }

    pub(super) fn end_attempt(&mut self, id: &JobId, outcome: Outcome, exit_code: Option<i32>) {
        self.count_lost_work(id, outcome);
        let (now, ranks) = (self.now, self.running.remove(id).unwrap_or_default());
        let job = self.job(id);
        let (is_service, retries) = (self.policy.class(job.spec.class).restarts, job.spec.retries);
        let progress = self.change(id);
        progress.settled_at = now;
        let attempt = progress.live_mut().expect("only live attempts end");
        (attempt.outcome, attempt.exit_code, attempt.ended_at) = (Some(outcome), exit_code, Some(now));
        attempt.placement = None;
        let (number, cluster, ran) = (attempt.number, attempt.cluster.clone(), now - attempt.placed_at);
        let reason = attempt.stop.as_ref().map(Stop::to_string).unwrap_or_default();
        let unsaved = ranks.unsaved_work(attempt, now);
        let mut has_fallen_back = false;
        let ending = match outcome {
            Outcome::Succeeded | Outcome::Failed | Outcome::Lost if is_service => {
                restarts::restart_later(progress, ran, now);
                None
            }
            Outcome::Succeeded => Some((JobState::Succeeded, "exited with code 0".into())),
            Outcome::Cancelled => Some((JobState::Cancelled, "cancelled while running".into())),
            Outcome::TimedOut => Some((JobState::Failed, reason)),
            Outcome::Failed => {
                let next = restarts::after_failure(progress, retries, now);
                has_fallen_back = next == AfterFailure::FallsBack;
                let crash_loop = restarts::crashes(progress, now).filter(|crashes| crashes.count > 2);
                let reason = crash_loop.map_or(reason, |crashes| crashes.to_string());
                (next == AfterFailure::Fails).then_some((JobState::Failed, reason))
            }
            _ if number >= MAX_ATTEMPTS && !is_service => {
                Some((JobState::Failed, format!("gave up after {number} attempts; the last {reason}")))
            }
            _ => None,
        };
        // A service has done its work as it went.
        let lost = if ending.is_some() || is_service { Duration::ZERO } else { unsaved };
        progress.attempts.last_mut().expect("it has just ended").lost = lost;
        if let Some(pool) = self.pool_named(&cluster) {
            self.vacate(pool, id);
        }
        self.note(id, Note::Ended { attempt: number, outcome, lost, falls_back: has_fallen_back });
        if let Some((state, reason)) = ending {
            self.end_job(id, state, exit_code, reason);
        }
    }

    pub(super) fn vacate(&mut self, pool: PoolId, id: &JobId) {
        self.pools[pool].link.remove(OrderKey::Attempt(id.clone()));
        let Some(allocation) = self.set_tenant(pool, AllocationId::Attempt(id.clone()), None) else { return };
        if allocation.state == AllocationState::Running && !self.pools[pool].is_rented() {
            self.gaps.count(self.now, allocation.shape.gpus.devices());
        }
        let neighbours = allocation
            .slots
            .iter()
            .filter_map(|slot| self.pools[pool].table.node(&slot.node))
            .flat_map(|node| &node.ranks);
        self.marked.extend(
            neighbours
                .filter(|other| matches!(other.id, AllocationId::Claim(_)))
                .map(|claim| claim.id.job().clone()),
        );
    }

    /// A job of which some files could not be stored has not succeeded, whatever it exited with.
    pub(super) fn end_job(&mut self, id: &JobId, state: JobState, exit_code: Option<i32>, reason: String) {
        let (state, reason) = match &self.job(id).progress.unstored {
            Some(unstored) => (
                if state == JobState::Succeeded { JobState::Failed } else { state },
                format!("{reason}, but not all its files could be stored: {unstored}"),
            ),
            None => (state, reason),
        };
        let ending = Ending { at: self.now, state, exit_code, reason };
        self.change(id).ending = Some(ending.into());
        self.setbacks.remove(id);
        self.count_deadline(id, state);
        self.note_ending(id);
    }
}
