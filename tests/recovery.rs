//! Tests of backups, restores, damaged state databases and regions that are declared lost.

use std::fs;

use nix::sys::signal::{Signal, kill};

use crate::deployed::*;
use crate::fleet::*;

const UNTIL_TOLD: &str = "echo $SUNWARD_JOB_ID >> $TEST/starts; echo ready; until [ -e $TEST/finish ]; do sleep 0.05; done; echo done";
const TOKYO_RECORD: &str = "--site fleet/sites/tokyo --dir state/tokyo";

/// Starts a fleet in which Tokyo can rent, and keeps its store in a different folder from its state
/// database.
fn with_a_store_apart(policy: &str) -> Deployed {
    let mut fleet = Deployed::init(TOPOLOGY, policy);
    let store = fleet.path("other-disk");
    let oslo = "[[region]]\nname = 'oslo'\ntimezone = 'Europe/Oslo'\n";
    let tokyo = format!("{TOKYO}store = '{}'\n{ONE_NODE}{SPOT}labels.kind = 'spot'\n", store.display());
    fleet.write("topology.toml", &format!("{tokyo}{oslo}{}", ONE_NODE.replace("tokyo", "oslo")));
    fs::remove_dir_all(fleet.path("fleet/sites")).unwrap();
    fleet.init_again("");
    fleet.start_all();
    fleet
}

fn wipe_tokyo(fleet: &mut Deployed) {
    fleet.kill("tokyo");
    // Keep `leases`, which holds the local provider's machines. Real ones would survive the loss of
    // the region's disk.
    bash(&format!("cd {}; ls | grep -v leases | xargs rm -r", fleet.path("state/tokyo").display()));
}

#[test]
fn after_its_disk_is_wiped_and_restored_a_region_adopts_what_runs_and_reuses_no_id() {
    let mut fleet = with_a_store_apart(NO_PLANNER);
    let waiting = fleet.submit("--hold --key k", "true");
    let mut running = vec![fleet.submit("", UNTIL_TOLD)];
    let backup = json(&fleet.operate("record backup --json"))[0]["name"].as_str().unwrap().to_owned();
    running.extend(
        ["", "--regions oslo", "--label kind=spot --time 10m"].map(|flags| fleet.submit(flags, UNTIL_TOLD)),
    );
    let mut guest = fleet.command_as("oslo/research.user", "submit --regions tokyo");
    guest.arg(format!("--env=TEST={}", fleet.path("").display())).args(["--", "bash", "-c", UNTIL_TOLD]);
    running.push(succeeded(guest.output().unwrap()).trim().into());
    running.iter().for_each(|id| fleet.await_log(id, "ready"));

    wipe_tokyo(&mut fleet);
    let restored = fleet.ok(&format!("record restore --from {backup} {TOKYO_RECORD}"));
    assert!(restored.starts_with("Restored 2 jobs from the backup"), "{restored}");
    fleet.start_all();
    let new = fleet.submit("", "true");
    fleet.write("finish", "");

    for id in &running {
        assert_eq!((fleet.wait(id), fleet.logs(id).as_str()), (0, "ready\ndone\n"), "{id}");
    }
    assert_eq!(fleet.read("starts").lines().count(), running.len());
    assert_eq!(fleet.submit("--hold --key k", "true"), waiting);
    assert!(new["tokyo-".len()..].parse::<u64>().unwrap() > 1_000_000, "{new}");
}

#[test]
fn a_damaged_record_is_refused_and_a_restore_passes_over_a_damaged_backup() {
    let mut fleet = with_a_store_apart(NO_PLANNER);
    let id = fleet.submit("--hold", "true");
    let [_, newest] = [(); 2].map(|()| json(&fleet.operate("record backup --json"))[0]["name"].clone());
    assert!(fleet.refused(&format!("record compact {TOKYO_RECORD}")).contains("in use"));
    fleet.kill("tokyo");
    fleet.ok(&format!("record compact {TOKYO_RECORD}"));
    assert_eq!(json(&fleet.ok(&format!("record check --json {TOKYO_RECORD}")))["jobs"], 1);
    assert!(fleet.refused(&format!("record restore {TOKYO_RECORD}")).contains("--force"));

    let newest = format!("other-disk/tokyo/{}", newest.as_str().unwrap());
    bash(&format!("cd {}; truncate -s -9 {newest}", fleet.path("").display()));
    let check = fleet.command(&format!("record check {TOKYO_RECORD}")).output().unwrap();
    assert!(!check.status.success());
    assert!(text(&check.stdout).contains("not a whole backup"));
    bash(&format!("cd {}; truncate -s 300 state/tokyo/records/db", fleet.path("").display()));
    assert!(fleet.refused(&format!("record restore {TOKYO_RECORD}-typo")).contains("correct --dir"));

    assert!(fleet.refused(&format!("region {TOKYO_RECORD}")).contains("records is damaged"));
    fleet.write("state/tokyo/format.json", "\0\0");
    assert!(fleet.refused(&format!("region {TOKYO_RECORD}")).contains("format.json is damaged"));
    let restored = json(&fleet.ok(&format!("record restore --json {TOKYO_RECORD}")));
    assert_eq!(restored["skipped"].as_array().unwrap().len(), 1);
    assert!(fs::exists(restored["set_aside"].as_str().unwrap()).unwrap());
    fleet.start_all();
    fleet.ok(&format!("release {id}"));
    assert_eq!(fleet.wait(&id), 0);
}

#[test]
fn a_region_with_no_record_does_not_serve_while_its_store_cannot_say_whether_it_has_backups() {
    let mut fleet = Deployed::init(&format!("{TOKYO}store = 's3://jobs'\n{ONE_NODE}"), NO_PLANNER);
    let nobody = format!("http://127.0.0.1:{}", free_ports());
    let variables = [
        ("AWS_ENDPOINT", nobody.as_str()),
        ("AWS_ALLOW_HTTP", "true"),
        ("AWS_ACCESS_KEY_ID", "id"),
        ("AWS_SECRET_ACCESS_KEY", "key"),
    ];

    fleet.spawn("tokyo", fleet.command(&format!("region {TOKYO_RECORD}")).envs(variables));

    eventually("a second try", || (fleet.log("tokyo").matches("waits to see").count() > 1).then_some(()));
    assert!(!fleet.log("tokyo").contains("is serving"));
}

#[test]
fn backups_are_taken_on_schedule_and_the_oldest_go() {
    let fleet = Deployed::started(&format!("{TOKYO}{ONE_NODE}"), "backups = { every = '200ms', keep = 2 }");
    let list = || json(&fleet.operate("record backup --list --json")).as_array().unwrap().clone();

    let first = eventually("a backup", || list().pop());

    eventually("it to go", || Some(list()).filter(|kept| kept.len() == 2 && !kept.contains(&first)));
    assert!(fleet.refused("record backup").contains("only an operator"));
}

#[test]
fn a_region_whose_disk_fills_acknowledges_nothing_more_and_loses_nothing() {
    let mut fleet = Deployed::init(&format!("{TOKYO}{ONE_NODE}"), NO_PLANNER);
    let Some(disk) = SmallDisk::mount(fleet.path("state/tokyo")) else { return };
    fleet.start_all();
    let mut ids = vec![fleet.submit("", UNTIL_TOLD)];
    fleet.await_log(&ids[0], "ready");

    bash(&format!("cat /dev/zero > {}/filler || true", disk.0.display()));
    let words = format!("submit --hold -- true {}", "x".repeat(50_000));
    let region = fleet.pid("tokyo").to_string();
    while is_alive(&region) {
        let mut submit = fleet.command(&words).stdout(std::process::Stdio::piped()).spawn().unwrap();
        eventually("an answer or an exit", || {
            (submit.try_wait().unwrap().is_some() || !is_alive(&region)).then_some(())
        });
        submit.kill().unwrap();
        ids.extend(text(&submit.wait_with_output().unwrap().stdout).lines().map(str::to_owned));
    }
    assert!(
        fleet.log("tokyo").contains("the state cannot be written (no storage space)"),
        "{}",
        fleet.log("tokyo")
    );
    fs::remove_file(disk.0.join("filler")).unwrap();
    fleet.kill("tokyo");
    fleet.start_all();

    assert!(ids.iter().all(|id| fleet.status(id)["terminal"] == false));
    fleet.write("finish", "");
    assert_eq!((fleet.wait(&ids[0]), fleet.attempts(&ids[0]).as_str()), (0, "tokyo succeeded"));
}

#[test]
fn a_job_in_a_region_that_is_declared_lost_goes_on_at_home_and_the_old_attempt_dies_when_it_returns() {
    let mut fleet = Deployed::started(TOPOLOGY, NO_PLANNER);
    let script = "cd $SUNWARD_CHECKPOINT_DIR; echo $$ > $TEST/$SUNWARD_REGION; echo $SUNWARD_REGION >> trail
        trap 'exit 0' TERM; echo $(cat trail); sleep 600 & wait";
    let id = fleet.submit("--resumable", script);
    let mut orphan = fleet.command_as("oslo/research.user", "submit --regions lima --time 10m -- sleep 600");
    let orphan = succeeded(orphan.output().unwrap());
    eventually("the orphan", || (fleet.attempts(&orphan) == "lima running").then_some(()));
    fleet.await_log(&id, "tokyo");
    fleet.ok(&format!("migrate {id} --to oslo"));
    fleet.await_log(&id, "tokyo oslo");
    assert!(fleet.refused_to("operator", "declare-lost oslo").contains("still responds"));

    fleet.kill("oslo");
    fleet.operate("declare-lost oslo");

    fleet.await_log(&id, "which has been declared lost\ntokyo tokyo\n");
    assert_eq!(fleet.attempts(&id), "tokyo migrated, oslo superseded, tokyo running");
    assert_eq!(fleet.attempts(&orphan), "lima running");
    assert!(fleet.ok("fleet").contains("declared lost"));
    assert!(is_alive(&fleet.read("oslo")));
    fleet.start_all();
    eventually("the old attempt to die", || (!is_alive(&fleet.read("oslo"))).then_some(()));
    eventually("its return", || fleet.ok("events").contains("oslo is back").then_some(()));
}

#[test]
fn a_second_global_process_plans_on_when_the_first_hangs() {
    let mut fleet = Deployed::started(TOPOLOGY, "timing.plan_every = '200ms'");
    let mut second = fleet.command("global --site fleet/sites/global");
    fleet.spawn("second", &mut second);
    kill(fleet.pid("global"), Signal::SIGSTOP).unwrap();
    fleet.await_log(&fleet.submit("--nodes 2 --gpus 8", UNTIL_TOLD), "ready");

    assert_eq!(fleet.run("--gpus 8", "printenv SUNWARD_REGION"), "oslo\n");
}

#[test]
fn a_user_over_the_rate_is_told_when_to_come_back_and_the_command_does() {
    let fleet = Fleet::with_policy("team = [{ name = 'research', requests_per_second = 2 }]");

    let ids: Vec<_> = (0..5).map(|_| fleet.submit("--hold", "true")).collect();

    assert_eq!(ids[4], "tokyo-5");
    let submitted = |id: &str| {
        fleet.status(id)["submitted_at"].as_str().unwrap().parse::<sunward_domain::Timestamp>().unwrap()
    };
    assert!(submitted(&ids[4]) - submitted(&ids[0]) > sunward_domain::Duration::seconds(1));
}
