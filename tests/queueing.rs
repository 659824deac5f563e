//! Tests of the queue's features, through the command line.

use std::fs;

use serde_json::Value;

use crate::fleet::*;

const NO_PLANNER: &str = "planner.enabled = false\n";

fn await_state(fleet: &Fleet, id: &str, state: &str) {
    eventually(&format!("{id} to be {state}"), || (fleet.status(id)["state"] == state).then_some(()));
}

fn as_operator(fleet: &Fleet, words: &str) -> String {
    succeeded(fleet.command_as("operator", words).output().unwrap())
}

fn gpus_used(fleet: &Fleet) -> Vec<u64> {
    let overview: Value = serde_json::from_str(&fleet.ok("fleet --json")).unwrap();
    overview["regions"][0]["teams"]
        .as_array()
        .unwrap()
        .iter()
        .map(|team| team["gpus_used"].as_u64().unwrap())
        .collect()
}

#[test]
fn an_array_runs_each_index_within_its_throttle_and_a_job_in_another_region_follows_it() {
    let fleet = Fleet::start();
    let script = "mkdir $TEST/turn && echo $SUNWARD_ARRAY_INDEX $SUNWARD_JOB_ID >> $TEST/ran && sleep 0.1 && rmdir $TEST/turn";
    let array = fleet.submit("--array 0-4:2%1 --hold", script);
    let in_oslo = |flags: &str| {
        succeeded(
            fleet.command_as("oslo/research.user", &format!("submit {flags} -- true")).output().unwrap(),
        )
    };
    let [follower, rescuer] =
        [format!("--after {array}"), format!("--dependency afternotok:{array}")].map(|flags| in_oslo(&flags));
    assert!(
        fleet.ok(&format!("explain {follower}")).contains(&format!("waiting for the success of {array}"))
    );

    fleet.ok(&format!("release {array}"));

    assert_eq!([&array, &follower, &rescuer].map(|id| fleet.wait(id)), [0, 0, 1]);
    assert_eq!(fleet.read("ran"), format!("0 {array}.0\n2 {array}.2\n4 {array}.4\n"));
    assert!(fleet.ok(&format!("status {rescuer}")).contains("it needed the failure of"));
    assert!(fleet.refused("submit --after oslo-99 -- true").contains("there is no job oslo-99"));
}

#[test]
fn jobs_are_held_updated_delayed_and_cancelled_by_filter() {
    let fleet = Fleet::start();
    let limited = fleet.submit("--nodes 2 --gpus H100:8", "sleep 600");
    let [held, _, _] = ["keep", "sweep", "sweep"].map(|name| fleet.submit(&format!("-J {name}"), "true"));
    let later = fleet.submit("--start-after 1h", "true");
    fleet.ok(&format!("hold {held}"));

    assert_eq!(fleet.ok("cancel --name sweep --state pending").lines().count(), 2);
    fleet.ok(&format!("update {limited} --time 1s --priority -3"));

    assert_eq!((fleet.wait(&limited), fleet.attempts(&limited).as_str()), (143, "tokyo timed-out"));
    let waiting = fleet.ok("list");
    assert!(waiting.contains("held until released"), "{waiting}");
    assert!(waiting.contains("not to start before"), "{waiting}");
    assert!(fleet.refused("cancel tokyo-99").contains("there is no job"));
    fleet.ok("cancel --all");
    assert_eq!([fleet.wait(&held), fleet.wait(&later)], [1, 1]);
}

#[test]
fn explain_and_a_dry_run_tell_now_from_not_yet_from_never_in_each_region() {
    let fleet = Fleet::start();
    let running = fleet.submit("--nodes 2 --gpus 4 --time 1h", "echo ready; sleep 600");
    fleet.await_log(&running, "ready");
    let large = fleet.submit("--nodes 2 --gpus 8 --time 2h", "true");
    let [slow, quick] = ["3h", "30m"].map(|limit| fleet.submit(&format!("--time {limit}"), "true"));

    assert_eq!(fleet.wait(&quick), 0);
    assert!(fleet.ok(&format!("explain {slow}")).contains(&format!("is reserved for {large}")));
    let explained = fleet.ok(&format!("explain {large}"));
    for line in [
        "tokyo: not yet; estimated start",
        "are reserved for this job",
        "oslo: never",
        "asks for 2 nodes, and the cluster has 1",
    ] {
        assert!(explained.contains(line), "{explained}");
    }
    let preview: Value = serde_json::from_str(&fleet.ok("submit --dry-run --json --gpus 8 -- true")).unwrap();
    assert_eq!(
        preview["regions"].as_array().unwrap().iter().map(|region| &region["outlook"]).collect::<Vec<_>>(),
        ["not-yet", "now", "never"]
    );
    assert!(fleet.refused("submit --dry-run --gpus 16 -- true").contains("--gpus 8 --nodes 2 in tokyo-a"));
    assert_eq!(fleet.ok("list --all").lines().count(), 5);
}

#[test]
fn a_team_takes_back_its_share_and_an_edited_policy_applies_without_a_restart() {
    let teams = |product: &str| {
        format!("{NO_PLANNER}team = [{{ name = 'research', weight = 3 }}, {{ name = 'product', {product} }}]")
    };
    let fleet = Fleet::with_policy(&teams("weight = 1"));
    let sweep = "submit --array 0-7 --gpus 2 --class tuning -- sleep 600";
    fleet.ok(sweep);
    eventually("one team to have it all", || (gpus_used(&fleet) == [16]).then_some(()));
    succeeded(fleet.command_as("product", sweep).output().unwrap());
    eventually("shares of one to three", || (gpus_used(&fleet) == [4, 12]).then_some(()));
    let pids = fleet.pids();

    fleet.write("policy.toml", &teams("wieght = 3"));
    eventually("a refusal", || {
        fleet.read("up.log").contains("the nearest known one is `weight`").then_some(())
    });
    assert_eq!(gpus_used(&fleet), [4, 12]);
    fleet.write("policy.toml", &teams("weight = 3 }, { name = 'newcomers'"));

    eventually("equal shares", || (gpus_used(&fleet) == [8, 8]).then_some(()));
    assert_eq!(succeeded(fleet.command_as("newcomers", "run --gpus 0 -- echo in").output().unwrap()), "in\n");
    assert_eq!(fleet.pids(), pids);
}

#[test]
fn a_region_that_restarts_while_its_policy_file_is_broken_keeps_the_last_good_one() {
    let fleet = Fleet::with_policy("team = [{ name = 'research', limit = 2 }]");

    fleet.write("fleet/sites/tokyo/policy.toml", "team = 7");
    fleet.signal("region/tokyo", nix::sys::signal::SIGKILL);

    assert!(fleet.refused("submit --gpus 4 -- true").contains("its team may use at most 2"));
}

#[test]
fn an_elastic_job_shrinks_for_a_newcomer_and_grows_back_from_its_checkpoint() {
    let fleet =
        Fleet::with_policy(&format!("{NO_PLANNER}planner.min_stay = '1s'\ntiming.plan_every = '200ms'"));
    let script = "cd $SUNWARD_CHECKPOINT_DIR; trap 'exit 0' TERM
        [ $NODE_RANK = 0 ] && { echo -n $SUNWARD_NODES >> sizes; sleep 0.3; echo sizes $(cat sizes); }; sleep 600 & wait";
    let id = fleet.submit("--nodes 1-2 --gpus 8 --resumable", script);
    fleet.await_log(&id, "sizes 2\n");

    let newcomer = fleet.submit("--gpus 8", "sleep 600");
    fleet.await_log(&id, "sizes 21\n");
    fleet.ok(&format!("cancel {newcomer}"));

    fleet.await_log(&id, "sizes 212\n");
    assert_eq!(fleet.attempts(&id), "tokyo resized, tokyo resized, tokyo running");
}

#[test]
fn an_operator_drains_a_node_a_cluster_and_a_region_and_a_service_comes_back_each_time() {
    let fleet = Fleet::start();
    let id = fleet
        .submit("--class inference", "echo serving $SUNWARD_ATTEMPT; [ $SUNWARD_ATTEMPT = 1 ] || sleep 600");
    fleet.await_log(&id, "serving 2");
    assert!(fleet.refused("drain tokyo").contains("only an operator"));

    as_operator(&fleet, "drain tokyo-a-0");
    fleet.await_log(&id, "serving 3");
    for place in ["tokyo-a", "tokyo"] {
        as_operator(&fleet, &format!("drain {place}"));
        await_state(&fleet, &id, "pending");
        assert!(fleet.ok(&format!("explain {id}")).contains("tokyo-a is drained"));
        as_operator(&fleet, &format!("undrain {place}"));
        await_state(&fleet, &id, "running");
    }

    as_operator(&fleet, "drain oslo-a-0");
    assert!(fleet.ok("fleet").contains("Drained: tokyo-a-0 oslo-a-0"));
}

#[test]
fn a_job_waits_out_a_maintenance_window_in_its_regions_own_time() {
    let tokyo_now =
        chrono::Utc::now().with_timezone(&sunward_domain::demand::Tz::Asia__Tokyo).format("%H:%M:%S");
    let fleet = Fleet::with_policy(&format!(
        "{NO_PLANNER}maintenance = [{{ region = 'tokyo', at = '{tokyo_now}', lasts = '1h' }}]"
    ));

    let id = fleet.submit("--time 1h", "true");
    assert!(fleet.ok(&format!("explain {id}")).contains("tokyo-a has maintenance from"));
    fleet.write("policy.toml", NO_PLANNER);

    assert_eq!(fleet.wait(&id), 0);
}

#[test]
fn the_example_policies_suit_the_built_in_fleet() {
    let entries = fs::read_dir(repository().join("policies")).unwrap();
    for policy in entries.filter(|entry| entry.as_ref().unwrap().path().is_file()) {
        let folder = tempfile::tempdir().unwrap();
        let mut init = std::process::Command::new(SUNWARD);
        succeeded(
            init.arg("init")
                .arg("--policy")
                .arg(policy.unwrap().path())
                .arg("--out")
                .arg(folder.path())
                .output()
                .unwrap(),
        );
    }
}
