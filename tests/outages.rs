//! Tests of processes that crash, hang and restart.

use std::collections::BTreeSet;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::fleet::*;

const UNTIL_TOLD: &str = "echo ready; until [ -e $TEST/finish ]; do sleep 0.05; done";

#[test]
fn a_region_killed_just_after_acknowledging_has_every_job_and_adopts_the_200_that_run() {
    let fleet = Fleet::start();
    let script = "echo $SUNWARD_JOB_ID >> $TEST/starts; flock --shared $TEST/gate true";
    let gate = std::fs::File::create(fleet.path("gate")).unwrap();
    gate.lock().unwrap();
    let mut ids: Vec<_> = (0..200).map(|_| fleet.submit("--gpus 0.05", script)).collect();
    eventually("200 jobs to run", || (fleet.read("starts").lines().count() == 200).then_some(()));

    for _ in 0..3 {
        ids.extend((0..3).map(|_| fleet.submit("--gpus 8", script)));
        fleet.signal("region/tokyo", Signal::SIGKILL);
        ids.push(fleet.submit("--gpus 8", script));
    }
    drop(gate);

    let all_finished = || (fleet.ok("list --json").trim() == "[]").then_some(());
    eventually("every job to finish", all_finished);
    let jobs: Vec<Value> = serde_json::from_str(&fleet.ok("list --all --json")).unwrap();
    assert!(jobs.iter().all(|job| job["state"] == "succeeded"));
    assert_eq!(jobs.iter().map(|job| job["id"].as_str().unwrap()).collect::<Vec<_>>(), ids);
    let starts = fleet.read("starts");
    assert_eq!((starts.lines().count(), starts.lines().collect::<BTreeSet<_>>().len()), (212, 212));
}

#[test]
fn with_the_planner_and_the_hub_down_jobs_run_on_and_regions_take_new_ones() {
    let fleet = Fleet::with_policy("");
    let away = fleet.submit("--regions oslo", UNTIL_TOLD);
    fleet.await_log(&away, "ready");

    ["global", "nats/hub"].into_iter().for_each(|process| fleet.signal(process, Signal::SIGSTOP));
    for region in ["tokyo", "oslo", "lima"] {
        let mut run =
            fleet.command_as(&format!("{region}/research.user"), "run --time 1m -- printenv SUNWARD_REGION");
        assert_eq!(succeeded(run.output().unwrap()).trim(), region);
    }
    assert!(fleet.ok("fleet").contains("oslo    unreachable"));
    fleet.write("finish", "");
    fleet.signal("nats/hub", Signal::SIGKILL);

    assert_eq!((fleet.wait(&away), fleet.attempts(&away).as_str()), (0, "oslo succeeded"));
}

#[test]
fn a_job_and_its_waiter_outlast_the_death_of_every_process_around_them() {
    let fleet = Fleet::start();
    let id = fleet.submit("", &format!("{UNTIL_TOLD}; echo the end; exit 5"));
    fleet.await_log(&id, "ready");
    let mut waiter =
        fleet.command(&format!("wait {id}")).stderr(std::process::Stdio::null()).spawn().unwrap();

    fleet.pids().keys().for_each(|process| fleet.signal(process, Signal::SIGKILL));
    fleet.write("finish", "");

    assert_eq!(eventually("the waiter", || waiter.try_wait().unwrap()).code(), Some(5));
    assert_eq!([fleet.attempts(&id), fleet.logs(&id)], ["tokyo failed", "ready\nthe end\n"]);
}

#[test]
fn a_checkpoint_asked_for_during_an_outage_does_not_block_and_is_committed_later() {
    let fleet = Fleet::start();
    let ask = "echo x > $SUNWARD_CHECKPOINT_DIR/x; touch $SUNWARD_CHECKPOINT_READY; while [ -e $SUNWARD_CHECKPOINT_READY ]; do sleep 0.02; done";
    let id = fleet.submit("", &format!("{UNTIL_TOLD}; {ask}; echo on > $TEST/went; sleep 600"));
    fleet.await_log(&id, "ready");

    fleet.signal("region/tokyo", Signal::SIGSTOP);
    fleet.write("finish", "");
    fleet.await_file("went");
    ["node/tokyo-a-0", "region/tokyo"].into_iter().for_each(|process| fleet.signal(process, Signal::SIGKILL));

    eventually("the commit", || fleet.status(&id)["checkpoint"].as_object().map(drop));
}

#[test]
fn a_cancel_reaches_a_job_in_mid_handoff_or_in_a_region_that_is_down_across_a_restart() {
    let fleet = Fleet::start();
    let slow_to_save = "echo $$ > $TEST/$SUNWARD_REGION; trap 'echo saving; sleep 1; exit 0' TERM; echo ready; sleep 600 & wait";
    let [moving, away] = ["", "--regions oslo"].map(|flags| fleet.submit(flags, slow_to_save));
    let waiting = fleet.submit("--nodes 2 --gpus 8", "true");
    [&moving, &away].into_iter().for_each(|id| fleet.await_log(id, "ready"));
    fleet.ok(&format!("migrate {moving} --to oslo"));
    fleet.await_log(&moving, "saving");

    fleet.signal("region/oslo", Signal::SIGSTOP);
    [&waiting, &moving, &away].into_iter().for_each(|id| drop(fleet.ok(&format!("cancel {id}"))));
    ["region/tokyo", "region/oslo"].into_iter().for_each(|process| fleet.signal(process, Signal::SIGKILL));

    for id in [&waiting, &moving, &away] {
        assert_ne!(fleet.wait(id), 0);
        assert_eq!(fleet.status(id)["state"], "cancelled");
    }
    assert!(!is_alive(&fleet.read("tokyo")));
    assert!(!is_alive(&fleet.read("oslo")));
}

#[test]
fn a_silent_nodes_job_restarts_and_the_old_attempt_is_killed_when_the_node_returns() {
    let fleet =
        Fleet::with_policy("planner.enabled = false\ntiming = { heartbeat = '200ms', node_timeout = '4s' }");
    let id = fleet.submit("", "echo $$ > $TEST/pid$SUNWARD_ATTEMPT; sleep 600");
    let old = fleet.await_file("pid1");

    fleet.signal("node/tokyo-a-0", Signal::SIGSTOP);
    fleet.await_file("pid2");
    assert!(is_alive(&old));
    fleet.signal("node/tokyo-a-0", Signal::SIGCONT);

    eventually("the old attempt to die", || (!is_alive(&old)).then_some(()));
    assert_eq!(fleet.attempts(&id), "tokyo lost, tokyo running");
}

#[test]
fn up_stops_everything_with_its_jobs_and_the_next_up_runs_them_again() {
    let mut fleet = Fleet::start();
    let script = "[ $SUNWARD_ATTEMPT = 2 ] || { echo $$ > $TEST/$SUNWARD_REGION; sleep 600; }";
    let ids = ["tokyo", "lima"].map(|region| fleet.submit(&format!("--time 10m --regions {region}"), script));
    let mut pids = vec![fleet.await_file("tokyo"), fleet.await_file("lima")];
    eventually("the leased node", || {
        fleet.pids().keys().find(|name| name.starts_with("node/lima")).map(drop)
    });
    pids.extend(fleet.pids().values().map(Value::to_string));

    fleet.end_up(Signal::SIGTERM);
    assert!(!pids.iter().any(|pid| is_alive(pid)));
    fleet.bring_up();

    assert_eq!(ids.map(|id| fleet.wait(&id)), [0, 0]);
}

#[test]
fn after_up_itself_is_killed_the_next_one_takes_over_the_running_jobs() {
    let mut fleet = Fleet::start();
    let id = fleet.submit("", UNTIL_TOLD);
    fleet.await_log(&id, "ready");

    fleet.end_up(Signal::SIGKILL);
    fleet.bring_up();
    fleet.write("finish", "");

    assert_eq!((fleet.wait(&id), fleet.attempts(&id).as_str()), (0, "tokyo succeeded"));
}

#[test]
fn an_exclusive_job_is_killed_by_its_own_supervisor_before_it_runs_elsewhere() {
    let fleet =
        Fleet::with_policy("planner.enabled = false\ntiming.heartbeat = '500ms'\ntiming.node_timeout = '4s'");
    let id = fleet.submit("--exclusive", "exec 9>> $TEST/lock; flock -n 9 || exit 1; [ $SUNWARD_ATTEMPT = 2 ] || { sleep 6; echo renewed; sleep 600; }");
    fleet.await_log(&id, "renewed");

    fleet.signal("node/tokyo-a-0", Signal::SIGSTOP);

    assert_eq!((fleet.wait(&id), fleet.attempts(&id).as_str()), (0, "tokyo lost, tokyo succeeded"));
}
