//! `sunward simulate`.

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

#[test]
#[ignore = "SKIPPED: replays real traces for minutes; run `make test-full TRACES=DIR`"]
fn on_real_traces_the_referee_agrees_and_a_queue_per_region_is_beaten() {
    let Some(traces) = traces() else { return };
    let judge = |scenario: &str| {
        let (path, ledger) = (traces.join("data").join(scenario), tempfile::tempdir().unwrap());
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

    let [rented, owned, daylight, spot] =
        ["fleet/rented.toml", "fleet/owned.toml", "daylight/scenario.toml", "spot/scenario.toml"].map(judge);

    assert!(rented("spend_usd") < 2_005_790.0 && rented("missed_pct") <= 1.0);
    assert!(owned("missed_pct") < 16.81 && owned("development_late_pct") < 14.98);
    assert!(daylight("spend_usd") < 829_115.0 && daylight("missed_pct") <= 1.0);
    assert!(spot("spend_usd") < 5875.0 && spot("missed_pct") == 0.0);
}
