//! The provider that runs each node as a process on the region's own machine.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use sunward_domain::reason::Refusal;
use sunward_domain::{ClusterName, NodeName, topology};
use sunward_scheduler::cluster::{Event, Task};

use super::error::{self, ProviderError};
use crate::driver::Mailbox;
use crate::lease_keys::LeaseLogins;
use crate::{AgentConfig, NodeFolder};

const LEASES: &str = "leases";

pub(crate) struct LocalProvider {
    /// The parent of the nodes' state folders. A node exists for as long as its folder does, so the folder is
    /// created first and deleted last.
    folder: PathBuf,
    config: AgentConfig,
    cluster: ClusterName,
    program: PathBuf,
    /// The file with the number of nodes in stock, if the topology names one.
    stock: Option<PathBuf>,
    /// The node agents that this process started, and must therefore reap.
    children: BTreeMap<NodeName, Child>,
}

/// Every leased node in a region's state folder.
pub fn leased_nodes(region_state: &Path) -> Vec<(NodeName, NodeFolder)> {
    let clusters = fs::read_dir(region_state.join(LEASES)).into_iter().flatten().flatten();
    clusters.flat_map(|cluster| nodes_in(&cluster.path())).collect()
}

fn nodes_in(folder: &Path) -> Vec<(NodeName, NodeFolder)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, NodeFolder::at(entry.path()))))
        .collect()
}

impl LocalProvider {
    pub fn new(
        config: &AgentConfig,
        cluster: &topology::Cluster,
        region_state: &Path,
        program: PathBuf,
    ) -> Self {
        let stock = match &cluster.provider {
            Some(topology::Provider::Local { stock: Some(file) }) => Some(config.folder.join(file)),
            _ => None,
        };
        Self {
            folder: region_state.join(LEASES).join(cluster.name.as_str()),
            config: config.clone(),
            cluster: cluster.name.clone(),
            program,
            stock,
            children: BTreeMap::new(),
        }
    }

    /// Returns the function that runs the cluster's tasks. One thread runs them in order, so a listing never
    /// sees a node that is half created.
    pub fn serve(mut self, cluster: Mailbox<Event>) -> impl FnMut(Task) + use<> {
        let (calls, queued) = mpsc::channel();
        std::thread::spawn(move || {
            queued.into_iter().filter_map(|task| self.call(task)).for_each(|event| cluster.tell(event))
        });
        move |task| _ = calls.send(task)
    }

    fn call(&mut self, task: Task) -> Option<Event> {
        match task {
            Task::Create(node) => {
                let result = self
                    .check_stock()
                    .and_then(|()| Ok(self.create(&node).map_err(|error| error.to_string())?));
                Some(error::event_of_create(node, result))
            }
            Task::Delete(node) => {
                let report = |error: &io::Error| {
                    ProviderError::from(error.to_string()).report(&format!("delete {node}"))
                };
                self.delete(&node).inspect_err(report).ok().map(|()| Event::Gone(node))
            }
            Task::List => Some(Event::Listed(self.list())),
        }
    }

    /// Fails unless the stock is larger than the number of nodes that exist.
    fn check_stock(&self) -> Result<(), ProviderError> {
        let Some(file) = &self.stock else { return Ok(()) };
        let text = fs::read_to_string(file).map_err(|error| format!("{}: {error}", file.display()))?;
        let stock: usize = text
            .trim()
            .parse()
            .map_err(|_| format!("{} must hold a number of nodes, such as 4", file.display()))?;
        if nodes_in(&self.folder).len() < stock {
            return Ok(());
        }
        Err(ProviderError {
            kind: Refusal::SoldOut,
            message: format!("{} allows {stock} nodes", file.display()),
        })
    }

    fn create(&mut self, node: &NodeName) -> io::Result<()> {
        let state = self.folder.join(node.as_str());
        sunward_files::make_traversable_folder(&state)?;
        let login = LeaseLogins::read(&self.config, &self.cluster).map_err(io::Error::other)?.of(node);
        let site = state.join("site");
        sunward_files::make_private_folder(&site)?;
        sunward_files::write_atomically(&site.join(AgentConfig::AGENT), login.to_json().as_bytes())?;
        let log = File::options().create(true).append(true).mode(0o600).open(state.join("agent.log"))?;
        let mut command = Command::new(&self.program);
        command.args(["node", "--emulate", "--name", node.as_str()]);
        command.arg("--site").arg(&site).arg("--dir").arg(&state).env_remove(crate::METRICS_VARIABLE);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        // The node gets its own process group, so that it outlives the region's process as a rented machine
        // would.
        let child =
            self.children.entry(node.clone()).insert_entry(command.process_group(0).spawn()?).into_mut();
        while NodeFolder::at(state.clone()).agent().is_none() {
            if let Some(status) = child.try_wait()? {
                return Err(io::Error::other(format!("its agent ended with {status}")));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    fn delete(&mut self, node: &NodeName) -> io::Result<()> {
        let state = self.folder.join(node.as_str());
        NodeFolder::at(state.clone()).power_off();
        if let Some(mut child) = self.children.remove(node) {
            child.kill().and_then(|()| child.wait())?;
        }
        NodeFolder::at(state).remove()
    }

    /// Lists the live nodes. A node whose agent has died counts as a dead machine, so it is deleted with its
    /// jobs.
    fn list(&mut self) -> Vec<NodeName> {
        let nodes = nodes_in(&self.folder).into_iter();
        nodes
            .filter(|(node, folder)| folder.agent().is_some() || self.delete(node).is_err())
            .map(|(node, _)| node)
            .collect()
    }
}
