//! Providers, which create, delete and list rented nodes. The cluster's state machine decides when to do so.

mod error;
mod kubernetes;
mod local;
mod scripts;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use sunward_domain::{ClusterName, NodeName, topology};
use sunward_protocol::agent::Market;
use sunward_scheduler::cluster::{Event, Task};
use tokio::sync::Semaphore;

use self::error::ProviderError;
use self::kubernetes::Kubernetes;
use self::local::LocalProvider;
use self::scripts::Scripts;
use crate::driver::Mailbox;
use crate::lease_keys::LeaseLogins;
use crate::{AgentConfig, Error};

pub use self::local::leased_nodes;

const MAX_CONCURRENT_CHANGES: usize = 8;
const QUOTE_EVERY: Duration = Duration::from_secs(300);

pub(crate) enum Provider {
    Local(Box<LocalProvider>),
    Remote(Box<Remote>),
}

/// A provider whose nodes run on other machines.
pub(crate) enum Remote {
    Kubernetes(Kubernetes),
    Scripts(Scripts),
}

impl Provider {
    /// Opens the provider of `cluster`. An emulated region always uses the local one, so that it rents
    /// nothing real.
    pub fn open(
        config: &AgentConfig,
        cluster: &topology::Cluster,
        state: &Path,
        program: &Path,
        is_emulated: bool,
    ) -> Result<Self, Error> {
        let remote = if is_emulated { None } else { Remote::open(config, cluster)? };
        Ok(match remote {
            Some(remote) => Self::Remote(remote.into()),
            None => Self::Local(LocalProvider::new(config, cluster, state, program.into()).into()),
        })
    }

    pub fn serve(self, name: ClusterName, cluster: Mailbox<Event>) -> Box<dyn FnMut(Task)> {
        let remote = match self {
            Self::Local(local) => return Box::new(local.serve(cluster)),
            Self::Remote(remote) => *remote,
        };
        let runner = Rc::new(TaskRunner {
            name,
            remote,
            cluster,
            slots: Semaphore::new(MAX_CONCURRENT_CHANGES),
            deleting: RefCell::default(),
        });
        actix::spawn(runner.clone().poll_price());
        Box::new(move |task| _ = actix::spawn(runner.clone().run(task)))
    }
}

impl Remote {
    pub fn open(config: &AgentConfig, cluster: &topology::Cluster) -> Result<Option<Self>, Error> {
        let logins = || LeaseLogins::read(config, &cluster.name);
        Ok(match cluster.provider.clone() {
            None | Some(topology::Provider::Local { .. }) => None,
            Some(topology::Provider::Kubernetes(spec)) => {
                Some(Self::Kubernetes(Kubernetes::open(spec, cluster, logins()?, &config.folder)?))
            }
            Some(topology::Provider::Command(spec)) => Some(Self::Scripts(Scripts {
                spec,
                cluster: cluster.clone(),
                logins: logins()?,
                folder: config.folder.clone(),
            })),
        })
    }

    async fn create(&self, node: &NodeName) -> Result<(), ProviderError> {
        match self {
            Self::Kubernetes(provider) => provider.create(node).await,
            Self::Scripts(provider) => provider.create(node).await,
        }
    }

    async fn delete(&self, node: &NodeName) -> Result<(), ProviderError> {
        match self {
            Self::Kubernetes(provider) => Ok(provider.delete(node).await?),
            Self::Scripts(provider) => provider.delete(node).await,
        }
    }

    pub async fn list(&self) -> Result<Vec<NodeName>, ProviderError> {
        match self {
            Self::Kubernetes(provider) => Ok(provider.list().await?),
            Self::Scripts(provider) => provider.list().await,
        }
    }

    /// What the provider publishes at present, or `None` if it quotes no prices.
    pub async fn quote(&self) -> Result<Option<Market>, ProviderError> {
        let Self::Scripts(provider) = self else { return Ok(None) };
        let price = provider.price().await?;
        Ok(price.map(|usd_per_gpu_hour| Market { nodes: provider.cluster.nodes, usd_per_gpu_hour }))
    }
}

struct TaskRunner {
    name: ClusterName,
    remote: Remote,
    cluster: Mailbox<Event>,
    slots: Semaphore,
    /// The nodes whose deletion is in progress. The cluster machine repeats the request after each listing
    /// that still shows the node, and those repeats are ignored.
    deleting: RefCell<BTreeSet<NodeName>>,
}

impl TaskRunner {
    /// Tells the cluster each price that the provider quotes. After a failure, the last price stays in force.
    async fn poll_price(self: Rc<Self>) {
        loop {
            match self.remote.quote().await {
                Ok(Some(market)) => self.cluster.tell(Event::Market(market)),
                Ok(None) => return,
                Err(error) => error.report(&format!("quote a price for {}", self.name)),
            }
            tokio::time::sleep(QUOTE_EVERY).await;
        }
    }

    async fn run(self: Rc<Self>, task: Task) {
        match task {
            Task::Create(node) => {
                let _slot = self.slots.acquire().await;
                let result = self.remote.create(&node).await;
                self.cluster.tell(error::event_of_create(node, result));
            }
            // A deletion sends no event. The cluster machine treats a node as gone only when a listing omits
            // it.
            Task::Delete(node) if self.deleting.borrow_mut().insert(node.clone()) => {
                let _slot = self.slots.acquire().await;
                _ = self
                    .remote
                    .delete(&node)
                    .await
                    .inspect_err(|error| error.report(&format!("delete {node}")));
                self.deleting.borrow_mut().remove(&node);
            }
            Task::Delete(_) => {}
            Task::List => {
                let report =
                    |error: &ProviderError| error.report(&format!("list the nodes of {}", self.name));
                let listed = self.remote.list().await.inspect_err(report);
                self.cluster.tell(listed.map_or(Event::ListFailed, Event::Listed));
            }
        }
    }
}

/// Parses a name from a provider's listing, and rejects one that does not belong to `cluster`.
///
/// The cluster machine deletes every listed node that has no lease, so a listing must never include another
/// cluster's nodes.
fn parse_leased_node(cluster: &topology::Cluster, name: &str) -> Result<NodeName, String> {
    let is_ours =
        |node: &NodeName| node.stem_and_number().is_some_and(|(stem, _)| stem == cluster.name.as_str());
    name.parse()
        .ok()
        .filter(is_ours)
        .ok_or_else(|| format!("the provider lists {name:.80}, which is not a name like {}-1", cluster.name))
}
