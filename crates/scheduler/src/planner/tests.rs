use sunward_domain::demand::HORIZON;
use sunward_domain::reason::WhyMove;
use sunward_domain::{Bytes, Cpus, Daily, Duration, Gpus, Needs, Shape, Timestamp, Urgency};
use sunward_formats::document;
use sunward_protocol::agent::{ClusterReport, JobFigures, JobVersion, Load, Victims};

use super::*;

/// Two regions. Each cluster has one node of 8 GPUs.
const TOPOLOGY: &str = r#"{"region": [
    {"name": "east", "timezone": "Asia/Tokyo", "cluster": [
        {"name": "east-owned", "purchase": "owned", "gpu_model": "x", "gpus_per_node": 8, "nodes": 1},
        {"name": "east-spot", "purchase": "spot", "gpu_model": "x", "gpus_per_node": 8, "nodes": 1,
         "usd_per_gpu_hour": 2}
    ]},
    {"name": "west", "timezone": "Europe/Berlin", "cluster": [
        {"name": "west-owned", "purchase": "owned", "gpu_model": "x", "gpus_per_node": 8, "nodes": 1}
    ]}
]}"#;

/// The inputs of a plan. At first, every cluster is full and no job is reported.
struct Fleet {
    topology: Topology,
    policy: Policy,
    reports: BTreeMap<RegionName, Report>,
}

impl Fleet {
    fn new() -> Self {
        let topology: Topology = document::from_json(TOPOLOGY.as_bytes()).unwrap();
        let full_cluster = |cluster: &sunward_domain::topology::Cluster| ClusterReport {
            name: cluster.name.clone(),
            gpus_ready: 8,
            nodes_by_free_gpus: Urgency::ALL.map(|_| vec![1, 0, 0, 0, 0, 0, 0, 0, 0]),
            nodes_leased: 0,
            nodes_offered: 1,
            nodes_expected: 1.0,
            victims: Vec::new(),
            usd_per_gpu_hour: Daily::Flat(cluster.list_rent()),
            reclaims_per_hour: Daily::Flat(0.0),
        };
        let report = |region: &sunward_domain::topology::Region| Report {
            made_at: Timestamp::default(),
            clusters: region.clusters.iter().map(full_cluster).collect(),
            arrivals: Vec::new(),
            headroom: Vec::new(),
            running: vec![8.0; HORIZON],
            jobs: Vec::new(),
            backlog_gpu_hours: 0.0,
            fetched: Vec::new(),
            fetching: Vec::new(),
            inbound: BTreeMap::new(),
            grams_per_kwh: None,
            loads: BTreeMap::from([(
                "X".into(),
                Load { stay_home: Vec::new(), earliest: vec![8.0; HORIZON], latest: vec![8.0; HORIZON] },
            )]),
        };
        let reports = topology.regions.iter().map(|region| (region.name.clone(), report(region))).collect();
        Self { topology, policy: Policy::default(), reports }
    }

    fn report(&mut self, region: &str) -> &mut Report {
        self.reports.get_mut(&name(region)).unwrap()
    }

    /// Empties the node of one cluster.
    fn free(&mut self, region: &str, cluster: &str) {
        let report = self.report(region);
        let entry = report.clusters.iter_mut().find(|entry| entry.name.to_string() == cluster).unwrap();
        entry.nodes_by_free_gpus = Urgency::ALL.map(|_| vec![0, 0, 0, 0, 0, 0, 0, 0, 1]);
        if cluster.ends_with("owned") {
            report.running.clear();
            report.loads.clear();
        }
    }

    fn load(&mut self, region: &str) -> &mut Load {
        self.report(region).loads.get_mut("X").unwrap()
    }

    fn plan(&self, include_outlook: bool) -> Solution {
        plan(&Problem {
            topology: &self.topology,
            policy: &self.policy,
            reports: &self.reports,
            include_outlook,
        })
    }
}

fn name(region: &str) -> RegionName {
    region.parse().unwrap()
}

/// A waiting job whose deadline is far off, and needs a whole node for four hours.
fn job(id: &str, slack_hours: i64) -> JobFigures {
    JobFigures {
        id: id.parse().unwrap(),
        version: JobVersion { epoch: 0, attempts: 0, running: false },
        needs: Needs {
            shape: Shape { nodes: 1, gpus: Gpus::whole(8), cpus: Cpus::default(), memory: Bytes(0) },
            gpu_models: None,
            mount_places: Vec::new(),
            gpu_memory: None,
            labels: BTreeMap::new(),
            regions: Vec::new(),
            residency: None,
            datasets: Vec::new(),
            secrets: Vec::new(),
            has_image: false,
            mounts: Vec::new(),
            max_latency: None,
            stays_home: false,
            may_use_spot: true,
        },
        remaining: Duration::hours(4),
        slack: Some(Duration::hours(slack_hours)),
        waited: Duration::ZERO,
        urgency: Some(Urgency::Low),
        running_in: None,
        rented_gpus: 0.0,
        most_usd_per_node_hour: None,
        checkpoint_bytes: 0,
        input_bytes: 0,
        inputs_in: Vec::new(),
        restart: sunward_domain::RestartTimes::allowed_by(&Policy::default()),
        cannot_preempt: false,
    }
}

/// All advice, as "JOB to CLUSTER".
fn moves(solution: &Solution) -> Vec<String> {
    let advice = solution.plans.values().flat_map(|plan| &plan.advice);
    advice.map(|advice| format!("{} to {}", advice.job, advice.cluster)).collect()
}

#[test]
fn the_job_with_the_least_slack_gets_the_idle_node_and_the_next_gets_spot() {
    let mut fleet = Fleet::new();
    fleet.free("west", "west-owned");
    fleet.free("east", "east-spot");
    fleet.load("east").latest = vec![32.0; HORIZON];
    fleet.report("east").jobs = vec![job("east-1", 4), job("east-2", 2), job("east-3", 5)];

    assert_eq!(moves(&fleet.plan(false)), ["east-2 to west-owned", "east-1 to east-spot"]);
}

#[test]
fn a_job_is_not_sent_to_a_region_that_it_may_not_use() {
    let mut fleet = Fleet::new();
    fleet.free("west", "west-owned");
    let mut pinned = job("east-1", 4);
    pinned.needs.regions = vec![name("east")];
    fleet.report("east").jobs = vec![pinned];

    assert_eq!(moves(&fleet.plan(false)), [""; 0]);
}

#[test]
fn a_job_with_enough_slack_books_a_later_hour_instead_of_renting() {
    let mut fleet = Fleet::new();
    fleet.free("east", "east-spot");
    fleet.report("east").running = vec![8.0; 3];
    for region in ["east", "west"] {
        *fleet.load(region) = Load { stay_home: vec![8.0; 3], ..Load::default() };
    }
    fleet.report("east").jobs = vec![job("east-1", 12)];

    let solution = fleet.plan(false);

    assert_eq!(moves(&solution), [""; 0]);
    let [(_, booking)] = &solution.plans[&name("east")].bookings[..] else { panic!("expected one booking") };
    assert_eq!(booking.cluster.to_string(), "east-owned");
    assert_eq!(booking.starts_in, Duration::hours(3));
}

#[test]
fn a_running_job_leaves_only_when_a_shortfall_is_forecast() {
    let mut fleet = Fleet::new();
    fleet.free("west", "west-owned");
    let running = JobFigures { running_in: Some("east-owned".parse().unwrap()), ..job("east-1", 12) };
    fleet.report("east").jobs = vec![running];
    fleet.load("east").latest.clear();
    assert_eq!(moves(&fleet.plan(false)), [""; 0]);

    fleet.load("east").stay_home = vec![8.0; HORIZON];
    let solution = fleet.plan(false);

    assert_eq!(moves(&solution), ["east-1 to west-owned"]);
    assert!(matches!(solution.plans[&name("east")].advice[0].why, WhyMove::Sunrise { .. }));
}

#[test]
fn a_job_preempts_one_with_more_slack_only_if_the_restart_costs_less_than_waiting() {
    for (victim_gpus, expected) in [(8, &["east-1 to west-owned"][..]), (800, &[])] {
        let mut fleet = Fleet::new();
        let weight = Gpus::whole(victim_gpus);
        let west = &mut fleet.report("west").clusters[0];
        west.victims = vec![Victims { nodes: 1, gpus_per_node: 8, slack: Duration::hours(20), weight }];
        west.nodes_by_free_gpus[Urgency::High as usize].reverse();
        fleet.report("east").jobs = vec![job("east-1", 1)];

        assert_eq!(moves(&fleet.plan(false)), expected);
    }
}

#[test]
fn the_price_that_a_plan_shows_is_the_one_that_a_job_is_charged() {
    let mut fleet = Fleet::new();
    fleet.free("west", "west-owned");
    let shown = fleet.plan(true).plans[&name("west")].hours.clone();
    fleet.report("east").jobs = vec![job("east-1", 4)];

    let solution = fleet.plan(false);

    let WhyMove::Room { cost, .. } = solution.plans[&name("east")].advice[0].why else { panic!() };
    let expected = shown[..4].iter().map(|hour| 8.0 * hour.marginal_usd_per_gpu_hour).sum::<f64>();
    assert!(expected > 1.0 && (cost.0 - expected).abs() < 0.2, "{cost:?} {expected}");
}

#[test]
fn a_debited_report_does_not_offer_the_same_node_again() {
    let mut fleet = Fleet::new();
    fleet.free("west", "west-owned");
    fleet.report("east").jobs = vec![job("east-1", 4)];
    let first = fleet.plan(false);
    assert_eq!(moves(&first), ["east-1 to west-owned"]);

    fleet.reports = first.debited_reports;
    fleet.report("east").jobs.push(job("east-2", 4));

    assert_eq!(moves(&fleet.plan(false)), [""; 0]);
}

#[test]
fn the_outlook_changes_nothing_else_in_a_plan() {
    let mut fleet = Fleet::new();
    fleet.free("west", "west-owned");
    fleet.report("east").jobs = vec![job("east-1", 4)];

    let mut solution = fleet.plan(true);

    for plan in solution.plans.values_mut() {
        assert_eq!(std::mem::take(&mut plan.hours).len(), HORIZON);
    }
    assert_eq!(solution, fleet.plan(false));
}
