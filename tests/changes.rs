//! Tests of the changes to a deployed fleet that could lose files, run a job twice or leave nodes rented.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use sunward_runtime::leased_nodes;

use crate::deployed::*;
use crate::fleet::*;
use crate::isolation::SECRET;

const QUICK: &str = "planner.enabled = false\ntiming = { heartbeat = '200ms', node_timeout = '3s' }";
const RUNS_UNTIL_TOLD: &str =
    "echo $SUNWARD_ATTEMPT >> $TEST/starts; echo ready; until [ -e $TEST/finish ]; do sleep 0.05; done";
const INIT: &str = "init --out fleet";
const REGION: &str = "region --site fleet/sites/tokyo --dir state/tokyo";

fn with_store(fleet: &Deployed, store: &str) -> String {
    format!("{TOKYO}store = '{}'\n{ONE_NODE}", fleet.path(store).display())
}

/// Puts a topology in Tokyo's folder without `init`.
fn deliver(fleet: &Deployed, topology: &str) {
    fleet.write("fleet/sites/tokyo/topology.toml", topology);
}

/// Starts a fleet, runs one job that leaves an output and a log, and stops the region.
fn stopped_with_files(store: Option<&str>) -> Deployed {
    let mut fleet = Deployed::init(&format!("{TOKYO}{ONE_NODE}"), QUICK);
    store.inspect(|store| deliver(&fleet, &with_store(&fleet, store)));
    fleet.start_all();
    assert_eq!(fleet.run("", "echo said; echo made > $SUNWARD_OUTPUT_DIR/file"), "said\n");
    fleet.kill("tokyo");
    fleet
}

#[track_caller]
fn assert_serves_its_files(fleet: &mut Deployed) {
    fleet.start_all();
    _ = fs::remove_dir_all(fleet.path("tokyo-1"));
    fleet.ok("fetch tokyo-1");
    assert_eq!([fleet.logs("tokyo-1"), fleet.read("tokyo-1/file")], ["said\n", "made\n"]);
    fleet.kill("tokyo");
}

/// Starts the region, and returns its log once it has given up.
#[track_caller]
fn refusal_to_start(fleet: &mut Deployed) -> String {
    fleet.write("fleet/logs/refused.log", "");
    fleet.spawn("refused", &mut fleet.command(REGION));
    eventually("an answer", || {
        ["error: ", "is serving"].into_iter().find(|it| fleet.log("refused").contains(it))
    });
    fleet.kill("refused");
    fleet.log("refused")
}

#[test]
fn files_follow_a_changed_store_there_and_back() {
    let mut fleet = stopped_with_files(None);

    for (store, old) in [("first", "state/tokyo/store"), ("second", "first")] {
        deliver(&fleet, &with_store(&fleet, store));
        assert_serves_its_files(&mut fleet);
        assert!(fleet.path(old).exists());
        fs::remove_dir_all(fleet.path(old)).unwrap();
    }
    deliver(&fleet, &format!("{TOKYO}{ONE_NODE}"));

    assert_serves_its_files(&mut fleet);
}

#[test]
fn a_store_that_cannot_be_read_is_not_left_until_it_is_moved_by_hand_or_given_up() {
    let mut fleet = stopped_with_files(Some("first"));
    fs::rename(fleet.path("first"), fleet.path("unmounted")).unwrap();
    deliver(&fleet, &with_store(&fleet, "second"));

    let refusal = refusal_to_start(&mut fleet);
    assert!(
        refusal.contains("`region tokyo: store`") && refusal.contains("Set `store` back to"),
        "{refusal}"
    );

    bash(&format!("cd {}; mv unmounted/tokyo/* second/tokyo", fleet.path("").display()));
    assert_serves_its_files(&mut fleet);

    fs::remove_dir_all(fleet.path("second")).unwrap();
    deliver(&fleet, &with_store(&fleet, "third"));
    assert!(refusal_to_start(&mut fleet).contains("state/tokyo/accept-store"));
    fleet.write("state/tokyo/accept-store", "");
    fleet.start_all();
    assert_eq!(fleet.run("", "echo again"), "again\n");
    assert!(!fleet.path("state/tokyo/accept-store").exists());
}

#[test]
fn a_region_with_no_note_of_its_store_copies_the_default_one_and_refuses_an_empty_one() {
    let mut fleet = stopped_with_files(None);
    let forget = |fleet: &Deployed| _ = fs::remove_file(fleet.path("state/tokyo/store.json"));

    forget(&fleet);
    deliver(&fleet, &with_store(&fleet, "first"));
    assert_serves_its_files(&mut fleet);

    forget(&fleet);
    fs::remove_dir_all(fleet.path("state/tokyo/store")).unwrap();
    deliver(&fleet, &with_store(&fleet, "second"));
    assert!(refusal_to_start(&mut fleet).contains("it is empty, although the region's jobs have files"));

    deliver(&fleet, &with_store(&fleet, "first"));
    assert_serves_its_files(&mut fleet);
}

#[test]
fn a_store_and_a_standby_can_be_added_together_and_then_the_store_must_stay() {
    let mut fleet = stopped_with_files(None);
    let with_standby = |store| with_store(&fleet, store).replace("store =", "standby = '127.0.0.1'\nstore =");
    let [first, second] = ["first", "second"].map(with_standby);
    fleet.write("topology.toml", &first);
    fleet.init_again("");
    fleet.kill("nats-tokyo");
    fleet.start_all();
    eventually("the standby", || fleet.log("tokyo-standby").contains("following").then_some(()));
    assert_eq!(fleet.logs("tokyo-1"), "said\n");

    fleet.write("topology.toml", &second);
    assert!(fleet.refused(INIT).contains("first remove `standby`"));
    fleet.init_again("--force");
    fleet.kill("tokyo");
    assert!(refusal_to_start(&mut fleet).contains("start the region once without `standby`"));
}

fn two_nodes() -> String {
    format!("{TOKYO}{}", ONE_NODE.replace("nodes = 1", "nodes = 2"))
}

/// Starts Tokyo with two nodes, and a job on the second.
fn busy_second_node(flags: &str) -> (Deployed, String) {
    let fleet = Deployed::started(&two_nodes(), QUICK);
    fleet.operate("drain tokyo-a-0");
    let id = fleet.submit(flags, RUNS_UNTIL_TOLD);
    fleet.await_log(&id, "ready");
    fleet.operate("undrain tokyo-a-0");
    (fleet, id)
}

#[test]
fn init_removes_a_node_only_once_it_is_empty() {
    let (fleet, id) = busy_second_node("");
    fleet.write("topology.toml", &format!("{TOKYO}{ONE_NODE}"));

    let refusal = fleet.refused(INIT);
    assert!(
        refusal.contains(&format!("tokyo-a-1, which runs {id}; run `sunward drain tokyo-a-1`")),
        "{refusal}"
    );
    assert_eq!(fleet.read("fleet/sites/tokyo/topology.toml"), two_nodes());
    fleet.operate("drain tokyo-a-1");
    assert!(fleet.refused(INIT).contains("wait for that to end"));
    assert!(json(&fleet.ok("fleet --json"))["regions"][0]["busy_nodes"].is_null());

    fleet.ok(&format!("cancel {id}"));
    fleet.wait(&id);
    fleet.await_log(&fleet.submit("", RUNS_UNTIL_TOLD), "ready");
    fleet.ok(INIT);
    assert!(!fleet.path("fleet/sites/tokyo/nodes/tokyo-a-1").exists());
}

#[test]
fn init_removes_a_region_only_if_it_has_no_jobs_or_is_lost_or_the_fleet_has_not_started() {
    let tokyo = format!("{TOKYO}{ONE_NODE}");
    let both = format!("{tokyo}{}", tokyo.replace("tokyo", "oslo"));
    let mut fleet = Deployed::init(&both, QUICK);
    for topology in [&tokyo, &both] {
        fleet.write("topology.toml", topology);
        fleet.ok(INIT);
    }
    fleet.start_all();
    let id = fleet.submit("--regions oslo", RUNS_UNTIL_TOLD);
    fleet.await_log(&id, "ready");
    fleet.write("topology.toml", &tokyo);

    let refusal = fleet.refused(INIT);
    assert!(refusal.contains(&format!("{id}; run `sunward drain oslo`")), "{refusal}");
    ["oslo", "nats-oslo"].iter().for_each(|process| fleet.kill(process));
    assert!(fleet.refused(INIT).contains("`region oslo` cannot be asked"));
    fleet.operate("declare-lost oslo");

    fleet.ok(INIT);
    assert!(!fleet.path("fleet/sites/oslo").exists());
}

#[test]
fn a_job_on_a_node_or_cluster_that_is_removed_anyway_is_held_and_does_not_run_twice() {
    for cluster in [ONE_NODE, &ONE_NODE.replace("tokyo-a", "tokyo-b")] {
        let (mut fleet, id) = busy_second_node("");
        fleet.write("topology.toml", &format!("{TOKYO}{cluster}"));
        fleet.kill("tokyo");
        fleet.kill("nats-tokyo");
        fleet.init_again("");
        fleet.start_all();

        eventually("the loss", || fleet.attempts(&id).contains("lost").then_some(()));
        assert_eq!(fleet.run("", "echo next"), "next\n");

        assert_eq!([fleet.attempts(&id), fleet.read("starts")], ["tokyo lost", "1\n"]);
        assert!(fleet.ok(&format!("status {id}")).contains("tokyo-a-1 was removed"));
        fleet.write("finish", "");
        fleet.ok(&format!("release {id}"));
        assert_eq!(fleet.wait(&id), 0);
    }
}

#[test]
fn a_removed_node_that_is_still_connected_finishes_its_job_and_gets_no_other() {
    let (mut fleet, id) = busy_second_node("");
    fleet.operate("drain tokyo-a-0");
    deliver(&fleet, &format!("{TOKYO}{ONE_NODE}"));
    fleet.kill("tokyo");
    fleet.start_all();
    eventually("the node", || fleet.cluster(0)["unhealthy"].get("tokyo-a-1").cloned());

    let next = fleet.submit("", "true");
    fleet.write("finish", "");

    assert_eq!((fleet.wait(&id), fleet.attempts(&id).as_str()), (0, "tokyo succeeded"));
    assert_eq!(fleet.attempts(&next), "");
}

#[test]
fn a_rented_cluster_with_leases_is_not_removed_and_if_it_is_its_nodes_are_deleted() {
    let policy = format!("{QUICK}\nrenting.idle_release = '1h'");
    let mut fleet = Deployed::started(&format!("{TOKYO}{SPOT}boot = '1s'\n"), &policy);
    let id = fleet.submit("--resumable", RUNS_UNTIL_TOLD);
    fleet.await_log(&id, "ready");
    fleet.write("topology.toml", &format!("{TOKYO}{ONE_NODE}"));

    let refusal = fleet.refused(INIT);
    assert!(refusal.contains(&format!("rents spot-1 for {id}; run `sunward drain spot`")), "{refusal}");

    fleet.init_again("--force");
    ["tokyo", "nats-tokyo"].iter().for_each(|process| fleet.kill(process));
    fleet.start_all();
    eventually("the release", || leased_nodes(&fleet.path("state/tokyo")).is_empty().then_some(()));
    fleet.write("finish", "");
    assert_eq!(fleet.wait(&id), 0);
    assert_eq!(fleet.status(&id)["attempts"][1]["cluster"], "tokyo-a");
}

#[test]
fn a_secret_that_the_topology_no_longer_has_is_not_served() {
    let fleet = Deployed::started(&format!("{TOKYO}{ONE_NODE}{SECRET}"), QUICK);
    fleet.write("fleet/sites/tokyo/secrets/api-token", "hunter2");
    assert_eq!(fleet.run("--secret api-token", "echo ${#API_TOKEN}"), "7\n");

    fleet.write("topology.toml", &format!("{TOKYO}{ONE_NODE}"));
    let notes = text(&fleet.command(INIT).output().unwrap().stderr);
    let id = fleet.submit("--secret api-token", "true");

    assert_ne!(fleet.wait(&id), 0);
    assert!(fleet.ok(&format!("status {id}")).contains("no longer has the secret api-token"));
    assert!(notes.contains("tokyo has no secret api-token; delete"), "{notes}");
}

#[test]
fn a_standbys_folder_installs_with_a_private_key_and_without_the_secrets_that_it_has_lost() {
    if !host_has("root", is_root()) {
        return;
    }
    let fleet = Deployed::init(&format!("{TOKYO}store = '/shared'\nstandby = '127.0.0.1'\n{ONE_NODE}"), "");
    let [folder, installed] = ["fleet/sites/tokyo-standby", "etc/sunward/tokyo-standby"];
    // The script installs under the test's folder, for an existing user, and systemd is only told.
    let script = fleet.read(&format!("{folder}/install.sh")).replace("reader=sunward", "reader=daemon");
    let script = script.replace("/etc/", &format!("{}/", fleet.path("etc").display()));
    fleet.write(&format!("{folder}/install.sh"), &script);
    fleet.write("bin/systemctl", "#!/bin/sh\necho systemctl \"$@\"");
    fs::set_permissions(fleet.path("bin/systemctl"), fs::Permissions::from_mode(0o700)).unwrap();
    fs::create_dir_all(fleet.path("etc/systemd/system")).unwrap();
    let install =
        || bash(&format!("cd {}; PATH=$PWD/bin:$PATH sh {folder}/install.sh 2>&1", fleet.path("").display()));
    for name in ["kept", "deleted"] {
        fleet.write(&format!("{folder}/secrets/{name}"), "value");
    }

    let printed = install();
    for unit in ["nats", "region"] {
        assert!(printed.contains(&format!("--now sunward-{unit}-tokyo-standby.service")), "{printed}");
    }
    let unit = fleet.read("etc/systemd/system/sunward-region-tokyo-standby.service");
    assert!(unit.contains("--site /etc/sunward/tokyo-standby --dir /var/lib/sunward/tokyo-standby"));

    fs::remove_file(fleet.path(&format!("{folder}/secrets/deleted"))).unwrap();
    fleet.write(&format!("{installed}/secrets/by-hand"), "value");
    let printed = install();
    assert_eq!(bash(&format!("ls {}/secrets", fleet.path(installed).display())), "by-hand\nkept");
    assert!(printed.contains("by-hand is not in this folder") && !printed.contains("restart"), "{printed}");
    let key = fs::metadata(fleet.path(&format!("{installed}/copy.key"))).unwrap();
    assert_eq!((key.uid().to_string(), key.mode() & 0o777), (bash("id -u daemon"), 0o400));
}

#[test]
fn the_files_of_the_first_release_follow_a_store_that_is_set_at_the_upgrade() {
    let mut fleet = Deployed::init(TOKYO, "");
    let in_fleet =
        |fleet: &Deployed, script: &str| bash(&format!("cd {}; {script}", fleet.path("").display()));
    let archive = repository().join("tests/formats/1/fleet.tar.gz");
    in_fleet(&fleet, &format!("mkdir old; tar -C old -xf {}; mv old/fleet/state .", archive.display()));
    let files = |fleet: &Deployed, store: &str| {
        in_fleet(fleet, &format!("cd {store}; find v1 -type f | sort | xargs -r cksum"))
    };
    let before = files(&fleet, "state/tokyo/store");
    deliver(&fleet, &with_store(&fleet, "first").replace(ONE_NODE, ""));

    fleet.start_all();

    assert!(before.contains("/chunks/"), "{before}");
    assert_eq!(files(&fleet, "first/tokyo"), before);
    assert_eq!(fleet.status("tokyo-1")["state"], "succeeded");
}
