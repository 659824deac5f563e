//! The key that each leased node has for its lease alone.
//!
//! A NATS server's users are fixed in its configuration, so the leased nodes of a cluster share one. That user only
//! carries their traffic. Everything between a region and a leased node is encrypted with the node's key, so a
//! machine that was once rented can neither read what another is sent nor speak for it.
//!
//! The region derives each key from its own password, and so still has the keys after a failover or a restore.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use sunward_domain::{ClusterName, NodeName};
use sunward_protocol::agent::{Address, Role};
use sunward_scheduler::region::LeaseRecord;

use crate::cipher::Cipher;
use crate::{AgentConfig, AgentFile, Error};

/// The keys that one agent has.
#[derive(Clone, Default)]
pub(crate) enum LeaseKeys {
    #[default]
    None,
    /// A leased node's own.
    Own(Arc<Cipher>),
    Region(Arc<RegionKeys>),
}

pub(crate) struct RegionKeys {
    password: String,
    rented: BTreeSet<ClusterName>,
    keyless: BTreeSet<NodeName>,
}

/// The encryption between two agents. Only that between a region and a leased node has any.
pub(crate) struct Channel(Option<Arc<Cipher>>);

/// The login of a rented cluster, from which each of its leases gets its own.
pub(crate) struct LeaseLogins {
    shared: AgentFile,
    region_password: String,
}

fn key_of(region_password: &str, node: &NodeName) -> String {
    sunward_files::digest(format!("lease key\0{node}\0{region_password}").as_bytes()).to_string()
}

impl LeaseLogins {
    pub fn read(config: &AgentConfig, cluster: &ClusterName) -> Result<Self, Error> {
        let shared = AgentFile::read(&config.leased_node_config(cluster))?;
        Ok(Self { shared, region_password: config.agent.nats.password.clone() })
    }

    pub fn fleet(&self) -> &str {
        &self.shared.fleet
    }

    pub fn of(&self, node: &NodeName) -> AgentFile {
        let mut login =
            AgentFile { lease_key: Some(key_of(&self.region_password, node)), ..self.shared.clone() };
        if let Role::Node { name, .. } = &mut login.role {
            *name = Some(node.clone());
        }
        login
    }
}

impl LeaseKeys {
    pub fn of_node(agent: &AgentFile) -> Self {
        agent.lease_key.as_deref().map_or(Self::None, |key| Self::Own(Cipher::new(key).into()))
    }

    /// The keys of a region that has stored these `leases`.
    pub fn of_region<'a>(
        config: &AgentConfig,
        leases: impl IntoIterator<Item = (&'a NodeName, &'a LeaseRecord)>,
    ) -> Self {
        let clusters = config.region().into_iter().flat_map(|region| &region.clusters);
        let rented =
            clusters.filter(|cluster| cluster.purchase.is_rented()).map(|cluster| cluster.name.clone());
        let keyless = leases.into_iter().filter(|(_, lease)| !lease.has_key).map(|(node, _)| node.clone());
        let keys = RegionKeys {
            password: config.agent.nats.password.clone(),
            rented: rented.collect(),
            keyless: keyless.collect(),
        };
        Self::Region(keys.into())
    }

    /// Whether `node` is of one of this region's rented clusters.
    pub fn is_leased(&self, node: &NodeName) -> bool {
        let (Self::Region(keys), Some((stem, _))) = (self, node.stem_and_number()) else { return false };
        keys.rented.iter().any(|cluster| cluster.as_str() == stem)
    }

    pub fn channel_to(&self, peer: &Address) -> Channel {
        Channel(match (self, peer) {
            (Self::Own(cipher), _) => Some(cipher.clone()),
            (Self::Region(keys), Address::Node(_, node))
                if self.is_leased(node) && !keys.keyless.contains(node) =>
            {
                Some(Cipher::new(&key_of(&keys.password, node)).into())
            }
            _ => None,
        })
    }
}

impl Channel {
    /// Encrypts a message's body. `context` is what else must arrive unchanged, such as its subject.
    pub fn seal(&self, context: &[&str], body: Bytes) -> Bytes {
        let Some(cipher) = &self.0 else { return body };
        cipher.seal(context.join(" ").as_bytes(), &body).into()
    }

    /// Decrypts a message's body. Returns `None` if its sender did not have the key.
    pub fn open(&self, context: &[&str], body: Bytes) -> Option<Bytes> {
        let Some(cipher) = &self.0 else { return Some(body) };
        cipher.open(context.join(" ").as_bytes(), &body).map(Bytes::from)
    }
}
