//! Tests of a leased node's start-up script, its shutdown and its login. The provider only writes each node's script
//! to a file, which the test runs.

use std::process::Command;

use futures::StreamExt;
use nix::sys::signal::{Signal, kill};
use sunward_runtime::AgentFile;

use crate::clouds::reachable_region;
use crate::containers::{Container, base_image};
use crate::deployed::*;
use crate::fleet::*;

const POLICY: &str = "planner.enabled = false\nrenting.idle_release = '200ms'\ntiming.heartbeat = '200ms'";
const PROVIDER: &str = r#"[region.cluster.provider]
kind = "command"
create = "cd ../../..; cat > script; mv script cloud/$SUNWARD_NODE"
delete = "rm -f ../../../cloud/$SUNWARD_NODE"
list = "ls ../../../cloud"
"#;
/// A job that takes a second to save when it is signalled, and prints its save when it resumes.
pub const SAVES_SLOWLY: &str = "cd $SUNWARD_CHECKPOINT_DIR; [ -e state ] && exec cat state
    trap 'sleep 1; echo saved > state; exit 0' TERM; echo ready; sleep 600 & wait";

fn fleet(region: &str) -> Deployed {
    let mut fleet = Deployed::init(&format!("{region}{SPOT}{PROVIDER}"), POLICY);
    fleet.write("cloud/.keep", "");
    fleet.env.extend([
        ("SUNWARD_PROGRAM", SUNWARD.into()),
        ("SUNWARD_SCRATCH", fleet.path("").display().to_string()),
    ]);
    fleet.start_all();
    fleet
}

/// Runs a node's start-up script under low limits, as a cloud would, and returns the login in it.
fn boot(fleet: &mut Deployed, node: &str) -> AgentFile {
    let script = fleet.await_file(&format!("cloud/{node}"));
    fleet.spawn(node, Command::new("sh").args(["-c", &format!("ulimit -Sl 64; ulimit -Sn 1024\n{script}")]));
    serde_json::from_str(script.lines().find(|line| line.starts_with('{')).unwrap()).unwrap()
}

fn shut_down(fleet: &mut Deployed, node: &str) {
    kill(fleet.pid(node), Signal::SIGTERM).unwrap();
    assert!(fleet.await_exit(node), "{}", fleet.log(node));
}

/// Sends SIGTERM to every descendant of a process and to the process itself, the deepest first.
fn terminate_tree(pid: impl std::fmt::Display) {
    bash(&format!(
        "tree() {{ for child in $(cat /proc/$1/task/*/children 2>/dev/null); do tree $child; done; echo $1; }}
        kill $(tree {pid}) 2>/dev/null || true"
    ));
}

#[test]
fn a_leased_agent_that_is_signalled_exits_when_its_jobs_save_is_in_the_store() {
    for signals_everything in [false, true] {
        let mut fleet = fleet(TOKYO);
        let id = fleet.submit("--resumable", SAVES_SLOWLY);
        boot(&mut fleet, "spot-1");
        fleet.await_log(&id, "ready");

        if signals_everything {
            terminate_tree(fleet.pid("spot-1"));
            assert!(fleet.await_exit("spot-1"));
        } else {
            shut_down(&mut fleet, "spot-1");
        }

        assert!(fleet.status(&id)["checkpoint"].is_object(), "{}", fleet.ok(&format!("status {id}")));
        boot(&mut fleet, "spot-2");
        assert_eq!((fleet.wait(&id), fleet.attempts(&id).as_str()), (0, "tokyo reclaimed, tokyo succeeded"));
        assert!(fleet.logs(&id).ends_with("\nsaved\n"), "{}", fleet.logs(&id));
        shut_down(&mut fleet, "spot-2");
    }
}

#[test]
fn a_leased_node_raises_its_jobs_limits_as_far_as_it_may() {
    let mut fleet = fleet(TOKYO);
    let id = fleet.submit(
        "--resumable",
        "[ $(ulimit -Sl) = $(ulimit -Hl) ] && [ $(ulimit -Sn) = 65536 -o $(ulimit -Sn) = $(ulimit -Hn) ]",
    );

    boot(&mut fleet, "spot-1");

    assert_eq!(fleet.wait(&id), 0);
    shut_down(&mut fleet, "spot-1");
}

#[tokio::test]
async fn the_login_of_an_ended_lease_gets_nothing_from_the_region_or_of_the_next_lease() {
    let mut fleet = fleet(TOKYO);
    let first = fleet.submit("--resumable", "true");
    let mut old = boot(&mut fleet, "spot-1");
    assert_eq!(fleet.wait(&first), 0);
    eventually("the lease to end", || (fleet.cluster(0)["leases"] == json("[]")).then_some(()));
    shut_down(&mut fleet, "spot-1");
    let nats = sunward_connection::connect_options(&old.nats).unwrap().connect(&old.nats.urls).await.unwrap();
    let overheard = nats.subscribe("sunward.agents.v1.tokyo.node-spot.*.>").await.unwrap();
    nats.flush().await.unwrap();

    let second = fleet.submit("--resumable --env TOKEN=hunter2", "echo ready; sleep 600");
    boot(&mut fleet, "spot-2");
    fleet.await_log(&second, "ready");

    let payloads: Vec<_> = overheard.take(20).map(|message| text(&message.payload)).collect().await;
    assert!(!payloads.concat().contains("hunter2"));
    for (name, refusal) in [("spot-1", "has no lease on spot-1"), ("spot-2", "has another key")] {
        old.role = serde_json::from_value(
            serde_json::json!({"kind": "node", "region": "tokyo", "cluster": "spot", "name": name}),
        )
        .unwrap();
        fleet.write("stolen/agent.json", &serde_json::to_string(&old).unwrap());
        let printed = text(&fleet.command("doctor --site stolen").output().unwrap().stdout);
        assert!(printed.contains(refusal), "{printed}");
    }
    shut_down(&mut fleet, "spot-2");
}

#[test]
#[ignore = "SKIPPED: needs Docker, root and debootstrap; run `make test-full`"]
fn a_machine_that_shuts_down_keeps_its_network_until_the_save_is_in_the_store() {
    let mut fleet = fleet(&reachable_region());
    let id = fleet.submit("--resumable", SAVES_SLOWLY);
    fleet.await_file("cloud/spot-1");
    let machine = Container::start(&format!(
        "--cap-add SYS_ADMIN --cap-add NET_ADMIN --cgroupns private --security-opt apparmor=unconfined --tmpfs /run \
         --env container=docker --volume {}:/cloud:ro {} sh -c 'umount -R /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup
         systemctl mask -q systemd-sysctl systemd-binfmt systemd-modules-load getty.target; exec /lib/systemd/systemd'",
        fleet.path("cloud").display(),
        base_image()
    ));
    let run = |command: &str| {
        Command::new("docker").args(["exec", &machine.0, "sh", "-c", command]).output().unwrap()
    };
    let network = "systemd-run -r -p Before=network-online.target -p Wants=network-online.target -p 'ExecStop=ip link set eth0 down' true";
    eventually("systemd", || run(network).status.success().then_some(()));
    // As under cloud-init, the script's own unit does not signal it.
    succeeded(run(
        "systemd-run -p KillMode=none -E SUNWARD_EMULATE=true -E SUNWARD_NO_CGROUP=true sh /cloud/spot-1",
    ));
    fleet.await_log(&id, "ready");

    run("systemctl poweroff");

    boot(&mut fleet, "spot-2");
    assert_eq!((fleet.wait(&id), fleet.logs(&id).as_str()), (0, "ready\nsaved\n"));
    shut_down(&mut fleet, "spot-2");
}
