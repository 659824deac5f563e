//! Tests of a region whose machine is replaced, with no step but starting it again.

use std::collections::BTreeSet;
use std::fs;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};

use crate::deployed::*;
use crate::fleet::*;
use crate::load::*;

const UNTIL_TOLD: &str = "echo $SUNWARD_JOB_ID >> $TEST/starts; seq 20000; echo ready; until [ -e $TEST/finish ]; do sleep 0.05; done; echo done";
/// How far a second copy may be behind.
const LAG: Duration = Duration::from_secs(2);

fn wipe(fleet: &mut Deployed, region: &str) {
    fleet.kill(region);
    fleet.kill(&format!("nats-{region}"));
    fs::remove_dir_all(fleet.path(&format!("state/{region}"))).unwrap();
}

fn replace_machine(fleet: &mut Deployed, region: &str) {
    wipe(fleet, region);
    fleet.start_all();
}

#[test]
fn a_region_that_is_wiped_under_load_serves_again_and_loses_and_repeats_nothing() {
    let mut fleet = Deployed::started(TOPOLOGY, NO_PLANNER);
    let mut running = ["", "--regions oslo"].map(|flags| fleet.submit(flags, UNTIL_TOLD)).to_vec();
    let mut guest = fleet.command_as("oslo/research.user", "submit --regions tokyo");
    guest.arg(format!("--env=TEST={}", fleet.path("").display())).args(["--", "bash", "-c", UNTIL_TOLD]);
    running.push(succeeded(guest.output().unwrap()).trim().into());
    running.iter().for_each(|id| fleet.await_log(id, "ready"));
    let keyed = fleet.submit("--hold --key k", "true");
    let cancelled = fleet.submit("--start-after 1h", "true");
    fleet.ok(&format!("cancel {cancelled}"));
    let load = Load::start(&fleet, 3, Duration::from_millis(20));
    std::thread::sleep(2 * LAG);

    let wiped_at = Instant::now();
    replace_machine(&mut fleet, "tokyo");

    let outage = load.first_taken_after(Instant::now()) - wiped_at;
    println!("serving again after {outage:?}");
    assert!(outage < Duration::from_secs(30), "{outage:?}");
    let submits = load.stop();
    fleet.write("finish", "");
    for id in &running {
        assert_eq!(fleet.wait(id), 0);
        assert!(fleet.logs(id) == bash("seq 20000") + "\nready\ndone\n", "{id} has lost some of its log");
    }
    assert_eq!(fleet.read("starts").lines().count(), running.len());
    let is_settled =
        |job: &serde_json::Value| job["terminal"] == true || job["reason"].as_str().unwrap().contains("held");
    let jobs = eventually("the queue to empty", || {
        Some(all_jobs(&fleet)).filter(|jobs| jobs.iter().all(is_settled))
    });
    let ran = ran_once(&fleet);
    for submit in submits.iter().filter(|submit| submit.at + LAG < wiped_at || submit.began > wiped_at) {
        let job =
            jobs.iter().find(|job| job["id"] == submit.id).unwrap_or_else(|| panic!("{} is lost", submit.id));
        assert!(ran.contains(&submit.id) || job["terminal"] == false, "{job}");
    }
    assert_eq!(submits.iter().map(|submit| &submit.id).collect::<BTreeSet<_>>().len(), submits.len());
    assert_eq!(fleet.submit("--hold --key k", "true"), keyed);
    assert_eq!(fleet.status(&cancelled)["state"], "cancelled");
    assert!(
        fleet.operate("audit").lines().any(|line| line.contains("job.cancel") && line.contains(&cancelled))
    );
}

#[test]
fn a_region_with_no_copy_hears_of_itself_from_its_nodes() {
    let mut fleet = Deployed::started(&format!("{TOKYO}{ONE_NODE}"), NO_PLANNER);
    let id = fleet.submit("", UNTIL_TOLD);
    fleet.await_log(&id, "ready");

    replace_machine(&mut fleet, "tokyo");

    assert_ne!(fleet.submit("", "true"), id);
    fleet.write("finish", "");
    assert_eq!((fleet.wait(&id), fleet.attempts(&id).as_str()), (0, "tokyo succeeded"));
    assert!(
        crate::doctor::problems(&fleet, "--site fleet/sites/tokyo").contains("no place for a second copy")
    );
}

#[test]
fn a_replacement_that_nobody_reaches_at_first_restores_itself_when_they_do() {
    let oslo = "[[region]]\nname = 'oslo'\ntimezone = 'Europe/Oslo'\n";
    for (peer, frozen) in [("", &["tokyo-a-0"][..]), (oslo, &["tokyo-a-0", "oslo"])] {
        let topology = format!("{TOKYO}{ONE_NODE}{peer}");
        let mut fleet = Deployed::started(&topology, NO_PLANNER);
        if peer == oslo {
            eventually("a first copy", || {
                fs::read_dir(fleet.path("state/oslo/copies/v1/tokyo")).ok()?.next()?.ok()
            });
        }
        let running = fleet.submit("--regions tokyo", UNTIL_TOLD);
        let held = fleet.submit("--hold", "true");
        fleet.await_log(&running, "ready");
        std::thread::sleep(LAG);
        frozen.iter().for_each(|name| kill(fleet.pid(name), Signal::SIGSTOP).unwrap());

        wipe(&mut fleet, "tokyo");
        fleet.start_missing();
        let early = eventually("a submit", || {
            let output = fleet.command("submit --name early --key early -- true").output().unwrap();
            output.status.success().then(|| succeeded(output))
        });
        frozen.iter().for_each(|name| kill(fleet.pid(name), Signal::SIGCONT).unwrap());
        eventually("the restore", || fleet.log("tokyo").contains("heard of an earlier one").then_some(()));
        fleet.start_all();

        assert_eq!(early.trim(), running);
        let renumbered = fleet.ok("submit --name early --key early -- true");
        assert!(fleet.ok(&format!("explain {renumbered}")).contains(&format!("submitted as {running}")));
        assert_eq!(fleet.wait(renumbered.trim()), 0);
        fleet.write("finish", "");
        assert!(fleet.refused(&format!("wait {running}")).contains(&format!("is now {}", renumbered.trim())));
        let earlier = json(&fleet.operate(&format!("wait --json {running}")));
        assert_eq!(
            (earlier["attempts"].as_array().unwrap().len(), fleet.read("starts").lines().count()),
            (1, 1)
        );
        let audit = fleet.operate("audit");
        let submits_of_first_id =
            audit.lines().filter(|line| line.ends_with(&format!("submit id={running}")));
        assert_eq!(submits_of_first_id.count(), if peer == oslo { 2 } else { 1 }, "{audit}");
        if peer == oslo {
            assert_eq!(fleet.status(&held)["state"], "pending");
        }
    }
}

#[test]
fn a_replacement_that_hears_of_its_past_and_cannot_reach_its_keeper_is_restored_by_hand() {
    let oslo = "[[region]]\nname = 'oslo'\ntimezone = 'Europe/Oslo'\n";
    let mut fleet = Deployed::started(&format!("{TOKYO}{ONE_NODE}{oslo}"), NO_PLANNER);
    let running = fleet.submit("", UNTIL_TOLD);
    fleet.await_log(&running, "ready");
    ["tokyo-a-0", "oslo"].iter().for_each(|name| kill(fleet.pid(name), Signal::SIGSTOP).unwrap());
    wipe(&mut fleet, "tokyo");
    fleet.start_missing();
    let early = "submit --key early --hold -- true";
    eventually("a submit", || fleet.command(early).output().unwrap().status.success().then_some(()));
    kill(fleet.pid("tokyo-a-0"), Signal::SIGCONT).unwrap();
    eventually("the advice", || fleet.log("tokyo").contains("run `sunward record restore`").then_some(()));

    fleet.kill("tokyo");
    fleet.ok("record restore --site fleet/sites/tokyo --dir state/tokyo");
    fleet.kill("oslo");
    fleet.start_all();

    assert_eq!(fleet.status(fleet.ok(early).trim())["state"], "pending");
    assert_eq!(all_jobs(&fleet).len(), 2);
    fleet.write("finish", "");
    fleet.operate(&format!("wait {running}"));
    assert_eq!(fleet.read("starts").lines().count(), 1);
}

#[test]
fn two_regions_that_keep_each_others_copies_and_are_wiped_at_once_do_not_wait_for_each_other() {
    let mut fleet = Deployed::started(TOPOLOGY, NO_PLANNER);
    let running = ["", "--regions oslo"].map(|flags| fleet.submit(flags, UNTIL_TOLD));
    running.iter().for_each(|id| fleet.await_log(id, "ready"));

    wipe(&mut fleet, "oslo");
    replace_machine(&mut fleet, "tokyo");

    fleet.write("finish", "");
    assert!(running.iter().all(|id| fleet.wait(id) == 0));
    assert_eq!(fleet.read("starts").lines().count(), running.len());
}

#[test]
fn a_copy_is_encrypted_and_keeps_prices_and_never_leaves_a_jobs_residency() {
    let topology = format!(
        "hub.jurisdictions = ['asia']\n{TOKYO}jurisdictions = ['asia', 'jp']\n{ONE_NODE}{SPOT}\
         [[region]]\nname = 'seoul'\ntimezone = 'Asia/Seoul'\njurisdictions = ['asia']\n"
    );
    let mut fleet = Deployed::started(&topology, NO_PLANNER);
    let [in_asia, in_japan] =
        ["asia", "jp"].map(|place| fleet.submit(&format!("--hold --residency {place}"), "true"));
    fleet.operate("price spot 7");
    let copies = fleet.path("state/seoul/copies/v1/tokyo");
    eventually("the copy to begin", || copies.read_dir().ok()?.next()?.ok());
    std::thread::sleep(LAG);
    assert_eq!(
        bash(&format!("cat {}/* | tail -c +17 | gzip -t 2>&1 | grep -c 'not in gzip'", copies.display())),
        "1"
    );

    replace_machine(&mut fleet, "tokyo");

    assert_eq!(fleet.status(&in_asia)["state"], "pending");
    assert!(fleet.refused(&format!("status {in_japan}")).contains("there is no job"));
    assert_eq!(json(&fleet.ok("fleet --json"))["regions"][0]["clusters"][1]["usd_per_gpu_hour"], 7.0);
    assert!(crate::doctor::problems(&fleet, "--site fleet/sites/tokyo").contains("with the residency jp"));
}

#[test]
fn a_second_process_on_an_empty_folder_does_not_take_the_place_of_a_running_region() {
    let fleet = Deployed::started(TOPOLOGY, NO_PLANNER);

    assert!(fleet.refused("region --site fleet/sites/tokyo --dir state/typo").contains("already running"));
}

#[test]
fn a_finished_jobs_outputs_and_log_outlive_the_region_that_ran_it() {
    let mut fleet = Deployed::started(TOPOLOGY, NO_PLANNER);
    let id = fleet.submit("--regions oslo", "seq 30000; echo result > $SUNWARD_OUTPUT_DIR/file");
    eventually("its results", || (fleet.status(&id)["results_at_home"] == true).then_some(()));

    fleet.kill("oslo");

    assert_eq!(fleet.logs(&id).trim(), bash("seq 30000"));
    assert_eq!(fleet.ok(&format!("logs --tail 0 {id}")), "");
    assert_eq!(fleet.in_fetched(&id, "cat file"), "result");
}

#[test]
fn a_wiped_home_reads_a_log_where_it_was_written_and_says_that_its_own_files_are_lost() {
    let mut fleet = Deployed::started(TOPOLOGY, NO_PLANNER);
    let local = fleet.submit("--regions tokyo", "echo here | tee $SUNWARD_OUTPUT_DIR/file");
    let remote = fleet.submit("--regions oslo", "seq 30000");
    eventually("its results", || (fleet.status(&remote)["results_at_home"] == true).then_some(()));
    assert_eq!(fleet.wait(&local), 0);
    std::thread::sleep(LAG);

    replace_machine(&mut fleet, "tokyo");

    assert_eq!(fleet.logs(&remote).trim(), bash("seq 30000"));
    assert_eq!(fleet.ok(&format!("logs --tail 1 {remote}")).trim(), "30000");
    assert!(fleet.refused(&format!("fetch {local}")).contains("lost with a store's disk"));
    assert!(fleet.logs(&local).contains("was lost with the store of tokyo"));
    assert_eq!(fleet.run("--regions tokyo", "true"), "");
}

#[test]
fn after_a_wipe_a_waiting_job_has_its_working_directory_and_a_long_one_its_copied_checkpoint() {
    let mut fleet = Deployed::started(TOPOLOGY, &format!("{NO_PLANNER}backups.copy_checkpoint_every = '1s'"));
    fleet.write("project/code", "uploaded");
    let waiting = fleet.submit("--hold --workdir project", "cat code");
    let saver =
        "cd $SUNWARD_CHECKPOINT_DIR; cat state && exit; echo saved > state; touch $SUNWARD_CHECKPOINT_READY
        until [ -e $TEST/crash ]; do sleep 0.05; done; exit 1";
    let long = fleet.submit("--resumable --retries 1", saver);
    let copies = fleet.path("state/oslo/store/v1").display().to_string();
    for content in ["uploaded", "saved\n"] {
        let chunk = sunward_files::digest(content.as_bytes()).to_string();
        eventually("a copy", || bash(&format!("find {copies} || true")).contains(&chunk).then_some(()));
    }
    std::thread::sleep(LAG);

    replace_machine(&mut fleet, "tokyo");

    fleet.ok(&format!("release {waiting}"));
    assert_eq!((fleet.wait(&waiting), fleet.logs(&waiting).as_str()), (0, "uploaded"));
    fleet.write("crash", "");
    assert_eq!(fleet.wait(&long), 0);
    assert!(fleet.logs(&long).ends_with("saved\n"));
}
