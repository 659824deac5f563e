//! The built-in scenario: three regions whose users submit during their working day, and spot markets whose
//! supply varies.

use chrono::{Datelike, Timelike};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::{Distribution, LogNormal, Poisson};
use sunward_domain::topology::Region;
use sunward_domain::{Class, Duration, Gpus, Purchase, Timestamp, Topology};
use sunward_formats::document;
use sunward_formats::jobs::JobRow;
use sunward_protocol::agent::Market;

use super::{Checkpointing, MarketRow, Scenario};

const TOPOLOGY: &str = include_str!("../../../../topology/simulated.toml");
/// The start of the scenario, which is a Monday.
const START: &str = "2026-03-02T00:00:00Z";
const DAYS: i64 = 4;
const HISTORY_DAYS: i64 = 21;
const GB: u64 = 1_000_000_000;
/// The fraction of jobs whose time limit is left at their class's default.
const DEFAULT_LIMIT_SHARE: f64 = 0.7;
/// The limits that people choose for the other jobs, in hours.
const ROUND_LIMITS: [i64; 7] = [1, 2, 4, 8, 12, 24, 48];

/// The arrival process of one class of job. It is the same in every region, by local time.
struct Stream {
    class: Class,
    /// The mean number of arrivals in the busiest hour of a weekday.
    per_busy_hour: f64,
    median_hours: f64,
    /// Pairs of node count and GPUs per node. Each job draws one uniformly.
    shapes: &'static [(u16, u64)],
    default_limit_hours: i64,
    /// The time from submission to the deadline, as a multiple of the run time that the user expects. The
    /// deadline is never before the time limit, and one hour is added to it.
    deadline: Option<f64>,
}

const STREAMS: [Stream; 3] = [
    Stream {
        class: Class::Development,
        per_busy_hour: 20.0,
        median_hours: 0.8,
        shapes: &[(1, 1), (1, 1), (1, 2), (1, 4)],
        default_limit_hours: 4,
        deadline: None,
    },
    Stream {
        class: Class::Training,
        per_busy_hour: 1.6,
        median_hours: 3.0,
        shapes: &[(1, 4), (1, 8), (1, 8), (2, 8), (4, 8)],
        default_limit_hours: 12,
        deadline: Some(1.4),
    },
    Stream {
        class: Class::Batch,
        per_busy_hour: 3.0,
        median_hours: 2.0,
        shapes: &[(1, 1), (1, 2), (1, 4), (1, 8)],
        default_limit_hours: 12,
        deadline: Some(3.0),
    },
];

impl Scenario {
    pub fn generated(seed: u64) -> Self {
        let topology: Topology = document::from_toml(TOPOLOGY).expect("the built-in topology is valid");
        let start: Timestamp = START.parse().expect("a valid time");
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut jobs = Vec::new();
        for hour in -24 * HISTORY_DAYS..24 * DAYS {
            for (region, stream) in
                topology.regions.iter().flat_map(|region| STREAMS.iter().map(move |stream| (region, stream)))
            {
                stream.add_arrivals(region, start + Duration::hours(hour), &mut random, &mut jobs);
            }
        }
        jobs.sort_by_key(|job| job.submit);
        let (mut history, jobs): (Vec<_>, _) = jobs.into_iter().partition(|job| job.submit < start);
        history.retain(|job| job.submit + job.runtime <= start);
        Self {
            carbon: Default::default(),
            assumptions: vec!["The jobs, the fleet and its prices are made up.".into()],
            market: spot_markets(&topology, start, &mut random),
            market_view: Default::default(),
            topology,
            start,
            end: start + Duration::hours(24 * DAYS),
            development_wait: Duration::minutes(10),
            checkpoint: Checkpointing::TYPICAL,
            jobs,
            history,
        }
    }
}

impl Stream {
    /// A time limit as people give it: usually the default, and otherwise a round number above what they expect.
    fn time_limit(&self, expected: Duration, random: &mut ChaCha8Rng) -> Duration {
        if random.random_bool(DEFAULT_LIMIT_SHARE) {
            return Duration::hours(self.default_limit_hours);
        }
        let round = ROUND_LIMITS.into_iter().map(Duration::hours);
        round
            .reduce(|limit, next| if limit >= expected { limit } else { next })
            .expect("there are round limits")
    }

    fn add_arrivals(
        &self,
        region: &Region,
        hour: Timestamp,
        random: &mut ChaCha8Rng,
        jobs: &mut Vec<JobRow>,
    ) {
        let local = hour.utc().with_timezone(&region.timezone);
        let daylight = (-((f64::from(local.hour()) - 13.0) / 4.5).powi(2)).exp();
        let weekday = if local.weekday().number_from_monday() <= 5 { 1.0 } else { 0.3 };
        let arrivals =
            Poisson::new(self.per_busy_hour * (0.05 + daylight * weekday)).expect("the rate is positive");
        let hours = LogNormal::new(self.median_hours.ln(), 0.8).expect("the spread is positive");
        for _ in 0..arrivals.sample(random) as usize {
            let submit = hour + Duration::seconds(random.random_range(0..3600));
            let work = Duration::seconds((hours.sample(random).min(36.0) * 3600.0) as i64 + 1);
            let expected = work * random.random_range(1.1..1.8);
            let time_limit = self.time_limit(expected, random);
            // A job that needs more than its limit is stopped there.
            let runtime = work.min(time_limit);
            let (nodes, gpus) = *self.shapes.choose(random).expect("every stream has shapes");
            jobs.push(JobRow {
                id: format!("j{}", jobs.len()),
                submit,
                region: region.name.clone(),
                team: region.name.as_str().parse().expect("a region's name will do for a team"),
                class: self.class,
                nodes,
                gpus_per_node: Gpus::whole(gpus),
                runtime,
                time_limit,
                deadline: self
                    .deadline
                    .map(|times| submit + (expected * times).max(time_limit) + Duration::hours(1)),
                residency: match region.jurisdictions.first() {
                    Some(own) if random.random_bool(0.1) => Some(own.clone()),
                    _ => None,
                },
                checkpoint_bytes: 4 * GB * gpus * u64::from(nodes),
                data_bytes: GB * random.random_range(1..100),
            });
        }
    }
}

fn spot_markets(topology: &Topology, start: Timestamp, random: &mut ChaCha8Rng) -> Vec<MarketRow> {
    let mut rows = Vec::new();
    for time in (0..24 * (DAYS + 3)).map(|hour| start + Duration::hours(hour)) {
        for (_, cluster) in topology.clusters().filter(|(_, cluster)| cluster.purchase == Purchase::Spot) {
            if random.random_bool(0.25) {
                let usd_per_gpu_hour = cluster.list_rent() * random.random_range(0.9..1.1);
                let market = Market { nodes: random.random_range(0..=cluster.nodes), usd_per_gpu_hour };
                rows.push(MarketRow { time, cluster: cluster.name.clone(), market });
            }
        }
    }
    rows
}
