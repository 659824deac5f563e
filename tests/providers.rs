//! Tests of the rules for leases, with a command provider whose instances are just files.

use nix::sys::signal::{Signal, kill};

use crate::deployed::*;
use crate::fleet::*;

const POLICY: &str = "planner.enabled = false\nrenting.idle_release = '200ms'\ntiming.heartbeat = '100ms'";
/// The fake provider's settings. Creating an instance waits for the file `go`, and deleting one
/// fails until `refusals` has five lines.
const PROVIDER: &str = r#"[region.cluster.provider]
kind = "command"
create = "cd ../../..; echo $SUNWARD_NODE > asked; until [ -e go ]; do sleep 0.02; done; cat > cloud/$SUNWARD_NODE"
delete = "cd ../../..; [ $(cat refusals | wc -l) = 5 ] || { echo $SUNWARD_NODE >> refusals; cat cloud/$SUNWARD_NODE | grep password >&2; exit 1; }; rm -f cloud/$SUNWARD_NODE"
list = "cd ../../..; [ ! -e broken ] || exec echo error; ls cloud"
"#;

fn fleet() -> Deployed {
    let fleet = Deployed::started(&format!("{TOKYO}{SPOT}{PROVIDER}"), POLICY);
    fleet.write("cloud/.keep", "");
    fleet
}

fn await_nothing_left(fleet: &Deployed) {
    eventually("the instance to go", || {
        (fleet.read("refusals").lines().count() == 5 && !fleet.path("cloud/spot-1").exists()).then_some(())
    });
    eventually("the lease to end", || {
        fleet.cluster(0)["leases"].as_array().unwrap().is_empty().then_some(())
    });
}

#[test]
fn a_cancel_while_a_node_is_made_leaves_nothing_though_five_deletions_fail() {
    let fleet = fleet();
    let id = fleet.submit("--resumable", "true");
    fleet.await_file("asked");

    fleet.ok(&format!("cancel {id}"));
    fleet.write("go", "");

    fleet.await_file("refusals");
    assert_eq!(fleet.cluster(0)["leases"][0], "spot-1");
    await_nothing_left(&fleet);
    let log = fleet.log("tokyo");
    let password = fleet.agent("tokyo/nodes/spot").nats.password;
    assert!(log.contains("failed to delete spot-1"), "{log}");
    assert!(!log.contains(&password), "{log}");
}

#[test]
fn a_node_whose_making_outlives_the_region_is_found_and_deleted() {
    let mut fleet = fleet();
    let id = fleet.submit("--resumable", "true");
    fleet.await_file("asked");

    fleet.kill("tokyo");
    fleet.start_all();
    fleet.ok(&format!("cancel {id}"));
    eventually("the lease to be given up", || (fleet.cluster(0)["leases"][0] != "spot-1").then_some(()));
    fleet.write("go", "");

    await_nothing_left(&fleet);
}

#[test]
fn the_script_that_an_instance_is_given_joins_it_and_a_listing_that_is_garbled_costs_it_nothing() {
    let mut fleet = fleet();
    fleet.write("go", "");
    let id = fleet.submit("--resumable", "echo ready; until [ -e $TEST/end ]; do sleep 0.02; done");
    let boot = fleet.await_file("cloud/spot-1");
    let mut instance = std::process::Command::new("sh");
    fleet.spawn(
        "instance",
        instance.args(["-c", &boot]).env("SUNWARD_PROGRAM", SUNWARD).env("SUNWARD_SCRATCH", fleet.path("")),
    );
    fleet.await_log(&id, "ready");

    fleet.write("broken", "");
    eventually("a complaint", || {
        (fleet.log("tokyo").matches("not a name like spot-1").count() > 1).then_some(())
    });
    fleet.write("end", "");

    assert_eq!((fleet.wait(&id), fleet.attempts(&id).as_str()), (0, "tokyo succeeded"));
    kill(fleet.pid("instance"), Signal::SIGTERM).unwrap();
    assert!(fleet.await_exit("instance"));
}

#[test]
fn a_job_says_so_when_its_nodes_never_come_up() {
    let provider = "provider = { kind = 'command', create = 'echo no quota >&2; false', delete = 'true', list = 'true' }";
    let fleet = Deployed::started(&format!("{TOKYO}{SPOT}{provider}"), POLICY);

    let id = fleet.submit("--resumable", "true");

    eventually("the reason", || {
        fleet.ok(&format!("status {id}")).contains("spot failed to start a node").then_some(())
    });
    assert!(fleet.log("tokyo").contains("no quota"));
}

#[test]
fn a_job_says_whether_its_provider_is_sold_out_or_at_a_quota() {
    for (code, reason) in [(75, "spot is sold out"), (77, "spot has reached the provider's quota")] {
        let provider = format!(
            "provider = {{ kind = 'command', create = 'exit {code}', delete = 'true', list = 'true' }}"
        );
        let fleet = Deployed::started(&format!("{TOKYO}{SPOT}{provider}"), POLICY);

        let id = fleet.submit("--resumable", "true");

        eventually("the reason", || fleet.ok(&format!("status {id}")).contains(reason).then_some(()));
        let log = fleet.log("tokyo");
        assert_eq!(log.contains("the provider has reached a quota, and failed"), code == 77);
        assert!(!log.contains("the provider failed"), "{log}");
    }
}

#[test]
fn a_quoted_price_is_for_a_whole_node_and_replaces_the_topologys() {
    let provider = "provider = { kind = 'command', create = 'true', delete = 'true', list = 'true', price = 'echo $((SUNWARD_GPUS * 7))' }";
    let fleet = Deployed::started(&format!("{TOKYO}{SPOT}{provider}"), POLICY);

    eventually("the price", || (fleet.cluster(0)["usd_per_gpu_hour"] == 7.0).then_some(()));
}
