//! What a run cost and how well it kept its promises, worked out from the ledger alone.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use serde::Serialize;
use sunward_domain::{Class, Duration, Purchase, Timestamp};
use sunward_formats::jobs::JobRow;

use crate::ledger::{AttemptRow, LeaseRow};
use crate::{Ledger, Scenario};

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Figures {
    pub jobs: usize,
    /// Rent, and the egress that attempts used. Owned and reserved nodes are already paid for.
    pub spend_usd: f64,
    pub spot_usd: f64,
    pub on_demand_usd: f64,
    pub egress_usd: f64,
    /// Copies that no attempt used, such as for a handoff that was called off. Not part of the spend.
    pub unused_egress_usd: f64,
    /// Owned and reserved nodes at the topology's prices, between the scenario's start and end.
    pub paid_for_usd: f64,
    /// Of CO₂, from the GPUs while jobs held them.
    pub carbon_tonnes: Option<f64>,
    pub missed_pct: f64,
    pub missed_work_pct: f64,
    pub worst_overrun_h: f64,
    pub development_late_pct: f64,
    pub development_late_work_pct: f64,
    /// Kept work on paid-for GPUs between the scenario's start and end. `None` if there are none.
    pub fleet_useful_pct: Option<f64>,
    /// From submit to the first start.
    pub median_wait_h: f64,
    pub p95_wait_h: f64,
    pub mean_completion_h: f64,
    pub restarts: usize,
    pub moves: usize,
}

/// A job and its attempts, in order.
pub(crate) struct Story<'a> {
    pub job: &'a JobRow,
    pub attempts: Vec<&'a AttemptRow>,
}

impl<'a> Story<'a> {
    pub fn all(scenario: &'a Scenario, ledger: &'a Ledger) -> Vec<Self> {
        let mut by_name: HashMap<_, Vec<_>> = HashMap::new();
        for attempt in &ledger.attempts {
            by_name.entry(&ledger.names[&attempt.job]).or_default().push(attempt);
        }
        scenario
            .jobs
            .iter()
            .filter_map(|job| Some(Story { job, attempts: by_name.remove(&job.id)? }))
            .collect()
    }

    fn wait(&self) -> Duration {
        self.attempts[0].start - self.job.submit
    }

    fn end(&self) -> Timestamp {
        self.attempts[self.attempts.len() - 1].end
    }

    fn overrun(&self) -> Duration {
        self.job.deadline.map_or(Duration::ZERO, |deadline| (self.end() - deadline).at_least_zero())
    }

    fn gpu_hours(&self) -> f64 {
        self.job.gpus().as_f64() * self.job.runtime.as_hours()
    }

    fn egress(&self, scenario: &Scenario) -> f64 {
        let (home, transfer) =
            (&self.job.region, |from, to, bytes| scenario.topology.transfer(from, to, bytes).cost.0);
        let mut usd = 0.0;
        for (index, attempt) in self.attempts.iter().enumerate() {
            let earlier = &self.attempts[..index];
            if earlier.iter().all(|other| other.region != attempt.region) {
                usd += transfer(home, &attempt.region, self.job.data_bytes);
            }
            if earlier.iter().any(|other| other.kept > Duration::ZERO) {
                usd += transfer(&earlier[index - 1].region, &attempt.region, self.job.checkpoint_bytes);
            }
        }
        usd
    }
}

impl Figures {
    /// `ledger` is from a finished replay of `scenario`.
    pub fn of(scenario: &Scenario, ledger: &Ledger) -> Self {
        let stories = Story::all(scenario, ledger);
        let egress: f64 = stories.iter().map(|story| story.egress(scenario)).sum();
        let rent = rent_by_purchase(scenario, &ledger.leases);
        let rent_of = |purchase| rent.get(&purchase).copied().unwrap_or(0.0);
        let (missed_pct, missed_work_pct) =
            shares(&stories, |job| job.deadline.is_some(), |story| story.overrun() > Duration::ZERO);
        let (development_late_pct, development_late_work_pct) = shares(
            &stories,
            |job| job.class == Class::Development,
            |story| story.wait() > scenario.development_wait,
        );
        let completion: f64 = stories.iter().map(|story| (story.end() - story.job.submit).as_hours()).sum();
        let mut waits: Vec<_> = stories.iter().map(Story::wait).collect();
        waits.sort_unstable();
        let wait_h = |share: f64| {
            waits.get((waits.len() as f64 * share) as usize).map_or(0.0, |wait| round(wait.as_hours(), 2))
        };
        let pairs = || stories.iter().flat_map(|story| story.attempts.windows(2));
        Self {
            jobs: stories.len(),
            spend_usd: round(rent.values().sum::<f64>() + egress, 0),
            spot_usd: round(rent_of(Purchase::Spot), 0),
            on_demand_usd: round(rent_of(Purchase::OnDemand), 0),
            egress_usd: round(egress, 0),
            unused_egress_usd: round((ledger.egress.0 - egress).max(0.0), 0),
            paid_for_usd: round(paid_for_usd(scenario), 0),
            carbon_tonnes: carbon_tonnes(scenario, &stories),
            missed_pct,
            missed_work_pct,
            worst_overrun_h: round(
                stories.iter().map(Story::overrun).max().unwrap_or_default().as_hours(),
                1,
            ),
            development_late_pct,
            development_late_work_pct,
            fleet_useful_pct: useful_pct(scenario, &stories),
            median_wait_h: wait_h(0.5),
            p95_wait_h: wait_h(0.95),
            mean_completion_h: round(completion / stories.len().max(1) as f64, 2),
            restarts: pairs().count(),
            moves: pairs().filter(|pair| pair[0].region != pair[1].region).count(),
        }
    }
}

fn round(value: f64, decimals: i32) -> f64 {
    // Adding zero turns the -0.0 of an empty sum into 0.0.
    (value * 10_f64.powi(decimals)).round() / 10_f64.powi(decimals) + 0.0
}

/// Of the jobs that count, the percentage that failed: by number, and by work.
fn shares(
    stories: &[Story],
    counts: impl Fn(&JobRow) -> bool,
    failed: impl Fn(&Story) -> bool,
) -> (f64, f64) {
    let share = |weight: fn(&Story) -> f64| {
        let counted = || stories.iter().filter(|story| counts(story.job));
        let (bad, all): (f64, f64) =
            (counted().filter(|story| failed(story)).map(weight).sum(), counted().map(weight).sum());
        if all > 0.0 { round(100.0 * bad / all, 2) } else { 0.0 }
    };
    (share(|_| 1.0), share(|story| story.gpu_hours()))
}

/// `span`, cut where an hour may begin in some time zone.
fn quarters(span: Range<Timestamp>) -> impl Iterator<Item = (Timestamp, Duration)> {
    let quarter = Duration::minutes(15).millis();
    (span.start.millis().div_euclid(quarter)..).map_while(move |number| {
        let [from, until] = [number, number + 1].map(|number| Timestamp::from_millis(number * quarter));
        (from < span.end).then(|| (from, until.min(span.end) - from.max(span.start)))
    })
}

fn rent_by_purchase(scenario: &Scenario, leases: &[LeaseRow]) -> BTreeMap<Purchase, f64> {
    let mut rent = BTreeMap::new();
    for (region, cluster) in scenario.topology.clusters() {
        let prices: Vec<_> = scenario.market.iter().filter(|row| row.cluster == cluster.name).collect();
        let hours_charged = |span| {
            quarters(span)
                .map(|(at, length)| length.as_hours() * cluster.tariff(region.hour_at(at)))
                .sum::<f64>()
        };
        for lease in leases.iter().filter(|lease| lease.cluster == cluster.name) {
            let first_change = prices.partition_point(|row| row.time <= lease.start);
            let mut price =
                prices[..first_change].last().map_or(cluster.list_rent(), |row| row.market.usd_per_gpu_hour);
            let (mut since, mut usd_per_gpu) = (lease.start, 0.0);
            for row in prices[first_change..].iter().take_while(|row| row.time < lease.end) {
                usd_per_gpu += hours_charged(since..row.time) * price;
                (since, price) = (row.time, row.market.usd_per_gpu_hour);
            }
            usd_per_gpu += hours_charged(since..lease.end) * price;
            *rent.entry(cluster.purchase).or_default() += usd_per_gpu * f64::from(cluster.gpus_per_node);
        }
    }
    rent
}

fn paid_for_usd(scenario: &Scenario) -> f64 {
    let paid = scenario.topology.clusters().filter(|(_, cluster)| !cluster.purchase.is_rented());
    let each_hour = paid.map(|(_, spec)| {
        f64::from(spec.nodes) * f64::from(spec.gpus_per_node) * spec.usd_per_gpu_hour.unwrap_or(0.0)
    });
    each_hour.sum::<f64>() * (scenario.end - scenario.start).as_hours()
}

/// `None` unless the intensity of every grid that was used is known.
fn carbon_tonnes(scenario: &Scenario, stories: &[Story]) -> Option<f64> {
    let tonnes = |story: &Story, attempt: &AttemptRow| {
        let (grid, (_, spec)) =
            (scenario.carbon.get(&attempt.region)?, scenario.topology.cluster(&attempt.cluster)?);
        let parts = quarters(attempt.start..attempt.end)
            .map(|(at, length)| Some(spec.tonnes(grid.at(at)?) * length.as_hours()));
        Some(parts.sum::<Option<f64>>()? * story.job.gpus().as_f64())
    };
    let each =
        stories.iter().flat_map(|story| story.attempts.iter().map(move |attempt| tonnes(story, attempt)));
    each.sum::<Option<f64>>().filter(|_| !scenario.carbon.is_empty()).map(|tonnes| round(tonnes, 2))
}

fn useful_pct(scenario: &Scenario, stories: &[Story]) -> Option<f64> {
    let paid: Vec<_> = scenario
        .topology
        .clusters()
        .map(|(_, cluster)| cluster)
        .filter(|cluster| !cluster.purchase.is_rented())
        .collect();
    let gpus: f64 =
        paid.iter().map(|cluster| f64::from(cluster.nodes) * f64::from(cluster.gpus_per_node)).sum();
    let kept_hours = |attempt: &&AttemptRow| {
        let is_paid = paid.iter().any(|cluster| cluster.name == attempt.cluster);
        let kept = (attempt.working_from + attempt.kept).min(scenario.end) - attempt.working_from;
        if is_paid { kept.at_least_zero().as_hours() } else { 0.0 }
    };
    let useful: f64 = stories
        .iter()
        .map(|story| story.job.gpus().as_f64() * story.attempts.iter().map(kept_hours).sum::<f64>())
        .sum();
    (gpus > 0.0).then(|| round(100.0 * useful / (gpus * (scenario.end - scenario.start).as_hours()), 1))
}
