//! What a region keeps on disk. Everything else it rebuilds from this and from its nodes and peers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sunward_domain::demand::ByUrgency;
use sunward_domain::policy::PlannerMode;
use sunward_domain::{ClusterName, DatasetName, Job, JobId, NodeName, RegionName, Timestamp};
use sunward_protocol::agent::{OwnershipSync, Usage};
use sunward_protocol::api::{Grouping, JobStatus, PriceRequest, UsageGroup, UsageRow, UsageTotals};

pub use super::arrivals::Arrived;
pub use super::reclaims::Reclaims;
pub use super::spending::SpendHistory;
pub use super::stays::DurationProfile;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    pub session: u64,
    pub last_job: u64,
    pub last_lease: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    pub job: Job,
    /// The submit key. Only the home has it.
    pub key: Option<String>,
    /// This region has handed the job to `job.progress.holder`, which has not answered yet.
    pub is_offered: bool,
}

impl JobRecord {
    pub fn new(job: Job, key: Option<String>) -> Box<Self> {
        Box::new(Self { job, key, is_offered: false })
    }
}

/// The answer given to an offer, kept until the sender withdraws the offer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    pub from: RegionName,
    pub job: JobId,
    pub epoch: u32,
    pub accepted: bool,
}

/// Stored before the node is created, and removed only once the provider no longer has it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LeaseRecord {
    pub cluster: ClusterName,
    pub is_wanted: bool,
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
    /// GPUs asked for by the jobs that arrived in one hour.
    Arrivals(i64, Vec<Arrived>),
    ForgetArrivals(i64),
    #[serde(rename = "stays")]
    DurationProfile(Box<ByUrgency<DurationProfile>>),
    /// Each account's average usage, as of a time.
    Usage(Timestamp, Vec<Usage>),
    /// A drained place, and whether by force.
    Drain(NodeName, bool),
    ForgetDrain(NodeName),
    Price(PriceRequest),
    Reclaims(ClusterName, Box<Reclaims>),
    #[serde(rename = "accounts")]
    SpendHistory(SpendHistory),
    /// What one account has used on one day and kind of purchase.
    Charge(Box<UsageRow>),
    ForgetCharge(Box<UsageGroup>),
    ChargedUntil(Timestamp),
    PlannerMode(PlannerMode),
    /// A dataset, and the place that it was copied to.
    Fetched(DatasetName, String),
    /// The latest roll call of this region, or of another.
    #[serde(rename = "roll")]
    OwnershipSync(RegionName, OwnershipSync),
    /// A finished job that its home is forgetting. The driver moves these to the archive.
    Archived(Box<JobStatus>),
}

impl Record {
    /// What the keys of `Archived` begin with.
    pub const ARCHIVED: &str = "archived/";

    /// Names the thing that this record is about. A later record with the same key replaces it.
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
            Self::Price(quote) => format!("price/{}", quote.cluster),
            Self::Reclaims(cluster, _) => format!("reclaims/{cluster}"),
            Self::SpendHistory(_) => "accounts".into(),
            Self::Charge(row) => charge_key(&row.group),
            Self::ForgetCharge(group) => charge_key(group),
            Self::ChargedUntil(_) => "charged-until".into(),
            Self::PlannerMode(_) => "planner-mode".into(),
            Self::Fetched(dataset, _) => format!("fetched/{dataset}"),
            Self::OwnershipSync(home, _) => format!("roll/{home}"),
            Self::Archived(job) => format!("{}{}", Self::ARCHIVED, job.summary.id),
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
    /// Boxed, since ids only rise, which leaves a map's nodes half empty.
    pub jobs: BTreeMap<JobId, Box<JobRecord>>,
    pub receipts: BTreeMap<(RegionName, JobId), Receipt>,
    pub leases: BTreeMap<NodeName, LeaseRecord>,
    pub arrivals: BTreeMap<i64, Vec<Arrived>>,
    pub stays: ByUrgency<DurationProfile>,
    pub usage: (Timestamp, Vec<Usage>),
    pub drains: BTreeMap<NodeName, bool>,
    pub prices: BTreeMap<ClusterName, PriceRequest>,
    pub reclaims: BTreeMap<ClusterName, Reclaims>,
    pub accounts: SpendHistory,
    pub charges: BTreeMap<UsageGroup, UsageTotals>,
    pub charged_until: Timestamp,
    pub planner_mode: PlannerMode,
    pub fetched: BTreeMap<DatasetName, String>,
    pub syncs: BTreeMap<RegionName, OwnershipSync>,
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
            Record::DurationProfile(stays) => self.stays = *stays,
            Record::Usage(as_of, rows) => self.usage = (as_of, rows),
            Record::Drain(place, force) => _ = self.drains.insert(place, force),
            Record::ForgetDrain(place) => _ = self.drains.remove(&place),
            Record::Price(quote) => _ = self.prices.insert(quote.cluster.clone(), quote),
            Record::Reclaims(cluster, reclaims) => _ = self.reclaims.insert(cluster, *reclaims),
            Record::SpendHistory(accounts) => self.accounts = accounts,
            Record::Charge(row) => _ = self.charges.insert(row.group, row.totals),
            Record::ForgetCharge(group) => _ = self.charges.remove(&group),
            Record::ChargedUntil(time) => self.charged_until = time,
            Record::PlannerMode(mode) => self.planner_mode = mode,
            Record::Fetched(dataset, place) => _ = self.fetched.insert(dataset, place),
            Record::OwnershipSync(home, roll) => _ = self.syncs.insert(home, roll),
            Record::Archived(_) => {}
        }
    }

    /// The records that would leave an empty disk with this.
    pub fn into_records(self) -> impl Iterator<Item = Record> {
        let Self {
            counters,
            jobs,
            receipts,
            leases,
            arrivals,
            stays,
            usage,
            drains,
            prices,
            reclaims,
            accounts,
            charges,
            charged_until,
            planner_mode,
            fetched,
            syncs,
        } = self;
        let single = [
            Record::Counters(counters),
            Record::DurationProfile(stays.into()),
            Record::Usage(usage.0, usage.1),
            Record::SpendHistory(accounts),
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
            .chain(syncs.into_iter().map(|(home, roll)| Record::OwnershipSync(home, roll)))
    }
}
