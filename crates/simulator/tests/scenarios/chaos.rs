//! Random jobs, cancels and moves under random faults. The world asserts, as it goes, that no GPU is
//! handed out twice and that no job resumes from files that its region lacks.

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use sunward_domain::api::Drain;
use sunward_domain::wire::Address;
use sunward_domain::{Gpus, JobId, JobState, Outcome};
use sunward_scheduler::region::Request;
use sunward_simulator::Faults;

use crate::story::*;

const REGIONS: [&str; 3] = ["a", "b", "c"];

struct Chaos {
    story: Story,
    random: ChaCha8Rng,
    jobs: Vec<JobId>,
    cancelled: Vec<JobId>,
}

impl Chaos {
    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        *options.choose(&mut self.random).unwrap()
    }

    fn submit(&mut self, home: &str) {
        let class = self.pick(&["training", "training", "batch", "development"]);
        let (nodes, gpus) = self.pick(&[
            ("1", "0.5"),
            ("1", "1"),
            ("1", "4"),
            ("1", "8"),
            ("2", "4"),
            ("2", "8"),
            ("1-2", "8"),
        ]);
        let (work, deadline) =
            (self.pick(&["20s", "3m", "12m"]), self.pick(&["", "", "deadline: 70m", "array: 0-2%2"]));
        let earlier = self.jobs.last().filter(|_| self.random.random_bool(0.1));
        let after = earlier.map(|id| format!("after: ['any:{id}'], ")).unwrap_or_default();
        let job = job(
            work,
            &format!(
                "class: {class}, nodes: {nodes}, gpus: {gpus}, time: 50m, grace: 20s, retries: 50, {after}{deadline}"
            ),
        );
        let job = if self.random.random_bool(0.2) { job.ignoring_the_signal() } else { job };
        let job = job.saving_every("1m").with_data_gb(1).by(self.pick(&["x", "y"]));
        self.jobs.extend(self.story.try_submit(home, job));
    }

    fn change_network(&mut self, actor: Address) {
        let faults = Faults {
            seed: self.random.random(),
            loss: self.pick(&[0.0, 0.1, 0.3]),
            repeat: self.pick(&[0.0, 0.3]),
            max_delay: time(self.pick(&["0s", "200ms", "4s"])),
            isolated: self.random.random_bool(0.4).then_some(actor).into_iter().collect(),
            hub_is_down: self.random.random_bool(0.15),
        };
        self.story.world.set_faults(faults);
    }

    fn step(&mut self) {
        let region = self.pick(&REGIONS);
        let node_name = format!("{region}-{}", self.pick(&[0, 1]));
        let some_job =
            self.jobs.iter().rev().take(12).cloned().collect::<Vec<_>>().choose(&mut self.random).cloned();
        match (self.random.random_range(0..22), some_job) {
            (0..=4, Some(id)) => drop(self.story.try_migrate(&id, region)),
            (5, Some(id)) => {
                self.story.cancel(&id);
                self.cancelled.push(id);
            }
            (6 | 7, _) => self.story.world.restart_region(&name(region)),
            (8, _) => self.story.world.start_node(&name(region), name(&node_name)),
            (9, _) => self.story.world.restart_global(),
            (10, _) => self.story.offer("spot", self.random.random_range(0..3), 1.0),
            (11 | 12, _) => self.change_network(node(region, &node_name)),
            (13, _) => self.change_network(Address::Region(name(region))),
            (14, _) => {
                let drain = Drain { place: name(&node_name), force: true };
                drop(self.story.operate(|| Request::Drain(drain.clone())));
                self.story.pass("5s");
                drop(self.story.operate(|| Request::Undrain(drain.clone())));
            }
            (15, Some(id)) => drop(self.story.try_update(&id, r#""priority": 1"#)),
            _ => self.submit(region),
        }
        let pause = self.pick(&["0s", "1s", "7s", "25s"]);
        self.story.pass(pause);
        REGIONS.into_iter().for_each(|region| assert_usage_is_the_live_attempts(&mut self.story, region));
    }
}

fn assert_usage_is_the_live_attempts(story: &mut Story, region: &str) {
    let counted: Gpus = story.overview(region).teams.iter().map(|team| team.gpus_used).sum();
    let jobs = story.world.stored(&name(region)).jobs.values().map(|record| &record.job);
    let live = jobs.filter(|job| job.progress.holder.as_str() == region && job.progress.live().is_some());
    assert_eq!(counted, live.map(|job| job.shape().total_gpus()).sum());
}

fn run(seed: u64) {
    let fleet = fleet()
        .site("a", 2)
        .cluster("spot", "spot", 2, 1.0)
        .site("b", 2)
        .cluster("dear", "on-demand", 2, 9.0)
        .site("c", 2);
    let story = fleet
        .policy("planner.min_stay = '1m'")
        .policy("team = [{ name = 'x', weight = 2, guarantee = { c = 8 } }, { name = 'y', limit = 32 }]")
        .policy(if seed.is_multiple_of(2) { "" } else { "queue.backfill = 'conservative'" })
        .start();
    let mut chaos =
        Chaos { story, random: ChaCha8Rng::seed_from_u64(seed), jobs: Vec::new(), cancelled: Vec::new() };
    (0..150).for_each(|_| chaos.step());

    let Chaos { mut story, jobs, cancelled, .. } = chaos;
    story.world.heal();
    for _ in 0..30 {
        if jobs.iter().any(|id| !story.status(id).summary.terminal) {
            story.pass("10m");
        }
    }
    story.pass("5m");

    for id in &jobs {
        let status = story.status(id);
        let is_right = status.summary.state == JobState::Succeeded
            || (status.summary.state == JobState::Cancelled
                && (cancelled.contains(id) || status.summary.reason.ends_with("no such job")));
        assert!(
            is_right,
            "{id} is {}: {}; {:#?}",
            status.summary.state,
            status.summary.reason,
            story.explain(id)
        );
        assert!(
            status.attempts.iter().filter(|attempt| attempt.outcome == Some(Outcome::Succeeded)).count() <= 1
        );
    }
    assert_eq!((story.world.live_ranks(), story.world.leased_nodes()), (0, 0));
    for region in REGIONS {
        let stored = story.world.stored(&name(region));
        assert!(
            stored.leases.is_empty() && stored.receipts.is_empty(),
            "{region} keeps {:?} {:?}",
            stored.leases,
            stored.receipts
        );
        assert!(
            stored.jobs.values().all(|record| record.job.id.home.as_str() == region && !record.is_offered)
        );
    }
}

#[test]
fn once_the_faults_heal_every_job_ends_once_and_nothing_is_left_over() {
    let seeds = std::env::var("SUNWARD_CHAOS_SEEDS").map_or(40, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        assert!(std::panic::catch_unwind(|| run(seed)).is_ok(), "seed {seed} failed");
    }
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
            let (class, nodes) =
                (pick(&["training", "training", "tuning", "batch"]), pick(&["1", "1", "1", "2", "1-3"]));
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
