//! Tests of what a region's store keeps and deletes, and of direct access to it, for both a folder
//! and S3.

use crate::deployed::*;
use crate::fleet::*;
use crate::s3::S3;

const QUICK: &str = "planner.enabled = false\njobs.keep_unused = '2s'\n";
/// A job script that commits `a`, `bb` and `ccc`, and saves `dddd` when signalled. A later attempt
/// writes the state that it found as its output.
const SAVER: &str = "cd $SUNWARD_CHECKPOINT_DIR; echo in $SUNWARD_REGION; [ $SUNWARD_ATTEMPT = 1 ] || { cat state $OLDPWD/input > $SUNWARD_OUTPUT_DIR/result; exit; }
    for state in a bb ccc; do printf $state > state; touch $SUNWARD_CHECKPOINT_READY; until [ -e $TEST/$state ]; do sleep 0.02; done; done
    trap 'printf dddd > state; exit 0' TERM; echo ready; sleep 600 & wait";

fn chunk(content: &str) -> String {
    sunward_files::digest(content.as_bytes()).to_string()
}

/// Checks that the stores keep the files that jobs need, and delete them afterwards. `listing`
/// returns the names in a region's store.
fn keeps_what_jobs_need_and_then_nothing(fleet: &Deployed, listing: impl Fn(&str) -> String) {
    fleet.write("project/input", "uploaded");
    let id = fleet.submit("--resumable --workdir project", SAVER);
    for state in ["a", "bb", "ccc"] {
        eventually("a checkpoint", || {
            (fleet.status(&id)["checkpoint"]["bytes"] == state.len()).then_some(())
        });
        fleet.write(state, "");
    }
    fleet.await_log(&id, "ready");
    eventually("the oldest checkpoint to go", || (!listing("tokyo").contains(&chunk("a"))).then_some(()));
    assert!(["bb", "ccc", "uploaded"].iter().all(|content| listing("tokyo").contains(&chunk(content))));

    // Oslo drops the job when it ends, but must keep its files for as long as Tokyo, its home,
    // needs them.
    fleet.ok(&format!("migrate {id} --to oslo"));
    assert_eq!(fleet.wait(&id), 0);
    eventually("the copy of the inputs to go", || {
        (!listing("oslo").contains(&chunk("uploaded"))).then_some(())
    });
    assert!(listing("tokyo").contains(&chunk("uploaded")), "its home keeps them, for `resubmit`");
    fleet.ok(&format!("fetch {id}"));
    assert_eq!(
        [fleet.read(&format!("{id}/result")), fleet.logs(&id)],
        ["dddduploaded", "in tokyo\nready\nin oslo\n"]
    );

    fleet.write("policy.toml", &format!("{QUICK}jobs.keep_files = '1s'"));
    fleet.init_again("");
    eventually("empty stores", || (listing("tokyo") + &listing("oslo")).is_empty().then_some(()));
    assert!(
        ["fetch", "logs"]
            .iter()
            .all(|command| fleet.refused(&format!("{command} {id}")).contains("`jobs.keep_files`"))
    );
}

fn in_folder(fleet: &Fleet, region: &str) -> String {
    bash(&format!("find {} -type f || true", fleet.path(&format!("state/{region}/store/v1")).display()))
}

#[test]
fn a_folder_keeps_what_jobs_need_and_then_nothing() {
    let fleet = Deployed::started(TOPOLOGY, QUICK);

    keeps_what_jobs_need_and_then_nothing(&fleet, |region| in_folder(&fleet, region));
}

#[test]
fn nothing_is_deleted_while_a_home_is_away() {
    let mut fleet = Deployed::started(TOPOLOGY, "planner.enabled = false\njobs.keep_unused = '1s'");
    fleet.run("--regions oslo", "printf result > $SUNWARD_OUTPUT_DIR/file");

    let failed_sweeps =
        |fleet: &Deployed| fleet.log("oslo").matches("not cleared: region tokyo did not answer").count();
    let before = failed_sweeps(&fleet);
    fleet.kill("tokyo");
    eventually("three sweeps", || (failed_sweeps(&fleet) >= before + 3).then_some(()));

    assert!(in_folder(&fleet, "oslo").contains(&chunk("result")));
}

#[test]
#[ignore = "SKIPPED: needs SeaweedFS and the AWS CLI; run `make test-full`"]
fn s3_keeps_what_jobs_need_and_then_nothing_and_a_transfer_outlasts_its_restart() {
    let topology = TOPOLOGY.replace("timezone", "store = 's3://jobs/shared'\ntimezone");
    let mut fleet = Deployed::init(&topology, &QUICK.replace("2s", "4s"));
    let s3 = S3::start(&mut fleet);
    eventually("the store", || {
        (!crate::doctor::problems(&fleet, "--site fleet/sites/tokyo").contains("fault store")).then_some(())
    });
    fleet.start_all();

    keeps_what_jobs_need_and_then_nothing(&fleet, |region| {
        text(&s3.aws(&format!("ls --recursive s3://jobs/shared/{region}/v1")).stdout)
    });

    fleet.write("policy.toml", NO_PLANNER);
    fleet.init_again("");
    let id = fleet.submit(
        "",
        "head -c 200M /dev/urandom | tee $SUNWARD_OUTPUT_DIR/big > $TEST/big; echo written > $TEST/written",
    );
    fleet.await_file("written");
    std::thread::sleep(std::time::Duration::from_millis(500));
    terminate(&mut fleet, "s3");
    s3.start_again(&mut fleet);
    assert_eq!(fleet.wait(&id), 0);
    fleet.ok(&format!("fetch {id} --out fetched"));
    bash(&format!("cd {}; cmp big fetched/big", fleet.path("").display()));

    let mut direct = Deployed::init(&with_direct_store("s3://jobs/direct"), NO_PLANNER);
    direct.env = fleet.env.clone();
    direct.start_all();
    assert!(move_20_mb(&direct) < 5_000_000);
}

#[test]
#[ignore = "SKIPPED: needs SeaweedFS and the AWS CLI; run `make test-full`"]
fn a_progress_bar_is_seen_at_once_but_written_to_a_bucket_only_twice_a_minute() {
    let mut fleet = Deployed::init(&format!("{TOKYO}store = 's3://jobs/logs'\n{ONE_NODE}"), NO_PLANNER);
    let s3 = S3::start(&mut fleet);
    let requests = s3.record_requests(&mut fleet);
    let writes = || requests.lock().unwrap().matches("PUT /jobs/logs/tokyo/v1/research/logs/").count();
    fleet.start_all();
    let bar = "for step in {1..50}; do printf \"\\r$step\"; sleep 0.1; done; echo; until [ -e $TEST/go ]; do sleep 0.1; done; echo end";
    let id = fleet.submit("", bar);

    fleet.await_log(&id, "50\n");
    assert_eq!(writes(), 0);
    fleet.kill("tokyo");
    fleet.start_all();
    fleet.await_log(&id, "50\n");
    eventually("the text and its timestamps to be written", || (writes() == 2).then_some(()));
    fleet.write("go", "");
    assert_eq!((fleet.wait(&id), writes()), (0, 4));
    fleet.kill("tokyo");
    fleet.start_all();

    assert!(fleet.logs(&id).ends_with("50\nend\n"));
}

/// Stops a server with SIGTERM and waits for it. The S3 server does not sync acknowledged writes
/// unless it shuts down cleanly.
fn terminate(fleet: &mut Deployed, name: &str) {
    nix::sys::signal::kill(fleet.pid(name), nix::sys::signal::SIGTERM).unwrap();
    eventually("it to stop", || (!is_alive(&fleet.pid(name).to_string())).then_some(()));
    fleet.kill(name);
}

/// Returns a topology in which Tokyo and Oslo keep their files in `store`, and their nodes and each
/// other access it directly.
fn with_direct_store(store: &str) -> String {
    let link = |from, to| {
        format!(
            "[[link]]\nfrom = '{from}'\nto = '{to}'\nusd_per_gb = 0\ngbit_per_s = 1\ndirect_store = true\n"
        )
    };
    let oslo = format!("{TOKYO}{ONE_NODE}").replace("tokyo", "oslo");
    format!("{TOKYO}{ONE_NODE}{oslo}{}{}", link("tokyo", "oslo"), link("oslo", "tokyo"))
        .replace("timezone", &format!("store = '{store}'\ntimezone"))
        .replace("purchase", "direct_store = true\npurchase")
}

/// Migrates a job with a 20 MB checkpoint, and returns how many bytes the NATS servers wrote during
/// the move.
fn move_20_mb(fleet: &Deployed) -> u64 {
    let written = || -> u64 {
        let of = |server| bash(&format!("awk '/wchar/ {{ print $2 }}' /proc/{}/io", fleet.pid(server)));
        ["nats-hub", "nats-tokyo", "nats-oslo"]
            .map(|server| of(server).trim().parse::<u64>().unwrap())
            .iter()
            .sum()
    };
    let before = written();
    let id = fleet.submit(
        "--resumable",
        "cd $SUNWARD_CHECKPOINT_DIR; [ $SUNWARD_ATTEMPT = 1 ] || exec cmp state $TEST/original
        head -c 20M /dev/urandom | tee state > $TEST/original; trap 'exit 0' TERM; echo ready; sleep 600 & wait",
    );
    fleet.await_log(&id, "ready");
    fleet.ok(&format!("migrate {id} --to oslo"));
    assert_eq!(fleet.wait(&id), 0);
    written() - before
}

#[test]
fn a_checkpoint_goes_past_nats_where_the_store_can_be_reached() {
    let shared = tempfile::tempdir().unwrap();
    let fleet = Deployed::started(&with_direct_store(shared.path().to_str().unwrap()), NO_PLANNER);

    assert!(move_20_mb(&fleet) < 5_000_000);
}

#[test]
fn a_checkpoint_is_relayed_where_the_store_is_not_the_one_that_its_region_sees() {
    // This path resolves to a different folder for each process, under its own working directory.
    let mut fleet = Deployed::init(&with_direct_store("/proc/self/cwd/shared"), NO_PLANNER);
    std::fs::create_dir_all(fleet.path("elsewhere/shared/tokyo")).unwrap();
    for (region, node) in [("tokyo", "tokyo-a-0"), ("oslo", "oslo-a-0")] {
        let mut agent =
            fleet.command(&format!("node --site ../fleet/sites/{region}/nodes/{node} --dir ../state/{node}"));
        agent.current_dir(fleet.path("elsewhere"));
        fleet.spawn(node, &mut agent);
    }
    fleet.start_all();

    assert!(move_20_mb(&fleet) > 40_000_000, "from one node, and to the other");
    assert!(fleet.log("tokyo-a-0").contains("the region does not see what is written there"));
    assert!(fleet.log("oslo-a-0").contains("cannot be used directly"));
}
