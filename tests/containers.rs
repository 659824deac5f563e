//! Tests of jobs that run in containers.

use std::process::Command;

use crate::deployed::*;
use crate::exec::at_a_shell;
use crate::fleet::*;
use crate::isolation::SECRET;

/// Builds a Debian base image, and returns its name.
pub fn base_image() -> String {
    bash(&repository().join("scripts/local-base-images.sh").display().to_string())
        .replace("SUNWARD_RUNTIME_IMAGE=", "")
}

/// A Docker container with the binary under test mounted in it. Dropping this removes the
/// container.
pub struct Container(pub String);

impl Container {
    pub fn start(arguments: &str) -> Self {
        Self(bash(&format!("docker run --detach --volume {SUNWARD}:/usr/local/bin/sunward:ro {arguments}")))
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        if std::thread::panicking() {
            _ = Command::new("docker").args(["logs", "--tail", "20", &self.0]).status();
        }
        _ = Command::new("docker").args(["rm", "--force", "--volumes", &self.0]).output();
    }
}

/// A minimal container image, built from a few of this machine's programs.
struct SmallImage {
    engine: &'static str,
    name: String,
}

impl SmallImage {
    fn new(engine: &'static str) -> Option<Self> {
        let works = Command::new(engine).arg("info").output().is_ok_and(|output| output.status.success());
        host_has(engine, works).then_some(())?;
        let name = format!("localhost/sunward-test:{}", uuid::Uuid::new_v4());
        bash(&format!(
            "programs=$(for name in bash cat df id ls sh sleep stty touch; do type -P $name; done)
            tar -ch $programs $(ldd $programs | grep -o '/[^ ]*.so[^ ]*' | sort -u) 2>/dev/null | {engine} import --change 'ENV FROM_IMAGE=yes' - {name}"
        ));
        Some(Self { engine, name })
    }

    fn containers(&self, format: &str) -> String {
        bash(&format!(
            "{} ps --all --format '{{{{.Image}}}} {format}' | sed -n 's|^{} ||p'",
            self.engine, self.name
        ))
    }
}

impl Drop for SmallImage {
    fn drop(&mut self) {
        _ = Command::new(self.engine).args(["rmi", "--force", &self.name]).output();
    }
}

fn fleet_for(engine: &str) -> Deployed {
    let mut fleet = Deployed::init(TOKYO, NO_PLANNER);
    let [data, scratch] = ["data", "scratch"].map(|name| fleet.path(name).display().to_string());
    let mounts = format!(
        "containers = '{engine}'\nmounts.data.path = '{data}'\nmounts.scratch = {{ path = '{scratch}', writable = true }}\n"
    );
    fleet.write(
        "topology.toml",
        &format!("{TOKYO}{}{mounts}{SECRET}", ONE_NODE.replace("nodes = 1", "nodes = 2")),
    );
    fleet.write("fleet/sites/tokyo/secrets/api-token", "hunter2");
    bash(&format!("mkdir -m 777 {data} {scratch}; echo input > {data}/file"));
    // By default Podman raises these limits, which root is not allowed to do in a confined
    // environment.
    fleet.write("containers.conf", "[containers]\ndefault_ulimits = ['nofile=1024:1024', 'nproc=1024:1024']");
    fleet.env.insert("CONTAINERS_CONF", fleet.path("containers.conf").display().to_string());
    fleet.init_again("");
    fleet.start_all();
    fleet
}

fn saves_resumes_and_has_only_what_it_was_given(engine: &'static str) {
    let Some(image) = SmallImage::new(engine) else { return };
    let mut fleet = fleet_for(engine);
    fleet.write("project/save.sh", "trap 'sleep 1; echo saved > $SUNWARD_CHECKPOINT_DIR/state; exit 0' TERM; echo ready; sleep 600 & wait");
    let script = "[ $SUNWARD_ATTEMPT = 1 ] || exec cat $SUNWARD_CHECKPOINT_DIR/state
        echo $FROM_IMAGE $API_TOKEN $(cat /in/file) $(df -B1M --output=size /dev/shm); [ $(id -u) = 0 ] && echo root
        id -un >/dev/null && [ $PWD = /sunward/$SUNWARD_JOB_ID/work ] || echo $PWD $(id)
        touch /mnt/scratch/made; touch /in/made 2>/dev/null && echo wrote; ls $TEST/fleet 2>/dev/null; bash save.sh; exit 9";
    let flags = format!(
        "--image {} --resumable --workdir project --secret api-token --mount data:/in --mount scratch --shared-memory 100M",
        image.name
    );
    let id = fleet.submit(&flags, script);
    fleet.await_log(&id, "ready");

    assert!(!bash(&format!("{engine} inspect {}", image.containers("{{.ID}}"))).contains("hunter2"));
    fleet.kill("tokyo-a-0");
    fleet.start_all();
    assert!(fleet.ok(&format!("exec {id} -- ls")).contains("save.sh"));
    assert!(at_a_shell(&fleet, &id, &[("$ ", "stty size\r"), ("30 100", "exit 5\r")]).1 == Some(5));
    fleet.operate("drain tokyo-a-0");

    assert_eq!(
        (fleet.wait(&id), fleet.logs(&id).as_str()),
        (0, "yes *** input 1M-blocks 100\nready\nsaved\n")
    );
    assert!(fleet.path("scratch/made").exists());
    assert_eq!(image.containers("{{.ID}}"), "");
}

#[test]
fn under_docker_a_job_saves_resumes_and_has_only_what_it_was_given() {
    saves_resumes_and_has_only_what_it_was_given("docker");
}

#[test]
#[ignore = "SKIPPED: needs Podman; run `make test-full`"]
fn under_podman_a_job_saves_resumes_and_has_only_what_it_was_given() {
    saves_resumes_and_has_only_what_it_was_given("podman");
}

#[test]
fn a_container_ends_with_its_grace_its_supervisor_or_its_program() {
    let Some(image) = SmallImage::new("docker") else { return };
    let fleet = fleet_for("docker");
    let flags = format!("--image {} --grace 1s", image.name);
    let stubborn = fleet.submit(&format!("{flags} --nodes 2"), "trap '' TERM; echo ready; sleep 600");
    eventually("a place", || (fleet.attempts(&stubborn) == "tokyo running").then_some(()));
    assert_eq!(fleet.ok(&format!("exec {stubborn} -- bash -c echo")), "\n");
    ["[0] ready", "[1] ready"].iter().for_each(|line| fleet.await_log(&stubborn, line));
    assert_eq!(image.containers("{{.Networks}}"), "host\nhost");
    fleet.ok(&format!("cancel {stubborn}"));
    let orphan = fleet.submit(&flags, "[ $SUNWARD_ATTEMPT = 2 ] && exit 7; echo ready; sleep 600");
    fleet.await_log(&orphan, "ready");

    bash(&format!(
        "kill -9 $(cat {}/*/attempts/{orphan}@1-*/supervisor.lock)",
        fleet.path("state").display()
    ));

    let missing = fleet.ok(&format!("submit {flags} -- no-such-program"));
    assert_eq!([&stubborn, &orphan, &missing].map(|id| fleet.wait(id)), [137, 7, 127]);
    assert_eq!(image.containers("{{.ID}}"), "");
}

#[test]
fn a_container_finds_itself_on_loopback_numbers_its_gpus_from_0_and_is_told_when_it_runs_out_of_memory() {
    let Some(image) = SmallImage::new("docker") else { return };
    let mut fleet =
        Deployed::init(&format!("{TOKYO}{ONE_NODE}memory_per_node = '400M'\nenv.SITE = 'tokyo'"), NO_PLANNER);
    fleet.env.insert("SUNWARD_ADDRESS", "192.0.2.7".into());
    fleet.start_all();
    fleet.submit("", "sleep 600");

    let id = fleet.submit(
        &format!("--image {}", image.name),
        "echo $MASTER_ADDR $CUDA_VISIBLE_DEVICES $SITE; x=x; for _ in {1..28}; do x=$x$x; done",
    );

    assert_eq!(fleet.wait(&id), 137);
    assert!(fleet.logs(&id).starts_with("127.0.0.1 0 tokyo\n"), "{}", fleet.logs(&id));
    assert!(fleet.ok(&format!("status {id}")).contains("ran out of memory"));
}

#[test]
fn what_could_be_taken_for_an_engines_option_is_refused() {
    let fleet = Fleet::unstarted(&[]);
    for (flags, error_text) in [
        ("--image=--privileged", "`image` must be the name of a container image"),
        ("--image docker-archive:/root/x.tar", "`image` must be the name of a container image"),
        ("--image x --mount /etc:/etc", "not a path of the node"),
        ("--image x --mount data:/in:rw", "`mounts.data` must be an absolute path"),
        ("--image x --env NVIDIA_VISIBLE_DEVICES=all", "is set by Sunward"),
    ] {
        assert!(fleet.refused(&format!("submit {flags} -- true")).contains(error_text), "{flags}");
    }
}
