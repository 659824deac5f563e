//! What the region makes of the planner's plan, and whether it follows it at all.

use std::collections::BTreeMap;

use sunward_domain::policy::PlannerMode;
use sunward_domain::reason::{Booking, FleetNote, Note};
use sunward_domain::{JobId, Timestamp};
use sunward_protocol::agent::{Advice, JobVersion, Plan};
use sunward_protocol::api::{Caller, Event, PlannedHour, Reason, RegionPlan};

use super::pool::PoolId;
use super::{Record, Region};

const PLANS_UNTIL_ADVICE_EXPIRES: f64 = 2.0;
/// The coming hours are sent with every fifth plan.
const PLANS_UNTIL_HOURS_EXPIRE: f64 = 12.0;
const BOOKINGS_SHOWN: usize = 10;

/// The latest that the planner has said.
#[derive(Default)]
pub(super) struct Planning {
    pub mode: PlannerMode,
    reported_at: Timestamp,
    bookings: BTreeMap<JobId, Booking>,
    hours: Option<(Timestamp, Vec<PlannedHour>)>,
}

impl Planning {
    pub fn new(mode: PlannerMode) -> Self {
        Self { mode, ..Self::default() }
    }
}

impl Region {
    pub(super) fn planner_mode(&self) -> PlannerMode {
        if self.policy.planner.enabled { self.planning.mode } else { PlannerMode::Paused }
    }

    /// Moves that have begun are seen through.
    pub(super) fn set_planner_mode(&mut self, caller: &Caller, mode: PlannerMode) {
        if std::mem::replace(&mut self.planning.mode, mode) != mode {
            self.out.records.push(Record::PlannerMode(mode));
            self.record(FleetNote::PlannerSet { by: caller.user().clone(), mode });
            self.marked.extend(self.queue.head.keys().cloned());
        }
    }

    fn is_within(&self, plans: f64, time: Timestamp) -> bool {
        self.planner_mode() != PlannerMode::Paused && self.now - time <= self.policy.timing.plan_every * plans
    }

    pub(super) fn hear_plan(&mut self, Plan { reported_at, advice, bookings, prefetch, hours }: Plan) {
        if !self.is_within(PLANS_UNTIL_ADVICE_EXPIRES, reported_at) {
            return;
        }
        self.planning.reported_at = reported_at;
        if !hours.is_empty() {
            self.planning.hours = Some((reported_at, hours));
        }
        advice.into_iter().for_each(|one| self.consider(one));
        self.planning.bookings.clear();
        if self.planner_mode() == PlannerMode::Active {
            bookings.into_iter().for_each(|(job, booking)| self.book(job, booking));
            self.fetch(&prefetch);
        }
    }

    /// The booking is renewed each round. The job's history gets it once for each wait.
    fn book(&mut self, id: JobId, booking: Booking) {
        if self.holds(&id) && self.job(&id).progress.live().is_none() {
            if !matches!(self.job(&id).progress.notes.last(), Some((_, Note::Booked(_)))) {
                self.note(&id, Note::Booked(booking.clone()));
            }
            self.planning.bookings.insert(id, booking);
        }
    }

    pub(super) fn booking(&self, id: &JobId) -> Option<&Booking> {
        let is_fresh = self.is_within(PLANS_UNTIL_ADVICE_EXPIRES, self.planning.reported_at);
        self.planning.bookings.get(id).filter(|_| is_fresh)
    }

    /// Advice is only ever about the job as it was reported, so stale or doubled advice does nothing.
    fn consider(&mut self, Advice { job: id, version, cluster, why }: Advice) {
        let Some((region, spec)) =
            self.topology.cluster(&cluster).filter(|_| self.is_as_reported(&id, version))
        else {
            return;
        };
        let needs = self.job(&id).needs(&self.policy);
        if needs
            .check_region(&self.topology, &id.home, region)
            .and_then(|()| needs.check_cluster(spec))
            .is_err()
        {
            return;
        }
        match self.pool_named(&cluster) {
            _ if self.planner_mode() == PlannerMode::Advising => {
                if !matches!(self.job(&id).progress.notes.last(), Some((_, Note::Advised { to, .. })) if *to == cluster)
                {
                    self.note(&id, Note::Advised { to: cluster, why });
                }
            }
            None => self.begin_handoff(&id, region.name.clone(), Some(cluster), why),
            Some(pool) if version.running => self.begin_local_move(&id, pool, why),
            Some(pool) if self.pools[pool].is_rented() && self.may_rent(&id, pool) => {
                self.note(&id, Note::MoveBegun { to: cluster.to_string(), why });
                self.set_rental(&id, Some(pool));
            }
            Some(_) => {}
        }
    }

    fn is_as_reported(&self, id: &JobId, version: JobVersion) -> bool {
        self.plannable(id).is_some_and(|job| JobVersion::from(&job.progress) == version)
            && (version.running || self.is_roomless(id))
    }

    fn may_rent(&self, id: &JobId, pool: PoolId) -> bool {
        self.queue.get(id).is_some_and(|want| self.over_cap(Some(id), &want.request, pool).is_none())
    }

    pub(super) fn plan_status(&self, caller: &Caller, with_hours: bool) -> RegionPlan {
        let hours =
            self.planning.hours.clone().filter(|(at, _)| self.is_within(PLANS_UNTIL_HOURS_EXPIRE, *at));
        let is_visible = |id: &&JobId| {
            self.queue.get(id).is_some_and(|want| caller.may_see_team(&want.request.account.team))
        };
        let bookings = self.planning.bookings.keys().filter(is_visible).filter_map(|id| {
            let reason = Reason::new(self.planning.reported_at, &Note::Booked(self.booking(id)?.clone()));
            Some(Event { region: self.name.clone(), job: Some(id.clone()), reason })
        });
        RegionPlan {
            region: self.name.clone(),
            timezone: self.spec().timezone,
            mode: self.planner_mode(),
            planned_at: hours.as_ref().map(|(at, _)| *at),
            marginal_usd_per_gpu_hour: hours
                .iter()
                .flat_map(|(_, hours)| hours)
                .map(|hour| hour.marginal_usd_per_gpu_hour)
                .collect(),
            hours: hours.filter(|_| with_hours).map(|(_, hours)| hours).unwrap_or_default(),
            bookings: bookings.take(BOOKINGS_SHOWN).collect(),
            spent_since: self.policy.renting.cap_period.around(self.now).start,
            spend: self.spend_status(caller),
        }
    }
}
