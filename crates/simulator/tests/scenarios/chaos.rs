//! The fault simulation: random submits, cancels and moves under random faults, verified by the checker. The
//! faults then end, and every job must end too. `SUNWARD_CHAOS_SEEDS` is a number of seeds, or a range such
//! as `17..18`.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use sunward_domain::{Command, Digest, Duration, FileSet, JobId, JobState, Timestamp};
use sunward_protocol::agent::Address;
use sunward_protocol::api::{Drain, ErrorCode};
use sunward_scheduler::region::{Request, Response};
use sunward_simulator::{Backup, Crash, Faults, PART_COLLECTED, TraceEvent};

use crate::checker::{COMMAND, Checker, Rules};
use crate::stability::assert_usage_is_the_live_attempts;
use crate::story::*;

const REGIONS: [&str; 3] = ["a", "b", "c"];
const MIN_JOBS: usize = 50;

struct Chaos {
    story: Story,
    checker: Rc<RefCell<Checker>>,
    random: ChaCha8Rng,
    jobs: Vec<JobId>,
    /// Submits that got no answer. A client repeats each with the same idempotency key.
    unanswered: Vec<(&'static str, Job)>,
    cancelled: BTreeSet<JobId>,
    is_network_faulty: bool,
    handoffs_under_faults: usize,
    /// Each region's latest backup, with its time. It is `Some` in the third of the seeds in which regions
    /// are restored and declared lost.
    backups: Option<BTreeMap<&'static str, (Timestamp, Backup)>>,
    /// The age of the oldest backup that is restored. An older one may name checkpoints that have been collected.
    max_backup_age: Duration,
}

/// The interval of garbage collection. It is longer in the seeds that restore regions, because it limits the age
/// of a usable backup. A third of those keep the default, so that very old backups are restored too.
fn keep_unused_for(seed: u64) -> Duration {
    match seed % 9 {
        0 => time("6h"),
        3 | 6 => time("5m"),
        _ => time("1m"),
    }
}

impl Chaos {
    /// Starts three regions. The jurisdiction `north` contains `a` and `b`, and for odd seeds also the hub.
    fn new(seed: u64, mut observer: impl FnMut(&TraceEvent) + 'static) -> Self {
        let north = if seed % 2 == 1 { vec!["a", "b", "hub"] } else { vec!["a", "b"] };
        let hub = if north.contains(&"hub") { "'north'" } else { "" };
        let keep_unused = keep_unused_for(seed);
        let mut story = fleet()
            .topology(&format!("hub.jurisdictions = [{hub}]"))
            .region_in("a", "north")
            .cluster("a", "owned", 2, 0.0)
            .cluster("spot", "spot", 2, 1.0)
            .region_in("b", "north")
            .cluster("b", "owned", 2, 0.0)
            .cluster("dear", "on-demand", 2, 9.0)
            .site("c", 2)
            .policy("planner.min_stay = '1m'")
            .policy(&format!("jobs.keep_unused = '{keep_unused}'"))
            .policy(&format!("backups = {{ every = '{keep_unused}', copy_checkpoint_every = '3m' }}"))
            .policy("team = [{ name = 'x', weight = 2, guarantee = { c = 8 } }, { name = 'y', limit = 32 }]")
            .policy(if seed % 4 < 2 { "" } else { "queue.backfill = 'conservative'" })
            .start();
        story.label = format!("fault seed {seed}");
        // The node timeout is one minute. Two heartbeats are subtracted, because the count can be off by one
        // at each end.
        let rules = Rules {
            jurisdictions: [("north", north), ("c", vec!["c"])].into(),
            min_silence: time("50s"),
            keep_unused,
        };
        let checker = Rc::new(RefCell::new(Checker::new(rules)));
        let shared = checker.clone();
        story.world.observe(Box::new(move |now, event| {
            observer(&event);
            shared.borrow_mut().observe(now, event)
        }));
        story.world.set_output_bytes(1_000_000);
        story.world.limit_finished_in_memory(if seed % 5 < 3 { 2 } else { usize::MAX });
        // The simulator identifies an attempt only by its job, number and time, so no two regions' clocks may
        // agree.
        for (region, millis) in REGIONS.into_iter().zip(0..) {
            story.world.set_clock(Address::Region(name(region)), Duration::from_millis(-millis));
            story.world.restart_region(&name(region));
        }
        story.world.start_collecting_garbage();
        story.pass("10s");
        Self {
            story,
            checker,
            random: ChaCha8Rng::seed_from_u64(seed),
            jobs: Vec::new(),
            unanswered: Vec::new(),
            cancelled: BTreeSet::new(),
            is_network_faulty: false,
            handoffs_under_faults: 0,
            backups: seed.is_multiple_of(3).then(BTreeMap::new),
            max_backup_age: keep_unused - time("1m"),
        }
    }

    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        *options.choose(&mut self.random).unwrap()
    }

    fn new_job(&mut self, home: &str) -> Job {
        let class = self.pick(&["training", "training", "batch", "development"]);
        let (nodes, gpus) = self.pick(&[
            ("1", "0.5"),
            ("1", "1"),
            ("1", "1"),
            ("1", "4"),
            ("1", "8"),
            ("2", "4"),
            ("2", "8"),
            ("1-2", "8"),
        ]);
        let work = self.pick(&["20s", "3m", "12m"]);
        let more = self.pick(&["", "", "deadline: 3h", "array: 0-2%2", "exclusive: true"]);
        let earlier = match self.jobs.last() {
            Some(id) if self.random.random_bool(0.1) => Some(id),
            _ => None,
        };
        let team = earlier.and_then(|id| Some(self.story.world.stored_job(id)?.owner.team.to_string()));
        let after = earlier.map(|id| format!("after: ['any:{id}'], ")).unwrap_or_default();
        let job = job(
            work,
            &format!(
                "class: {class}, nodes: {nodes}, gpus: {gpus}, time: 2h, grace: 20s, retries: 50, {after}{more}"
            ),
        );
        let mut job = match self.random.random_range(0..5) {
            0 => job.ignoring_the_signal(),
            1 => job.ordinary("1m"),
            _ => job,
        };
        let residency =
            self.random.random_bool(0.25).then(|| if home == "c" { "c" } else { "north" }.to_owned());
        let inputs =
            FileSet { root: Digest(self.random.random()), bytes: self.pick(&[1_000_000, 1_000_000_000]) };
        self.checker.borrow_mut().register_inputs(inputs, residency.clone());
        job.spec.command = Command(vec![format!("{COMMAND}{}", residency.as_deref().unwrap_or_default())]);
        job.spec.residency = residency;
        job.spec.inputs = Some(inputs.into());
        job.key = Some(inputs.root.to_string());
        job.saving_every("1m").by(team.as_deref().unwrap_or(self.pick(&["x", "y"])))
    }

    fn submit(&mut self, home: &'static str, job: Job) {
        match self.story.try_submit(home, job.clone()) {
            Ok(id) => {
                self.checker.borrow_mut().check_acknowledged(&id, job.key.as_ref().unwrap());
                self.jobs.push(id);
            }
            Err(error) if error.code == ErrorCode::Unavailable => self.unanswered.push((home, job)),
            Err(_) => {}
        }
    }

    fn cancel(&mut self, id: JobId) {
        if self.story.ask(&id, || Request::Cancel(id.clone())).is_ok() {
            let progress = self.story.world.stored_job(&id).unwrap().progress;
            assert!(
                progress.cancelled || progress.ending.is_some(),
                "promise 1 is broken: the cancel of {id} was answered, and is not on disk"
            );
        }
        self.cancelled.insert(id);
    }

    /// Asks to purge a job, or one task of an array, whose other tasks still need the same inputs.
    fn purge_a_job(&mut self) {
        let Some(id) = self.jobs.choose(&mut self.random) else { return };
        let task = id.with_task(Some(0));
        let id = if self.story.world.stored_job(&task).is_some() { task } else { id.clone() };
        drop(self.story.ask(&id, || Request::Purge(id.clone())));
    }

    fn check_explanation_of(&mut self, id: &JobId) {
        if let Ok(Response::Explanation(explanation, _)) = self.story.ask(id, || Request::Explain(id.clone()))
        {
            let at_home = self.story.world.stored(&id.home).jobs.get(id);
            let attempts = match at_home {
                Some(record) if explanation.summary.region == id.home => record.job.progress.attempts.len(),
                _ => 0,
            };
            self.checker.borrow().check_explanation(&explanation, attempts);
        }
    }

    fn change_network(&mut self, region: &str, node: Address) {
        let [own, other] = [region, self.pick(&REGIONS)].map(|region| Address::Region(name(region)));
        let cluster = Address::Cluster(name(region), name(region));
        let pairs = [
            (own.clone(), other),
            (own.clone(), Address::Global),
            (node.clone(), cluster.clone()),
            (own.clone(), cluster),
        ];
        let one_way_cuts = pairs.into_iter().filter_map(|(a, b)| match self.random.random_range(0..10) {
            0 => Some((a, b)),
            1 => Some((b, a)),
            _ => None,
        });
        let faults = Faults {
            one_way_cuts: one_way_cuts.collect(),
            slow_link: None,
            copy_lag: self.pick(&[0.0, 0.0, 30.0]),
            kill_lag: time(self.pick(&["0s", "20s"])),
            seed: self.random.random(),
            loss: self.pick(&[0.0, 0.1, 0.3]),
            repeat: self.pick(&[0.0, 0.3]),
            max_delay: time(self.pick(&["0s", "200ms", "4s", "15s"])),
            isolated: [own, node].into_iter().filter(|_| self.random.random_bool(0.15)).collect(),
            hub_is_down: self.random.random_bool(0.1),
            provider_trouble: self.pick(&[0.0, 0.2, 0.5]),
        };
        self.is_network_faulty = faults.loss + faults.repeat > 0.0 || faults.max_delay > Duration::ZERO;
        self.story.world.set_faults(faults);
    }

    /// Moves a job from one foreign region to another, while the first one's messages to the job's home are
    /// delayed. The home then receives their reports out of order.
    fn move_before_home_is_updated(&mut self) {
        let away = |id: &&JobId| {
            let progress = &self.story.world.stored(&id.home).jobs.get(id)?.job.progress;
            (progress.holder != id.home && progress.ending.is_none()).then(|| progress.holder.clone())
        };
        let Some((id, holder)) = self.jobs.iter().rev().find_map(|id| Some((id.clone(), away(&id)?))) else {
            return;
        };
        let third = REGIONS.into_iter().find(|region| ![&holder, &id.home].contains(&&name(region))).unwrap();
        let slow_link = Some((Address::Region(holder), Address::Region(id.home.clone()), time("90s")));
        self.story.world.set_faults(Faults { slow_link, ..Faults::default() });
        self.is_network_faulty = true;
        drop(self.story.try_migrate(&id, third));
    }

    /// Isolates a busy node until it is declared lost, and then reconnects it with its jobs still running.
    fn silence_a_node(&mut self, region: &str) {
        let jobs = self.story.world.stored(&name(region)).jobs.values();
        let placements = jobs
            .filter(|record| record.job.progress.holder == name(region))
            .filter_map(|record| record.job.progress.live()?.placement.as_ref());
        let nodes: Vec<_> = placements.map(|placement| placement.slots[0].node.clone()).collect();
        let Some(silent) = nodes.choose(&mut self.random) else { return };
        self.story.isolate(Address::Node(name(region), silent.clone()));
        self.story.pass("70s");
        self.story.world.set_faults(Faults { kill_lag: time("20s"), ..Faults::default() });
    }

    fn crash_process(&mut self, process: Address) {
        let down_for = time(self.pick(&["0s", "2s", "20s", "90s"]));
        let crash = Crash {
            after_writes: self.random.random_range(0..3),
            effects_done: self.pick(&[0, 0, 1, 1, 2, 3, 5, 8]),
            down_for,
        };
        if self.random.random_bool(0.3) {
            self.story.world.set_clock(
                process.clone(),
                Duration::from_millis(self.random.random_range(-300_000..=300_000)),
            );
        }
        match (self.random.random_range(0..8), &process) {
            (0, Address::Node(..)) => self.story.world.cut_power(&process, down_for),
            (0..=2, _) | (_, Address::Global) => self.story.world.kill_process(&process, down_for),
            (3, _) => self.story.world.fill_disk(process, down_for),
            _ => self.story.world.crash_soon(process, crash),
        }
    }

    /// Replaces a region's process with its standby, which has every commit and another clock. The old leader's
    /// last messages arrive again afterwards, as those of a process that was frozen may.
    fn fail_over(&mut self, region: &'static str) {
        let process = Address::Region(name(region));
        self.story.world.record_messages();
        let job = self.new_job(region);
        self.submit(region, job);
        self.story.pass("5s");
        let late_messages = self.story.world.take_recording();
        self.story
            .world
            .set_clock(process.clone(), Duration::from_millis(self.random.random_range(-2000..=2000)));
        self.story.world.kill_process(&process, time("6s"));
        self.story.pass("30s");
        self.story.world.repeat_messages(late_messages);
    }

    /// Sometimes backs up a region, restores it, wipes it, or declares it lost. The region may be healthy, because an
    /// operator can be wrong.
    fn maybe_restore_or_lose_region(&mut self) {
        let region = self.pick(&REGIONS);
        let draw = self.random.random_range(0..40);
        let world = &mut self.story.world;
        let backups = self.backups.as_mut().unwrap();
        let now = world.now();
        match (draw, backups.get(region).cloned()) {
            (4, Some((taken_at, backup))) if now - taken_at <= self.max_backup_age => {
                world.restore(backup);
                backups.insert(region, (now, world.back_up(&name(region))));
            }
            (0..=3, _) | (4, Some(_)) => drop(backups.insert(region, (now, world.back_up(&name(region))))),
            (6, _) => self.wipe_region(region),
            (5, _) => {
                if self.random.random() {
                    self.story.isolate(Address::Region(name(region)));
                }
                let informed: Vec<_> = REGIONS.into_iter().filter(|_| self.random.random_bool(0.9)).collect();
                informed.into_iter().for_each(|other| drop(self.story.try_declare_lost(other, region)));
            }
            _ => {}
        }
    }

    /// Replaces a region's machine at a calm moment. Its second copy lacks the last seconds, in which some job
    /// succeeds if any is about to.
    fn wipe_region(&mut self, region: &'static str) {
        self.story.world.heal();
        self.is_network_faulty = false;
        self.story.pass("3m");
        let mut quick = self.new_job(region);
        quick.program.work = time("2s");
        self.submit(region, quick);
        let copy = self.story.world.back_up(&name(region));
        self.story.pass("5s");
        let jobs = self.jobs.iter().filter_map(|id| self.story.world.stored_job(id));
        let succeeded: Vec<_> =
            jobs.filter(|job| job.progress.state() == JobState::Succeeded && !job.is_array()).collect();

        self.story.world.restore(copy);
        let now = self.story.world.now();
        self.backups.as_mut().unwrap().insert(region, (now, self.story.world.back_up(&name(region))));
        self.story.pass("3m");

        for job in succeeded {
            let progress = self.story.world.stored_job(&job.id).unwrap().progress;
            assert!(
                progress.is_held || (progress.ending.is_some() && progress.attempts == job.progress.attempts),
                "promise 2 is broken: {} had succeeded, and runs again after {region} was wiped: {progress:?}",
                job.id
            );
        }
    }

    fn step(&mut self) {
        if self.backups.is_some() {
            self.maybe_restore_or_lose_region();
        }
        let region = self.pick(&REGIONS);
        let handoffs = self.checker.borrow().handoffs;
        let node_name = format!("{region}-{}", self.pick(&[0, 1]));
        let some_job = self.jobs[self.jobs.len().saturating_sub(12)..].choose(&mut self.random).cloned();
        match (self.random.random_range(0..30), some_job.clone()) {
            (0..=5, Some(id)) => drop(self.story.try_migrate(&id, region)),
            (6, Some(id)) => self.cancel(id),
            (7..=9, _) => self.crash_process(Address::Region(name(region))),
            (10 | 11, _) => self.crash_process(node(region, &node_name)),
            (12, _) if self.random.random() => self.crash_process(Address::Global),
            (12, _) => self.story.world.add_global(),
            (13, _) => self.story.offer("spot", self.random.random_range(0..3), 1.0),
            (14 | 15, _) => self.change_network(region, node(region, &node_name)),
            (16, _) => {
                let leases: Vec<_> = self.story.world.stored(&name(region)).leases.keys().cloned().collect();
                let some_node = leases.choose(&mut self.random).map_or(node_name, ToString::to_string);
                self.change_network(region, node(region, &some_node))
            }
            (20, _) if self.random.random_bool(0.3) => self.silence_a_node(region),
            (17, _) => {
                let drain = Drain { place: name(&node_name), force: true };
                drop(self.story.operate(|| Request::Drain(drain.clone())));
                self.story.pass("5s");
                drop(self.story.operate(|| Request::Undrain(drain.clone())));
            }
            (18, Some(id)) => drop(self.story.try_update(&id, r#""priority": 1"#)),
            (21, _) if self.random.random() => self.fail_over(region),
            (22, _) if self.random.random_bool(0.4) => {
                let full_for = time(self.pick(&["20s", "4m"]));
                self.story.world.fill_store(&name(region), full_for)
            }
            // A restore could bring back a job whose files have been purged.
            (23, _) if self.backups.is_none() => self.purge_a_job(),
            (19, _) => self.move_before_home_is_updated(),
            _ => {
                let (home, job) = self.unanswered.pop().unwrap_or_else(|| (region, self.new_job(region)));
                self.submit(home, job);
            }
        }
        let pause = self.pick(&["0s", "1s", "7s", "25s"]);
        self.story.pass(pause);
        some_job.iter().for_each(|id| self.check_explanation_of(id));
        self.handoffs_under_faults +=
            usize::from(self.is_network_faulty) * (self.checker.borrow().handoffs - handoffs);
    }

    /// Ends all faults but cuts the hub, and checks that each region still accepts and runs a job.
    fn cut_regions_off(&mut self) {
        self.story.world.heal();
        if self.backups.is_some() {
            // A restored region needs its peers to finish its recovery.
            self.story.pass("3m");
        }
        self.story.cut_hub();
        for node in REGIONS.iter().flat_map(|region| [0, 1].map(|index| format!("{region}-{index}"))) {
            drop(self.story.operate(|| Request::Undrain(Drain { place: name(&node), force: false })));
        }
        let probes =
            REGIONS.map(|home| self.story.submit(home, job("5s", "gpus: 0, class: development, time: 1m")));
        self.story.pass("2m");
        probes
            .map(|id| self.story.status(&id))
            .iter()
            .for_each(|it| self.checker.borrow().check_ran_while_cut_off(it));
        REGIONS.into_iter().for_each(|region| assert_usage_is_the_live_attempts(&mut self.story, region));
    }

    /// Releases the jobs that were put on hold after the loss or the restore of a region.
    fn release_held_jobs(&mut self) {
        let records = REGIONS.iter().flat_map(|region| self.story.world.stored(&name(region)).jobs.values());
        let held: Vec<_> = records
            .filter(|record| record.job.progress.is_held)
            .map(|record| record.job.id.clone())
            .collect();
        held.iter().for_each(|id| drop(self.story.try_update(id, r#""hold": false"#)));
    }

    fn heal_and_finish(mut self) {
        self.story.world.heal();
        std::mem::take(&mut self.unanswered).into_iter().for_each(|(home, job)| self.submit(home, job));
        for _ in 0..100 {
            if self.checker.borrow().unfinished() == 0 {
                break;
            }
            self.story.pass("5m");
            self.release_held_jobs();
        }
        self.story.pass("5m");
        let jobs = self.checker.borrow().check_final_state();
        // Final files that their region does not learn of within `keep_unused` are collected, and their job fails.
        let lost_final_files: BTreeSet<_> = jobs
            .iter()
            .filter(|job| job.progress.ending.as_ref().unwrap().reason.contains(PART_COLLECTED))
            .map(|job| job.id.with_task(None))
            .collect();
        for job in &jobs {
            let ending = job.progress.ending.as_ref().unwrap();
            let array = job.id.with_task(None);
            let lost_its_dependency = self.backups.is_some() && !job.spec.after.is_empty();
            let may_be_cancelled = self.cancelled.contains(&array) || lost_its_dependency;
            let is_right = match ending.state {
                JobState::Succeeded => true,
                JobState::Cancelled => may_be_cancelled,
                JobState::Failed if ending.reason.contains(PART_COLLECTED) => true,
                JobState::Failed if job.is_array() && lost_final_files.contains(&array) => true,
                // A restore can lose the cancel of an array, while its tasks in other regions stay cancelled.
                _ => job.is_array() && self.backups.is_some() && may_be_cancelled,
            };
            assert!(is_right, "{} is {}: {}; {:?}", job.id, ending.state, ending.reason, job.progress);
        }
        assert!(REGIONS.iter().all(|region| self.story.world.stored(&name(region)).receipts.is_empty()));
    }
}

pub fn run(seed: u64, observer: impl FnMut(&TraceEvent) + 'static) {
    let mut chaos = Chaos::new(seed, observer);
    while chaos.jobs.len() < MIN_JOBS || chaos.handoffs_under_faults == 0 {
        chaos.step();
    }
    chaos.cut_regions_off();
    chaos.heal_and_finish();
}

#[test]
fn the_seven_promises_hold_under_faults_and_once_those_heal_every_job_ends() {
    let seeds = std::env::var("SUNWARD_CHAOS_SEEDS").unwrap_or("200".into());
    let (first, end) = seeds.split_once("..").unwrap_or(("0", &seeds));
    let next = AtomicU64::new(first.parse().unwrap());
    let end = end.parse().unwrap();
    let work = || {
        for seed in
            std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|seed| *seed < end)
        {
            if std::panic::catch_unwind(|| run(seed, |_| {})).is_err() {
                next.store(end, Ordering::Relaxed);
                panic!("seed {seed} failed; run it alone with SUNWARD_CHAOS_SEEDS={seed}..{}", seed + 1);
            }
        }
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().unwrap().get()).for_each(|_| _ = scope.spawn(work))
    });
}
