//! Explains why a job is not running here, with the figures, and estimates when it will be.

use sunward_domain::reason::WhyPending;
use sunward_domain::{Job, JobId, Needs, NodeName, SchedulingRequest, Timestamp, Usd};
use sunward_protocol::agent::Verdict;
use sunward_protocol::api::{Outlook, Prospect, Reason};

use crate::allocation::ReservationTable;
use crate::region::env::{ClusterId, Env};
use crate::region::rules::caps::Caps;
use crate::region::rules::fair_share::FairShareSnapshot;
use crate::region::rules::phase::Phase;
use crate::region::rules::terms::QueueTerms;
use crate::region::rules::{caps, phase, query};
use crate::region::state::{Datasets, Estimates, Jobs, Outbound, Peers, PlanState, QueueEntry};
use crate::region::stats::Shortage;

/// The most jobs ahead for which a start time is still estimated.
const MAX_JOBS_AHEAD: usize = 200;

/// A read-only view of everything that can keep a job waiting.
pub struct Explainer<'a> {
    pub caps: Caps<'a>,
    pub estimates: &'a Estimates,
    pub jobs: &'a Jobs,
    pub outbound: &'a Outbound,
    pub datasets: &'a Datasets,
    pub plan: &'a PlanState,
    pub peers: &'a Peers,
}

impl Explainer<'_> {
    /// Why a job is not running, with the most useful reason first. It is empty if the job is not pending
    /// here.
    pub fn why_pending(&self, job: &Job) -> Vec<WhyPending> {
        let env = self.caps.env;
        match Phase::of(env, self.jobs, &job.id) {
            Phase::Offered => vec![WhyPending::Moving { to: job.progress.holder.clone() }],
            Phase::Blocked(why) => {
                // A task that has not been released waits for whatever blocks its array.
                let array =
                    if job.progress.is_throttled { self.jobs.get(&job.id.with_task(None)) } else { None };
                vec![array.and_then(|array| phase::blocker(env, array)).unwrap_or(why)]
            }
            Phase::Waiting => self.why_waiting(job),
            Phase::Remote | Phase::Array | Phase::Running | Phase::Ended => Vec::new(),
        }
    }

    fn why_waiting(&self, job: &Job) -> Vec<WhyPending> {
        let Caps { env, capacity, queue, .. } = self.caps;
        if let Some((cluster, _)) = capacity.claim_of(&job.id) {
            return vec![WhyPending::Clearing { cluster: env.cluster(cluster).name.clone() }];
        }
        if let Some(moving) = self.outbound.get(&job.id) {
            return vec![WhyPending::Moving { to: moving.to().clone() }];
        }
        let Some(entry) = queue.get(&job.id) else {
            let never = why_never(env, &job.id, &job.needs(&env.policy));
            return if never.is_empty() {
                self.datasets.why_missing(env, &job.spec.datasets).into_iter().collect()
            } else {
                never
            };
        };
        let quota = match queue.head().entries.get(&job.id) {
            Some(place) => place.paid_blocker.as_deref().cloned(),
            None => queue
                .limit_on(entry)
                .map(|of_first| self.quota_on(&entry.request).unwrap_or_else(|| of_first.clone())),
        };
        let due_at = QueueTerms::new(env, self.estimates, job, env.now).due_at;
        let rents_from =
            query::rents_from(env, self.plan, job, &entry.request.needs).into_iter().chain(due_at).min();
        self.why_not_placed(&entry.request, Some(entry), quota, rents_from)
    }

    /// The limit or guarantee that would keep this request from owned or reserved nodes if it went next.
    /// `None` if there is none.
    fn quota_on(&self, request: &SchedulingRequest) -> Option<WhyPending> {
        let Caps { env, capacity, queue, .. } = self.caps;
        let allowance = FairShareSnapshot::new(env, capacity, queue, self.peers).allowance(request, false);
        allowance.map_or_else(Some, |allowance| allowance.paid_blocker)
    }

    /// The reasons of each cluster that could run the request. `entry` is `None` for a job that is not queued
    /// here.
    fn why_not_placed(
        &self,
        request: &SchedulingRequest,
        entry: Option<&QueueEntry>,
        blocker: Option<WhyPending>,
        rents_from: Option<Timestamp>,
    ) -> Vec<WhyPending> {
        let Caps { env, capacity, leases, .. } = self.caps;
        let id = entry.map(QueueEntry::job);
        let booking = id.and_then(|id| self.plan.booking(env, id)).cloned().map(WhyPending::Booked);
        let mut reasons: Vec<_> = blocker.into_iter().chain(booking).collect();
        for cluster in env.clusters_for(&request.needs) {
            let name = env.cluster(cluster).name.clone();
            let leases = &leases[cluster];
            reasons.extend(self.why_cordoned(cluster, request));
            if entry.is_some_and(|entry| entry.renting_in == Some(cluster)) {
                let booting = leases.booting().count();
                reasons.push(WhyPending::Renting {
                    cluster: name,
                    booting,
                    available: leases.leasable(env.now),
                    failed: leases.failed_boots(),
                });
            } else if env.is_rented(cluster)
                && let Some(over_cap) = self.caps.why_over(id, request, cluster)
            {
                reasons.extend(Some(over_cap).filter(|why| !reasons.contains(why)));
            } else if let Some(Shortage { why, until, .. }) = leases.shortage(env.now)
                && leases.leasable(env.now) < request.needs.shape.nodes.into()
            {
                reasons.push(WhyPending::Refused { cluster: name, why, until });
            } else if self.could_rent(cluster, request) && entry.is_none_or(|entry| !entry.is_unsupplied) {
                reasons.push(WhyPending::NotRented {
                    cluster: name,
                    usd_per_gpu_hour: Usd(leases.market().usd_per_gpu_hour()),
                    cost: caps::expected_rent(request, leases),
                    from: rents_from.map(|from| from.max(env.now)),
                });
            } else if capacity.stays_open(env, cluster, request.least_run) {
                reasons.extend(self.why_full(cluster, request, entry));
            }
        }
        reasons.sort_by_key(|why| match why {
            WhyPending::Renting { .. }
            | WhyPending::Closed { .. }
            | WhyPending::Booked(_)
            | WhyPending::OverCap { .. } => 0,
            WhyPending::NotRented { .. } => 2,
            _ => 1,
        });
        reasons
    }

    /// Whether the cluster is rented, and has nodes to lease or room for the job on those that it has.
    fn could_rent(&self, cluster: ClusterId, request: &SchedulingRequest) -> bool {
        let Caps { env, capacity, leases, .. } = self.caps;
        let shape = request.needs.shape;
        let has_room = || capacity.table(cluster).nodes_that_fit(shape).count() >= shape.nodes.into();
        env.is_rented(cluster) && (leases[cluster].leasable(env.now) > 0 || has_room())
    }

    /// The first cordon that covers the whole cluster, or a node on which the job would otherwise fit.
    fn why_cordoned(&self, cluster: ClusterId, request: &SchedulingRequest) -> Option<WhyPending> {
        let env = self.caps.env;
        let table = self.caps.capacity.table(cluster);
        let would_fit = |node: &NodeName| table.nodes_that_fit(request.needs.shape).any(|free| free == node);
        let mut in_the_way =
            table.cordons.iter().filter(|cordon| cordon.is_in_the_way(env.now, request.least_run));
        let cordon = in_the_way.find(|cordon| cordon.node.as_ref().is_none_or(would_fit))?;
        let place = cordon.node.as_ref().map_or(env.cluster(cluster).name.to_string(), ToString::to_string);
        Some(WhyPending::Closed { place, window: cordon.until.map(|until| (cordon.from, until)) })
    }

    fn why_full(
        &self,
        cluster: ClusterId,
        request: &SchedulingRequest,
        entry: Option<&QueueEntry>,
    ) -> Vec<WhyPending> {
        let env = self.caps.env;
        let table = self.caps.capacity.table(cluster);
        let shape = request.needs.shape;
        let name = || env.cluster(cluster).name.clone();
        let open = || table.open_nodes(env.now, request.least_run);
        let free = if table.cordons.is_empty() {
            table.idle()
        } else {
            open().map(|node| node.soon.free_gpus()).sum()
        };
        let fitting = || open().filter(|node| node.soon.fits(shape)).count();
        let with_resources = || open().filter(|node| node.soon.has_resources_for(shape)).count();
        let verdict = entry.and_then(|entry| entry.refusals.get(&cluster));
        let mut reasons = vec![match verdict {
            Some(Verdict::HeldFor { job, until }) => {
                WhyPending::HeldFor { cluster: name(), job: job.clone(), until: *until }
            }
            _ if free < shape.total_gpus() => {
                WhyPending::Busy { cluster: name(), asked: shape.total_gpus(), free }
            }
            _ if fitting() < shape.nodes.into() && with_resources() >= shape.nodes.into() => {
                WhyPending::RankLimit { cluster: name(), nodes: with_resources() - fitting() }
            }
            _ if fitting() < shape.nodes.into() => WhyPending::Fragmented {
                cluster: name(),
                per_node: shape.gpus,
                nodes_asked: shape.nodes,
                nodes_with_room: fitting(),
            },
            _ => {
                WhyPending::Queued { cluster: name(), ahead: self.jobs_ahead(cluster, request, entry).len() }
            }
        }];
        if let Some(Verdict::Reserved { by }) = verdict {
            reasons.push(WhyPending::Reserved { cluster: name(), by: *by });
        }
        // With no node left, the unhealthy ones are the whole reason. Otherwise they only add to it.
        if let Some(unhealthy) = self.why_unhealthy(cluster) {
            reasons.insert(if open().next().is_none() { 0 } else { reasons.len() }, unhealthy);
        }
        reasons
    }

    /// Names the first of the cluster's unhealthy nodes, and counts the rest. `None` if there is none.
    fn why_unhealthy(&self, cluster: ClusterId) -> Option<WhyPending> {
        let mut nodes = self.caps.capacity.unhealthy_nodes(cluster);
        let (node, why) = nodes.next()?;
        Some(WhyPending::Unhealthy { node: node.clone(), why: why.clone(), others: nodes.count() })
    }

    fn jobs_ahead(
        &self,
        cluster: ClusterId,
        request: &SchedulingRequest,
        own: Option<&QueueEntry>,
    ) -> Vec<&QueueEntry> {
        let is_ahead = |other: &&QueueEntry| {
            other.request.priority >= request.priority && own.is_none_or(|own| own.ticket != other.ticket)
        };
        let ahead = self.caps.queue.head_in_order().into_iter().take_while(is_ahead);
        ahead.filter(|other| other.sub_queue.clusters.contains(&cluster)).collect()
    }

    /// When the job is likely to start in a cluster, if the jobs ahead of it are given reservations first.
    /// `None` if too many jobs are ahead, or no reservation is possible.
    fn estimate_start(
        &self,
        cluster: ClusterId,
        id: &JobId,
        request: &SchedulingRequest,
    ) -> Option<Timestamp> {
        let Caps { env, capacity, queue, .. } = self.caps;
        let ahead = self.jobs_ahead(cluster, request, queue.get(id));
        if ahead.len() > MAX_JOBS_AHEAD {
            return None;
        }
        let mut reservations = ReservationTable::new(capacity.table(cluster), env.now);
        for entry in ahead {
            reservations.reserve(entry.job(), &entry.request, None);
        }
        let reservation = reservations.reserve(id, request, None)?;
        // If the job in the way has outrun its estimate, only its time limit says anything about its end.
        let is_overdue = reservation.at() == env.now + ReservationTable::MOMENT;
        Some(if is_overdue { reservation.by() } else { reservation.at() })
    }

    /// Whether and when this region could run a job. The job may wait here, wait elsewhere or be only a
    /// preview.
    pub fn prospect(&self, id: &JobId, request: &SchedulingRequest) -> Prospect {
        let env = self.caps.env;
        let prospect = |outlook, estimated_start, reasons: Vec<WhyPending>| {
            let reasons = reasons.iter().map(|why| Reason::new(env.now, why)).collect();
            Prospect { region: env.name.clone(), outlook, estimated_start, reasons }
        };
        let never = why_never(env, id, &request.needs);
        if !never.is_empty() {
            return prospect(Outlook::Never, None, never);
        }
        let blocker =
            self.datasets.why_missing(env, &request.needs.datasets).or_else(|| self.quota_on(request));
        let paid_for =
            env.clusters_for(&request.needs).filter(|cluster| blocker.is_none() && !env.is_rented(*cluster));
        let start = paid_for.filter_map(|cluster| self.estimate_start(cluster, id, request)).min();
        match self.jobs.held(id) {
            Some(job) => prospect(Outlook::NotYet, start, self.why_pending(job)),
            None if start == Some(env.now) => prospect(Outlook::Now, start, Vec::new()),
            None => prospect(Outlook::NotYet, start, self.why_not_placed(request, None, blocker, None)),
        }
    }
}

fn why_never(env: &Env, id: &JobId, needs: &Needs) -> Vec<WhyPending> {
    let obstacles = needs.obstacles(&env.topology, &id.home, env.spec());
    obstacles.into_iter().map(|(place, why)| WhyPending::Never { place, why }).collect()
}
