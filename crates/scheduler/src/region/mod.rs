//! The region: the record of its jobs and leases, and the one place where decisions are committed.
//!
//! Handling an input has two stages. First the region records what it has learned, and enqueues the jobs
//! concerned. Then [`Region::reconcile_job`] brings each enqueued job one step nearer to where it should be,
//! whatever the reason that it was enqueued. So a restart needs no special case: it enqueues every job.
//!
//! This file holds the order of the steps. Imports point one way: from here to `api`, `controllers`, `rules`
//! and `state`, in that order. `docs/design/code.md` follows a job through them.

mod api;
mod controllers;
mod env;
mod interface;
mod outbox;
mod rules;
mod state;
mod stats;
#[cfg(test)]
mod testing;

use std::ops::Bound::Unbounded;
use std::sync::Arc;

use sunward_domain::demand::{Forecast, Step};
use sunward_domain::policy::{NotificationKind, PlannerMode};
use sunward_domain::reason::{FleetNote, Note, Stop, WhyMove};
use sunward_domain::{DatasetName, Job, JobId, Policy, RegionName, SchedulingRequest, Timestamp, Topology};
use sunward_protocol::agent::{
    Address, Advice, ClusterFact, ClusterOrder, Frame, Message, OrderKey, PeerEntry, Plan,
};
use sunward_protocol::api::{ApiError, Caller, ErrorCode, MigrateRequest, UpdateRequest};

use self::api::explain::Explainer;
use self::api::fleet_status::Overview;
use self::api::job_status::JobViews;
use self::api::routing::Router;
use self::api::submit::Submitter;
use self::api::usage::UsageQuery;
use self::api::{changes, fleet_status, operations, purge, renumbered, routing};
use self::controllers::archive::ExpirySearch;
use self::controllers::attempts::AttemptEnd;
use self::controllers::autoscaler::Autoscaler;
use self::controllers::billing::BillingController;
use self::controllers::claims::ClaimController;
use self::controllers::dependencies::DependencyController;
use self::controllers::elastic::ElasticController;
use self::controllers::endings::JobEnd;
use self::controllers::federation::FederationController;
use self::controllers::inbound::InboundController;
use self::controllers::nodes::NodeController;
use self::controllers::off_site::CopyEnd;
use self::controllers::outbound::{MoveStep, OutboundController};
use self::controllers::ownership::{OwnershipController, SyncStep};
use self::controllers::placement::PlacementController;
use self::controllers::recovery::RecoveryController;
use self::controllers::{
    archive, arrays, attempts, bookings, candidates, checkpoint_recovery, checkpoints, cordons, endings,
    fetches, first_start, inbound, leasing, nodes, notifications, off_site, ownership, recovery, revocation,
};
use self::env::{ClusterId, Env};
use self::outbox::{FeedEntry, Outbox};
use self::rules::advice::Action;
use self::rules::caps::Caps;
use self::rules::phase::Phase;
use self::rules::relocation::{Destination, Relocation};
use self::rules::report::Reporter;
use self::rules::{
    admission, advice, invariants, orders, query, relocation, rent_or_preempt, retention, stops, sync_acks,
    warm_pool,
};
use self::state::{
    AdvisedPreemption, Attempts, Billing, Capacity, Chargeback, CheckpointCopies, Creation, Datasets,
    DeadlineWarnings, Demand, Dependencies, Drains, Estimates, Inbound, Jobs, Leases, OffSiteCopies,
    Outbound, Ownership, Peers, PlanState, Queue,
};
use crate::link::Change;
use crate::machine::{Effects, Input, Machine};
use crate::planner;

pub use self::interface::{
    AttemptLocation, AuditPosition, CommitFiles, CommitKind, Committed, Copied, CopyFiles, CopyPart,
    Counters, Event, Fetch, FinishedJobs, FirstStart, JobRange, JobRecord, Kept, KeptRequest, LeaseRecord,
    OffSiteCopy, Order, Reach, Receipt, Record, Request, Response, SpendHistory, Stored, Task,
};
pub use self::stats::{Arrived, DurationProfile, Reclaims};

pub struct Region {
    env: Env,
    out: Outbox,
    jobs: Jobs,
    dependencies: Dependencies,
    queue: Queue,
    capacity: Capacity,
    drains: Drains,
    leases: Leases,
    attempts: Attempts,
    outbound: Outbound,
    inbound: Inbound,
    checkpoint_copies: CheckpointCopies,
    off_site: OffSiteCopies,
    datasets: Datasets,
    peers: Peers,
    ownership: Ownership,
    plan: PlanState,
    estimates: Estimates,
    billing: Billing,
    warnings: DeadlineWarnings,
    expiry_search: ExpirySearch,
}

impl Machine for Region {
    type Event = Event;
    type Record = Record;
    type Task = Task;

    fn handle(&mut self, now: Timestamp, input: Input<Event>) -> Effects<Record, Task> {
        self.advance_time(now);
        self.on_input(input);
        self.reconcile_all();
        while self.step_ownership_sync() {
            self.reconcile_all();
        }
        self.report_or_plan();
        self.share_usage();
        self.flush()
    }
}

/// Starting, and the steps that every input takes.
impl Region {
    /// # Panics
    /// If `topology` has no region `name`.
    pub fn new(
        name: RegionName,
        topology: Arc<Topology>,
        policy: Arc<Policy>,
        stored: Stored,
        finished: Box<dyn FinishedJobs>,
        now: Timestamp,
    ) -> Self {
        let env = Env::new(name, topology, policy, now);
        let out = Outbox::new(&env, stored.counters);
        let mut region = Self {
            jobs: Jobs::new(env.name.clone(), finished),
            dependencies: Dependencies::default(),
            queue: Queue::new(&env),
            capacity: Capacity::new(&env, out.session(), stored.usage),
            drains: Drains::new(stored.drains, now),
            leases: Leases::new(&env, stored.prices, stored.reclaims),
            attempts: Attempts::default(),
            outbound: Outbound::default(),
            inbound: Inbound::default(),
            checkpoint_copies: CheckpointCopies::default(),
            off_site: OffSiteCopies::default(),
            datasets: Datasets::new(stored.fetched),
            peers: Peers::new(&env, out.session()),
            ownership: Ownership::new(env.name.clone(), stored.syncs),
            plan: PlanState::new(stored.planner_mode, now),
            estimates: Estimates::new(Demand::new(stored.arrivals, stored.durations, now)),
            billing: Billing::new(
                &env,
                stored.spend,
                Chargeback::new(stored.charges, stored.charged_until, now),
            ),
            warnings: DeadlineWarnings::default(),
            expiry_search: ExpirySearch::default(),
            env,
            out,
        };
        region.ownership_controller().publish_own();
        first_start::begin_search(&region.env, &region.out, &mut region.capacity);
        if region.ownership.is_recovering() {
            region.env.clusters().for_each(|cluster| region.capacity.order(cluster, ClusterOrder::Inventory));
        }
        for (node, lease) in stored.leases {
            leasing::load(
                &region.env,
                &mut region.leases,
                &mut region.capacity,
                node,
                lease,
                Creation::Unknown,
            );
        }
        stored.receipts.into_values().for_each(|receipt| region.inbound_controller().load_answer(receipt));
        region
            .estimates
            .learn_from_latest(region.jobs.range_on_disk((Unbounded, Unbounded), Order::Descending));
        for (id, record) in stored.jobs {
            region.estimates.learn_from(&record.job);
            region.jobs.load(&region.env.policy, record);
            region.federation().publish(&id);
            region.out.enqueue(&id);
        }
        region
    }

    /// The session that this region's clusters must be started with.
    pub fn session(&self) -> u64 {
        self.out.session()
    }

    /// The session in which the region began as a new one, or 0 if that is not known.
    pub fn first_session(&self) -> u64 {
        self.out.counters().first_session
    }

    /// Checks that the parts agree with each other. It takes time in proportion to the jobs, so only the
    /// simulator calls it.
    ///
    /// # Panics
    /// If they do not.
    pub fn check_invariants(&self) {
        self.jobs.check_invariants();
        self.queue.check_invariants();
        self.capacity.check_invariants();
        if !self.ownership.is_recovering() {
            let Self { env, jobs, queue, capacity, attempts, outbound, inbound, .. } = self;
            invariants::check(env, jobs, queue, capacity, attempts, outbound, inbound);
        }
    }

    /// Does all that was due by `now`, before the input is looked at.
    fn advance_time(&mut self, now: Timestamp) {
        self.env.now = now;
        self.billing_controller().meter();
        if self.billing.carbon.refresh_if_due(&self.env) {
            leasing::set_local_hour(&self.env, &mut self.out, &mut self.leases, &self.capacity);
        }
        self.out.enqueue_due_timers(now);
        if !self.ownership.is_recovering() {
            self.expiry_search.step(&self.env, &mut self.out, &mut self.jobs);
        }
        self.reconcile_all();
        // Billing comes after reconciling, so that after a restart the attempts are allocated again and their
        // teams pay.
        let Self { env, leases, queue, out, capacity, billing, peers, .. } = self;
        BillingController { env, leases, queue, out, capacity, billing }.bill_if_due(peers);
    }

    /// Reconciles jobs, ranks the queue and sizes the leases until nothing changes. A recovering region does
    /// none of it.
    fn reconcile_all(&mut self) {
        if !self.ownership.is_recovering() {
            let Self { env, out, drains, capacity, leases, queue, .. } = self;
            cordons::reconcile(env, out, drains, capacity, leases, queue);
            loop {
                while let Some(id) = self.out.next_job() {
                    self.reconcile_job(&id);
                }
                self.propagate_changes();
                candidates::rerank(
                    &self.env,
                    &mut self.out,
                    &mut self.queue,
                    &mut self.capacity,
                    &self.peers,
                );
                if !self.out.has_work() {
                    self.autoscaler().reconcile();
                }
                if !self.out.has_work() && !self.queue.is_stale() {
                    break;
                }
            }
        }
        self.federation().store_changes();
    }

    /// Tells the queue and the autoscaler what has changed in the allocations and among the jobs for which
    /// nodes are being leased.
    fn propagate_changes(&mut self) {
        let changes = self.capacity.take_changes();
        if changes.shared_gpus {
            self.queue.invalidate();
        }
        if !changes.allocations.is_empty() {
            self.queue.on_usage_changed();
        }
        for cluster in changes.allocations.into_iter().chain(self.queue.take_changed_renters()) {
            self.leases[cluster].review_by(self.env.now);
        }
    }

    /// Reports to the planner when that is due. If the planner is silent, the region runs it on its own report.
    /// While the planner is paused, it does that only to learn what a GPU-hour is worth.
    fn report_or_plan(&mut self) {
        self.estimates.demand.request_due_forecasts(&self.env, &mut self.out);
        if self.ownership.is_recovering() {
            return;
        }
        let is_due = self.plan.take_due_report(&self.env, &mut self.out);
        let may_rent = self.env.clusters().any(|cluster| self.env.is_rented(cluster));
        let needs_prices = may_rent && self.plan.needs_prices(&self.env);
        if !is_due && !needs_prices {
            return;
        }
        self.leases.update_reclaim_rates(self.env.now);
        let Self { env, estimates, jobs, outbound, inbound, datasets, plan, .. } = &*self;
        let report =
            Reporter { caps: self.caps(), estimates, jobs, outbound, inbound, datasets, plan }.report();
        if is_due && self.plan.is_planner_silent(env) {
            self.follow_plan(planner::plan_alone(&env.topology, &env.policy, &env.name, &report));
            self.reconcile_all();
        } else if needs_prices {
            let worth = planner::plan_alone(&env.topology, &env.policy, &env.name, &report).worth;
            self.plan.set_worth(&self.env, worth);
        }
        if is_due {
            self.out.send(Address::Global, Message::Report(report.into()));
        }
    }

    fn share_usage(&mut self) {
        if let Some(rows) = self.capacity.usage_mut().take_due_report(&self.env, &mut self.out) {
            self.peers.publish_to_all(&PeerEntry::Usage(rows));
        }
    }

    fn flush(&mut self) -> Effects<Record, Task> {
        let Self { env, out, capacity, jobs, attempts, .. } = self;
        first_start::end_search_if_active(env, out, capacity, jobs, attempts);
        self.billing_controller().request_wake_ups();
        if !self.ownership.is_recovering() {
            self.out.wake_by(self.leases.next_review());
            self.out.wake_by(self.drains.review_at());
            self.expiry_search.flush(&self.env, &mut self.out, &mut self.jobs);
        }
        self.capacity.flush(&self.env, &mut self.out);
        self.peers.flush(&self.env, &mut self.out);
        self.out.take_effects()
    }
}

/// Methods that move one job a step towards where it should be.
impl Region {
    fn reconcile_job(&mut self, id: &JobId) {
        if self.inbound.get(id).is_some() {
            self.reconcile_incoming(id);
        }
        if self.phase(id) == Some(Phase::Offered) {
            self.outbound_controller().read_answer(id);
        }
        match self.phase(id) {
            None | Some(Phase::Offered | Phase::Remote) => {}
            Some(_) if self.jobs[id].is_array() => {
                self.reconcile_blockers(id);
                let end = arrays::reconcile(&self.env, &mut self.out, &mut self.jobs, id);
                self.end_job(id, end);
            }
            // One step can change the phase for the next, so each does nothing in a phase that is not its
            // own.
            Some(Phase::Blocked(_) | Phase::Array | Phase::Waiting | Phase::Running | Phase::Ended) => {
                self.reconcile_attempt(id);
                self.reconcile_checkpoint_recovery(id);
                self.reconcile_blockers(id);
                self.reconcile_move(id);
            }
        }
        self.reconcile_placement(id);
        self.warn_of_deadline(id);
        let Self { env, capacity, leases, queue, billing, out, jobs, ownership, off_site, .. } = self;
        off_site::reconcile(
            Caps { env, capacity, leases, queue, billing },
            out,
            jobs,
            ownership,
            off_site,
            id,
        );
        self.archive_if_due(id);
    }

    fn phase(&self, id: &JobId) -> Option<Phase> {
        self.jobs.get(id).map(|_| Phase::of(&self.env, &self.jobs, id))
    }

    /// Ends a pending job that has been cancelled, resolves its dependencies, and sets its timer for its
    /// start time.
    fn reconcile_blockers(&mut self, id: &JobId) {
        self.end_job(id, endings::of_cancelled(&self.jobs[id]));
        for after in self.jobs[id].progress.awaits.clone() {
            let end = self.dependency_controller().resolve(id, &after);
            self.end_job(id, end);
        }
        self.out.enqueue_at(id, self.jobs[id].progress.not_before.filter(|time| *time > self.env.now));
    }

    fn reconcile_checkpoint_recovery(&mut self, id: &JobId) {
        let Self { env, out, jobs, checkpoint_copies, billing, ownership, .. } = self;
        let end = checkpoint_recovery::reconcile(env, out, jobs, checkpoint_copies, billing, ownership, id);
        self.end_job(id, end);
    }

    /// Queues a job that wants capacity, and starts it once its claim is vacant.
    fn reconcile_placement(&mut self, id: &JobId) {
        let query = if self.jobs.holds(id) {
            query::of_held_job(
                self.caps(),
                &self.estimates,
                &self.jobs,
                &self.outbound,
                &self.datasets,
                &self.plan,
                id,
            )
        } else {
            self.inbound
                .get(id)
                .and_then(|incoming| query::of_incoming_job(&self.env, &self.datasets, incoming))
        };
        let Self { env, leases, billing, estimates, out, jobs, queue, capacity, outbound, .. } = self;
        let Some(query) = query else { return candidates::withdraw(env, queue, capacity, id) };
        out.enqueue_at(id, query.changes_at);
        if capacity.claim_of(id).is_none() {
            if query.request.needs.stays_home && queue.may_use_paid_gpus(id) {
                revocation::make_room(env, out, jobs, outbound, capacity, &query.request);
            }
            PlacementController { env, leases, billing, estimates, out, jobs, queue, capacity }
                .reconcile(&query);
        } else if jobs.holds(id) && !query.is_running && capacity.has_vacant_claim(id) {
            self.begin_attempt(id);
        }
    }

    fn begin_attempt(&mut self, id: &JobId) {
        let Self { env, out, jobs, capacity, queue, estimates, .. } = self;
        if attempts::begin(env, out, jobs, capacity, queue, estimates, id) {
            if jobs[id].progress.attempts_made() == 1 {
                self.billing.chargeback.count_first_start(env, &jobs[id]);
            }
            self.outbound.complete(id);
            self.reconcile_attempt(id);
        }
    }

    /// Stops the job's live attempt if it must, commits what it has saved, and then ends it or updates its
    /// order.
    fn reconcile_attempt(&mut self, id: &JobId) {
        let Self { env, out, jobs, capacity, drains, leases, queue, peers, estimates, outbound, .. } = self;
        if jobs[id].progress.live().is_none() {
            return;
        }
        let Some(cluster) = env.cluster_running(&jobs[id]) else {
            // The cluster has been removed from the topology.
            return self.end_attempt(id, AttemptEnd::LOST);
        };
        let live = self.attempts.entry(id);
        attempts::note_start(env, jobs, live, id);
        let job = &jobs[id];
        let stop = attempts::stop_if_due(env, out, id, stops::of_job(env, job, live))
            .or_else(|| {
                attempts::stop_if_due(env, out, id, stops::for_cordon(env, capacity, drains, job, cluster))
            })
            .or_else(|| {
                ElasticController { env, capacity, queue, peers, estimates, outbound, out }
                    .reason_to_grow(job, cluster)
            });
        if let Some(why) = stop {
            jobs.stop_attempt(env, out, id, why);
        }
        attempts::wait_for_store(env, out, capacity, &jobs[id], live);
        checkpoints::reconcile(env, out, &jobs[id], live);
        match attempts::conclude(env, out, jobs, live, id) {
            Some(end) => self.end_attempt(id, end),
            None => {
                let order = orders::attempt_order(env, estimates, &leases[cluster], &jobs[id], live);
                // An attempt that outlasts its estimate gets a new one.
                out.enqueue_at(id, Some(order.preemption.ends_at).filter(|time| *time > env.now));
                capacity.order_attempt(env, cluster, &jobs[id], order);
            }
        }
    }

    fn end_attempt(&mut self, id: &JobId, end: AttemptEnd) {
        let Self { env, out, jobs, capacity, estimates, billing, .. } = self;
        let Some(attempt) = jobs[id].progress.live() else { return };
        billing.chargeback.count_lost_work(env, &jobs[id], attempt, end.outcome);
        attempts::release(env, out, capacity, estimates, &jobs[id]);
        let live = self.attempts.take(id);
        let removed = nodes::lost_by_removal(env, attempt, &live, end.outcome);
        let job_end = attempts::end(env, out, jobs, &live, id, end);
        if let Some(node) = removed.filter(|_| job_end.is_none()) {
            nodes::hold_for_removed_node(env, out, jobs, id, &node);
        }
        self.end_job(id, job_end);
    }

    /// Ends a job that this region holds, if a controller has returned an end for it.
    fn end_job(&mut self, id: &JobId, end: Option<JobEnd>) {
        let Some(end) = end else { return };
        endings::finish(&self.env, &mut self.jobs, &mut self.billing.chargeback, id, end);
        checkpoints::release_superseded(
            &mut self.out,
            &self.jobs[id],
            self.jobs[id].progress.stored_checkpoints(),
        );
        self.outbound.clear_backoff(id);
        self.on_job_ended(id);
    }

    /// Does what follows from the end of a job, whether it ended here or its holder has reported it.
    fn on_job_ended(&mut self, id: &JobId) {
        self.estimates.on_job_ended(&self.env, &self.jobs[id]);
        if id.home == self.env.name {
            self.dependency_controller().notify_waiters(id);
            if id.task.is_some() {
                self.out.enqueue(&id.with_task(None));
            }
            self.notify_of_ending(id);
        }
    }

    fn notify_of_ending(&mut self, id: &JobId) {
        if let Some(kind) = notifications::kind_of_ending(&self.jobs[id]) {
            self.warnings.forget(id);
            self.notify(id, kind);
        }
    }

    fn warn_of_deadline(&mut self, id: &JobId) {
        let Self { env, out, warnings, estimates, jobs, .. } = self;
        if jobs.get(id).is_some_and(|job| notifications::take_due_warning(env, out, warnings, estimates, job))
        {
            self.notify(id, NotificationKind::AtRisk);
        }
    }

    fn notify(&mut self, id: &JobId, kind: NotificationKind) {
        let summary = self.views().summary(&self.jobs[id]);
        notifications::send(&self.env, &mut self.out, &self.jobs[id], summary, kind);
    }

    fn archive_if_due(&mut self, id: &JobId) {
        let ids = archive::take_due(&self.env, &mut self.out, &mut self.jobs, id);
        // An array's status counts its tasks, so every status is made before any job is forgotten.
        for status in ids.iter().map(|id| self.views().status(id)).collect::<Vec<_>>() {
            self.jobs.forget_finished(&mut self.out, &status.summary.id);
            self.out.store(Record::Archived(status.into()));
        }
    }
}

/// Methods that move a job to another cluster or region.
impl Region {
    fn reconcile_move(&mut self, id: &JobId) {
        match self.outbound_controller().reconcile(id) {
            MoveStep::Nothing => {}
            MoveStep::NoMove => self.relocate_if_unrunnable(id),
            MoveStep::NeedsClaim(cluster) if self.capacity.has_vacant_claim(id) => {
                let why = Stop::Moving { to: self.env.cluster(cluster).name.to_string() };
                self.jobs.stop_attempt(&self.env, &mut self.out, id, why);
            }
            MoveStep::NeedsClaim(_) => {
                // The job gets its chance to rent before the move is given up.
                self.reconcile_placement(id);
                if self.queue.is_unschedulable(id) {
                    self.outbound_controller().abandon(id, "the free capacity had been taken".into());
                }
            }
        }
    }

    /// Sends a waiting job that cannot run here to a region where it can, or fetches its datasets.
    fn relocate_if_unrunnable(&mut self, id: &JobId) {
        let Self { env, jobs, queue, datasets, outbound, ownership, .. } = self;
        match relocation::of(env, jobs, queue, datasets, outbound, ownership, id) {
            Some(Relocation::AwaitLost(region)) => self.outbound_controller().await_lost(id, region),
            Some(Relocation::FetchDatasets) => {
                let retry_at = self.fetch(&self.jobs[id].spec.datasets.clone());
                self.out.enqueue_at(id, retry_at);
            }
            Some(Relocation::HandOff { to, not_before })
                if self.out.is_due_else_wait(&self.env, id, not_before) =>
            {
                self.begin_handoff(
                    id,
                    Destination { region: to, cluster: None, why: WhyMove::CannotRunHere },
                );
            }
            Some(Relocation::HandOff { .. }) | None => {}
        }
    }

    fn begin_handoff(&mut self, id: &JobId, to: Destination) {
        let request = self.request_of(&self.jobs[id]);
        self.outbound_controller().begin_handoff(id, request, to);
    }

    /// Prepares for a job that another region wants to hand over, and tells that region how far it has come.
    fn reconcile_incoming(&mut self, id: &JobId) {
        self.reconcile_placement(id);
        let datasets = self.inbound_controller().reconcile(id);
        let retry_at = self.fetch(&datasets);
        self.out.enqueue_at(id, retry_at);
        if let Some(incoming) = self.inbound.get(id) {
            inbound::publish_progress(&self.env, &mut self.peers, &self.capacity, &self.datasets, incoming);
        }
    }

    fn on_offer(&mut self, from: &RegionName, job: Job) {
        if self.inbound.has_answered(from, &job) {
            return;
        }
        self.jobs.load_from_disk(&job.id);
        let accepted = inbound::accepts(&self.env, &self.jobs, &self.inbound, &self.ownership, from, &job);
        let receipt =
            Receipt { from: from.clone(), job: job.id.clone(), epoch: job.progress.epoch, accepted };
        self.inbound_controller().cancel_from(from, &job.id);
        if self.ownership.is_recovering() {
            self.on_resync(from, job);
        } else if accepted {
            self.federation().take_over(from, job);
        }
        self.inbound_controller().answer(receipt);
    }

    /// Starts to fetch the datasets that are missing. Returns when to try again if a fetch cannot start yet,
    /// and otherwise `None`.
    fn fetch(&mut self, names: &[DatasetName]) -> Option<Timestamp> {
        let Self { env, capacity, leases, queue, billing, out, datasets, .. } = self;
        fetches::start(Caps { env, capacity, leases, queue, billing }, out, datasets, names)
    }
}

/// Methods that handle the loss of a region, or its restore from a backup.
impl Region {
    /// Takes one step of an ownership sync or a recovery. Returns true if the jobs must then be reconciled
    /// again. If there is no step to take, it acknowledges the peers' syncs and returns false.
    fn step_ownership_sync(&mut self) -> bool {
        if self.ownership.is_empty() {
            return false;
        }
        match self.ownership_controller().step() {
            // Jobs may be waiting for a region that has returned.
            Some(SyncStep::Updated) => {
                self.out.enqueue_all(&self.jobs.ids_where(|job| job.progress.ending.is_none()))
            }
            Some(SyncStep::Closed { unclaimed }) => {
                for id in unclaimed {
                    self.inbound_controller().cancel(&id);
                    recovery::take_back(&self.env, &mut self.out, &mut self.jobs, &self.ownership, &id);
                }
            }
            None if self.can_finish_recovery() => self.finish_recovery(),
            None => {
                self.recovery_controller().report_found_jobs();
                let may_find_jobs = self.recovery_controller().awaits_inventory();
                self.ownership_controller().acknowledge_peers(may_find_jobs);
                return false;
            }
        }
        true
    }

    fn read_ownership_sync(&mut self, home: &RegionName) {
        for id in self.ownership_controller().read_sync(home) {
            if id.home == *home && ownership::is_superseded(&self.env, &self.ownership, &self.jobs[&id]) {
                self.drop_superseded(&id);
            }
            self.federation().publish(&id);
            self.out.enqueue(&id);
        }
    }

    /// Forgets a job that its home has taken back. Its nodes kill any rank for which they no longer have an
    /// order.
    fn drop_superseded(&mut self, id: &JobId) {
        let Self { env, out, jobs, capacity, estimates, .. } = self;
        if let Some(Job { owner, progress, .. }) = jobs.held(id) {
            let note = Note::Superseded { state: progress.state(), attempts: progress.attempts_made() };
            out.emit(env, FeedEntry::Job(id.clone(), owner.team.clone(), note));
        }
        attempts::release(env, out, capacity, estimates, &jobs[id]);
        self.attempts.take(id);
        self.outbound.clear_backoff(id);
        self.outbound_controller().cancel(id);
        self.jobs.forget(id);
    }

    fn on_resync(&mut self, from: &RegionName, job: Job) {
        let id = job.id.clone();
        self.jobs.load_from_disk(&id);
        if self.recovery_controller().on_resync(from, job) {
            self.notify_of_ending(&id);
        }
    }

    fn can_finish_recovery(&self) -> bool {
        self.ownership.is_recovering()
            && !self.ownership.own().is_open
            && sync_acks::awaited(&self.env, &self.ownership, &self.peers, &self.capacity).is_empty()
    }

    fn finish_recovery(&mut self) {
        let adopted = self.recovery_controller().rebuild();
        self.ownership_controller().end_recovery();
        for id in
            self.jobs.ids_where(|job| job.progress.holder == self.env.name && !adopted.contains(&job.id))
        {
            self.end_attempt(&id, AttemptEnd::LOST);
            recovery::fence_exclusive_job(&self.env, &mut self.jobs, &self.ownership, &id);
        }
        self.env.clusters().for_each(|cluster| self.capacity.withdraw(cluster, OrderKey::Inventory));
        self.dependency_controller().notify_all_watchers();
        self.out.emit(&self.env, FleetNote::Recovered { jobs: self.jobs.count(), adopted: adopted.len() });
    }
}

/// Methods that record each kind of input.
impl Region {
    fn on_input(&mut self, input: Input<Event>) {
        match input {
            Input::Message(Address::Cluster(region, name), Message::ClusterFacts(frame))
                if region == self.env.name =>
            {
                if let Some(cluster) = self.env.cluster_named(&name) {
                    self.on_cluster_frame(cluster, frame);
                }
            }
            Input::Message(Address::Region(peer), Message::Peer(frame)) => self.on_peer_frame(&peer, frame),
            Input::Message(Address::Global, Message::Plan(plan)) if !self.ownership.is_recovering() => {
                self.on_plan(*plan)
            }
            Input::Policy(policy) => self.on_policy(policy),
            Input::Event(event) => self.on_event(event),
            Input::Message(..) | Input::Tick => {}
        }
    }

    fn on_policy(&mut self, policy: Arc<Policy>) {
        self.env.policy = policy;
        self.drains.review_by(self.env.now);
        self.plan.report_now(&self.env);
        self.queue.invalidate();
        self.out.enqueue_all(self.jobs.iter().map(|job| &job.id));
    }

    fn on_event(&mut self, event: Event) {
        let Self { env, out, jobs, .. } = self;
        match event {
            Event::Request { token, caller, request } => {
                let response = self.serve(&caller, request);
                self.out.start(Task::Reply { token, response });
            }
            Event::Committed { attempt, kind, result } => {
                checkpoints::on_committed(env, out, jobs, &mut self.attempts, &attempt, kind, result);
            }
            Event::CommitStalled { attempt, why } => {
                if let Some(live) = self.attempts.get_mut(&attempt.job).filter(|_| jobs.is_live(&attempt)) {
                    live.on_commit_stalled(Note::shorten(&why));
                    out.enqueue(&attempt.job);
                }
            }
            Event::CopiedOffSite { job, bytes, is_complete } => {
                let end = CopyEnd { job, bytes, is_complete };
                off_site::on_copied(env, out, jobs, &mut self.off_site, &mut self.billing, end)
            }
            Event::Copied { job, files, result } if jobs.holds(&job) => {
                checkpoint_recovery::on_copied(
                    env,
                    out,
                    jobs,
                    &mut self.checkpoint_copies,
                    &job,
                    files,
                    result,
                );
            }
            Event::Copied { job, files, result } => self.inbound.on_copied(out, &job, files, result),
            Event::Copying { job, bytes } => self.inbound.on_copy_progress(env, out, &job, bytes),
            Event::Fetched { dataset, result } => {
                if fetches::on_fetched(env, out, &mut self.datasets, &mut self.billing, &dataset, result) {
                    fetches::wake_users(out, jobs, &self.inbound, &dataset);
                }
            }
            Event::Carbon(series) => self.billing.carbon.set_series(env.now, series),
            Event::Forecast(forecast) => self.on_forecast(forecast),
            Event::History(past) => self.estimates.import(env, out, past),
            Event::EarlierCopy => first_start::on_sign(out),
        }
    }

    fn on_forecast(&mut self, mut forecast: Forecast) {
        for notice in std::mem::take(&mut forecast.notices) {
            self.estimates.demand.announce(&self.env, &mut self.out, notice);
        }
        match forecast.step {
            Step::Hour => self.estimates.demand.set_hourly_forecast(&self.env, forecast),
            Step::FiveMinutes => {
                let running = self.attempts.ids().map(|id| &self.jobs[id]);
                let pool = warm_pool::size(self.caps(), &self.estimates.demand, running, &forecast);
                self.leases.set_warm_pool(self.env.now, pool);
            }
        }
    }

    /// Handles a cluster's facts. Its answers come last, so that they are checked against the new state of
    /// its nodes.
    fn on_cluster_frame(&mut self, cluster: ClusterId, frame: Frame<ClusterFact>) {
        let facts = self.capacity.receive(&self.env, cluster, frame);
        self.leases[cluster].market_mut().set_reported(self.capacity.reported_market(cluster));
        let has_node_changes = facts.iter().any(|fact| matches!(fact, ClusterFact::Node { .. }));
        let mut answers = Vec::new();
        for fact in facts {
            match fact {
                ClusterFact::Answer { job, ticket, verdict } => answers.push((job, ticket, verdict)),
                ClusterFact::Node { node, state } => self.node_controller().on_node(cluster, &node, state),
                ClusterFact::Rank(status) => self.node_controller().on_rank(*status),
                ClusterFact::Market(_) => leasing::on_market_changed(
                    &self.env,
                    &mut self.out,
                    &mut self.leases[cluster],
                    &self.queue,
                ),
                ClusterFact::Listed(node) => self.autoscaler().adopt(cluster, node),
                ClusterFact::EarlierRegion => first_start::on_sign(&mut self.out),
                ClusterFact::Busy { .. }
                | ClusterFact::Found { .. }
                | ClusterFact::LastOrders { .. }
                | ClusterFact::InventoryDone => {}
            }
        }
        let Self { env, peers, estimates, out, jobs, queue, capacity, outbound, .. } = self;
        if has_node_changes {
            capacity.count_shared_gpus(env, cluster);
        }
        let mut claims = ClaimController { env, peers, estimates, out, jobs, queue, capacity, outbound };
        answers
            .into_iter()
            .for_each(|(job, ticket, verdict)| claims.on_answer(cluster, &job, ticket, verdict));
    }

    fn on_peer_frame(&mut self, peer: &RegionName, frame: Frame<PeerEntry>) {
        if !first_start::admits_peer_frame(&mut self.out, &frame) {
            return;
        }
        let Some(changes) = self.peers.receive(&self.env, peer, frame) else { return };
        self.read_ownership_sync(peer);
        self.inbound_controller().drop_read_answers(peer);
        for Change { old, new } in changes {
            match (old, new) {
                (_, Some(row)) => self.on_peer_row(peer, row),
                (Some(PeerEntry::Watch { job, team }), None) => {
                    self.dependency_controller().remove_watcher(peer, job, team)
                }
                (Some(PeerEntry::Prepare(prepare)), None) => {
                    self.inbound_controller().cancel_from(peer, &prepare.job)
                }
                (_, None) => {}
            }
        }
        self.federation().forget_reported(peer);
    }

    fn on_peer_row(&mut self, peer: &RegionName, row: PeerEntry) {
        match row {
            // If this region holds the job, the request is from before the sender gave the job away.
            PeerEntry::Prepare(prepare) if !self.jobs.holds(&prepare.job) => {
                self.inbound_controller().on_prepare(peer, *prepare)
            }
            PeerEntry::Offer(job) => self.on_offer(peer, *job),
            PeerEntry::Reply { job, .. } => self.out.enqueue(&job),
            PeerEntry::Status { job, terms, progress } => {
                if self.federation().on_status(peer, &job, terms, *progress) {
                    self.on_job_ended(&job);
                }
            }
            PeerEntry::Cancel { job } if job.home == *peer => {
                self.jobs.cancel(&self.env, &mut self.out, &job)
            }
            PeerEntry::Watch { job, team } if job.home == self.env.name => {
                self.dependency_controller().add_watcher(peer, &job, team)
            }
            PeerEntry::Ended { job, .. } => self.dependency_controller().notify_waiters(&job),
            PeerEntry::JobResync(job) => self.on_resync(peer, *job),
            PeerEntry::Usage(_) => self.queue.on_usage_changed(),
            PeerEntry::Spending(sums) => {
                self.billing.spend.on_peer_spending(peer.clone(), Arc::unwrap_or_clone(sums))
            }
            PeerEntry::Prepare(_) | PeerEntry::Cancel { .. } | PeerEntry::Watch { .. } => {}
            // The ownership controller reads these from the link.
            PeerEntry::OwnershipSync(_) | PeerEntry::SyncAck { .. } => {}
        }
    }

    fn on_plan(&mut self, mut plan: Plan) {
        if self.plan.accept(&self.env, plan.reported_at, std::mem::take(&mut plan.hours)) {
            self.follow_plan(plan);
        }
    }

    fn follow_plan(&mut self, Plan { reported_at, advice, bookings, prefetch, worth, .. }: Plan) {
        self.out.enqueue_all(&self.plan.begin_plan(reported_at));
        self.plan.set_worth(&self.env, worth);
        advice.iter().for_each(|advice| self.follow_advice(advice));
        if self.plan.mode(&self.env) == PlannerMode::Active {
            for (id, booking) in bookings {
                bookings::accept(&self.env, &mut self.out, &mut self.jobs, &mut self.plan, id, booking);
            }
            self.fetch(&prefetch);
        }
    }

    fn follow_advice(&mut self, advice: &Advice) {
        let id = &advice.job;
        let action =
            advice::action(self.caps(), &self.jobs, &self.outbound, &self.ownership, &self.plan, advice);
        let Self { env, out, jobs, queue, capacity, plan, .. } = self;
        if let Some(limits) = advice.preemption
            && action.as_ref().is_some_and(|action| !matches!(action, Action::Note(_)))
        {
            plan.advise_preemption(
                id.clone(),
                AdvisedPreemption { cluster: env.cluster_named(&advice.cluster), limits },
            );
        }
        match action {
            Some(Action::Preempt) => out.enqueue(id),
            Some(Action::Note(note)) => jobs.note(env, out, id, note),
            Some(Action::HandOff(to)) => self.begin_handoff(id, to),
            Some(Action::MoveTo(cluster, why)) => self.outbound_controller().begin_local(id, cluster, why),
            Some(Action::RentIn(cluster, why)) => {
                jobs.note(env, out, id, Note::MoveBegun { to: advice.cluster.to_string(), why });
                candidates::set_rental(env, out, queue, capacity, id, Some(cluster));
            }
            None => {}
        }
    }
}

/// Methods that answer users' API requests.
impl Region {
    #[deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]
    fn serve(&mut self, caller: &Caller, request: Request) -> Result<Response, ApiError> {
        let Self { env, out, jobs, estimates, capacity, leases, drains, peers, ownership, .. } = self;
        renumbered::check(env, out.counters(), jobs, caller, &request)?;
        routing::job_of(&request).inspect(|id| jobs.load_from_disk(id));
        if let Some(redirect) =
            (Router { env, jobs, capacity, leases, drains, peers, ownership }).redirect(caller, &request)?
        {
            return Ok(redirect);
        }
        Ok(match request {
            Request::Submit(request) => {
                Response::Submitted(Submitter { env, out, jobs, estimates }.submit(caller, *request)?)
            }
            Request::Resubmit(request) => {
                Response::Submitted(Submitter { env, out, jobs, estimates }.resubmit(caller, request)?)
            }
            Request::Preview(spec) => {
                let job = admission::admit(env, estimates, jobs, caller, admission::PREVIEW_SERIAL, *spec)?;
                Response::Admissible(job.id.clone(), self.request_of(&job).into())
            }
            Request::Cancel(id) => {
                changes::check_permission(env, caller, &jobs[&id])?;
                jobs.cancel(env, out, &id);
                self.status_once_reconciled(&id)
            }
            Request::Purge(id) => {
                purge::purge(env, out, jobs, caller, &id)?;
                self.status_once_reconciled(&id)
            }
            Request::Migrate(MigrateRequest { id, to }) => self.migrate(caller, &id, to)?,
            Request::Update(request) => self.update(caller, &request)?,
            Request::Status(id) => Response::Status(self.views().status(&id).into()),
            Request::List(request) => Response::Page(self.views().list(&self.ownership, caller, &request)?),
            Request::Explain(id) => {
                let is_waiting = Phase::of(env, jobs, &id) == Phase::Waiting;
                let request = is_waiting.then(|| self.request_of(&self.jobs[&id]).into());
                Response::Explanation(self.views().explanation(&id).into(), request)
            }
            Request::Prospect(id, request) => Response::Prospect(self.explainer().prospect(&id, &request)),
            Request::AttemptLocation(id) => Response::AttemptLocation(self.views().location(caller, &id)?),
            Request::HasLease(node) => Response::HasLease(leases.cluster_of(&node).is_some()),
            Request::Overview => self.overview(caller),
            Request::Forecast(_) => Response::Forecast(estimates.demand.status(env).into()),
            Request::Plan { with_hours } => {
                Response::Plan(fleet_status::plan_status(self.caps(), &self.plan, caller, with_hours))
            }
            Request::Events(from) => Response::Events(out.feed().page(env, caller, from)),
            Request::Usage(request) => {
                let query = UsageQuery::new(env, &request)?;
                self.billing_controller().post_all();
                Response::Usage(query.page(&self.env, &self.billing.chargeback, caller))
            }
            Request::Drain(drain) => {
                drains.add(env, out, drain.clone());
                Response::Drain(drain)
            }
            Request::Undrain(drain) => {
                drains.remove(env, out, &drain.place).map(|()| Response::Drain(drain))?
            }
            Request::Reclaim(node) => {
                Response::Reclaimed(operations::reclaim(env, out, leases, capacity, node)?)
            }
            Request::Price(request) => {
                let cluster = operations::set_price(env, out, leases, &self.queue, caller, request)?;
                Response::Cluster(fleet_status::cluster_status(env, capacity, leases, cluster))
            }
            Request::Mode(mode) => {
                caller.check_operator()?;
                if self.plan.set_mode(env, out, caller, mode) {
                    out.enqueue_all(self.queue.head().entries.keys());
                }
                Response::Plan(fleet_status::plan_status(self.caps(), &self.plan, caller, false))
            }
            Request::DeclareLost(region) => {
                caller.check_operator()?;
                env.topology.known_region(&region).map_err(|problem| ErrorCode::NotFound.because(problem))?;
                self.ownership_controller().declare_lost(caller.user(), region);
                self.overview(caller)
            }
            Request::Kept(request) => {
                caller.check_operator()?;
                Response::Kept(retention::page(
                    env,
                    jobs,
                    &self.attempts,
                    &self.inbound,
                    &self.off_site,
                    request,
                ))
            }
        })
    }

    fn migrate(&mut self, caller: &Caller, id: &JobId, to: RegionName) -> Result<Response, ApiError> {
        changes::check_permission(&self.env, caller, &self.jobs[id])?;
        if changes::check_migration(&self.env, &self.outbound, &self.ownership, &self.jobs[id], &to)? {
            self.outbound_controller().cancel(id);
            self.out.enqueue(id);
            if to != self.env.name {
                self.begin_handoff(
                    id,
                    Destination {
                        region: to,
                        cluster: None,
                        why: WhyMove::Asked { by: caller.user().clone() },
                    },
                );
            }
        }
        Ok(self.status_once_reconciled(id))
    }

    fn update(&mut self, caller: &Caller, request: &UpdateRequest) -> Result<Response, ApiError> {
        changes::check_permission(&self.env, caller, &self.jobs[&request.id])?;
        for id in changes::check_update(self.caps(), &self.estimates, &self.jobs, request)? {
            if changes::apply_update(&self.env, &mut self.out, &mut self.jobs, caller, &id, request) {
                self.outbound_controller().cancel(&id);
            }
        }
        Ok(self.status_once_reconciled(&request.id))
    }

    /// The job's status after a change to it has taken effect.
    fn status_once_reconciled(&mut self, id: &JobId) -> Response {
        self.reconcile_all();
        Response::Status(self.views().status(id).into())
    }

    fn overview(&self, caller: &Caller) -> Response {
        let Self { jobs, attempts, outbound, drains, peers, ownership, .. } = self;
        let demand = &self.estimates.demand;
        Response::Overview(
            Overview { caps: self.caps(), jobs, attempts, outbound, demand, drains, peers, ownership }
                .status(caller),
        )
    }

    fn request_of(&self, job: &Job) -> SchedulingRequest {
        rent_or_preempt::terms(self.caps(), &self.estimates, &self.plan, job).request
    }
}

/// Lending each view and controller the parts that it names.
impl Region {
    fn caps(&self) -> Caps<'_> {
        let Self { env, capacity, leases, queue, billing, .. } = self;
        Caps { env, capacity, leases, queue, billing }
    }

    fn explainer(&self) -> Explainer<'_> {
        let Self { estimates, jobs, outbound, datasets, plan, peers, .. } = self;
        Explainer { caps: self.caps(), estimates, jobs, outbound, datasets, plan, peers }
    }

    fn views(&self) -> JobViews<'_> {
        JobViews::new(self.explainer(), &self.attempts)
    }

    fn autoscaler(&mut self) -> Autoscaler<'_> {
        let Self { env, inbound, out, jobs, leases, capacity, queue, billing, .. } = self;
        Autoscaler { env, inbound, out, jobs, leases, capacity, queue, billing }
    }

    fn billing_controller(&mut self) -> BillingController<'_> {
        let Self { env, leases, queue, out, capacity, billing, .. } = self;
        BillingController { env, leases, queue, out, capacity, billing }
    }

    fn dependency_controller(&mut self) -> DependencyController<'_> {
        let Self { env, ownership, out, jobs, dependencies, peers, .. } = self;
        DependencyController { env, ownership, out, jobs, dependencies, peers }
    }

    fn federation(&mut self) -> FederationController<'_> {
        let Self { env, outbound, ownership, out, jobs, peers, .. } = self;
        FederationController { env, outbound, ownership, out, jobs, peers }
    }

    fn inbound_controller(&mut self) -> InboundController<'_> {
        let Self { env, leases, out, inbound, peers, queue, capacity, billing, .. } = self;
        InboundController { env, leases, out, inbound, peers, queue, capacity, billing }
    }

    fn node_controller(&mut self) -> NodeController<'_> {
        let Self { env, out, jobs, attempts, capacity, leases, estimates, queue, .. } = self;
        NodeController { env, out, jobs, attempts, capacity, leases, estimates, queue }
    }

    fn outbound_controller(&mut self) -> OutboundController<'_> {
        let Self { env, estimates, ownership, out, jobs, outbound, peers, .. } = self;
        OutboundController { env, estimates, ownership, out, jobs, outbound, peers }
    }

    fn ownership_controller(&mut self) -> OwnershipController<'_> {
        let Self { env, jobs, outbound, out, ownership, peers, .. } = self;
        OwnershipController { env, jobs, outbound, out, ownership, peers }
    }

    fn recovery_controller(&mut self) -> RecoveryController<'_> {
        let Self { env, outbound, ownership, out, jobs, peers, capacity, estimates, .. } = self;
        RecoveryController {
            capacity,
            estimates,
            federation: FederationController { env, outbound, ownership, out, jobs, peers },
        }
    }
}
