//! Supervises a local fleet: starts its processes, restarts them, reloads the policy and stops
//! them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use sunward_domain::{NodeName, Policy, RegionName};
use sunward_executor::{PidLock, find_program};
use sunward_files::make_traversable_folder;
use sunward_runtime::{AgentConfig, NEW_REGION, NodeFolder, PolicyFile, leased_nodes};

use super::children::Children;
use super::targets::Targets;
use super::{LOCK, POLL_INTERVAL};
use crate::init::{self, DEFAULT_CLIENT, FleetSpec, NATS_CONFIG, Source};

const PIDS: &str = "pids.json";
/// The most nodes in a local fleet, where each node is a process.
const MAX_NODES: u32 = 512;

/// A running local fleet. Dropping it stops all of its processes and jobs.
pub(super) struct LocalFleet<'a> {
    spec: &'a FleetSpec,
    children: Children,
    _lock: PidLock,
}

impl<'a> LocalFleet<'a> {
    pub(super) fn claim(spec: &'a FleetSpec) -> anyhow::Result<Self> {
        init::check_folder(spec)?;
        let mut names = std::collections::BTreeSet::new();
        for node in
            spec.topology.value.clusters().flat_map(|(_, cluster)| cluster.node_names.iter().flatten())
        {
            ensure!(
                names.insert(node),
                "two regions have a node named {node}, and `up` needs unique names; rename one"
            );
        }
        let nodes: u32 = spec
            .topology
            .value
            .clusters()
            .filter(|(_, cluster)| !cluster.purchase.is_rented())
            .map(|(_, cluster)| cluster.nodes)
            .sum();
        ensure!(
            nodes <= MAX_NODES,
            "the topology has {nodes} nodes, and `up` runs at most {MAX_NODES}; `sunward simulate` takes any size"
        );
        make_traversable_folder(&spec.folder)
            .with_context(|| format!("cannot make {}", spec.folder.display()))?;
        init::make_private_folder(&spec.folder.join("logs"))?;
        let Some(lock) = PidLock::acquire(&spec.folder.join(LOCK))? else {
            bail!(
                "a fleet is already running in {}; stop it, or choose another --dir and --port",
                spec.folder.display()
            );
        };
        _ = std::fs::remove_file(spec.folder.join(DEFAULT_CLIENT));
        super::children::kill_orphans(&spec.folder.join(PIDS), &spec.folder.join("sites"));
        Ok(Self { spec, children: Children::new(spec.folder.join("logs")), _lock: lock })
    }

    fn region_state(&self, region: &RegionName) -> PathBuf {
        self.spec.folder.join("state").join(region.as_str())
    }

    fn node_state(&self, node: &NodeName) -> PathBuf {
        self.spec.folder.join("nodes").join(node.as_str())
    }

    pub(super) fn start(
        &mut self,
        history: Option<&Path>,
        hub_port: u16,
        targets: &mut Targets,
    ) -> anyhow::Result<()> {
        let spec = self.spec;
        let nats_server = find_nats_server()?;
        let sunward = std::env::current_exe()?;
        for site in ["hub"].into_iter().chain(spec.regions().map(RegionName::as_str)) {
            self.children.add(
                format!("nats/{site}"),
                &nats_server,
                vec!["-c".into(), spec.site(site).join(NATS_CONFIG).into()],
            )?;
            // Wait for the hub, because a leaf that cannot connect waits a second or two before it
            // retries.
            if site == "hub" {
                wait_until(|| std::net::TcpStream::connect(("127.0.0.1", hub_port)).is_ok());
            }
        }
        let mut agent = |kind: &str, site: PathBuf| -> Vec<OsString> {
            let metrics = targets.add(&site);
            [vec![kind.into(), "--site".into(), site.into()], metrics].concat()
        };
        self.children.add("global".into(), &sunward, agent("global", spec.site("global")))?;
        // Nothing outside this folder can know of an earlier fleet.
        let is_new = !spec.folder.join("state").exists();
        for region in &spec.topology.value.regions {
            if is_new {
                make_traversable_folder(&self.region_state(&region.name))?;
                std::fs::write(self.region_state(&region.name).join(NEW_REGION), "")?;
            }
            let mut arguments = [
                agent("region", spec.site(region.name.as_str())),
                vec!["--emulate".into(), "--dir".into(), self.region_state(&region.name).into()],
            ]
            .concat();
            arguments.extend(history.into_iter().flat_map(|file| ["--history".into(), file.into()]));
            self.children.add(format!("region/{}", region.name), &sunward, arguments)?;
            for cluster in &region.clusters {
                for (node, index) in cluster.fixed_nodes().into_iter().zip(0..) {
                    let mut arguments = agent("node", spec.node_site(&region.name, &node));
                    arguments.extend(["--emulate".into(), "--dir".into(), self.node_state(&node).into()]);
                    arguments.extend(
                        cluster.rack_of(index).into_iter().flat_map(|rack| ["--rack".into(), rack.into()]),
                    );
                    self.children.add(format!("node/{node}"), &sunward, arguments)?;
                }
            }
        }
        Ok(())
    }

    fn leased(&self) -> impl Iterator<Item = (NodeName, NodeFolder)> {
        self.spec.regions().flat_map(|region| leased_nodes(&self.region_state(region)))
    }

    pub(super) async fn supervise(&mut self) -> anyhow::Result<std::convert::Infallible> {
        let mut written = BTreeMap::new();
        let spec = self.spec;
        let path = spec.policy.path.clone().unwrap_or_else(|| spec.site("global").join(AgentConfig::POLICY));
        let mut policy_file = PolicyFile::new(path, &spec.policy.text);
        loop {
            tokio::select! {
                edit = policy_file.next_edit(&spec.topology.value) => match edit.map_err(Into::into).and_then(|edit| self.reload(edit)) {
                    Ok(()) => note!("The policy is reloaded."),
                    Err(error) => note!("The policy was not reloaded: {}", crate::terminal::plain_lines(&format!("{error:#}"))),
                },
                failure = self.keep_alive(&mut written) => return failure,
            }
        }
    }

    /// Rewrites each agent's copy of the policy, which the agent watches, and signals the NATS
    /// servers to load any new logins.
    fn reload(&self, (value, text): (Policy, String)) -> anyhow::Result<()> {
        let mut spec = self.spec.clone();
        spec.policy = Source { value, text, path: None };
        spec.is_topology_new = false;
        let client = init::write_fleet(&spec)?.default_client;
        spec.regions().for_each(|region| self.children.hang_up(&format!("nats/{region}")));
        init::write_json(&spec.folder.join(DEFAULT_CLIENT), &client)
    }

    /// Restarts processes that die, and keeps `pids.json` up to date.
    async fn keep_alive(
        &mut self,
        written: &mut BTreeMap<String, i32>,
    ) -> anyhow::Result<std::convert::Infallible> {
        loop {
            self.children.restart_dead(self.spec.folder.join(DEFAULT_CLIENT).exists())?;
            let leased =
                self.leased().filter_map(|(node, folder)| Some((format!("node/{node}"), folder.agent()?)));
            let pids: BTreeMap<_, _> = self.children.pids().chain(leased).collect();
            if pids != *written && init::write_json(&self.spec.folder.join(PIDS), &pids).is_ok() {
                *written = pids;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

impl Drop for LocalFleet<'_> {
    /// Kills the agents before the jobs, so that no agent records a job as failed. The next `up`
    /// then runs the jobs again.
    fn drop(&mut self) {
        self.children.kill_all();
        let own = std::fs::read_dir(self.spec.folder.join("nodes")).into_iter().flatten().flatten();
        own.map(|entry| NodeFolder::at(entry.path()))
            .chain(self.leased().map(|(_, folder)| folder))
            .for_each(|node| node.power_off());
        _ = std::fs::remove_file(self.spec.folder.join(PIDS));
        _ = std::fs::remove_file(self.spec.folder.join(super::targets::FILE));
        _ = std::fs::remove_file(self.spec.folder.join(DEFAULT_CLIENT));
    }
}

/// Polls `holds` for up to two seconds, and returns whether it became true.
fn wait_until(holds: impl Fn() -> bool) -> bool {
    let began = Instant::now();
    while !holds() {
        if began.elapsed() > Duration::from_secs(2) {
            return false;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    true
}

fn find_nats_server() -> anyhow::Result<PathBuf> {
    find_program("nats-server").context(
        "nats-server is not installed; run `sudo apt-get install nats-server`, or put a release from \
         https://github.com/nats-io/nats-server/releases on your PATH",
    )
}

pub(super) fn wait_for_ports(ports: &[u16]) -> anyhow::Result<()> {
    for &port in ports {
        ensure!(
            wait_until(|| std::net::TcpListener::bind(("127.0.0.1", port)).is_ok()),
            "port {port} is in use; choose another range with --port"
        );
    }
    Ok(())
}
