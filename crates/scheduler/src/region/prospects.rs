//! Why a job is not running here, with the figures, and when it is likely to be.

use sunward_domain::reason::WhyPending;
use sunward_domain::{Gpus, Job, JobId, JobState, SchedulingRequest, Timestamp, Usd};
use sunward_protocol::agent::Verdict;
use sunward_protocol::api::{Outlook, Prospect, Reason};

use super::Region;
use super::pool::PoolId;
use super::queue::Want;
use crate::allocation::ReservationTable;

/// Behind more jobs than this, a start is not estimated.
const JOBS_PLAYED_THROUGH: usize = 200;

impl Region {
    /// The most telling reason comes first.
    pub(super) fn why_pending(&self, job: &Job) -> Vec<WhyPending> {
        let id = &job.id;
        if self.jobs[id].is_offered {
            return vec![WhyPending::Moving { to: job.progress.holder.clone() }];
        }
        if !self.holds(id) || job.progress.state() != JobState::Pending {
            return Vec::new();
        }
        let array_gate =
            || self.gate(&self.jobs.get(&id.with_task(None)).filter(|_| job.progress.is_throttled)?.job);
        let clearing = || {
            self.claim_of(id)
                .map(|(pool, _)| WhyPending::Clearing { cluster: self.pools[pool].spec.name.clone() })
        };
        let moving = || self.moves.get(id).map(|moving| WhyPending::Moving { to: moving.to.clone() });
        if let Some(why) = array_gate().or_else(|| self.gate(job)).or_else(clearing).or_else(moving) {
            return vec![why];
        }
        let Some(want) = self.queue.get(id) else {
            let never = self.why_never(id, &self.queue_terms(job, self.now).request);
            return if never.is_empty() {
                self.why_no_data(&job.spec.datasets).into_iter().collect()
            } else {
                never
            };
        };
        let bar = match self.queue.head.get(id) {
            Some(place) => place.bar.as_deref().cloned(),
            None => self
                .queue
                .stopped
                .contains_key(&*want.lane)
                .then(|| self.bar_to(&want.request).or_else(|| self.queue.stopped.get(&*want.lane).cloned()))
                .flatten(),
        };
        let rents_from = self
            .rents_from(job, &want.request.needs)
            .into_iter()
            .chain(self.queue_terms(job, self.now).due_at)
            .min();
        self.why_not_here(&want.request, Some(want), bar, rents_from)
    }

    fn why_never(&self, id: &JobId, request: &SchedulingRequest) -> Vec<WhyPending> {
        let obstacles = request.needs.obstacles(&self.topology, &id.home, self.spec());
        obstacles.into_iter().map(|(place, why)| WhyPending::Never { place, why }).collect()
    }

    fn bar_to(&self, request: &SchedulingRequest) -> Option<WhyPending> {
        self.allowance(request, false).map_or_else(Some, |allowance| allowance.bar)
    }

    fn why_not_here(
        &self,
        request: &SchedulingRequest,
        want: Option<&Want>,
        bar: Option<WhyPending>,
        rents_from: Option<Timestamp>,
    ) -> Vec<WhyPending> {
        let id = want.map(|want| &want.rank.job);
        let booking = id.and_then(|id| self.booking(id)).cloned().map(WhyPending::Booked);
        let mut reasons: Vec<_> = bar.into_iter().chain(booking).collect();
        for index in self.pools_for(&request.needs) {
            let (pool, cluster) = (&self.pools[index], self.pools[index].spec.name.clone());
            reasons.extend(self.why_closed(index, request));
            if want.is_some_and(|want| want.rent == Some(index)) {
                let booting = pool.leases.values().filter(|lease| lease.is_booting()).count();
                reasons.push(WhyPending::Renting {
                    cluster,
                    booting,
                    available: pool.leasable(),
                    failed: pool.failed_boots,
                });
            } else if let Some(why) = pool.is_rented().then(|| self.over_cap(id, request, index)).flatten() {
                reasons.extend(Some(why).filter(|why| !reasons.contains(why)));
            } else if pool.is_rented() && want.is_none_or(|want| !want.is_unsupplied) {
                reasons.push(WhyPending::NotRented {
                    cluster,
                    usd_per_gpu_hour: Usd(pool.usd_per_gpu_hour()),
                    cost: self.expected_rent(request, pool),
                    from: rents_from,
                });
            } else if self.stays_open(index, request.least_run) {
                reasons.extend(self.why_no_room(index, request, want));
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

    fn why_closed(&self, pool: PoolId, request: &SchedulingRequest) -> Option<WhyPending> {
        let (table, cluster) = (&self.pools[pool].table, &self.pools[pool].spec.name);
        let mut cordons =
            table.cordons.iter().filter(|cordon| cordon.is_in_the_way(self.now, request.least_run));
        let cordon = cordons.find(|cordon| {
            cordon
                .node
                .as_ref()
                .is_none_or(|node| table.nodes_that_fit(request.needs.shape).any(|free| free == node))
        })?;
        let place = cordon.node.as_ref().map_or(cluster.to_string(), ToString::to_string);
        Some(WhyPending::Closed { place, window: cordon.until.map(|until| (cordon.from, until)) })
    }

    fn why_no_room(&self, pool: PoolId, request: &SchedulingRequest, want: Option<&Want>) -> Vec<WhyPending> {
        let (table, shape, cluster) =
            (&self.pools[pool].table, request.needs.shape, || self.pools[pool].spec.name.clone());
        let open =
            || table.ready_nodes().filter(|(name, _)| table.is_open(name, self.now, request.least_run));
        let free: Gpus = match table.cordons.is_empty() {
            true => table.idle(),
            false => open().map(|(_, node)| node.soon.free_gpus()).sum(),
        };
        let with_room = || open().filter(|(_, node)| node.soon.fits(shape)).count();
        let verdict = want.and_then(|want| want.refusals.get(&pool));
        let mut reasons = vec![match verdict {
            Some(Verdict::HeldFor { job, until }) => {
                WhyPending::HeldFor { cluster: cluster(), job: job.clone(), until: *until }
            }
            _ if free < shape.total_gpus() => {
                WhyPending::Busy { cluster: cluster(), asked: shape.total_gpus(), free }
            }
            _ if with_room() < shape.nodes.into() => WhyPending::Fragmented {
                cluster: cluster(),
                per_node: shape.gpus,
                nodes_asked: shape.nodes,
                nodes_with_room: with_room(),
            },
            _ => WhyPending::Queued { cluster: cluster(), ahead: self.jobs_ahead(pool, request, want).len() },
        }];
        if let Some(Verdict::Reserved { by }) = verdict {
            reasons.push(WhyPending::Reserved { cluster: cluster(), by: *by });
        }
        reasons
    }

    fn jobs_ahead(&self, pool: PoolId, request: &SchedulingRequest, own: Option<&Want>) -> Vec<&Want> {
        let is_ahead = |other: &&Want| {
            other.request.priority >= request.priority && own.is_none_or(|own| own.ticket != other.ticket)
        };
        self.queue
            .head_in_order()
            .into_iter()
            .take_while(is_ahead)
            .filter(|other| other.lane.pools.contains(&pool))
            .collect()
    }

    /// Plays the jobs ahead through the pool's calendar, and then this one.
    fn estimate_start(&self, pool: PoolId, id: &JobId, request: &SchedulingRequest) -> Option<Timestamp> {
        let ahead = Some(self.jobs_ahead(pool, request, self.queue.get(id)))
            .filter(|ahead| ahead.len() <= JOBS_PLAYED_THROUGH)?;
        let mut calendar = ReservationTable::new(&self.pools[pool].table, self.now);
        for want in ahead {
            calendar.reserve(&want.rank.job, &want.request, None);
        }
        let reservation = calendar.reserve(id, request, None)?;
        // What is in the way has outrun its estimate, so only its limit says anything.
        let is_any_moment = reservation.at() == self.now + ReservationTable::MOMENT;
        Some(if is_any_moment { reservation.by() } else { reservation.at() })
    }

    /// How this region looks for a job, whether it waits here, waits elsewhere or is only being thought of.
    pub(super) fn prospect(&self, id: &JobId, request: &SchedulingRequest) -> Prospect {
        let never = self.why_never(id, request);
        let can_run = never.is_empty();
        let bar = can_run
            .then(|| self.why_no_data(&request.needs.datasets).or_else(|| self.bar_to(request)))
            .flatten();
        let paid = self
            .pools_for(&request.needs)
            .filter(|pool| can_run && bar.is_none() && !self.pools[*pool].is_rented());
        let estimated_start = paid.filter_map(|pool| self.estimate_start(pool, id, request)).min();
        let (outlook, reasons) = if !can_run {
            (Outlook::Never, never)
        } else if self.holds(id) {
            (Outlook::NotYet, self.why_pending(self.job(id)))
        } else if estimated_start == Some(self.now) {
            (Outlook::Now, Vec::new())
        } else {
            (Outlook::NotYet, self.why_not_here(request, None, bar, None))
        };
        let reasons = reasons.iter().map(|why| Reason::new(self.now, why)).collect();
        Prospect { region: self.name.clone(), outlook, estimated_start, reasons }
    }
}
