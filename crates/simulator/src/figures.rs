//! The cost and service levels of a replay, computed from the scenario and the ledger alone.

use std::collections::HashMap;
use std::ops::Range;

use serde::Serialize;
use sunward_domain::topology::{Cluster, Region};
use sunward_domain::{Class, Duration, Purchase, Timestamp};
use sunward_formats::jobs::JobRow;

use crate::ledger::{AttemptRow, LeaseRow};
use crate::{Ledger, Scenario};

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Figures {
    pub jobs: usize,
    /// The rent, plus the cost of the copies that attempts used. Owned and reserved nodes are not included.
    pub spend_usd: f64,
    pub spot_usd: f64,
    pub on_demand_usd: f64,
    pub egress_usd: f64,
    /// The cost of copies that no attempt used, such as those for an aborted handoff. It is not part of
    /// `spend_usd`.
    pub unused_egress_usd: f64,
    /// The cost of owned and reserved nodes at the topology's prices, from the scenario's start to its end.
    pub paid_for_usd: f64,
    /// The CO₂ emitted for GPUs while jobs held them.
    pub carbon_tonnes: Option<f64>,
    /// The percentage of jobs with a deadline that missed it.
    pub missed_pct: f64,
    /// The same as `missed_pct`, with each job weighted by its GPU-hours.
    pub missed_work_pct: f64,
    /// The most hours by which a job missed its deadline.
    pub worst_overrun_h: f64,
    /// The percentage of development jobs that waited longer than the scenario's `development_wait`.
    pub development_late_pct: f64,
    /// The same as `development_late_pct`, with each job weighted by its GPU-hours.
    pub development_late_work_pct: f64,
    /// The percentage of owned and reserved GPU time, from the scenario's start to its end, that went into
    /// kept work. It is `None` if the fleet has no such GPUs.
    pub fleet_useful_pct: Option<f64>,
    /// The median of the hours from a job's submission to its first start.
    pub median_wait_h: f64,
    pub p95_wait_h: f64,
    pub mean_completion_h: f64,
    pub restarts: usize,
    pub moves: usize,
    /// The requests for a node that were refused as sold out in a minute, on average, in the cluster that
    /// refused the most.
    pub refusals_per_minute: f64,
}

/// A job and its attempts, in order.
pub(crate) struct JobRun<'a> {
    pub job: &'a JobRow,
    pub attempts: Vec<&'a AttemptRow>,
}

impl<'a> JobRun<'a> {
    pub fn all(scenario: &'a Scenario, ledger: &'a Ledger) -> Vec<Self> {
        let mut by_name: HashMap<_, Vec<_>> = HashMap::new();
        for attempt in &ledger.attempts {
            by_name.entry(&ledger.names[&attempt.job]).or_default().push(attempt);
        }
        scenario
            .jobs
            .iter()
            .filter_map(|job| Some(JobRun { job, attempts: by_name.remove(&job.id)? }))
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

    /// The cost in dollars of the copies that the job needed: its data once to each region that it ran in,
    /// and its checkpoint at each move.
    pub fn egress(&self, scenario: &Scenario) -> f64 {
        let home = &self.job.region;
        let transfer = |from, to, bytes| scenario.topology.transfer(from, to, bytes).cost.0;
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
    /// Computes the figures from the ledger of a finished replay of `scenario`.
    pub fn of(scenario: &Scenario, ledger: &Ledger) -> Self {
        let runs = JobRun::all(scenario, ledger);
        let egress: f64 = runs.iter().map(|run| run.egress(scenario)).sum();
        let rent_of = |purchase| {
            let clusters = scenario.topology.clusters().filter(|(_, cluster)| cluster.purchase == purchase);
            clusters.map(|(region, cluster)| rent(scenario, region, cluster, &ledger.leases)).sum::<f64>()
        };
        let (spot, on_demand) = (rent_of(Purchase::Spot), rent_of(Purchase::OnDemand));
        let (missed_pct, missed_work_pct) =
            failure_pcts(&runs, |job| job.deadline.is_some(), |run| run.overrun() > Duration::ZERO);
        let (development_late_pct, development_late_work_pct) = failure_pcts(
            &runs,
            |job| job.class == Class::Development,
            |run| run.wait() > scenario.development_wait,
        );
        let completion: f64 = runs.iter().map(|run| (run.end() - run.job.submit).as_hours()).sum();
        let mut waits: Vec<_> = runs.iter().map(JobRun::wait).collect();
        waits.sort_unstable();
        let wait_h = |share: f64| {
            waits.get((waits.len() as f64 * share) as usize).map_or(0.0, |wait| round(wait.as_hours(), 2))
        };
        let pairs = || runs.iter().flat_map(|run| run.attempts.windows(2));
        Self {
            jobs: runs.len(),
            spend_usd: round(spot + on_demand + egress, 0),
            spot_usd: round(spot, 0),
            on_demand_usd: round(on_demand, 0),
            egress_usd: round(egress, 0),
            unused_egress_usd: round((ledger.egress.0 - egress).max(0.0), 0),
            paid_for_usd: round(paid_for_usd(scenario), 0),
            carbon_tonnes: carbon_tonnes(scenario, &runs),
            missed_pct,
            missed_work_pct,
            worst_overrun_h: round(runs.iter().map(JobRun::overrun).max().unwrap_or_default().as_hours(), 1),
            development_late_pct,
            development_late_work_pct,
            fleet_useful_pct: useful_pct(scenario, &runs),
            median_wait_h: wait_h(0.5),
            p95_wait_h: wait_h(0.95),
            mean_completion_h: round(completion / runs.len().max(1) as f64, 2),
            restarts: pairs().count(),
            moves: pairs().filter(|pair| pair[0].region != pair[1].region).count(),
            refusals_per_minute: round(refusals_per_minute(scenario, ledger), 2),
        }
    }
}

fn round(value: f64, decimals: i32) -> f64 {
    // Adding zero turns the -0.0 of an empty sum into 0.0.
    (value * 10_f64.powi(decimals)).round() / 10_f64.powi(decimals) + 0.0
}

/// The percentage of the jobs selected by `counts` that failed, first by number and then by GPU-hours.
fn failure_pcts(
    runs: &[JobRun],
    counts: impl Fn(&JobRow) -> bool,
    failed: impl Fn(&JobRun) -> bool,
) -> (f64, f64) {
    let share = |weight: fn(&JobRun) -> f64| {
        let counted = || runs.iter().filter(|run| counts(run.job));
        let bad: f64 = counted().filter(|run| failed(run)).map(weight).sum();
        let all: f64 = counted().map(weight).sum();
        if all > 0.0 { round(100.0 * bad / all, 2) } else { 0.0 }
    };
    (share(|_| 1.0), share(|run| run.gpu_hours()))
}

/// Splits `span` at each quarter of an hour, because an hour of local time may begin at any of them. Yields
/// the start of each quarter, and how much of it is inside `span`.
fn quarters(span: Range<Timestamp>) -> impl Iterator<Item = (Timestamp, Duration)> {
    let quarter = Duration::minutes(15).millis();
    (span.start.millis().div_euclid(quarter)..).map_while(move |number| {
        let [from, until] = [number, number + 1].map(|number| Timestamp::from_millis(number * quarter));
        (from < span.end).then(|| (from, until.min(span.end) - from.max(span.start)))
    })
}

/// The rent of one cluster's leases, in dollars.
pub(crate) fn rent(scenario: &Scenario, region: &Region, cluster: &Cluster, leases: &[LeaseRow]) -> f64 {
    let prices: Vec<_> = scenario.market.iter().filter(|row| row.cluster == cluster.name).collect();
    let hours_charged = |span| {
        quarters(span).map(|(at, length)| length.as_hours() * cluster.tariff(region.hour_at(at))).sum::<f64>()
    };
    let mut usd_per_gpu = 0.0;
    for lease in leases.iter().filter(|lease| lease.cluster == cluster.name) {
        let first_change = prices.partition_point(|row| row.time <= lease.start);
        let mut price =
            prices[..first_change].last().map_or(cluster.list_rent(), |row| row.market.usd_per_gpu_hour);
        let mut since = lease.start;
        for row in prices[first_change..].iter().take_while(|row| row.time < lease.end) {
            usd_per_gpu += hours_charged(since..row.time) * price;
            since = row.time;
            price = row.market.usd_per_gpu_hour;
        }
        usd_per_gpu += hours_charged(since..lease.end) * price;
    }
    usd_per_gpu * f64::from(cluster.gpus_per_node)
}

fn refusals_per_minute(scenario: &Scenario, ledger: &Ledger) -> f64 {
    let refusals_of = |name| ledger.refusals.iter().filter(|(_, cluster)| cluster == name).count();
    let most = scenario.topology.clusters().map(|(_, cluster)| refusals_of(&cluster.name)).max();
    let end = ledger.refusals.last().map_or(scenario.end, |(time, _)| scenario.end.max(*time));
    most.unwrap_or(0) as f64 / (end - scenario.start).per(Duration::minutes(1))
}

fn paid_for_usd(scenario: &Scenario) -> f64 {
    let paid = scenario.topology.clusters().filter(|(_, cluster)| !cluster.purchase.is_rented());
    let each_hour = paid.map(|(_, spec)| {
        f64::from(spec.nodes) * f64::from(spec.gpus_per_node) * spec.usd_per_gpu_hour.unwrap_or(0.0)
    });
    each_hour.sum::<f64>() * (scenario.end - scenario.start).as_hours()
}

/// The tonnes of CO₂ emitted, or `None` unless the carbon intensity is known for every region that ran a job.
fn carbon_tonnes(scenario: &Scenario, runs: &[JobRun]) -> Option<f64> {
    if scenario.carbon.is_empty() {
        return None;
    }
    let tonnes = |run: &JobRun, attempt: &AttemptRow| {
        let grid = scenario.carbon.get(&attempt.region)?;
        let (_, spec) = scenario.topology.cluster(&attempt.cluster)?;
        let parts = quarters(attempt.start..attempt.end)
            .map(|(at, length)| Some(spec.tonnes(grid.at(at)?) * length.as_hours()));
        Some(parts.sum::<Option<f64>>()? * run.job.gpus().as_f64())
    };
    let each = runs.iter().flat_map(|run| run.attempts.iter().map(move |attempt| tonnes(run, attempt)));
    each.sum::<Option<f64>>().map(|tonnes| round(tonnes, 2))
}

fn useful_pct(scenario: &Scenario, runs: &[JobRun]) -> Option<f64> {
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
    let useful: f64 = runs
        .iter()
        .map(|run| run.job.gpus().as_f64() * run.attempts.iter().map(kept_hours).sum::<f64>())
        .sum();
    (gpus > 0.0).then(|| round(100.0 * useful / (gpus * (scenario.end - scenario.start).as_hours()), 1))
}
