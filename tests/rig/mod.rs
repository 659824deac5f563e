//! A test rig: the Compose fleet with the binary under test, a folder that it shares with the test,
//! and ways to disrupt each container's network.

mod chaos;
mod slow_link;

use std::fs;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde_json::Value;
use tempfile::TempDir;

use crate::compose::Compose;
use crate::fleet::*;

/// A lock that runs these tests one at a time, because each needs the whole machine.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

struct Rig {
    compose: Compose,
    witness: TempDir,
    _turn: MutexGuard<'static, ()>,
}

/// Reads a number from the environment. Full-size runs use this to override the defaults.
fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

impl Rig {
    fn up(name: &str, policy: &str) -> Self {
        let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        let witness = TempDir::new().unwrap();
        let own = repository().join("tests/rig");
        let folder = witness.path().display().to_string();
        fs::write(witness.path().join("policy.toml"), policy).unwrap();
        bash(&format!("cd {folder}; cp {}/*.sh .; touch jobs told; chmod -R a+rwX .", own.display()));
        let mut compose = Compose::new(name, "s3");
        let binary = std::env::var("SUNWARD_BINARY").unwrap_or(SUNWARD.into());
        let context = TempDir::new().unwrap();
        bash(&format!(
            "cd {}; cp {}/Dockerfile .; strip -o sunward {binary}; docker build -q -t sunward:rig --build-arg RUNTIME_IMAGE={} .",
            context.path().display(),
            own.display(),
            compose.settings["SUNWARD_RUNTIME_IMAGE"]
        ));
        let files = format!("compose.yaml:{}/compose.yaml", own.display());
        let settings =
            [("SUNWARD_IMAGE", "sunward:rig".into()), ("SUNWARD_WITNESS", folder), ("COMPOSE_FILE", files)];
        compose.settings.extend(settings.map(|(name, value)| (name.into(), value)));
        compose.up("--no-build");
        Self { compose, witness, _turn }
    }

    fn container(&self, service: &str) -> String {
        let labels = format!(
            "--filter label=com.docker.compose.project={} --filter label=com.docker.compose.service={service}",
            self.compose.project
        );
        bash(&format!("docker ps --all --quiet {labels}"))
    }

    /// Runs a script with this machine's tools, inside the network namespace of a service's
    /// container.
    fn in_network(&self, service: &str, script: &str) -> String {
        let pid = bash(&format!("docker inspect --format '{{{{.State.Pid}}}}' {}", self.container(service)));
        assert_ne!(pid, "0", "{service} is not running");
        succeeded(
            Command::new("nsenter")
                .args(["--target", &pid, "--net", "bash", "-euc", script])
                .output()
                .unwrap(),
        )
    }

    /// Turns on or off the silent dropping of all packets to and from a service.
    fn set_black_hole(&self, service: &str, is_on: bool) {
        let action = if is_on { "-I" } else { "-D" };
        self.in_network(
            service,
            &format!("iptables {action} INPUT ! -i lo -j DROP; iptables {action} OUTPUT ! -o lo -j DROP"),
        );
    }

    fn ask(&self, words: &str) -> Value {
        json(&self.compose.shell(&format!("sunward {words} --json")))
    }

    fn witnessed(&self, file: &str) -> String {
        fs::read_to_string(self.witness.path().join(file)).unwrap()
    }
}
