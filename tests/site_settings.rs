//! Tests of what a cluster's settings give its jobs and nodes: variables, mounts, memory limits and a health check.

use sunward_executor::Cgroups;
use sunward_protocol::agent::Limit;

use crate::deployed::*;
use crate::doctor::problems;
use crate::fleet::*;

/// Starts a node whose cluster has these `settings`, in which `$TEST` stands for the fleet's folder.
fn unstarted(settings: &str) -> Deployed {
    let fleet = Deployed::init(TOKYO, NO_PLANNER);
    let settings = settings.replace("$TEST/", &fleet.path("").display().to_string());
    fleet.write("topology.toml", &format!("{TOKYO}{ONE_NODE}{settings}"));
    fleet.init_again("");
    fleet
}

#[test]
fn a_job_gets_the_variables_of_the_cluster_that_it_runs_in_unless_it_sets_its_own() {
    let topology = TOPOLOGY
        .replace("nodes = 2 }", "nodes = 2, env = { NCCL_IB_HCA = 'mlx5', NCCL_DEBUG = 'WARN' } }")
        .replace("nodes = 1 }", "nodes = 1, env = { FI_PROVIDER = 'efa' } }");
    let fleet = Fleet::with_files(&[("topology.toml", &topology), ("policy.toml", NO_PLANNER)]);
    let script = "echo $NCCL_IB_HCA,$FI_PROVIDER,$NCCL_DEBUG; [ $SUNWARD_ATTEMPT = 2 ] || { trap 'exit 0' TERM; sleep 600 & wait; }";
    let id = fleet.submit("--resumable --env NCCL_DEBUG=INFO", script);
    fleet.await_log(&id, "mlx5");

    fleet.ok(&format!("migrate {id} --to oslo"));

    assert_eq!((fleet.wait(&id), fleet.logs(&id).as_str()), (0, "mlx5,,INFO\n,efa,INFO\n"));
}

#[test]
fn a_plain_job_has_its_mounts_where_it_asks_and_the_host_gains_no_folder() {
    if !can_mount() {
        return;
    }
    let mut fleet = unstarted(
        "mounts.data.path = '$TEST/data'\nmounts.scratch = { path = '$TEST/scratch', writable = true }\nmounts.gone.path = '$TEST/gone'",
    );
    bash(&format!(
        "cd {}; mkdir -m 777 data scratch; mkdir -m 700 closed; echo input > data/file",
        fleet.path("").display()
    ));
    fleet.start_all();
    let closed = fleet.path("closed/inner").display().to_string();
    let script =
        "cat /sunward-test/in/file; touch /mnt/scratch/made; ! touch /sunward-test/in/made 2>/dev/null";

    let printed = fleet.run("--mount data:/sunward-test/in --mount scratch", script);

    assert_eq!(printed, "input\n");
    assert!(fleet.path("scratch/made").exists());
    for place in ["/opt", "/tmp/a/b"] {
        assert_eq!(fleet.run(&format!("--mount data:{place}"), &format!("ls {place}")), "file\n");
    }
    let denied = fleet.submit(&format!("--mount data:{closed}"), "true");
    assert_eq!(fleet.wait(&denied), 126);
    assert!(fleet.logs(&denied).contains("closed/inner: Permission denied"));
    assert!(fleet.refused("run --mount gone -- true").contains("gone, which does not exist"));
    assert!(fleet.refused("submit --mount data:/a --mount data:/b -- true").contains("names data twice"));
    assert!(fleet.refused("submit --mount data:/sunward -- true").contains("own folders"));
    assert!(fleet.refused("submit --mount data:/x/../etc/y -- true").contains("without .."));
    assert!(fleet.refused("submit --mount data:/x --mount scratch:/x/y -- true").contains("another mount"));
    for created in ["/sunward-test", "/mnt/scratch", &closed] {
        assert!(!std::path::Path::new(created).exists(), "{created}");
    }
}

#[test]
fn a_job_that_names_no_memory_is_held_to_its_gpus_share_and_is_told_when_it_runs_out() {
    let root = Cgroups::usual_root().with_file_name(format!("sunward-test-{}", std::process::id()));
    let limits_memory =
        || Cgroups::open(&root).is_ok_and(|cgroups| !cgroups.unenforced.contains(&Limit::Memory));
    if !(is_root() && host_has("a memory cgroup", limits_memory())) {
        return;
    }
    let mut fleet = unstarted("memory_per_node = '800M'");
    fleet.env.extend([("SUNWARD_CGROUP", root.display().to_string()), ("SUNWARD_NO_CGROUP", "false".into())]);
    fleet.start_all();
    let script = "python3 -c 'b\"x\" * (300 << 20)' || exit 1";

    let ids = ["--gpus 1", "--gpus 2", "--gpus 1 --memory 400M"].map(|flags| fleet.submit(flags, script));

    assert_eq!(ids.each_ref().map(|id| fleet.wait(id)), [1, 0, 0]);
    assert_eq!(
        fleet.status(&ids[0])["reason"],
        "ran out of memory, and exited with code 1; ask for more with `memory`"
    );
    let survivor = fleet.run("", &script.replace("exit 1", "true"));
    assert!(survivor.contains("killed for lack of memory, at this job's limit of 200.0 MiB"), "{survivor}");
    std::fs::remove_dir(root).unwrap();
}

#[test]
fn a_node_takes_no_job_while_the_operators_health_check_fails() {
    let mut fleet = unstarted("health_check = '! cat $TEST/problem 2>/dev/null'\nhealth_check_every = '1s'");
    fleet.write("problem", "mlx5_0 is down");
    fleet.start_missing();
    let await_problem = |why: &str| {
        let is_shown = || {
            Some(text(&fleet.command("fleet").output().ok()?.stdout)).filter(|printed| printed.contains(why))
        };
        eventually(why, is_shown)
    };
    await_problem("tokyo-a-0  its health check failed: mlx5_0 is down");
    assert!(problems(&fleet, "--site fleet/sites/tokyo/nodes/tokyo-a-0").contains("mlx5_0 is down"));
    let id = fleet.submit("", "echo ready; sleep 600");
    assert_eq!(fleet.attempts(&id), "");

    std::fs::remove_file(fleet.path("problem")).unwrap();
    fleet.await_log(&id, "ready");
    fleet.write("problem", "the disk is slow");

    await_problem("the disk is slow");
    assert_eq!(fleet.attempts(&id), "tokyo running");
}

#[test]
fn a_wrong_setting_is_refused_by_name() {
    let fleet = Fleet::unstarted(&[]);
    for (settings, message) in [
        ("env.CUDA_VISIBLE_DEVICES = '0'", "env.CUDA_VISIBLE_DEVICES` is set by Sunward"),
        ("env.NCCL_IB_DISABLE = 1", "expected a string; put the value in quotes"),
        ("health_check = ' '", "health_check` is empty"),
        ("health_check = []", "health_check` is empty"),
        ("health_check_every = '1m'", "needs a `health_check`"),
        ("xids = { ignore = [79], quarantine = [79] }", "has 79 in both"),
    ] {
        fleet.write("topology.toml", &format!("{TOKYO}{ONE_NODE}{settings}"));

        let printed = fleet.refused("init --topology topology.toml --out fleet");

        assert!(printed.contains(message), "{printed}");
    }
}
