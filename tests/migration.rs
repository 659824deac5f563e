//! Tests of moving jobs and their files between regions.

use std::fs;
use std::process::Command;

use crate::deployed::*;
use crate::fleet::*;

const STEPS: &str = "220";

fn undisturbed_weights() -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let mut python = Command::new("python3");
    python.arg(repository().join("examples/train/train.py")).args(["--steps", STEPS, "--pause", "0"]);
    succeeded(python.current_dir(&folder).output().unwrap());
    fs::read(folder.path().join("weights.json")).unwrap()
}

#[test]
fn training_that_is_migrated_mid_run_ends_with_the_same_weights() {
    let fleet = Fleet::start();
    let flags = format!("--resumable --workdir {}", repository().join("examples/train").display());
    let id = fleet.submit(&flags, &format!("echo begin; python3 train.py --steps {STEPS}; exit"));
    fleet.await_log(&id, "step 100");

    fleet.ok(&format!("migrate {id} --to oslo"));

    assert_eq!((fleet.wait(&id), fleet.attempts(&id).as_str()), (0, "tokyo migrated, oslo succeeded"));
    fleet.ok(&format!("fetch {id}"));
    assert!(fs::read(fleet.path(&format!("{id}/workdir/weights.json"))).unwrap() == undisturbed_weights());
    assert!(fleet.logs(&id).contains("resuming at step 1"), "{}", fleet.logs(&id));
}

#[test]
fn logs_show_three_attempts_in_two_regions_after_the_nodes_are_gone() {
    let fleet = Fleet::with_policy("planner.enabled = false\nrenting.idle_release = '1s'");
    let id = fleet.submit(
        "--resumable",
        "echo attempt $SUNWARD_ATTEMPT in $SUNWARD_REGION; [ $SUNWARD_ATTEMPT = 3 ] || sleep 600",
    );
    fleet.await_log(&id, "attempt 1");
    fleet.ok(&format!("migrate {id} --to lima"));
    fleet.await_log(&id, "attempt 2");

    fleet.reclaim_a_node();
    fleet.wait(&id);
    eventually("the leases to end", || {
        fleet.pids().keys().all(|name| !name.starts_with("node/lima")).then_some(())
    });
    fs::remove_dir_all(fleet.path("fleet/nodes/tokyo-a-0/attempts")).unwrap();

    assert_eq!(fleet.logs(&id), "attempt 1 in tokyo\nattempt 2 in lima\nattempt 3 in lima\n");
}

#[test]
fn a_clean_up_that_fails_does_not_change_the_outcome() {
    let mut fleet = Deployed::init(&format!("{TOKYO}{ONE_NODE}"), "");
    std::os::unix::fs::symlink("/bin/false", fleet.path("rm")).unwrap();
    fleet.env.insert("PATH", format!("{}:/usr/bin:/bin", fleet.path("").display()));
    fleet.start_all();

    let id = fleet.submit("", "echo done | tee litter");

    assert_eq!((fleet.wait(&id), fleet.logs(&id).as_str()), (0, "done\n"));
    eventually("the clean-up to fail", || fleet.log("tokyo-a-0").contains("cannot clean up").then_some(()));
    assert_eq!(fleet.attempts(&id), "tokyo succeeded");
    assert_eq!(fleet.wait(&fleet.submit("", "true")), 0);
}

#[test]
fn a_checkpoint_and_the_outputs_so_far_arrive_as_they_were() {
    let fleet = Fleet::start();
    let script = r#"cd $SUNWARD_CHECKPOINT_DIR
        describe() { find . -mindepth 1 -printf '%p %y %m %l\n' | sort; sha256sum big; }
        echo $SUNWARD_REGION >> $SUNWARD_OUTPUT_DIR/route
        [ $SUNWARD_ATTEMPT = 1 ] || { describe > $TEST/after; exit; }
        mkdir -p empty 'a b/c'; head -c 3000000 /dev/urandom > big; echo true > run; chmod 755 run; ln -s run link; ln -s /etc out
        describe > $TEST/before; trap 'exit 0' TERM; echo ready; sleep 600 & wait"#;
    let id = fleet.submit("", script);
    fleet.await_log(&id, "ready");

    fleet.ok(&format!("migrate {id} --to oslo"));

    assert_eq!(fleet.wait(&id), 0);
    assert_eq!(fleet.read("after"), fleet.await_file("before"));
    fleet.ok(&format!("fetch {id} --out outputs"));
    fleet.ok(&format!("fetch {id} --checkpoint --out saved"));
    assert_eq!([fleet.read("outputs/route"), fleet.read("saved/link")], ["tokyo\noslo\n", "true\n"]);
    assert!(fleet.refused(&format!("fetch {id} --out outputs")).contains("is not empty"));
}

#[test]
fn a_damaged_checkpoint_is_never_resumed_and_the_one_before_is() {
    let fleet = Fleet::start();
    let script = "cd $SUNWARD_CHECKPOINT_DIR; [ $SUNWARD_ATTEMPT = 1 ] || { cat state; exit; }
        for state in 1 22; do printf $state > state; touch $SUNWARD_CHECKPOINT_READY; until [ -e $TEST/$state ]; do sleep 0.02; done; done";
    let id = fleet.submit("--class batch", script);
    let await_checkpoint = |bytes: u64| {
        eventually("a checkpoint", || (fleet.status(&id)["checkpoint"]["bytes"] == bytes).then_some(()))
    };
    await_checkpoint(1);
    fleet.write("1", "");
    await_checkpoint(2);
    let digest = sunward_files::digest(b"22").to_string();
    fleet.write(&format!("fleet/state/tokyo/store/v1/research/chunks/{}/{digest}", &digest[..2]), "23");

    fleet.preempt_tokyo();

    assert_eq!((fleet.wait(&id), fleet.logs(&id).as_str()), (0, "1"));
}

#[test]
fn the_planner_sends_overflow_to_paid_for_gpus_and_then_to_spot() {
    let fleet = Fleet::with_policy("timing.plan_every = '1s'");
    fleet.submit("--nodes 2 --gpus 8", "sleep 600");

    for region in ["oslo", "lima"] {
        let id = fleet.submit("--gpus 8 --resumable", "echo in $SUNWARD_REGION; sleep 600");

        fleet.await_log(&id, &format!("in {region}"));
        assert!(fleet.ok(&format!("explain {id}")).contains("the fleet's cheapest free capacity"));
    }
}
