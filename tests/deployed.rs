//! A test harness for a fleet that `sunward init` generated, with TLS. A test starts and stops its
//! processes individually.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::Deref;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use sunward_runtime::{AgentFile, NodeFolder, leased_nodes};

use crate::fleet::*;

pub const NO_PLANNER: &str = "planner.enabled = false\n";
/// The topology of the region Tokyo, without clusters. With `ONE_NODE` appended, its node is
/// `tokyo-a-0`.
pub const TOKYO: &str = "[[region]]\nname = 'tokyo'\ntimezone = 'Asia/Tokyo'\n";
pub const ONE_NODE: &str = "[[region.cluster]]\nname = 'tokyo-a'\npurchase = 'owned'\ngpu_model = 'H100'\ngpus_per_node = 4\nnodes = 1\n";
pub const SPOT: &str = "[[region.cluster]]\nname = 'spot'\npurchase = 'spot'\ngpu_model = 'H100'\ngpus_per_node = 2\nnodes = 2\nusd_per_gpu_hour = 1\n";

pub struct Deployed {
    fleet: Fleet,
    children: BTreeMap<String, Child>,
    /// Environment variables for the processes that are started after they are set.
    pub env: BTreeMap<&'static str, String>,
}

impl Deref for Deployed {
    type Target = Fleet;

    fn deref(&self) -> &Fleet {
        &self.fleet
    }
}

impl Deployed {
    /// Runs `sunward init`, without starting any process.
    pub fn init(topology: &str, policy: &str) -> Self {
        let mut fleet = Fleet::unstarted(&[
            ("topology.toml", topology),
            ("policy.toml", policy),
            ("fleet/logs/.keep", ""),
        ]);
        fleet.client = Some(fleet.path("fleet/client.json"));
        let env = [("SUNWARD_EMULATE", "true".into()), ("SUNWARD_NO_CGROUP", "true".into())].into();
        let deployed = Self { fleet, children: BTreeMap::new(), env };
        deployed.init_again("");
        deployed
    }

    pub fn started(topology: &str, policy: &str) -> Self {
        let mut deployed = Self::init(topology, policy);
        deployed.start_all();
        deployed
    }

    /// Runs `sunward init` again, and returns the folders that it reports as changed.
    #[track_caller]
    pub fn init_again(&self, flags: &str) -> Vec<String> {
        let printed = self.ok(&format!(
            "init --topology topology.toml --policy policy.toml --out fleet --port {} {flags}",
            self.port
        ));
        printed
            .lines()
            .skip(1)
            .map(|line| line.split(' ').next().unwrap().replace("fleet/sites/", ""))
            .collect()
    }

    fn folders_in(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.map(|entry| entry.file_name().into_string().unwrap()).collect();
        names.sort_by_key(|name| !name.starts_with("hub"));
        names
    }

    pub fn start_missing(&mut self) {
        for site in self.folders_in("fleet/sites") {
            let folder = format!("fleet/sites/{site}");
            if self.path(&folder).join("nats.conf").exists() {
                let mut nats = Command::new(sunward_executor::find_program("nats-server").unwrap());
                self.spawn(
                    &format!("nats-{site}"),
                    nats.args(["-c", "nats.conf"]).current_dir(self.path(&folder)),
                );
            }
            match site.as_str() {
                "hub" | "hub-2" | "hub-3" => {}
                "global" => self.spawn("global", &mut self.command(&format!("global --site {folder}"))),
                _ => self
                    .spawn(&site, &mut self.command(&format!("region --site {folder} --dir state/{site}"))),
            }
            for node in self.folders_in(&format!("{folder}/nodes")) {
                if self.path(&format!("{folder}/nodes/{node}/install.sh")).exists() {
                    self.spawn(
                        &node,
                        &mut self.command(&format!("node --site {folder}/nodes/{node} --dir state/{node}")),
                    );
                }
            }
        }
    }

    /// Starts every process that is not running, and waits until the whole fleet is ready.
    pub fn start_all(&mut self) {
        self.start_missing();
        eventually("the whole fleet", || {
            let fleet: serde_json::Value =
                serde_json::from_slice(&self.command("fleet --json").output().unwrap().stdout).ok()?;
            let mut clusters =
                fleet["regions"].as_array()?.iter().flat_map(|region| region["clusters"].as_array().unwrap());
            let is_up = |cluster: &serde_json::Value| {
                cluster["purchase"] != "owned" || cluster["nodes_ready"] == cluster["nodes_max"]
            };
            (fleet["unreachable"].as_array()?.is_empty() && clusters.all(is_up)).then_some(())
        });
    }

    /// Starts an extra process, which is stopped with the fleet. [`Self::log`] returns its output.
    pub fn spawn(&mut self, name: &str, command: &mut Command) {
        if !self.children.contains_key(name) {
            let log = File::options()
                .create(true)
                .append(true)
                .open(self.path(&format!("fleet/logs/{name}.log")))
                .unwrap();
            command.envs(&self.env).stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
            self.children.insert(name.into(), command.spawn().unwrap());
        }
    }

    pub fn log(&self, name: &str) -> String {
        self.read(&format!("fleet/logs/{name}.log"))
    }

    pub fn pid(&self, name: &str) -> Pid {
        Pid::from_raw(self.children[name].id() as i32)
    }

    pub fn kill(&mut self, name: &str) {
        let mut child = self.children.remove(name).unwrap();
        child.kill().and_then(|()| child.wait()).unwrap();
    }

    /// Waits for a process to exit by itself, and returns whether it succeeded.
    pub fn await_exit(&mut self, name: &str) -> bool {
        let child = self.children.get_mut(name).unwrap();
        eventually(&format!("{name} to exit"), || child.try_wait().unwrap()).success()
    }

    pub fn reload(&self, name: &str) {
        let reloads = || self.log(name).matches("Reloaded server configuration").count();
        let before = reloads();
        kill(self.pid(name), Signal::SIGHUP).unwrap();
        eventually("the reload", || (reloads() > before).then_some(()));
    }

    pub fn agent(&self, folder: &str) -> AgentFile {
        AgentFile::read(&self.path(&format!("fleet/sites/{folder}"))).unwrap()
    }
}

impl Drop for Deployed {
    fn drop(&mut self) {
        self.children.keys().cloned().collect::<Vec<_>>().iter().for_each(|name| self.kill(name));
        for state in self.folders_in("state").iter().map(|name| self.path("state").join(name)) {
            leased_nodes(&state).into_iter().for_each(|(_, node)| node.power_off());
            NodeFolder::at(state).power_off();
        }
    }
}

pub struct SmallDisk(pub PathBuf);

impl SmallDisk {
    /// Mounts a small tmpfs on `folder`. If mounting is not allowed, this reports a skipped test
    /// and returns `None`.
    pub fn mount(folder: PathBuf) -> Option<Self> {
        fs::create_dir_all(&folder).unwrap();
        let mounted = Command::new("mount")
            .args(["-t", "tmpfs", "-o", "size=64m,nr_inodes=2000", "tmpfs"])
            .arg(&folder)
            .output();
        host_has("the right to mount", mounted.is_ok_and(|output| output.status.success()))
            .then(|| Self(folder))
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}
