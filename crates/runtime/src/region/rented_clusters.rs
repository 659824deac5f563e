//! The region's memory of how to reach the providers of its rented clusters.
//!
//! A cluster that is removed from the topology may still have nodes, which cost money until its provider deletes
//! them. The region therefore keeps such a cluster, with a limit of no nodes, and releases them as it would any
//! others.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use sunward_domain::{ClusterName, Topology, topology};
use sunward_files::{make_private_folder, write_atomically};
use sunward_formats::document;
use sunward_scheduler::region::Stored;

use crate::AgentConfig;

/// The subfolder of the state folder. For each cluster it has a folder with the nodes' login, and the last topology
/// that listed the cluster.
const FOLDER: &str = "rented";

pub(super) struct RentedClusters {
    folder: PathBuf,
}

impl RentedClusters {
    /// Saves the rented clusters of this topology. A failure is only logged, since a region must start on a full
    /// disk.
    pub fn remember(site: &AgentConfig, state: &Path) -> Self {
        let memory = Self { folder: state.join(FOLDER) };
        let clusters = site.region().into_iter().flat_map(|region| &region.clusters);
        for cluster in clusters.filter(|cluster| cluster.purchase.is_rented()) {
            if let Err(error) = memory.save(site, &cluster.name) {
                tracing::warn!("cannot save {} in {}: {error}", cluster.name, memory.folder.display());
            }
        }
        memory
    }

    fn save(&self, site: &AgentConfig, cluster: &ClusterName) -> io::Result<()> {
        let login = fs::read(site.leased_node_config(cluster).join(AgentConfig::AGENT))?;
        let folder = self.folder.join(cluster.as_str());
        make_private_folder(&self.folder)?;
        make_private_folder(&folder)?;
        let files =
            [(AgentConfig::AGENT, &login[..]), (AgentConfig::TOPOLOGY, site.topology_text().as_bytes())];
        for (name, content) in files {
            if fs::read(folder.join(name)).ok().as_deref() != Some(content) {
                write_atomically(&folder.join(name), content)?;
            }
        }
        Ok(())
    }

    fn load(&self, cluster: &ClusterName) -> Option<topology::Cluster> {
        let file = self.folder.join(cluster.as_str()).join(AgentConfig::TOPOLOGY);
        let topology: Topology = document::load(&file, document::from_toml).ok()?;
        topology.cluster(cluster).map(|(_, cluster)| cluster.clone())
    }

    /// Returns the configuration with each removed cluster that still has leases.
    pub fn keep_those_with_leases(&self, site: &AgentConfig, stored: &Stored) -> AgentConfig {
        let mut config = site.clone();
        let own_clusters = || site.region().into_iter().flat_map(|region| &region.clusters);
        let leased: BTreeSet<_> = stored.leases.values().map(|lease| &lease.cluster).collect();
        for name in leased.into_iter().filter(|name| own_clusters().all(|own| own.name != **name)) {
            let leases = stored.leases.iter().filter(|(_, lease)| lease.cluster == *name);
            let nodes = leases.map(|(node, _)| node.as_str()).collect::<Vec<_>>().join(", ");
            match self.load(name).filter(|_| site.topology.cluster(name).is_none()) {
                Some(cluster) => {
                    tracing::warn!(
                        "{name} is no longer in the topology, and is kept in order to release {nodes}"
                    );
                    config.keep_removed_cluster(cluster, self.folder.join(name.as_str()));
                }
                None => tracing::error!(
                    "{nodes} may still be rented, but the region no longer has the cluster {name}; add it again with `nodes = 0`, so that its nodes are released"
                ),
            }
        }
        config
    }
}
