//! Tests of signals, saves and clean-up, with realistic process trees.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::fleet::*;

/// A job script that takes two seconds to save, counts the signals that it receives, and prints the
/// state it resumes from.
const SLOW_SAVER: &str = r#"
import os, pathlib, signal, sys, time
state = pathlib.Path(os.environ["SUNWARD_CHECKPOINT_DIR"], "state")
if state.exists():
    sys.exit(print("resumed", state.read_text()))
signals = []
signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
print("ready")
while not signals:
    time.sleep(0.02)
time.sleep(2)
state.write_text(f"after {len(signals)} signal")
"#;

/// Returns a job script whose first attempt commits the state `one` and then runs `rest`. A later
/// attempt prints the state that it found.
fn after_a_checkpoint(rest: &str) -> String {
    format!(
        r#"cd $SUNWARD_CHECKPOINT_DIR; [ $SUNWARD_ATTEMPT = 1 ] || {{ echo "resumed $(cat state)"; exit; }}
        echo one > state; touch $SUNWARD_CHECKPOINT_READY; while [ -e $SUNWARD_CHECKPOINT_READY ]; do sleep 0.02; done
        {rest}"#
    )
}

/// Submits `script`, preempts it once it is ready, waits for it to finish, and returns its id.
fn preempt(fleet: &Fleet, flags: &str, script: &str) -> String {
    let id = fleet.submit(&format!("--class batch {flags}"), script);
    fleet.await_log(&id, "ready");
    fleet.preempt_tokyo();
    assert_eq!(fleet.wait(&id), 0, "{}", fleet.logs(&id));
    id
}

#[test]
fn a_program_under_a_wrapper_shell_gets_one_signal_and_time_to_save() {
    let fleet = Fleet::start();
    fleet.write("saver.py", SLOW_SAVER);

    for script in [
        "true; python3 $TEST/saver.py; exit",
        "trap 'echo bye' EXIT; python3 $TEST/saver.py | tee /dev/null | cat",
    ] {
        let id = preempt(&fleet, "", script);

        assert!(fleet.logs(&id).contains("resumed after 1 signal"), "{script}: {}", fleet.logs(&id));
    }
}

#[test]
fn a_launchers_workers_get_the_signal_from_it_alone() {
    let fleet = Fleet::start();
    fleet.write("saver.py", SLOW_SAVER);
    let launcher = "import signal, subprocess, sys, time\n\
        def forward(*_): time.sleep(0.3); worker.terminate()\n\
        signal.signal(signal.SIGTERM, forward)\n\
        worker = subprocess.Popen([sys.executable, sys.argv[1]], start_new_session=True)\n\
        sys.exit(worker.wait())";
    fleet.write("launcher.py", launcher);

    let id = preempt(&fleet, "", "python3 $TEST/launcher.py $TEST/saver.py");

    assert_eq!(fleet.logs(&id), "ready\nresumed after 1 signal\n");
}

#[test]
fn a_job_that_saves_and_exits_0_or_143_is_resumed_with_no_retry_spent() {
    let fleet = Fleet::start();
    for (code, signal) in [(0, "TERM"), (143, "TERM"), (0, "USR1")] {
        let rest = format!(
            "trap 'echo two > state; exit {code}' {signal}; echo ready; while :; do sleep 5 & wait; done"
        );

        let id = preempt(&fleet, &format!("--signal {signal}"), &after_a_checkpoint(&rest));

        assert_eq!(fleet.attempts(&id), "tokyo preempted, tokyo succeeded");
        assert!(fleet.logs(&id).ends_with("resumed two\n"), "{code} on {signal}: {}", fleet.logs(&id));
    }
}

#[test]
fn a_save_that_does_not_end_cleanly_is_not_committed() {
    let fleet = Fleet::start();
    let endings = [
        "trap '' TERM; echo torn > state; echo ready; sleep 600",
        "trap 'echo torn > state; sleep 600' TERM; echo ready; sleep 600 & wait",
        "trap 'echo torn > state; kill -9 $$' TERM; echo ready; sleep 600 & wait",
        "trap 'echo torn > state; exit 1' TERM; echo ready; sleep 600 & wait",
        "echo torn > state; python3 -c 'import time; print(\"ready\"); time.sleep(600)'; exit 0",
        "trap 'echo bye' TERM; echo torn > state; python3 -c 'import time; print(\"ready\"); time.sleep(600)'; exit $?",
    ];
    for ending in endings {
        let id = preempt(&fleet, "--grace 1s", &after_a_checkpoint(ending));

        assert!(fleet.logs(&id).ends_with("resumed one\n"), "{ending}: {}", fleet.logs(&id));
        assert!(fleet.ok(&format!("explain {id}")).contains("not committed"));
    }
}

#[test]
fn a_detached_grandchild_is_dead_before_its_gpu_is_used_again() {
    let fleet = Fleet::start();
    let detach = "(env -i setsid bash -c \"trap '' TERM; echo \\$\\$ > $TEST/pid$NODE_RANK; sleep 600\" &)";

    fleet.submit(
        "--nodes 2 --gpus 8",
        &format!("{detach}; until [ -s $TEST/pid$NODE_RANK ]; do sleep 0.02; done"),
    );
    let next =
        fleet.submit("--gpus 8", "[ ! -e /proc/$(cat $TEST/pid0) ] && [ ! -e /proc/$(cat $TEST/pid1) ]");

    assert_eq!(fleet.wait(&next), 0);
    assert!(!fleet.read("pid0").is_empty());
    assert!(!fleet.read("pid1").is_empty());
}

#[test]
fn when_its_supervisor_is_killed_a_job_is_cleared_away_and_run_again() {
    let fleet = Fleet::start();
    let id = fleet.submit("", "[ $SUNWARD_ATTEMPT = 2 ] && exit; echo $PPID $$ > $TEST/pids; sleep 600");
    let pids = fleet.await_file("pids");
    let (supervisor, job) = pids.split_once(' ').unwrap();

    kill(Pid::from_raw(supervisor.parse().unwrap()), Signal::SIGKILL).unwrap();

    assert_eq!((fleet.wait(&id), fleet.attempts(&id).as_str()), (0, "tokyo lost, tokyo succeeded"));
    assert!(!is_alive(job));
}

#[test]
fn when_the_spawner_is_killed_its_jobs_go_on_and_the_next_ones_start() {
    let fleet = Fleet::start();
    let spawner_of_each_node = "awk '/PPid/ { print $2 }' /proc/$PPID/status > $TEST/spawner-$NODE_RANK";
    let id = fleet
        .submit("--nodes 2", &format!("{spawner_of_each_node}; until [ -e $TEST/go ]; do sleep 0.1; done"));

    for spawner in ["spawner-0", "spawner-1"].map(|file| fleet.await_file(file).trim().to_owned()) {
        kill(Pid::from_raw(spawner.parse().unwrap()), Signal::SIGKILL).unwrap();
        eventually("its end", || (!is_alive(&spawner)).then_some(()));
    }
    let next = fleet.submit("--nodes 2", " [ $NODE_RANK = 1 ] || touch $TEST/go");

    for id in [next, id] {
        assert_eq!((fleet.wait(&id), fleet.attempts(&id).as_str()), (0, "tokyo succeeded"));
    }
}

#[test]
fn a_job_gets_its_own_gpus_and_nothing_of_the_agents_environment() {
    let fleet = Fleet::start();
    let holder = fleet.submit("--gpus 3", "echo $CUDA_VISIBLE_DEVICES; sleep 600");
    fleet.await_log(&holder, "0,1,2\n");

    let id = fleet.submit(
        "--gpus 2 --env GREETING=a=b",
        "echo $CUDA_VISIBLE_DEVICES $SUNWARD_JOB_ID $SUNWARD_REGION $GREETING $AGENT_SECRET",
    );
    fleet.wait(&id);

    assert_eq!(fleet.logs(&id), format!("3,4 {id} tokyo a=b\n"));
}

#[test]
fn wait_exits_with_the_jobs_code_and_never_with_0_for_a_job_cut_short() {
    let fleet = Fleet::start();
    let polite = "trap 'exit 0' TERM; echo ready; sleep 600 & wait";
    let [failing, killed, late, cancelled] =
        [("--retries 1", "exit 7"), ("", "kill -9 $$"), ("--time 1s", polite), ("", polite)]
            .map(|(flags, script)| fleet.submit(flags, script));
    let missing = fleet.ok("submit -- no-such-program");
    fleet.await_log(&cancelled, "ready");
    fleet.ok(&format!("cancel {cancelled}"));

    assert_eq!(
        [&failing, &killed, &late, &cancelled, &missing].map(|id| fleet.wait(id)),
        [7, 137, 1, 1, 127]
    );
    assert_eq!(
        [fleet.attempts(&failing), fleet.attempts(&late)],
        ["tokyo failed, tokyo failed", "tokyo timed-out"]
    );
    assert!(fleet.logs(&missing).contains("cannot run \"no-such-program\""));
    assert_eq!(fleet.wait("tokyo-999"), 125);
}

#[test]
fn a_job_that_prints_without_end_has_its_log_capped_and_can_be_cancelled() {
    let fleet = Fleet::with_policy("jobs.log_limit = '300K'");
    let id = fleet.submit("", "yes");
    fleet.await_log(&id, "has reached its limit");

    fleet.ok(&format!("cancel {id}"));

    assert_eq!(fleet.wait(&id), 143);
    assert!(fleet.logs(&id).len() < 400 << 10);
}

#[test]
fn a_signal_waits_for_a_snapshot_that_is_under_way() {
    let fleet = Fleet::start();
    let rest = "head -c 60000000 /dev/urandom > big; echo two > state; trap 'echo torn > state; exit 1' TERM
        echo ready; sleep 0.3; while :; do touch $SUNWARD_CHECKPOINT_READY; sleep 0.005; done";

    let id = preempt(&fleet, "", &after_a_checkpoint(rest));

    assert!(!fleet.logs(&id).contains("resumed torn"), "{}", fleet.logs(&id));
}

#[test]
fn a_failed_attempts_outputs_are_not_passed_off_as_the_next_ones() {
    let fleet = Fleet::start();

    let id = fleet.submit(
        "--retries 1",
        "[ $SUNWARD_ATTEMPT = 2 ] || { echo bad > $SUNWARD_OUTPUT_DIR/result; exit 1; }",
    );

    assert_eq!(fleet.wait(&id), 0);
    assert!(fleet.refused(&format!("fetch {id}")).contains("has no outputs"));
}
