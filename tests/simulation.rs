//! Tests of `sunward simulate`.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::fleet::*;

fn simulate(arguments: &[&str], ledger: &Path) -> String {
    succeeded(
        Command::new(SUNWARD).arg("simulate").args(arguments).arg("--ledger").arg(ledger).output().unwrap(),
    )
}

fn files_of(ledger: &Path) -> [Vec<u8>; 2] {
    ["attempts.csv", "leases.csv"].map(|name| fs::read(ledger.join(name)).unwrap())
}

#[test]
fn the_built_in_scenario_is_shown_beside_a_queue_per_region_and_repeats_exactly() {
    let [first, second] = [(); 2].map(|()| tempfile::tempdir().unwrap());

    let table = simulate(&["--seed", "5"], first.path());
    simulate(&["--seed", "5", "--json"], second.path());

    assert!(table.contains("A queue per region"), "{table}");
    assert!(files_of(first.path()) == files_of(second.path()));
}

/// Writes a two-week scenario in which one node is nearly always busy, and another is busy for a
/// quarter of each day.
fn small_scenario() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let cluster = |name, nodes, usd| {
        format!(
            "{{ name = '{name}', purchase = '{name}', gpu_model = 'H100', gpus_per_node = 8, nodes = {nodes}, usd_per_gpu_hour = {usd} }}"
        )
    };
    let jobs = (1..=15).flat_map(|day| {
        [(0, 23), (9, 6)].map(|(at, hours)| {
            format!(
                "j{day}-{at},2026-03-{day:02}T0{at}:00:00Z,a,t,development,1,8,{0},{0},,,,\n",
                hours * 3600
            )
        })
    });
    let header = "id,submit,region,team,class,nodes,gpus_per_node,runtime_s,time_limit_s,deadline,residency,checkpoint_gb,data_gb";
    let files = [
        ("topology.toml", format!("[[region]]\nname = 'a'\ntimezone = 'UTC'\ncluster = [{}, {}]", cluster("reserved", 0, 4), cluster("on-demand", 4, 10))),
        ("jobs.csv", format!("{header}\n{}", jobs.collect::<String>())),
        (
            "scenario.toml",
            "topology = 'topology.toml'\njobs = 'jobs.csv'\nstart = 2026-03-01T00:00:00Z\nend = 2026-03-16T00:00:00Z\n\
             development_wait = '10m'\ncheckpoint = { save = '1m', restore = '2m', every = '30m' }".into(),
        ),
    ];
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    folder
}

#[test]
fn the_reservation_that_is_advised_costs_less_in_a_what_if_under_every_policy() {
    let folder = small_scenario();
    let ask = |words: &str| -> Value {
        let output = Command::new(SUNWARD).args(words.split(' ')).current_dir(folder.path()).output();
        serde_json::from_str(&succeeded(output.unwrap())).unwrap()
    };

    let advice = &ask("reserve jobs.csv --topology topology.toml --json")["regions"][0];
    let results = ask("simulate scenario.toml --compare --nodes reserved=1 --forecast none --json");

    assert_eq!([&advice["nodes"], &advice["break_even_use"]].map(Value::as_f64), [Some(1.0), Some(0.4)]);
    let cost = |run: &Value| run["spend_usd"].as_f64().unwrap() + run["paid_for_usd"].as_f64().unwrap();
    let runs = results["runs"].as_array().unwrap();
    assert_eq!((runs.len(), &results["spend_usd"]), (8, &runs[0]["spend_usd"]));
    assert!(
        runs.chunks(2).all(|pair| pair[1]["what_if"] == true && cost(&pair[1]) < cost(&pair[0])),
        "{results}"
    );
}

#[test]
#[ignore = "SKIPPED: replays real traces for minutes; run `make test-full TRACES=DIR`"]
fn on_real_traces_the_referee_agrees_and_spend_and_deadlines_hold() {
    let Some(traces) = traces() else { return };
    let judge = |scenario: &str| {
        let path = traces.join("data").join(format!("{scenario}.toml"));
        let ledger = tempfile::tempdir().unwrap();
        let ours: Value =
            serde_json::from_str(&simulate(&[path.to_str().unwrap(), "--json"], ledger.path())).unwrap();
        let referee = Command::new("python3")
            .arg(traces.join("checks/referee.py"))
            .arg(&path)
            .arg(ledger.path())
            .output();
        let theirs: Value = serde_json::from_str(&succeeded(referee.unwrap())).unwrap();
        for (name, figure) in ours.as_object().unwrap().iter().filter(|(name, _)| theirs.get(name).is_some())
        {
            assert_eq!(figure.as_f64(), theirs[name].as_f64(), "{scenario}: {name}");
        }
        move |name: &str| theirs[name].as_f64().unwrap()
    };

    let scenarios = ["fleet/rented", "fleet/owned", "daylight/scenario", "tide/scenario", "spot/scenario"];
    let [rented, owned, daylight, tide, spot] = scenarios.map(judge);

    for figure in [&rented, &owned, &daylight, &tide, &spot] {
        assert!(figure("missed_pct") <= 0.5);
        assert!(figure("missed_work_pct") <= 0.5);
        assert!(figure("development_late_pct") <= 1.0);
        assert!(figure("development_late_work_pct") <= 1.0);
    }
    // The limit has a margin, because near-identical runs of the rented fleet differ by about
    // $10,000.
    assert!(rented("spend_usd") < 580_000.0);
    assert!(rented("restarts") <= 15_000.0);
    assert!(owned("missed_pct") <= 0.2);
    assert!(owned("missed_work_pct") <= 0.2);
    assert!(owned("worst_overrun_h") <= 12.0);
    assert!(owned("fleet_useful_pct") >= 94.0);
    assert!(owned("egress_usd") <= 15_000.0);
    assert!(daylight("spend_usd") <= 230_000.0);
    assert!(tide("spend_usd") <= 50_000.0);
    assert!(spot("spend_usd") <= 1950.0);
    assert_eq!(spot("missed_pct"), 0.0);
}
