//! A region with random jobs and no faults reaches a steady state.

use rand::SeedableRng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use sunward_domain::Gpus;

use crate::story::*;

pub fn assert_usage_is_the_live_attempts(story: &mut Story, region: &str) {
    let counted: Gpus = story.overview(region).teams.iter().map(|team| team.gpus_used).sum();
    let jobs = story.world.stored(&name(region)).jobs.values().map(|record| &record.job);
    let live = jobs.filter(|job| job.progress.holder.as_str() == region && job.progress.live().is_some());
    let held: Gpus = live.map(|job| job.shape().total_gpus()).sum();
    assert!(
        counted == held,
        "promise 6 is broken: {region} counts {counted} GPUs in use, and its attempts hold {held}"
    );
}

#[test]
fn under_fixed_demand_gangs_are_whole_and_a_settled_region_changes_nothing() {
    for seed in 0..60 {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut pick = |options: &[&'static str]| *options.choose(&mut random).unwrap();
        let weights = ["0", "1", "3", "10000000"];
        let teams = format!(
            "team = [{{ name = 'x', weight = {}, guarantee = {{ a = {} }} }}, {{ name = 'y', weight = {} }}]",
            pick(&weights),
            pick(&["0", "12"]),
            pick(&weights)
        );
        let mut story =
            fleet().site("a", 4).no_planner().policy(&teams).policy("planner.min_stay = '5m'").start();
        for _ in 0..25 {
            let class = pick(&["training", "training", "tuning", "batch"]);
            let nodes = pick(&["1", "1", "1", "2", "1-3"]);
            let asks =
                format!("class: {class}, nodes: {nodes}, gpus: {}", pick(&["0.3", "1", "2", "3", "8"]));
            story.submit("a", job("20h", &asks).by(pick(&["x", "y", "z"])));
            story.pass(pick(&["0s", "5s", "1m"]));
        }

        story.pass("1h");
        let settled = story.world.stored(&name("a")).jobs.clone();
        story.pass("2h");

        assert!(settled == story.world.stored(&name("a")).jobs, "seed {seed}");
        let live = settled.values().map(|record| &record.job).filter(|job| job.progress.live().is_some());
        assert_eq!(
            story.world.milli_gpus_in_use(),
            live.map(|job| job.shape().total_gpus().milli()).sum::<u64>()
        );
        assert_usage_is_the_live_attempts(&mut story, "a");
    }
}
