//! Tests that a job cannot reach Sunward's files or interfere with other jobs.

use crate::deployed::*;
use crate::fleet::*;

pub const SECRET: &str = "[[secret]]\nname = 'api-token'\nteams = ['research']\n";

#[test]
fn a_job_can_read_neither_the_agents_login_nor_another_jobs_files() {
    if !is_root() {
        return;
    }
    let fleet = Fleet::start();
    let neighbour =
        fleet.submit("", "echo private | tee notes /tmp/notes /dev/shm/notes; echo $$ $PPID $PWD $(id -u) > $TEST/neighbour; sleep 600");
    let facts = fleet.await_file("neighbour");
    let [pid, supervisor, folder, uid] = facts.split_whitespace().collect::<Vec<_>>()[..] else { panic!() };
    let agent = &fleet.pids()["node/tokyo-a-0"];
    let on_node =
        bash(&format!("echo {}/{neighbour}@*", fleet.path("fleet/nodes/tokyo-a-0/attempts").display()));
    let run = on_node.rsplit('/').next().unwrap();
    let seen_from = format!("/proc/{pid}/root");
    let closed = [
        "$TEST/fleet/sites/tokyo/nodes/tokyo-a-0/agent.json $TEST/fleet/client.json $TEST/fleet/logins.json".into(),
        "$TEST/fleet/state/tokyo/records/db $TEST/fleet/nodes/tokyo-a-0/settings.json".into(),
        format!("$TEST/fleet/nodes/tokyo-a-0/runs/{run}.json {on_node}/work/notes {on_node}/log {on_node}/launch.json"),
        format!("{seen_from}{folder}/notes {seen_from}/tmp/notes {seen_from}/dev/shm/notes"),
        format!("/proc/{pid}/cwd/notes /proc/{pid}/environ /proc/{supervisor}/environ /proc/{agent}/environ"),
    ]
    .join(" ");
    bash(&format!("TEST={}; cat {closed} >/dev/null", fleet.path("").display()));

    let printed = fleet.run(
        "",
        &format!(
            "id -u; for file in {closed}; do head -c 1 $file >/dev/null 2>&1 && echo read $file; done; true"
        ),
    );

    assert!(uid != "0", "{printed}");
    assert_eq!(printed, format!("{uid}\n"), "{printed}");
    let stranger = succeeded(fleet.command_as("product", "run -- id -u").output().unwrap());
    assert_ne!(stranger.trim(), uid);
}

#[test]
fn a_job_cannot_have_the_agent_read_or_write_for_it() {
    let fleet = Fleet::with_policy("jobs.checkpoint_every = '200ms'");
    fleet.write("precious", "kept");
    let script = "ln -sf $TEST/precious $SUNWARD_CHECKPOINT_WANTED; sleep 1
        ln -s $TEST/fleet/client.json $SUNWARD_OUTPUT_DIR/file; ln -s $TEST/fleet/clients $SUNWARD_OUTPUT_DIR/folder";

    fleet.run("", script);

    assert_eq!(
        (fleet.read("precious").as_str(), fleet.status("tokyo-1")["outputs"]["bytes"].as_u64()),
        ("kept", Some(0))
    );
}

#[test]
fn a_job_can_open_its_own_streams_and_leave_folders_nested_past_all_reason() {
    let fleet = Fleet::start();
    let nest = "import os\nfor _ in range(30_000): os.mkdir('d'); os.chdir('d')";

    let printed =
        fleet.run("", &format!("echo out > /dev/stdout; echo error > /dev/stderr; python3 -c \"{nest}\""));

    assert_eq!(printed, "out\nerror\n");
    eventually("the clean-up", || {
        fleet.path("fleet/nodes/tokyo-a-0/attempts").read_dir().unwrap().next().is_none().then_some(())
    });
    assert_eq!(fleet.read("up.log").matches("starting it again").count(), 0);
}

#[test]
fn a_job_runs_as_the_account_that_it_is_mapped_to_and_never_by_chance_as_root() {
    if !is_root() {
        return;
    }
    let accounts = "accounts = { research = 'nobody', '*' = '{user}' }\n";
    let policy = "[[team]]\nname = 'research'\n[[team]]\nname = 'product'\nusers = ['root']";
    let fleet = Fleet::with_files(&[
        ("topology.toml", &format!("{TOKYO}{accounts}{ONE_NODE}")),
        ("policy.toml", policy),
    ]);

    assert_eq!(fleet.run("", "touch file $SUNWARD_OUTPUT_DIR/file; echo $(id -un) $USER"), "nobody nobody\n");
    assert!(fleet.refused_to("product", "run -- true").contains("is the system's own"));
}

#[test]
fn a_plain_job_is_in_a_cgroup_that_goes_with_all_its_processes() {
    let mounts = std::fs::read_to_string("/proc/mounts").unwrap();
    let hierarchy =
        mounts.lines().find(|line| line.contains(" cgroup2 rw")).map(|line| line.split(' ').nth(1).unwrap());
    if !(is_root() && host_has("cgroup v2", hierarchy.is_some())) {
        return;
    }
    let mut fleet = Deployed::init(&format!("{TOKYO}{ONE_NODE}"), "");
    let root = format!("{}/sunward-test-{}", hierarchy.unwrap(), std::process::id());
    fleet.env.extend([("SUNWARD_CGROUP", root.clone()), ("SUNWARD_NO_CGROUP", "false".into())]);
    fleet.start_all();
    let id = fleet.submit(
        "--memory 1G",
        "[ $SUNWARD_ATTEMPT = 2 ] && exit; env -i sleep 600 & echo $PPID $! > $TEST/pids; wait",
    );
    let pids = fleet.await_file("pids");
    let (supervisor, unmarked) = pids.split_once(' ').unwrap();

    bash(&format!("kill -9 {supervisor}"));

    assert_eq!(fleet.wait(&id), 0);
    assert!(!is_alive(unmarked));
    std::fs::remove_dir(root).unwrap();
}

#[test]
fn a_secret_reaches_its_job_and_no_record_log_or_reply() {
    let mut fleet = Deployed::init(&format!("{TOPOLOGY}{SECRET}"), NO_PLANNER);
    fleet.env.insert("SUNWARD_LOG", "trace".into());
    fleet.start_all();
    fleet.write("fleet/sites/tokyo/secrets/api-token", "hunter2-tokyo\r\n");
    fleet.write("fleet/sites/oslo/secrets/api-token", "hunter2-oslo");
    let id = fleet.submit(
        "--resumable --secret api-token",
        "echo $API_TOKEN of ${#API_TOKEN}; trap 'exit 0' TERM; sleep 600 & wait",
    );
    fleet.await_log(&id, "*** of 13");

    fleet.ok(&format!("migrate {id} --to oslo"));
    fleet.await_log(&id, "*** of 12");

    let replies = ["status ID --json", "explain ID --json", "logs ID", "audit", "events", "exec ID -- env"]
        .map(|words| fleet.ok(&words.replace("ID", &id)));
    assert!(!replies.concat().contains("hunter2"));
    assert_eq!(
        bash(&format!("cd {}; grep -Rl hunter2 state fleet/logs || true", fleet.path("").display())),
        ""
    );
    let unset = fleet.submit("--regions lima --resumable --secret api-token", "true");
    assert!(fleet.wait(&unset) != 0);
    assert!(fleet.ok(&format!("status {unset}")).contains("lima has no value for the secret api-token"));
}

#[test]
fn a_job_that_fills_the_disk_fails_saying_so_and_its_neighbour_goes_on() {
    let mut fleet = Deployed::init(&format!("{TOKYO}{ONE_NODE}"), "");
    let Some(_disk) = SmallDisk::mount(fleet.path("state/tokyo-a-0")) else { return };
    fleet.start_all();
    let neighbour = fleet.submit("", "echo ready; until [ -e $TEST/go ]; do sleep 0.05; done; head -c 20M /dev/zero > $SUNWARD_OUTPUT_DIR/result");
    fleet.await_log(&neighbour, "ready");

    for greed in ["cat /dev/zero >> junk", "touch $RANDOM-{1..100}"] {
        let glutton = fleet.submit("", &format!("while :; do {greed} 2>/dev/null; sleep 0.01; done"));

        assert_ne!(fleet.wait(&glutton), 0);
        assert!(fleet.ok(&format!("status {glutton}")).contains("was nearly full"));
    }
    fleet.write("go", "");
    assert_eq!((fleet.wait(&neighbour), fleet.attempts(&neighbour).as_str()), (0, "tokyo succeeded"));
}
