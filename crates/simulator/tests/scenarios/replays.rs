//! Scenarios read from files, and which changes of input may affect a replay.

use std::collections::BTreeSet;
use std::fs;

use sunward_domain::topology::OffPeak;
use sunward_domain::{Duration, Policy};
use sunward_formats::document;
use sunward_protocol::agent::Market;
use sunward_simulator::{Figures, ForecastMode, Ledger, Scenario, replay};
use tempfile::TempDir;

const JOBS: &str = "id,submit,region,team,class,nodes,gpus_per_node,runtime_s,time_limit_s,deadline,residency,checkpoint_gb,data_gb\n";

fn play(scenario: &Scenario, policy: &Policy) -> Ledger {
    replay(scenario, policy, ForecastMode::None, |_| {}).unwrap()
}

fn one_generated_day() -> Scenario {
    let mut scenario = Scenario::generated(3);
    scenario.end = scenario.start + Duration::hours(24);
    scenario.jobs.retain(|job| job.submit < scenario.end);
    scenario
}

/// Loads a scenario of one region that has only a spot market, whose price doubles at one o'clock.
fn load(jobs: &str) -> Result<Scenario, String> {
    load_with_market(jobs, "2026-01-01T01:00:00Z,s,1,2\n")
}

fn load_with_market(jobs: &str, market: &str) -> Result<Scenario, String> {
    let folder = TempDir::new().unwrap();
    let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
    write("jobs.csv", &format!("{JOBS}{jobs}"));
    write("market.csv", &format!("time,cluster,available_nodes,usd_per_gpu_hour\n{market}"));
    write(
        "topology.toml",
        "[[region]]\nname = 'a'\ntimezone = 'UTC'\n[[region.cluster]]\nname = 's'\npurchase = 'spot'\n\
         gpu_model = 'H100'\ngpus_per_node = 8\nnodes = 1\nusd_per_gpu_hour = 1\nboot = '3m'\n",
    );
    write(
        "scenario.toml",
        "topology = 'topology.toml'\njobs = 'jobs.csv'\nmarket = 'market.csv'\nstart = 2026-01-01T00:00:00Z\n\
         end = 2026-01-02T00:00:00Z\ndevelopment_wait = '10m'\ncheckpoint = { save = '1m', restore = '2m', every = '30m' }\n",
    );
    Scenario::load(&folder.path().join("scenario.toml")).map_err(|error| error.to_string())
}

#[test]
fn rent_is_billed_from_the_start_of_the_lease_at_each_moments_price() {
    let scenario = load("j,2026-01-01T00:00:00Z,a,t,batch,1,1,6960,7200,,,1,0\n").unwrap();
    let policy = document::from_toml("planner.enabled = false").unwrap();

    let figures = Figures::of(&scenario, &play(&scenario, &policy));

    // The lease lasts two hours: 3 minutes of boot, 116 of work and 1 idle. Eight GPUs cost $1 each in the
    // first hour, and $2 in the second.
    assert_eq!((figures.spend_usd, figures.spot_usd), (24.0, 24.0));
}

#[test]
fn off_peak_hours_and_carbon_are_in_the_accounts() {
    let mut scenario = load("j,2026-01-01T00:00:00Z,a,t,batch,1,8,6960,7200,,,1,0\n").unwrap();
    scenario.topology.regions[0].clusters[0].off_peak = Some(OffPeak { from: 1, until: 2, discount: 0.75 });
    scenario
        .carbon
        .insert("a".parse().unwrap(), [(scenario.start - Duration::hours(1), 2000.0)].into_iter().collect());

    let figures =
        Figures::of(&scenario, &play(&scenario, &document::from_toml("planner.enabled = false").unwrap()));

    // The first hour costs $1 a GPU, and the second a quarter of $2. Eight GPUs of one kilowatt emit 16 kg in
    // each hour.
    assert_eq!((figures.spend_usd, figures.carbon_tonnes), (12.0, Some(0.03)));
}

#[test]
fn more_load_is_the_same_kinds_of_job_within_the_same_days() {
    let scenario = Scenario::generated(3);

    for load in [0.5, 1.0, 2.25] {
        let jobs = scenario.clone().with_load(load, 1).jobs;

        let ids: BTreeSet<_> = jobs.iter().map(|job| &job.id).collect();
        assert!((ids.len() as f64 / scenario.jobs.len() as f64 - load).abs() < 0.05);
        assert_eq!(ids.len(), jobs.len());
        assert!(jobs.is_sorted_by_key(|job| job.submit));
        assert!(jobs[0].submit >= scenario.start);
        assert!(jobs.iter().all(|job| job.submit <= scenario.end));
        assert!(jobs.iter().all(|job| job.deadline.is_none_or(|it| it > job.submit)));
    }
}

#[test]
fn a_bad_row_is_named_by_file_line_and_column() {
    let good = "j,2026-01-01T00:00:00Z,a,t,batch,1,1,60,60,,,1,0\n";
    let cases = [
        (good.to_owned(), "`id`: \"j\" is used twice"),
        (good.replace("Z,a", "Z,b"), "`region`: there is no region b"),
        (good.replace("T00:00:00Z", " 00:00"), "`submit`: \"2026-01-01 00:00\" is not a time with an offset"),
        (good.replace("batch", "bulk"), "`class`: \"bulk\" is not a class"),
        (good.replace("j,", "k,").replace("60,60", "61,60"), "`runtime_s`: is above `time_limit_s`"),
    ];
    for (row, complaint) in cases {
        let error = load(&format!("{good}{row}")).unwrap_err();
        assert!(error.contains(&format!("jobs.csv: line 3: {complaint}")), "{error}");
    }
}

#[test]
fn the_order_of_a_markets_rows_matters_only_where_it_is_that_of_time() {
    let prices = |rows: &[(u8, u8)]| {
        let rows = rows.iter().map(|(hour, usd)| format!("2026/01/01 {hour}:00Z,s,1,{usd}\n"));
        let market = load_with_market("", &rows.collect::<String>()).map(|scenario| scenario.market);
        market.map(|rows| rows.iter().map(|row| row.market.usd_per_gpu_hour).collect::<Vec<_>>())
    };

    assert_eq!(prices(&[(2, 7), (1, 5), (2, 7)]), Ok(vec![5.0, 7.0]));
    assert_eq!(prices(&[(1, 5), (2, 6), (2, 7)]), Ok(vec![5.0, 7.0]));
    assert!(prices(&[(2, 7), (2, 6), (1, 5)]).unwrap_err().contains("line 3: differs from line 2"));
}

#[test]
fn planning_costs_less_than_a_queue_per_region_and_misses_no_more() {
    let scenario = one_generated_day();
    let alone = document::from_toml(include_str!("../../../../policies/queue-per-region.toml")).unwrap();

    let [planned, alone] =
        [Policy::default(), alone].map(|policy| Figures::of(&scenario, &play(&scenario, &policy)));

    assert!(planned.spend_usd < alone.spend_usd, "{planned:?} {alone:?}");
    assert!(planned.missed_pct <= alone.missed_pct, "{planned:?} {alone:?}");
}

#[test]
fn no_decision_depends_on_later_jobs_later_prices_or_true_run_times() {
    let scenario = one_generated_day();
    let noon = scenario.start + Duration::hours(12);
    let first = play(&scenario, &Policy::default());
    let decided_by_noon = |ledger: &Ledger| {
        let attempts =
            ledger.attempts.iter().map(|row| (row.start, Some(row.job.clone()), row.nodes.clone(), row.end));
        let leases = ledger.leases.iter().map(|row| (row.start, None, vec![row.node.clone()], row.end));
        let begun = attempts.chain(leases).filter(|(start, ..)| *start < noon);
        begun.map(|(start, job, nodes, end)| (start, job, nodes, end.min(noon))).collect::<BTreeSet<_>>()
    };

    let mut changed = scenario.clone();
    changed.jobs.retain(|job| job.submit < noon || job.nodes == 1);
    changed
        .market
        .iter_mut()
        .filter(|row| row.time > noon)
        .for_each(|row| row.market = Market { nodes: row.market.nodes / 2, usd_per_gpu_hour: 0.1 });
    // A save ends no later than the job's work would, so a job that had only that much left has shown its run time.
    let works_on = first.attempts.iter().filter(|row| row.end > noon && row.kept > scenario.checkpoint.save);
    let unfinished: Vec<_> = works_on.map(|row| &first.names[&row.job]).collect();
    changed
        .jobs
        .iter_mut()
        .filter(|job| unfinished.contains(&&job.id))
        .for_each(|job| job.runtime = job.time_limit);
    let second = play(&changed, &Policy::default());

    let differences: Vec<_> = (&decided_by_noon(&first) ^ &decided_by_noon(&second)).into_iter().collect();
    assert_eq!(differences, []);
    assert!(first.attempts != second.attempts);
}
