//! Tests of nodes whose disk is full, that cannot start jobs, or that run as many ranks as they can.

use std::fs;
use std::process::Command;

use crate::deployed::*;
use crate::fleet::*;

const STATE: &str = "state/tokyo-a-0";
/// A part of a job's script that waits for the test to write the file `go`.
const AWAIT_GO: &str = "echo ready; until [ -e $TEST/go ]; do sleep 0.05; done";

/// A fleet of one node with a disk of 64 MiB, on which anyone may write to the folder `open`.
fn on_a_small_disk() -> Option<(SmallDisk, Deployed)> {
    let mut fleet = Deployed::init(&format!("{TOKYO}{ONE_NODE}"), "");
    let disk = SmallDisk::mount(fleet.path(STATE))?;
    fleet.start_all();
    bash(&format!("cd {}; chmod 755 .; mkdir -m 1777 open", disk.0.display()));
    Some((disk, fleet))
}

fn fill(disk: &SmallDisk) {
    bash(&format!("cat /dev/zero > {}/open/junk || true", disk.0.display()));
}

fn await_unhealthy(fleet: &Fleet) -> String {
    eventually("the node to leave", || Some(fleet.cluster(0)["unhealthy"]["tokyo-a-0"].as_str()?.to_owned()))
}

fn await_healthy(fleet: &Fleet) {
    eventually("the node to return", || (fleet.cluster(0)["nodes_ready"] == 1).then_some(()));
}

#[test]
fn a_job_pays_for_the_open_files_that_its_folder_does_not_show() {
    let Some((disk, fleet)) = on_a_small_disk() else { return };
    let neighbour =
        fleet.submit("", &format!("head -c 12M /dev/zero > $SUNWARD_OUTPUT_DIR/result; {AWAIT_GO}"));
    fleet.await_log(&neighbour, "ready");

    for open in ["exec 3> junk; rm junk".into(), format!("exec 3> {}/open/junk", disk.0.display())] {
        let culprit = fleet.submit("", &format!("{open}; cat /dev/zero >&3; sleep 600"));

        assert_ne!(fleet.wait(&culprit), 0);
        assert!(fleet.ok(&format!("status {culprit}")).contains("this job had filled it"), "{open}");
    }
    fleet.write("go", "");
    assert_eq!((fleet.wait(&neighbour), fleet.attempts(&neighbour).as_str()), (0, "tokyo succeeded"));
    assert_eq!(fleet.in_fetched(&neighbour, "find . -name result -printf %s"), (12 << 20).to_string());
}

#[test]
fn a_job_that_fills_the_disk_and_exits_at_once_is_not_requeued() {
    let Some((_disk, fleet)) = on_a_small_disk() else { return };

    let culprit = fleet.submit("", "cat /dev/zero > junk");

    assert_ne!(fleet.wait(&culprit), 0);
    assert_eq!(fleet.attempts(&culprit), "tokyo failed");
    await_healthy(&fleet);
}

#[test]
fn no_job_fails_for_a_disk_that_something_else_has_filled() {
    let Some((disk, fleet)) = on_a_small_disk() else { return };
    let idle = "head -c 12M /dev/zero > $SUNWARD_OUTPUT_DIR/result; echo ready; until [ -e $TEST/end ]; do sleep 0.05; done";
    let idle = fleet.submit("", idle);
    let writer = fleet.submit("", &format!("{AWAIT_GO}; head -c 8M /dev/zero > $SUNWARD_OUTPUT_DIR/result"));
    fleet.await_log(&idle, "ready");
    fleet.await_log(&writer, "ready");

    fill(&disk);
    fleet.write("go", "");

    eventually("the requeue", || (fleet.attempts(&writer) == "tokyo lost").then_some(()));
    assert!(fleet.ok(&format!("explain {writer}")).contains("its disk was full"));
    fs::remove_file(disk.0.join("open/junk")).unwrap();
    fleet.write("end", "");
    assert_eq!([&idle, &writer].map(|id| fleet.wait(id)), [0, 0]);
    assert_eq!(
        [&idle, &writer].map(|id| fleet.attempts(id)),
        ["tokyo succeeded", "tokyo lost, tokyo succeeded"]
    );
    assert_eq!(fleet.in_fetched(&idle, "find . -name result -printf %s"), (12 << 20).to_string());
}

#[test]
fn an_idle_node_with_a_full_disk_takes_no_job_until_it_has_space() {
    let Some((disk, fleet)) = on_a_small_disk() else { return };

    fill(&disk);

    assert!(await_unhealthy(&fleet).starts_with("its disk is full"));
    assert!(
        fleet.ok("fleet").lines().any(|line| line.contains("tokyo-a-0") && line.contains("its disk is full"))
    );
    let id = fleet.submit("", "head -c 5M /dev/zero > x");
    assert!(fleet.ok(&format!("status {id}")).contains("node tokyo-a-0 is out of service"));
    fs::remove_file(disk.0.join("open/junk")).unwrap();
    assert_eq!((fleet.wait(&id), fleet.attempts(&id).as_str()), (0, "tokyo succeeded"));
}

#[test]
fn a_node_that_cannot_start_jobs_fails_none_and_returns_when_it_can() {
    let fleet = Deployed::started(&format!("{TOKYO}{ONE_NODE}"), "");
    let attempts = fleet.path(STATE).join("attempts");
    fs::remove_dir(&attempts).unwrap();

    let id = fleet.submit("", "true");

    assert!(await_unhealthy(&fleet).starts_with("it cannot start jobs: creating a job's folder failed"));
    fs::create_dir(&attempts).unwrap();
    assert_eq!((fleet.wait(&id), fleet.attempts(&id).as_str()), (0, "tokyo lost, tokyo succeeded"));
}

#[test]
fn jobs_that_cannot_start_for_their_own_reasons_fail_and_leave_the_node_in_service() {
    let fleet = Deployed::started(&format!("{TOKYO}{ONE_NODE}{}", crate::isolation::SECRET), "");

    for (flags, script) in [("--secret api-token", "true"), ("", "exec /etc/passwd")].repeat(4) {
        let id = fleet.submit(flags, script);

        assert_ne!(fleet.wait(&id), 0);
        assert_eq!(fleet.attempts(&id), "tokyo failed");
        assert_eq!(fleet.cluster(0)["nodes_ready"], 1);
    }
}

#[test]
fn a_node_runs_as_many_jobs_as_its_hard_limit_allows_and_the_rest_wait() {
    let mut fleet = Deployed::init(&format!("{TOKYO}{ONE_NODE}"), "");
    let mut agent = Command::new("prlimit");
    agent.args([
        "--nofile=100:168",
        SUNWARD,
        "node",
        "--site",
        "fleet/sites/tokyo/nodes/tokyo-a-0",
        "--dir",
        STATE,
    ]);
    agent.current_dir(fleet.path(""));
    fleet.spawn("tokyo-a-0", &mut agent);
    fleet.start_all();

    let array = fleet.submit("--gpus 0 --array 1-200", &format!("ulimit -n; {AWAIT_GO}"));

    let is_waiting = || fleet.ok(&format!("status {array}.11")).contains("cannot run any more jobs at once");
    eventually("the limit", || is_waiting().then_some(()));
    fleet.await_log(&format!("{array}.10"), "ready");
    assert_eq!(json(&fleet.ok("fleet --json"))["regions"][0]["running"], 10);
    assert_eq!(fleet.logs(&format!("{array}.10")).lines().next(), Some("100"));
    fleet.write("go", "");
    assert_eq!(fleet.wait(&array), 0);
}
