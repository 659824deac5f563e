//! Hashes of what the machines do in each story, fault seed and replay. `scripts/effect-hashes.sh` collects them.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::Path;

use sunward_domain::{Duration, Policy};
use sunward_formats::document;
use sunward_simulator::{ForecastMode, Replay, Scenario, World};

use crate::story::*;

/// Names the file to which each hash is appended. Without it, nothing is hashed.
const OUTPUT: &str = "SUNWARD_EFFECT_HASHES";

pub fn start_hashing_if_asked(world: &mut World) {
    if std::env::var_os(OUTPUT).is_some() {
        world.start_hashing_effects();
    }
}

pub fn write_hash(label: &str, world: &World) {
    if let Some((path, hash)) = std::env::var_os(OUTPUT).zip(world.effects_hash()) {
        let mut file = OpenOptions::new().create(true).append(true).open(path).unwrap();
        file.write_all(format!("{label} {hash:016x}\n").as_bytes()).unwrap();
    }
}

#[test]
fn the_hash_is_the_same_for_the_same_story_and_differs_for_another() {
    let hash_of = |yaml: &str| {
        let mut story = fleet().site("tokyo", 1).start();
        story.world.start_hashing_effects();
        story.submit("tokyo", job("5m", yaml));
        story.pass("10m");
        story.world.effects_hash().unwrap()
    };

    assert_eq!(hash_of("gpus: 1"), hash_of("gpus: 1"));
    assert_ne!(hash_of("gpus: 1"), hash_of("gpus: 2"));
}

fn hash_replay(label: &str, seed: u64, policy: &Policy, forecast: ForecastMode, hours: i64) {
    let scenario = Scenario::generated(seed);
    let mut replay = Replay::new(&scenario, policy, forecast);
    replay.world.start_hashing_effects();
    replay.run_until(scenario.start + Duration::hours(hours)).unwrap();
    assert!(replay.world.completed() > 0, "{label}");
    write_hash(&format!("generated scenario, seed {seed}, {label}"), &replay.world);
}

#[test]
#[ignore = "scripts/effect-hashes.sh runs it"]
fn the_generated_scenario_under_each_policy_and_forecast() {
    for seed in 1..=3 {
        hash_replay("no forecast", seed, &Policy::default(), ForecastMode::None, 30);
        hash_replay("oracle", seed, &Policy::default(), ForecastMode::Oracle, 30);
    }
    let policies = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../policies");
    for name in ["cheapest", "queue-per-region", "queues-alone", "reactive", "serving"] {
        let text = fs::read_to_string(policies.join(format!("{name}.toml"))).unwrap();
        hash_replay(name, 1, &document::from_toml(&text).unwrap(), ForecastMode::Oracle, 16);
    }
}
