//! Tests of quotas, `purge`, and stores that are full or failing.

use std::fs;

use crate::deployed::*;
use crate::doctor::problems;
use crate::fleet::*;

const TEAMS: &str = "planner.enabled = false\nteam = [{ name = 'research' }, { name = 'product' }]";

fn writing(size: &str) -> String {
    format!("echo started; head -c {size} /dev/urandom > $SUNWARD_OUTPUT_DIR/model")
}

#[track_caller]
fn await_reason(fleet: &Fleet, id: &str, wanted: &str) -> String {
    eventually(wanted, || {
        Some(fleet.status(id)["reason"].as_str().unwrap().to_owned()).filter(|it| it.contains(wanted))
    })
}

fn stored_bytes(fleet: &Fleet, region: usize) -> u64 {
    let teams = json(&fleet.ok("fleet --json"))["regions"][region]["store"]["teams"].clone();
    teams.as_array().unwrap().iter().map(|team| team["used_bytes"].as_u64().unwrap()).sum()
}

#[test]
fn one_teams_output_fills_only_its_quota_of_the_disk_and_a_cancel_leaves_the_files_on_the_node() {
    let mut fleet = Deployed::init(&format!("{TOKYO}{ONE_NODE}"), TEAMS);
    let Some(_disk) = SmallDisk::mount(fleet.path("state/tokyo")) else { return };
    fleet.start_all();
    let big = fleet.submit("--gpus 4", &writing("100M"));

    await_reason(
        &fleet,
        &big,
        "has exited, and waits to store its files in tokyo: team research has used its",
    );

    let mut other = fleet.command_as("product", "run --gpus 4 -- bash -c");
    assert_eq!(succeeded(other.arg(writing("2M")).output().unwrap()), "started\n");
    assert!(fleet.ok("fleet").contains("team research has used its storage quota"));
    assert!(problems(&fleet, "").contains("fault store: tokyo: team research"));
    fleet.write("project/code", "new");
    assert!(fleet.refused("submit --workdir project -- true").contains("`sunward purge`"));
    fleet.ok(&format!("cancel {big}"));
    let reason = await_reason(&fleet, &big, "node tokyo-a-0 keeps them in ");
    let folder = reason.split("keeps them in ").nth(1).unwrap().split(" until").next().unwrap();
    assert_eq!(bash(&format!("find {folder} -name model -printf %s")), (100 << 20).to_string());
    eventually("the partial upload to go", || (stored_bytes(&fleet, 0) < 3 << 20).then_some(()));
    assert_eq!(fleet.run("", &writing("2M")), "started\n");
}

#[test]
fn a_purge_makes_room_for_the_job_that_waits_and_empties_every_region() {
    let fleet = Deployed::started(
        TOPOLOGY,
        "planner.enabled = false\nteam = [{ name = 'research', storage = '8MiB' }]",
    );
    let old = fleet.submit("--regions oslo", &writing("6M"));
    eventually("its results", || (fleet.status(&old)["results_at_home"] == true).then_some(()));
    let new = fleet.submit("", &writing("6M"));
    await_reason(&fleet, &new, "storage quota of 8");
    assert_eq!(fleet.logs(&new), "started\n");
    assert!(fleet.refused(&format!("purge {new}")).contains("has not ended"));

    fleet.ok(&format!("purge {old}"));

    assert_eq!(fleet.wait(&new), 0);
    assert_eq!(fleet.in_fetched(&new, "stat -c %s model"), (6 << 20).to_string());
    assert!(fleet.refused(&format!("logs {old}")).contains("purged"));
    eventually("an empty store in Oslo", || (stored_bytes(&fleet, 1) == 0).then_some(()));
    assert_eq!(
        bash(&format!("find {} -type f -path '*/v1/research/*'", fleet.path("state/oslo/store").display())),
        ""
    );
}

#[test]
fn a_full_disk_and_a_failing_store_are_named_and_jobs_finish_afterwards() {
    let mut fleet = Deployed::init(&format!("{TOKYO}{ONE_NODE}"), NO_PLANNER);
    let Some(disk) = SmallDisk::mount(fleet.path("state/tokyo")) else { return };
    fleet.start_all();
    let store = disk.0.join("store/v1").display().to_string();
    let fill = format!("cat /dev/zero > {}/filler || true", disk.0.display());
    let faults = [
        (fill, format!("rm {}/filler", disk.0.display()), "the store's disk is full"),
        (
            format!("mkdir -p {store}; mount -t tmpfs -o ro none {store}"),
            format!("umount {store}"),
            "the store is failing",
        ),
    ];

    for (breaking, mending, problem) in faults {
        bash(&breaking);
        // The region measures its disk twice a second.
        std::thread::sleep(std::time::Duration::from_secs(2));
        let id = fleet.submit("--gpus 4", &writing("1M"));
        await_reason(&fleet, &id, "waits to store its files");
        eventually(problem, || fleet.ok("fleet").contains(problem).then_some(()));
        assert_eq!(fleet.cluster(0)["gpus_used"], 0);
        bash(&mending);

        assert_eq!((fleet.wait(&id), fleet.logs(&id).as_str()), (0, "started\n"));
    }
    assert!(is_alive(&fleet.pid("tokyo").to_string()));
    assert_eq!(fs::metadata(disk.0.join("reserve")).unwrap().len(), 8 << 20);
}
