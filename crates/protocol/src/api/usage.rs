//! Usage reports: who used which GPUs, and what they cost.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::AddAssign;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sunward_domain::policy::Period;
use sunward_domain::text::amount;
use sunward_domain::{Day, Duration, ProjectName, Purchase, RegionName, TeamName, Usd, UserName, keywords};

use super::{ApiError, ErrorCode};

keywords!(Grouping, "something to group by", {
    Day => "day",
    Team => "team",
    Project => "project",
    User => "user",
    Region => "region",
    Purchase => "purchase",
});

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UsageRequest {
    /// The first day to include, in UTC. Default: the first day of the month of `to`.
    pub from: Option<Day>,
    /// The last day to include. Default: today.
    pub to: Option<Day>,
    /// What to group the rows by. With no grouping there is one row. Grouping by project or user also groups
    /// by team.
    pub by: Vec<Grouping>,
    pub cursor: Option<String>,
}

impl UsageRequest {
    /// The groupings in effect, in the order in which rows are sorted by them.
    pub fn groupings(&self) -> Vec<Grouping> {
        let within_a_team = self.by.iter().filter(|by| matches!(by, Grouping::Project | Grouping::User));
        let all: BTreeSet<_> = self.by.iter().copied().chain(within_a_team.map(|_| Grouping::Team)).collect();
        all.into_iter().collect()
    }

    /// The first and the last day of the report, with defaults filled in.
    pub fn days(&self, today: Day) -> Result<(Day, Day), ApiError> {
        let to = self.to.unwrap_or(today);
        match self.from.unwrap_or_else(|| Day::of(Period::Month.around(to.start()).start)) {
            from if from <= to => Ok((from, to)),
            from => Err(ErrorCode::InvalidRequest
                .because(format!("`from` is {from}, which is after {to}; give an earlier day"))),
        }
    }

    /// The last group of the previous page, decoded from the cursor.
    pub fn after(&self) -> Result<Option<UsageGroup>, ApiError> {
        self.cursor.as_deref().map(serde_json::from_str).transpose().map_err(|_| ApiError::bad_cursor())
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UsagePage {
    pub from: Day,
    pub to: Day,
    pub rows: Vec<UsageRow>,
    /// The cursor of the next page, or null on the last page.
    pub cursor: Option<String>,
    /// Regions that did not answer. Their usage is missing from the rows.
    pub unreachable: Vec<RegionName>,
}

impl UsagePage {
    /// The most rows on a page, which keeps it under the NATS payload limit.
    const ROWS: usize = 1000;

    /// The page as text for a table: the headings, and the rows followed by their total. The first columns
    /// are the `groupings`.
    pub fn table(&self, groupings: &[Grouping]) -> (Vec<String>, Vec<Vec<String>>) {
        let figures = |totals: &UsageTotals| totals.columns().map(|(_, figure)| figure);
        let mut total = UsageTotals::default();
        let mut rows = Vec::new();
        for row in &self.rows {
            total += row.totals;
            let names = groupings.iter().map(|by| row.group.name(*by).unwrap_or_else(|| "-".into()));
            rows.push(names.chain(figures(&row.totals)).collect());
        }
        let labels =
            (0..groupings.len()).map(|index| if index == 0 { "total".into() } else { String::new() });
        if rows.len() > 1 {
            rows.push(labels.chain(figures(&total)).collect());
        }
        let of_figures = total.columns().map(|(heading, _)| heading.to_owned());
        (groupings.iter().map(Grouping::to_string).chain(of_figures).collect(), rows)
    }

    /// A page of the first groups in `sums`. `has_more` means that later groups were already left out of
    /// `sums`.
    pub fn new(from: Day, to: Day, sums: BTreeMap<UsageGroup, UsageTotals>, has_more: bool) -> Self {
        let has_more = has_more || sums.len() > Self::ROWS;
        let rows: Vec<_> =
            sums.into_iter().take(Self::ROWS).map(|(group, totals)| UsageRow { group, totals }).collect();
        let cursor = match rows.last() {
            Some(last) if has_more => serde_json::to_string(&last.group).ok(),
            _ => None,
        };
        Self { from, to, rows, cursor, unreachable: Vec::new() }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UsageRow {
    #[serde(flatten)]
    pub group: UsageGroup,
    #[serde(flatten)]
    pub totals: UsageTotals,
}

/// The key of a row. A field is null if the rows are not grouped by it.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct UsageGroup {
    pub day: Option<Day>,
    /// The team. It is also null for costs that belong to no team: idle GPUs, and copies of datasets.
    pub team: Option<TeamName>,
    pub project: Option<ProjectName>,
    pub user: Option<UserName>,
    pub region: Option<RegionName>,
    /// The purchase type. It is also null for egress, and for jobs that never ran.
    pub purchase: Option<Purchase>,
}

impl UsageGroup {
    pub fn reduced_to(self, by: &[Grouping]) -> Self {
        let has = |grouping| by.contains(&grouping);
        Self {
            day: if has(Grouping::Day) { self.day } else { None },
            team: if has(Grouping::Team) { self.team } else { None },
            project: if has(Grouping::Project) { self.project } else { None },
            user: if has(Grouping::User) { self.user } else { None },
            region: if has(Grouping::Region) { self.region } else { None },
            purchase: if has(Grouping::Purchase) { self.purchase } else { None },
        }
    }

    pub fn name(&self, grouping: Grouping) -> Option<String> {
        match grouping {
            Grouping::Day => self.day.map(|day| day.to_string()),
            Grouping::Team => self.team.as_ref().map(ToString::to_string),
            Grouping::Project => self.project.as_ref().map(ToString::to_string),
            Grouping::User => self.user.as_ref().map(ToString::to_string),
            Grouping::Region => self.region.as_ref().map(ToString::to_string),
            Grouping::Purchase => self.purchase.map(|purchase| purchase.to_string()),
        }
    }
}

/// The figures of a row. Each is a sum, so rows can be added together.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct UsageTotals {
    /// The GPU-hours that attempts held.
    pub gpu_hours: f64,
    /// The cost of `gpu_hours`, each at its cluster's price at the time.
    pub gpu_usd: f64,
    /// The GPU-hours that were paid for or rented, but that no attempt held.
    pub idle_gpu_hours: f64,
    pub idle_usd: f64,
    pub egress_usd: f64,
    /// The part of `gpu_hours` that was lost, because a preemption, a move or a fault came before it was in a
    /// checkpoint.
    pub lost_gpu_hours: f64,
    /// The kilograms of CO₂ emitted for the part of `gpu_hours` whose carbon intensity is known. Null if it
    /// is known for none.
    pub carbon_kg: Option<f64>,
    /// The number of jobs that started for the first time.
    pub jobs_started: u64,
    /// The total hours that the jobs in `jobs_started` waited for their first start. Each wait counts from the
    /// job's submission, or from its `start_after` time if that is later.
    pub wait_hours: f64,
    /// The number of jobs with a deadline that either succeeded, or failed after the deadline.
    pub deadlines: u64,
    pub deadlines_met: u64,
}

impl UsageTotals {
    pub fn usd(&self) -> f64 {
        self.gpu_usd + self.idle_usd + self.egress_usd
    }

    fn columns(&self) -> [(&'static str, String); 8] {
        let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
        let mean_wait = Duration::hours(1) * (self.wait_hours / self.jobs_started.max(1) as f64);
        [
            ("GPU-hours", amount(self.gpu_hours)),
            ("Lost", amount(self.lost_gpu_hours)),
            ("Idle", amount(self.idle_gpu_hours)),
            ("Cost", Usd(self.usd()).to_string()),
            ("kg CO2", or_dash(self.carbon_kg.map(amount))),
            ("Jobs", amount(self.jobs_started as f64)),
            ("Wait", or_dash((self.jobs_started > 0).then(|| mean_wait.rounded().to_string()))),
            (
                "On time",
                or_dash((self.deadlines > 0).then(|| format!("{}/{}", self.deadlines_met, self.deadlines))),
            ),
        ]
    }
}

impl AddAssign for UsageTotals {
    fn add_assign(&mut self, more: Self) {
        self.gpu_hours += more.gpu_hours;
        self.gpu_usd += more.gpu_usd;
        self.idle_gpu_hours += more.idle_gpu_hours;
        self.idle_usd += more.idle_usd;
        self.egress_usd += more.egress_usd;
        self.lost_gpu_hours += more.lost_gpu_hours;
        self.carbon_kg = self.carbon_kg.into_iter().chain(more.carbon_kg).reduce(|sum, kg| sum + kg);
        self.jobs_started += more.jobs_started;
        self.wait_hours += more.wait_hours;
        self.deadlines += more.deadlines;
        self.deadlines_met += more.deadlines_met;
    }
}
