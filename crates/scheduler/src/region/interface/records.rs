//! What a region stores on disk. It rebuilds everything else from this, and from its nodes and peers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sunward_domain::demand::ByUrgency;
use sunward_domain::policy::PlannerMode;
use sunward_domain::{
    ClusterName, DatasetName, Duration, Job, JobId, NodeName, RegionName, Timestamp, is_default,
};
use sunward_protocol::agent::{OwnershipSync, Spend, Spending, Usage};
use sunward_protocol::api::{Grouping, JobStatus, PriceRequest, UsageGroup, UsageRow, UsageTotals};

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

/// The highest numbers that the region has used.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    pub session: u64,
    pub last_job: u64,
    pub last_lease: u64,
    /// The session in which the region began as a new one, or 0 if that is not known. Anything that is older
    /// belongs to an earlier region of the same name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub first_session: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    pub job: Job,
    /// The idempotency key that the job was submitted with. Only the job's home has it.
    pub key: Option<String>,
    /// Whether this region has offered the job to `job.progress.holder`, and has had no answer yet.
    pub is_offered: bool,
    /// If the record has been restored, the time of the backup or copy that it came from. The recovery clears
    /// it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub restored_as_of: Option<Timestamp>,
}

impl JobRecord {
    pub fn new(job: Job, key: Option<String>) -> Box<Self> {
        Box::new(Self { job, key, is_offered: false, restored_as_of: None })
    }

    fn mark_as_restored(&mut self, as_of: Timestamp) {
        if self.job.progress.ending.is_none() {
            self.restored_as_of.get_or_insert(as_of);
        }
    }
}

/// This region's answer to an offer. It is kept until the sender withdraws the offer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    pub from: RegionName,
    pub job: JobId,
    pub epoch: u32,
    pub accepted: bool,
}

/// A lease. It is stored before its node is created, and removed only when the provider no longer has the
/// node.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LeaseRecord {
    pub cluster: ClusterName,
    pub is_wanted: bool,
}

/// What the region has spent, for the spending caps.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SpendHistory {
    /// The spend of each day, by the number of days since 1970.
    pub(crate) days: BTreeMap<i64, Spend>,
    /// The time up to which rent has accrued.
    pub(crate) as_of: Timestamp,
    /// The last report of each other region.
    pub(crate) peers: BTreeMap<RegionName, Spending>,
}

/// One change to [`Stored`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    Counters(Counters),
    Job(Box<JobRecord>),
    ForgetJob(JobId),
    Receipt(Receipt),
    ForgetReceipt(RegionName, JobId),
    Lease(NodeName, LeaseRecord),
    ForgetLease(NodeName),
    /// The GPUs that the jobs submitted in one hour asked for, by the number of that hour.
    Arrivals(i64, Vec<Arrived>),
    ForgetArrivals(i64),
    #[serde(rename = "stays")]
    DurationProfile(Box<ByUrgency<DurationProfile>>),
    /// Each account's average usage, and the time at which it was computed.
    Usage(Timestamp, Vec<Usage>),
    /// A drained node, cluster or region, and whether it was drained with `--force`.
    Drain(NodeName, bool),
    ForgetDrain(NodeName),
    Price(PriceRequest),
    Reclaims(ClusterName, Box<Reclaims>),
    #[serde(rename = "accounts")]
    SpendHistory(SpendHistory),
    /// What one account has used on one day, under one purchase type.
    Charge(Box<UsageRow>),
    ForgetCharge(Box<UsageGroup>),
    /// The time up to which the charges are complete.
    ChargedUntil(Timestamp),
    PlannerMode(PlannerMode),
    /// A dataset, and the place that it was copied to.
    Fetched(DatasetName, String),
    /// The latest ownership sync of this region, or of another.
    #[serde(rename = "roll")]
    OwnershipSync(RegionName, OwnershipSync),
    /// A finished job that its home is forgetting. The driver moves these to the archive.
    Archived(Box<JobStatus>),
    ForgetArchived(JobId),
    /// Lines of the audit log, which the driver stores here so that every backup and copy has them.
    Audit(AuditPosition, String),
    ForgetAudit(AuditPosition),
    /// The last entry of the log that the region shares with its standby. Only the driver writes it.
    LogPosition(u64),
    ForgetLogPosition,
}

/// A place in the files of the audit log.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct AuditPosition {
    pub file: u64,
    pub offset: u64,
}

impl AuditPosition {
    pub fn key(self) -> String {
        format!("{}{:08}/{:012}", Record::AUDIT, self.file, self.offset)
    }
}

/// The other regions that a record may be copied to.
#[derive(Debug, Clone, PartialEq)]
pub enum Reach {
    Anywhere,
    /// Those in this jurisdiction.
    Within(String),
    Nowhere,
}

impl Reach {
    /// Whether the record may go to a region whose route from here lies within all of `jurisdictions`.
    pub fn includes(&self, jurisdictions: &[String]) -> bool {
        match self {
            Self::Anywhere => true,
            Self::Within(residency) => jurisdictions.iter().any(|name| name.eq_ignore_ascii_case(residency)),
            Self::Nowhere => false,
        }
    }
}

impl Record {
    /// The prefix of the keys of `Archived` records.
    pub const ARCHIVED: &str = "archived/";
    /// The prefix of the keys of `Audit` records.
    pub const AUDIT: &str = "audit/";

    /// Whether the record with this key is part of [`Stored`]. The others stay on disk until they are needed.
    pub fn is_loaded_at_start(key: &str) -> bool {
        ![Self::ARCHIVED, Self::AUDIT].iter().any(|prefix| key.starts_with(prefix))
    }

    /// The database key of this record. A later record with the same key replaces it.
    pub fn key(&self) -> String {
        match self {
            Self::Counters(_) => "counters".into(),
            Self::Job(record) => format!("job/{}", record.job.id),
            Self::ForgetJob(id) => format!("job/{id}"),
            Self::Receipt(Receipt { from, job, .. }) | Self::ForgetReceipt(from, job) => {
                format!("receipt/{from}/{job}")
            }
            Self::Lease(node, _) | Self::ForgetLease(node) => format!("lease/{node}"),
            Self::Arrivals(hour, _) | Self::ForgetArrivals(hour) => format!("arrivals/{hour}"),
            Self::DurationProfile(_) => "stays".into(),
            Self::Usage(..) => "usage".into(),
            Self::Drain(place, _) | Self::ForgetDrain(place) => format!("drain/{place}"),
            Self::Price(price) => format!("price/{}", price.cluster),
            Self::Reclaims(cluster, _) => format!("reclaims/{cluster}"),
            Self::SpendHistory(_) => "accounts".into(),
            Self::Charge(row) => charge_key(&row.group),
            Self::ForgetCharge(group) => charge_key(group),
            Self::ChargedUntil(_) => "charged-until".into(),
            Self::PlannerMode(_) => "planner-mode".into(),
            Self::Fetched(dataset, _) => format!("fetched/{dataset}"),
            Self::OwnershipSync(home, _) => format!("roll/{home}"),
            Self::Archived(job) => format!("{}{}", Self::ARCHIVED, job.summary.id),
            Self::ForgetArchived(id) => format!("{}{id}", Self::ARCHIVED),
            Self::Audit(position, _) | Self::ForgetAudit(position) => position.key(),
            Self::LogPosition(_) | Self::ForgetLogPosition => "log-position".into(),
        }
    }

    /// Notes on an unfinished job that it has come from a backup or copy of the time `as_of`.
    pub fn mark_as_restored(&mut self, as_of: Timestamp) {
        if let Self::Job(record) = self {
            record.mark_as_restored(as_of);
        }
    }

    pub fn reach(&self) -> Reach {
        match self {
            Self::Job(record) => record.job.spec.residency.clone().map_or(Reach::Anywhere, Reach::Within),
            // An archived status has the job's command, and does not say where that may go.
            Self::Archived(_) | Self::LogPosition(_) | Self::ForgetLogPosition => Reach::Nowhere,
            _ => Reach::Anywhere,
        }
    }

    pub fn is_removal(&self) -> bool {
        matches!(
            self,
            Self::ForgetJob(_)
                | Self::ForgetReceipt(..)
                | Self::ForgetLease(_)
                | Self::ForgetDrain(_)
                | Self::ForgetArrivals(_)
                | Self::ForgetCharge(_)
                | Self::ForgetArchived(_)
                | Self::ForgetAudit(_)
                | Self::ForgetLogPosition
        )
    }
}

fn charge_key(group: &UsageGroup) -> String {
    let parts = [Grouping::Day, Grouping::Team, Grouping::Project, Grouping::User, Grouping::Purchase];
    format!("charge/{}", parts.map(|part| group.name(part).unwrap_or_default()).join("/"))
}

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
            Record::LogPosition(position) => self.log_position = Some(position),
            Record::ForgetLogPosition => self.log_position = None,
            Record::Archived(_) | Record::ForgetArchived(_) | Record::Audit(..) | Record::ForgetAudit(_) => {}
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
            .chain(log_position.map(Record::LogPosition))
    }
}
