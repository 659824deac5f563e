//! Tests of detecting the saves of scripts that have no Sunward code in them.

use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::deployed::*;
use crate::fleet::*;
use crate::recipes::after;

/// A job script that counts steps in its working directory, and keeps a log file open there. It
/// prints its starting step and each later one.
const COUNTER: &str = "exec 3>> history; step=$(cat state 2>/dev/null || echo 0); echo starts at step $step
    while sleep 0.1; do step=$((step + 1)); echo $step >&3; echo is at step $step; ((step % 2)) || echo $step > state; [ $step != ${FAILS_AT:-0} ] || exit 1; done 2>/dev/null";

/// Waits for `attempt` to start, and returns the step that it starts from.
fn start_of(fleet: &Fleet, id: &str, attempt: u32) -> u32 {
    eventually(&format!("attempt {attempt}"), || {
        let log = text(&fleet.command(&format!("logs {id} --attempt {attempt}")).output().unwrap().stdout);
        log.contains("is at step").then(|| after(&log, "starts at step ").parse().unwrap())
    })
}

fn last_step_of(fleet: &Fleet, id: &str, attempt: u32) -> u32 {
    let log = fleet.ok(&format!("logs {id} --attempt {attempt}"));
    log.lines().rev().find_map(|line| line.strip_prefix("is at step ")).unwrap().parse().unwrap()
}

/// Interrupts a job three times, `stretch` steps apart: preempts it, moves it to a rented node, and
/// reclaims that node. Asserts that the first two lose at most `every` steps, which is the interval
/// between saves.
fn interrupt_three_times(fleet: &Fleet, id: &str, every: u32, stretch: u32) {
    let await_progress = |attempt| {
        let step = start_of(fleet, id, attempt) + stretch;
        fleet.await_log(id, &format!("is at step {step}\n"));
    };
    for attempt in [1, 2] {
        await_progress(attempt);
        let wanted_at = last_step_of(fleet, id, attempt);
        if attempt == 1 {
            fleet.preempt_tokyo()
        } else {
            _ = fleet.ok(&format!("migrate {id} --to lima"))
        }

        let resumed = start_of(fleet, id, attempt + 1);
        assert!(
            resumed + every >= wanted_at,
            "from {wanted_at} to {resumed}: {}",
            fleet.ok(&format!("explain {id}"))
        );
    }
    let before = fleet.status(id)["checkpoint_at"].clone();
    await_progress(3);
    eventually("a commit", || (fleet.status(id)["checkpoint_at"] != before).then_some(()));

    fleet.reclaim_a_node();

    assert!(start_of(fleet, id, 4) > start_of(fleet, id, 3));
    assert!(fleet.attempts(id).starts_with("tokyo preempted, tokyo migrated, lima reclaimed, "));
}

#[test]
fn a_script_with_no_handler_goes_on_from_its_last_save_after_a_preemption_a_move_and_a_lost_node() {
    let fleet = Fleet::start();
    let id = fleet.submit("--resumable --settle 1s", COUNTER);

    interrupt_three_times(&fleet, &id, 2, 6);

    assert!(fleet.ok(&format!("status {id}")).contains("committed "));
}

#[test]
fn a_script_that_fails_is_retried_from_its_last_save() {
    let fleet = Fleet::start();

    let id = fleet.submit("--resumable --settle 500ms --retries 1 --env FAILS_AT=21", COUNTER);

    assert_eq!(start_of(&fleet, &id, 2), 20);
}

#[test]
fn a_job_that_is_explicit_or_has_asked_for_a_commit_has_no_other_save_taken_and_is_told_what_it_lost() {
    let fleet = Fleet::start();
    let ask = "touch $SUNWARD_CHECKPOINT_READY; while [ -e $SUNWARD_CHECKPOINT_READY ]; do sleep 0.02; done;";
    for (flags, first, went_back_to) in
        [("--checkpoints explicit", "", "the beginning"), ("", ask, "the last checkpoint")]
    {
        let id = fleet.submit(&format!("--resumable --settle 200ms {flags}"), &format!("{first}{COUNTER}"));
        fleet.await_log(&id, "is at step 20\n");

        fleet.ok(&format!("migrate {id} --to oslo"));

        assert_eq!(start_of(&fleet, &id, 2), 0);
        let status = fleet.ok(&format!("status {id}"));
        assert!(status.contains("work lost"), "{status}");
        assert!(status.contains(went_back_to), "{status}");
    }
}

#[test]
fn a_save_that_the_job_cannot_read_is_replaced_by_the_one_before_with_no_retry_spent() {
    let fleet = Fleet::start();
    let script = "[ $SUNWARD_ATTEMPT = 1 ] || { echo > config; sleep 1; cat state; grep -q sound state; exit; }
        for state in sound damaged; do echo $state > state; until [ -e $TEST/$state ]; do sleep 0.02; done; done";
    let id = fleet.submit("--resumable --settle 200ms", script);
    for (bytes, next) in [(6, "sound"), (8, "nothing")] {
        eventually("a commit", || (fleet.status(&id)["checkpoint"]["bytes"] == bytes).then_some(()));
        fleet.write(next, "");
    }

    fleet.ok(&format!("migrate {id} --to oslo"));

    assert_eq!((fleet.wait(&id), fleet.logs(&id).as_str()), (0, "damaged\nsound\n"));
    assert!(fleet.ok(&format!("explain {id}")).contains("attempt 2 failed at startup"));
}

#[test]
fn a_small_file_that_is_rewritten_all_the_time_does_not_keep_a_large_save_from_being_taken() {
    let fleet = Fleet::start();
    let script = "head -c 200M /dev/urandom > model.pt; while sleep 0.2; do echo $RANDOM > status.json; done";

    let id = fleet.submit("--resumable --settle 500ms", script);

    eventually("a commit", || {
        (fleet.status(&id)["checkpoint"]["bytes"].as_u64() > Some(200 << 20)).then_some(())
    });
}

#[test]
fn a_gang_whose_first_rank_has_made_an_extra_save_is_committed() {
    let fleet = Fleet::start();
    let script = "save() { echo $1 > rank$NODE_RANK; }; [ $NODE_RANK = 1 ] || { save 0; sleep 0.2; }
        while sleep $((2 - $(date +%s) % 2 - 1)).$(printf %03d $((999 - 10#$(date +%3N)))); do save $(date +%s); sleep 0.1; done";

    let id = fleet.submit("--resumable --nodes 2", script);

    eventually("a commit", || fleet.status(&id)["checkpoint"].as_object().map(drop));
    assert_eq!(fleet.in_fetched(&format!("{id} --checkpoint"), "cat workdir/rank? | uniq -c | wc -l"), "1");
}

#[test]
fn a_save_that_is_cut_short_is_not_committed_by_a_clean_exit_or_by_an_agent_that_was_away() {
    let mut fleet = Deployed::started(&format!("{TOKYO}{ONE_NODE}"), "");
    let script = "head -c 2000 /dev/zero > model.pt; until [ -e $TEST/$SUNWARD_JOB_ID ]; do sleep 0.02; done
        trap 'exit 143' TERM; exec 3> model.pt; head -c 1000 /dev/zero >&3; echo $$ > $TEST/$SUNWARD_JOB_ID.pid; sleep 600 & wait";
    let [cancelled, killed] = [(); 2].map(|()| fleet.submit("--resumable --settle 200ms", script));
    let pids = [&cancelled, &killed].map(|id| {
        eventually("a commit", || fleet.status(id)["checkpoint"].as_object().map(drop));
        fleet.write(id, "");
        fleet.await_file(&format!("{id}.pid"))
    });

    fleet.ok(&format!("cancel {cancelled}"));
    fleet.wait(&cancelled);
    fleet.kill("tokyo-a-0");
    bash(&format!("kill -9 {}; sleep 1", pids[1].trim()));
    fleet.start_all();
    fleet.wait(&killed);

    assert_eq!([&cancelled, &killed].map(|id| fleet.status(id)["checkpoint"]["bytes"].clone()), [2000; 2]);
    assert!(
        fleet.ok(&format!("explain {cancelled}")).contains("it ended during a save, at workdir/model.pt")
    );
}

#[test]
fn saves_are_still_noticed_after_the_nodes_agent_restarts() {
    let mut fleet = Deployed::started(&format!("{TOKYO}{ONE_NODE}"), "");
    let id = fleet.submit(
        "--resumable --settle 200ms",
        "echo 1 > state; until [ -e $TEST/go ]; do sleep 0.02; done; echo 22 > state; sleep 600",
    );
    let await_commit = |fleet: &Fleet, bytes: u64| {
        eventually("a commit", || (fleet.status(&id)["checkpoint"]["bytes"] == bytes).then_some(()))
    };
    await_commit(&fleet, 2);

    fleet.kill("tokyo-a-0");
    fleet.start_all();
    fleet.write("go", "");

    await_commit(&fleet, 3);
}

/// Stops a slow writer `stops` times, each by a move, by killing a rank, or by killing its
/// supervisor to imitate a lost node. Returns how many attempts started at a later step than the
/// one before.
fn stop_at_random(fleet: &Fleet, id: &str, nodes: u32, stops: u32, seed: u64) -> u32 {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let mut steps = Vec::<u32>::new();
    for attempt in 1..=stops + 1 {
        let found: Vec<_> =
            (0..nodes).map(|rank| fleet.await_file(&format!("{id}-{attempt}.started.{rank}"))).collect();
        assert!(!found.concat().contains("torn"), "seed {seed}, attempt {attempt}: {found:?}");
        let [program, supervisor, step] =
            found[random.random_range(0..found.len())].split_whitespace().collect::<Vec<_>>()[..]
        else {
            panic!()
        };
        steps.push(step.parse().unwrap());
        std::thread::sleep(Duration::from_millis(random.random_range(0..5000)));
        let end = |pid: &str| kill(Pid::from_raw(pid.parse().unwrap()), Signal::SIGKILL).unwrap();
        match random.random_range(0..3) {
            _ if attempt > stops => _ = fleet.ok(&format!("cancel {id}")),
            0 => end(program),
            1 => end(supervisor),
            _ => {
                _ = fleet.ok(&format!(
                    "migrate {id} --to {}",
                    if fleet.status(id)["region"] == "oslo" { "tokyo" } else { "oslo" }
                ))
            }
        }
    }
    steps.array_windows().filter(|[before, after]| after > before).count() as u32
}

fn slow_writers_never_resume_from_a_torn_save(jobs: u32, stops_each: u32) {
    let topology = TOPOLOGY.replace("nodes = 1", "nodes = 2");
    let fleet = &Fleet::with_files(&[("topology.toml", &topology), ("policy.toml", NO_PLANNER)]);
    let flags = format!(
        "--resumable --gpus 0 --retries 100 --grace 3s --workdir {}",
        repository().join("tests/stock").display()
    );
    for nodes in [1, 2] {
        let advances: u32 = std::thread::scope(|scope| {
            let stoppers: Vec<_> = (0..jobs.into())
                .map(|seed| {
                    let id = fleet.submit(&format!("{flags} --nodes {nodes}"), "exec python3 slow_writer.py");
                    scope.spawn(move || stop_at_random(fleet, &id, nodes, stops_each, seed))
                })
                .collect();
            stoppers.into_iter().map(|stopper| stopper.join().unwrap()).sum()
        });

        println!("on {nodes} nodes, {advances} of {} restarts began further on", jobs * stops_each);
        assert!(advances >= jobs * stops_each / 4);
    }
}

#[test]
fn a_slow_writer_that_is_stopped_at_random_never_resumes_from_a_torn_save() {
    slow_writers_never_resume_from_a_torn_save(6, 3);
}

#[test]
#[ignore = "SKIPPED: takes minutes; run `make test-full`"]
fn nor_does_one_that_is_stopped_300_times_alone_and_300_as_a_gang() {
    slow_writers_never_resume_from_a_torn_save(10, 30);
}

fn ends_as_if_undisturbed(script: &str, saves_every: u32) -> (Fleet, String) {
    let fleet = Fleet::start();
    let python = sunward_executor::find_program("torchrun").unwrap().with_file_name("python3");
    let flags = format!(
        "--resumable --env OMP_NUM_THREADS=1 --workdir {}",
        repository().join("tests/stock").display()
    );
    let command = |pause| format!("{} {script} {pause}", python.display());
    let undisturbed = fleet.run(&flags, &command("0"));
    let id = fleet.submit(&flags, &command("0.15"));

    interrupt_three_times(&fleet, &id, saves_every, 35);

    fleet.ok(&format!("wait {id}"));
    assert_eq!(after(&fleet.logs(&id), "\nresult "), after(&undisturbed, "\nresult "));
    (fleet, id)
}

#[test]
#[ignore = "SKIPPED: needs PyTorch; run `make test-full`"]
fn plain_pytorch_ends_with_the_weights_of_an_undisturbed_run() {
    ends_as_if_undisturbed("plain.py", 2);
}

#[test]
#[ignore = "SKIPPED: needs Transformers; run `make test-full`"]
fn the_hugging_face_trainer_ends_with_the_weights_of_an_undisturbed_run_and_all_its_logs() {
    let (fleet, id) = ends_as_if_undisturbed("trainer.py", 10);

    assert_eq!(fleet.in_fetched(&id, "find workdir -name '*tfevents*' | wc -l"), "4");
}

#[test]
#[ignore = "SKIPPED: needs Lightning; run `make test-full`"]
fn lightning_ends_with_the_best_model_of_an_undisturbed_run() {
    let (fleet, id) = ends_as_if_undisturbed("best_model.py", 10);

    assert_eq!(fleet.in_fetched(&id, "ls workdir/checkpoints | grep -c best"), "1");
}
