//! What a region stores on disk. It rebuilds everything else from this, and from its nodes and peers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sunward_domain::demand::ByUrgency;
use sunward_domain::policy::PlannerMode;
use sunward_domain::{
    ClusterName, DatasetName, Job, JobId, JobState, NodeName, RegionName, Timestamp, is_default,
};
use sunward_protocol::agent::{OwnershipSync, Spend, Spending, Usage};
use sunward_protocol::api::{Grouping, JobStatus, PriceRequest, UsageGroup, UsageRow};

use crate::region::stats::{Arrived, DurationProfile, Reclaims};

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
    #[serde(default, skip_serializing_if = "is_default")]
    pub first_start: FirstStart,
    #[serde(default, skip_serializing_if = "is_default")]
    pub renumbering: Option<Renumbering>,
}

/// The change of ids by which a region's jobs made way for those of an earlier region.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Renumbering {
    /// The highest serial number that was changed.
    pub last_job: u64,
    /// What was added to each.
    pub offset: u64,
    pub at: Timestamp,
}

/// Whether a region knows that it has not taken the place of an earlier one unawares.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FirstStart {
    /// It has been restored, or has begun to work as a new region.
    #[default]
    Settled,
    /// It started empty, and assumes that it is new.
    Assumed,
    /// It has found a sign of an earlier region. The driver must restore that one before the next start, and add
    /// this one's jobs with [`Stored::add_jobs_of`](super::Stored::add_jobs_of).
    Mistaken,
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
    /// For an array that has been moved to disk, the number of its tasks in each state.
    #[serde(default, skip_serializing_if = "is_default")]
    pub task_counts: Option<Box<[(JobState, usize)]>>,
}

impl JobRecord {
    pub fn new(job: Job, key: Option<String>) -> Box<Self> {
        Box::new(Self { job, key, is_offered: false, restored_as_of: None, task_counts: None })
    }

    pub fn reach(&self) -> Reach {
        self.job.spec.residency.clone().map_or(Reach::Anywhere, Reach::Within)
    }

    pub(super) fn mark_as_restored(&mut self, as_of: Timestamp) {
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
    /// Whether the node was given a key. Only a lease that version 0.1.0 stored has none.
    #[serde(default)]
    pub has_key: bool,
}

impl LeaseRecord {
    pub(crate) fn new(cluster: ClusterName, is_wanted: bool) -> Self {
        Self { cluster, is_wanted, has_key: true }
    }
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

/// One change to a region's state database.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    Counters(Counters),
    Job(Box<JobRecord>),
    ForgetJob(JobId),
    /// A finished job of this home that is no longer kept in memory.
    Finished(Box<JobRecord>),
    ForgetFinished(JobId),
    /// The hash of the idempotency key of a `Finished` job, and the number in its id.
    JobKey(u64, u64),
    ForgetJobKey(u64, u64),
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
    /// The time since which a region has not answered this one's garbage collector.
    SilentSince(RegionName, Timestamp),
    ForgetSilence(RegionName),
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
    /// The prefix of the keys of `Finished` records.
    pub const FINISHED: &str = "finished/";
    const JOB_KEYS: &str = "job-key/";

    /// The key of a `Finished` record. These keys sort as the ids do.
    pub fn key_of_finished(JobId { serial, home, task }: &JobId) -> String {
        let task = task.map(|index| format!(" {index:010}")).unwrap_or_default();
        format!("{}{serial:020} {home}{task}", Self::FINISHED)
    }

    /// The prefix of the keys of the `JobKey` records with this hash.
    pub fn prefix_of_job_keys(hash: u64) -> String {
        format!("{}{hash:016x}/", Self::JOB_KEYS)
    }

    /// Whether the record with this key is of a kind that accumulates, and is read only when it is needed.
    pub fn is_history(key: &str) -> bool {
        [Self::AUDIT, Self::FINISHED, Self::JOB_KEYS].iter().any(|prefix| key.starts_with(prefix))
    }

    /// The database key of this record. A later record with the same key replaces it.
    pub fn key(&self) -> String {
        match self {
            Self::Counters(_) => "counters".into(),
            Self::Job(record) => format!("job/{}", record.job.id),
            Self::ForgetJob(id) => format!("job/{id}"),
            Self::Finished(record) => Self::key_of_finished(&record.job.id),
            Self::ForgetFinished(id) => Self::key_of_finished(id),
            Self::JobKey(hash, serial) | Self::ForgetJobKey(hash, serial) => {
                format!("{}{serial}", Self::prefix_of_job_keys(*hash))
            }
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
            Self::SilentSince(region, _) | Self::ForgetSilence(region) => format!("silent/{region}"),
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
            Self::Job(record) | Self::Finished(record) => record.reach(),
            // An archived status has the job's command, and does not say where that may go.
            Self::Archived(_) | Self::LogPosition(_) | Self::ForgetLogPosition => Reach::Nowhere,
            _ => Reach::Anywhere,
        }
    }

    pub fn is_removal(&self) -> bool {
        matches!(
            self,
            Self::ForgetJob(_)
                | Self::ForgetFinished(_)
                | Self::ForgetJobKey(..)
                | Self::ForgetReceipt(..)
                | Self::ForgetLease(_)
                | Self::ForgetDrain(_)
                | Self::ForgetArrivals(_)
                | Self::ForgetCharge(_)
                | Self::ForgetArchived(_)
                | Self::ForgetSilence(_)
                | Self::ForgetAudit(_)
                | Self::ForgetLogPosition
        )
    }
}

fn charge_key(group: &UsageGroup) -> String {
    let parts = [Grouping::Day, Grouping::Team, Grouping::Project, Grouping::User, Grouping::Purchase];
    format!("charge/{}", parts.map(|part| group.name(part).unwrap_or_default()).join("/"))
}
