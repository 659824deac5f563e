//! The part of its state database that a region reads when it starts.

use std::collections::BTreeMap;
use std::sync::Arc;

use sunward_domain::demand::ByUrgency;
use sunward_domain::policy::PlannerMode;
use sunward_domain::reason::Note;
use sunward_domain::{ClusterName, DatasetName, Duration, JobId, NodeName, RegionName, Timestamp};
use sunward_protocol::agent::{OwnershipSync, Usage};
use sunward_protocol::api::{PriceRequest, UsageGroup, UsageRow, UsageTotals};

use super::records::{
    Counters, FirstStart, JobRecord, LeaseRecord, Receipt, Record, Renumbering, SpendHistory,
};
use crate::machine::next_session;
use crate::region::stats::{Arrived, DurationProfile, Reclaims};

/// How far the clock of the machine that restores a backup may be behind that of the machine that was lost.
const CLOCK_ALLOWANCE: Duration = Duration::hours(1);
/// Upper bounds on the rates at which a region can have used up ids since its backup.
const JOBS_PER_SECOND: u64 = 10_000;
const LEASES_PER_SECOND: u64 = 10;
/// An upper bound on the restarts since a backup. Each adds one to a session number that is ahead of the
/// clock.
const RESTARTS: u64 = 10_000;

/// What a region finds on its disk when it starts.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Stored {
    pub counters: Counters,
    /// The records are boxed, because inserting rising ids leaves a B-tree's nodes half empty.
    pub jobs: BTreeMap<JobId, Box<JobRecord>>,
    pub receipts: BTreeMap<(RegionName, JobId), Receipt>,
    pub leases: BTreeMap<NodeName, LeaseRecord>,
    pub arrivals: BTreeMap<i64, Vec<Arrived>>,
    pub durations: ByUrgency<DurationProfile>,
    pub usage: (Timestamp, Vec<Usage>),
    pub drains: BTreeMap<NodeName, bool>,
    pub prices: BTreeMap<ClusterName, PriceRequest>,
    pub reclaims: BTreeMap<ClusterName, Reclaims>,
    pub spend: SpendHistory,
    pub charges: BTreeMap<UsageGroup, UsageTotals>,
    pub charged_until: Timestamp,
    pub planner_mode: PlannerMode,
    pub fetched: BTreeMap<DatasetName, String>,
    pub syncs: BTreeMap<RegionName, OwnershipSync>,
    pub silent_since: BTreeMap<RegionName, Timestamp>,
    pub log_position: Option<u64>,
}

impl Stored {
    pub fn apply(&mut self, record: Record) {
        match record {
            Record::Counters(counters) => self.counters = counters,
            Record::Job(record) => drop(self.jobs.insert(record.job.id.clone(), record)),
            Record::ForgetJob(id) => drop(self.jobs.remove(&id)),
            Record::Receipt(receipt) => {
                drop(self.receipts.insert((receipt.from.clone(), receipt.job.clone()), receipt))
            }
            Record::ForgetReceipt(from, job) => drop(self.receipts.remove(&(from, job))),
            Record::Lease(node, lease) => drop(self.leases.insert(node, lease)),
            Record::ForgetLease(node) => drop(self.leases.remove(&node)),
            Record::Arrivals(hour, gpus) => _ = self.arrivals.insert(hour, gpus),
            Record::ForgetArrivals(hour) => _ = self.arrivals.remove(&hour),
            Record::DurationProfile(durations) => self.durations = *durations,
            Record::Usage(as_of, rows) => self.usage = (as_of, rows),
            Record::Drain(place, force) => _ = self.drains.insert(place, force),
            Record::ForgetDrain(place) => _ = self.drains.remove(&place),
            Record::Price(price) => _ = self.prices.insert(price.cluster.clone(), price),
            Record::Reclaims(cluster, reclaims) => _ = self.reclaims.insert(cluster, *reclaims),
            Record::SpendHistory(spend) => self.spend = spend,
            Record::Charge(row) => _ = self.charges.insert(row.group, row.totals),
            Record::ForgetCharge(group) => _ = self.charges.remove(&group),
            Record::ChargedUntil(time) => self.charged_until = time,
            Record::PlannerMode(mode) => self.planner_mode = mode,
            Record::Fetched(dataset, place) => _ = self.fetched.insert(dataset, place),
            Record::OwnershipSync(home, sync) => _ = self.syncs.insert(home, sync),
            Record::SilentSince(region, time) => _ = self.silent_since.insert(region, time),
            Record::ForgetSilence(region) => _ = self.silent_since.remove(&region),
            Record::LogPosition(position) => self.log_position = Some(position),
            Record::ForgetLogPosition => self.log_position = None,
            Record::Finished(_)
            | Record::ForgetFinished(_)
            | Record::JobKey(..)
            | Record::ForgetJobKey(..)
            | Record::Archived(_)
            | Record::ForgetArchived(_)
            | Record::Audit(..)
            | Record::ForgetAudit(_) => {}
        }
    }

    /// Turns a backup of `region` into the state of a new incarnation, which starts by recovering. Its ids
    /// lie above any that can have been used since the backup, however often that backup is restored.
    pub fn bump_incarnation(&mut self, region: &RegionName, taken_at: Timestamp, now: Timestamp) {
        let seconds = ((now - taken_at).at_least_zero() + CLOCK_ALLOWANCE).millis().unsigned_abs() / 1000;
        let skip = |last: u64, rate: u64| (last + seconds * rate).next_multiple_of(rate);
        let counters = &mut self.counters;
        counters.last_job = skip(counters.last_job, JOBS_PER_SECOND);
        counters.last_lease = skip(counters.last_lease, LEASES_PER_SECOND);
        counters.session = next_session(counters.session + RESTARTS, now + CLOCK_ALLOWANCE);
        counters.first_start = FirstStart::Settled;

        // Anything that involved a peer or a provider may have changed since. The recovery asks them.
        self.jobs.retain(|id, _| id.home == *region);
        for record in self.jobs.values_mut() {
            record.is_offered = false;
            record.mark_as_restored(taken_at);
        }
        self.log_position = None;
        self.receipts.clear();
        self.leases.clear();
        let sync = self.syncs.entry(region.clone()).or_default();
        sync.number = counters.session;
        sync.incarnation = counters.session;
        sync.is_open = true;
        sync.is_recovering = true;
    }

    /// Adds the jobs and settings that a region accepted while it mistook itself for new. The jobs get new ids, since
    /// the earlier region has given the same ones to others.
    pub fn add_jobs_of(&mut self, region: &RegionName, mistaken: Self, now: Timestamp) {
        let offset = self.counters.last_job;
        let renumber = |id: &mut JobId| id.serial += if id.home == *region { offset } else { 0 };
        let last_job = mistaken.counters.last_job;
        self.counters.last_job += last_job;
        self.counters.renumbering = Some(Renumbering { last_job, offset, at: now });
        self.drains.extend(mistaken.drains);
        self.prices.extend(mistaken.prices);
        if mistaken.planner_mode != PlannerMode::default() {
            self.planner_mode = mistaken.planner_mode;
        }
        for (old_id, mut record) in mistaken.jobs.into_iter().filter(|(id, _)| id.home == *region) {
            let job = &mut record.job;
            renumber(&mut job.id);
            let dependencies = Arc::make_mut(&mut job.spec).after.iter_mut().chain(&mut job.progress.awaits);
            dependencies.for_each(|dependency| renumber(&mut dependency.job));
            job.progress.note(now, Note::Renumbered { from: old_id });
            self.jobs.insert(job.id.clone(), record);
        }
    }

    /// The records that, applied to an empty state, give this one.
    pub fn into_records(self) -> impl Iterator<Item = Record> {
        let Self {
            counters,
            jobs,
            receipts,
            leases,
            arrivals,
            durations,
            usage,
            drains,
            prices,
            reclaims,
            spend,
            charges,
            charged_until,
            planner_mode,
            fetched,
            syncs,
            silent_since,
            log_position,
        } = self;
        let single = [
            Record::Counters(counters),
            Record::DurationProfile(durations.into()),
            Record::Usage(usage.0, usage.1),
            Record::SpendHistory(spend),
            Record::ChargedUntil(charged_until),
            Record::PlannerMode(planner_mode),
        ];
        (single.into_iter())
            .chain(jobs.into_values().map(Record::Job))
            .chain(receipts.into_values().map(Record::Receipt))
            .chain(leases.into_iter().map(|(node, lease)| Record::Lease(node, lease)))
            .chain(arrivals.into_iter().map(|(hour, gpus)| Record::Arrivals(hour, gpus)))
            .chain(drains.into_iter().map(|(place, force)| Record::Drain(place, force)))
            .chain(prices.into_values().map(Record::Price))
            .chain(reclaims.into_iter().map(|(cluster, reclaims)| Record::Reclaims(cluster, reclaims.into())))
            .chain(
                charges.into_iter().map(|(group, totals)| Record::Charge(UsageRow { group, totals }.into())),
            )
            .chain(fetched.into_iter().map(|(dataset, place)| Record::Fetched(dataset, place)))
            .chain(syncs.into_iter().map(|(home, sync)| Record::OwnershipSync(home, sync)))
            .chain(silent_since.into_iter().map(|(region, time)| Record::SilentSince(region, time)))
            .chain(log_position.map(Record::LogPosition))
    }
}
