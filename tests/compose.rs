//! Tests of the fleet that `deploy/compose.yaml` describes.

use std::collections::BTreeMap;
use std::process::{Command, Output};

use crate::fleet::*;

pub struct Compose {
    pub project: String,
    pub settings: BTreeMap<String, String>,
}

impl Compose {
    /// Builds the base images, by passing `images` to `local-base-images.sh`, and names a new
    /// Compose project.
    pub fn new(name: &str, images: &str) -> Self {
        let images = succeeded(
            Command::new(repository().join("scripts/local-base-images.sh")).arg(images).output().unwrap(),
        );
        let settings =
            images.lines().chain(["SUNWARD_IMAGE=sunward:test"]).filter_map(|line| line.split_once('='));
        let settings = settings.map(|(name, value)| (name.into(), value.into())).collect();
        Self { project: format!("sunward-{name}-{}", std::process::id()), settings }
    }

    /// Builds the fleet's image around the binary under test, which saves a release build.
    fn use_built_binary(&mut self) {
        let context = tempfile::tempdir().unwrap();
        bash(&format!(
            "cd {}; cp {}/tests/rig/Dockerfile .; strip -o sunward {SUNWARD}; docker build -q -t sunward:built --build-arg RUNTIME_IMAGE={} .",
            context.path().display(),
            repository().display(),
            self.settings["SUNWARD_RUNTIME_IMAGE"]
        ));
        self.settings.insert("SUNWARD_IMAGE".into(), "sunward:built".into());
    }

    fn await_nodes(&self) {
        eventually("every node", || {
            (self.shell("sunward fleet || true").matches("2/2").count() == 2).then_some(())
        });
    }

    pub fn up(&self, flag: &str) {
        succeeded(self.run(&["up", "--detach", flag]));
        self.await_nodes();
        eventually("the store", || {
            let doctor = self.run(&["exec", "-T", "oregon", "sunward", "doctor", "--site", "/site"]);
            (doctor.status.success() && text(&doctor.stdout).contains("s3://sunward can be written"))
                .then_some(())
        });
    }

    fn run(&self, arguments: &[&str]) -> Output {
        let has_plugin =
            Command::new("docker").args(["compose", "version"]).output().unwrap().status.success();
        let mut command = Command::new(if has_plugin { "docker" } else { "docker-compose" });
        command.args(has_plugin.then_some("compose")).args(["--project-name", &self.project]).args(arguments);
        command.envs(self.settings.clone()).current_dir(repository().join("deploy")).output().unwrap()
    }

    pub fn shell(&self, script: &str) -> String {
        succeeded(self.run(&["exec", "-T", "cli", "bash", "-c", script]))
    }
}

impl Drop for Compose {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", text(&self.run(&["logs", "--tail", "10"]).stdout));
        }
        self.run(&["--profile", "dashboard", "down", "--volumes", "--timeout", "2"]);
    }
}

#[test]
#[ignore = "SKIPPED: needs Docker, root and debootstrap; run `make test-full`"]
fn training_migrated_to_spot_nodes_with_an_s3_store_ends_with_the_same_weights() {
    let compose = Compose::new("test", "build");
    compose.up("--build");

    // The job runs slowly in Tokyo, because a new S3 server may take 15 seconds to store its first
    // chunk.
    let id = compose.shell(
        "id=$(sunward submit --resumable --workdir examples/train -- bash -c 'pause=0; [ $SUNWARD_REGION = tokyo ] && pause=0.1; echo in $SUNWARD_REGION; python3 train.py --steps 600 --pause $pause; exit')
        until sunward status $id | grep -q committed; do sleep 0.1; done
        sunward migrate $id --to oregon >&2 && timeout 120 sunward wait $id && echo -n $id"
    );

    let status = serde_json::from_str(&compose.shell(&format!("sunward status {id} --json"))).unwrap();
    assert_eq!(attempts_of(&status), "tokyo migrated, oregon succeeded");
    assert_eq!(status["attempts"][1]["cluster"], "oregon-spot");
    let logs = compose.shell(&format!("sunward logs {id}"));
    assert!(logs.contains("in tokyo\nstarting at step 0"), "{logs}");
    assert!(logs.contains("in oregon\nresuming at step"), "{logs}");
    let weights = compose.shell(&format!("sunward fetch {id} >&2 && cat {id}/workdir/weights.json"));
    let undisturbed =
        compose.shell("python3 examples/train/train.py --steps 600 --pause 0 >&2 && cat weights.json");
    assert!(weights == undisturbed);

    succeeded(compose.run(&["--profile", "dashboard", "up", "--detach", "--no-deps", "dashboard"]));
    let link = compose.shell("sunward dashboard --link http://127.0.0.1:7440");
    assert!(eventually("the dashboard", || crate::http::ask("GET", link.trim(), "")).body.contains(&id));
}

#[test]
#[ignore = "SKIPPED: needs Docker, root and debootstrap; run `make test-full`"]
fn frankfurts_standby_takes_over_and_hands_back_while_a_job_runs_on() {
    let mut compose = Compose::new("standby", "");
    compose.use_built_binary();
    let services = succeeded(compose.run(&["config", "--services"]));
    let without_oregon =
        || services.lines().filter(|name| !name.starts_with("oregon") && *name != "dashboard");
    succeeded(
        compose
            .run(&["up", "--detach", "--no-build"].into_iter().chain(without_oregon()).collect::<Vec<_>>()),
    );
    compose.await_nodes();
    let await_following = |machine: &str, times: usize| {
        eventually("a follower", || {
            (succeeded(compose.run(&["logs", machine])).matches("following the").count() == times)
                .then_some(())
        })
    };
    await_following("frankfurt-standby", 1);
    let targets =
        std::fs::read_to_string(repository().join("deploy/monitoring/compose-targets.json")).unwrap();
    for target in json(&targets).as_array().unwrap() {
        let [address, agent] =
            [&target["targets"][0], &target["labels"]["instance"]].map(|it| it.as_str().unwrap());
        assert!(services.lines().any(|service| service == agent), "{agent}");
        if agent != "oregon" {
            let script =
                format!("import urllib.request as r; print(r.urlopen('http://{address}/metrics').read())");
            let metrics = succeeded(compose.run(&["exec", "-T", agent, "python3", "-c", &script]));
            assert!(metrics.contains("sunward_build_info"), "{agent}: {metrics}");
        }
    }
    let run_there = |script: &str| {
        compose.shell(&format!(
            "id=$(sunward submit --regions frankfurt -- sh -c '{script}')
            timeout 90 sh -c \"until sunward logs $id | grep -q ready; do sleep 0.2; done\" && echo -n $id"
        ))
    };
    let running = run_there("echo ready; sleep 600");

    for (leader, times_followed) in [("frankfurt", 1), ("frankfurt-standby", 2)] {
        let nats = format!("{leader}-nats");
        succeeded(compose.run(&["stop", "--timeout", "0", leader, &nats]));
        run_there("echo ready");
        succeeded(compose.run(&["up", "--detach", "--no-build", "--no-deps", leader, &nats]));
        await_following(leader, times_followed);
    }

    assert_eq!(
        attempts_of(&json(&compose.shell(&format!("sunward status {running} --json")))),
        "frankfurt running"
    );
    assert_eq!(compose.shell(&format!("sunward logs {running}")), "ready\n");
}
