//! Providers of rented nodes. They create, delete and list; the cluster machine decides when.

mod kubernetes;
mod local;
mod scripts;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;

use sunward_domain::{NodeName, topology};
use sunward_scheduler::cluster::{Event, Task};
use tokio::sync::Semaphore;

use self::kubernetes::Kubernetes;
use self::local::LocalProvider;
use self::scripts::Scripts;
use crate::driver::Mailbox;
use crate::{AgentConfig, AgentFile, Error};

pub use self::local::leased_nodes;

const CHANGES_AT_ONCE: usize = 8;

pub(crate) enum Provider {
    Local(LocalProvider),
    Remote(Box<Remote>),
}

pub(crate) enum Remote {
    Kubernetes(Kubernetes),
    Scripts(Scripts),
}

impl Provider {
    /// An emulated region rents nothing real, whatever its topology says.
    pub fn open(
        site: &AgentConfig,
        cluster: &topology::Cluster,
        state: &Path,
        program: &Path,
        is_emulated: bool,
    ) -> Result<Self, Error> {
        let remote = if is_emulated { None } else { Remote::open(site, cluster)? };
        let local =
            || LocalProvider::new(state, cluster, site.leased_node_config(&cluster.name), program.into());
        Ok(remote.map_or_else(|| Self::Local(local()), |remote| Self::Remote(remote.into())))
    }

    pub fn serve(self, cluster: Mailbox<Event>) -> Box<dyn FnMut(Task)> {
        let remote = match self {
            Self::Local(local) => return Box::new(local.serve(cluster)),
            Self::Remote(remote) => *remote,
        };
        let calls = Rc::new(Calls {
            remote,
            cluster,
            turns: Semaphore::new(CHANGES_AT_ONCE),
            deleting: RefCell::default(),
        });
        Box::new(move |task| _ = actix::spawn(calls.clone().make(task)))
    }
}

impl Remote {
    pub fn open(site: &AgentConfig, cluster: &topology::Cluster) -> Result<Option<Self>, Error> {
        let login = || AgentFile::read(&site.leased_node_config(&cluster.name));
        Ok(match cluster.provider.clone() {
            None | Some(topology::Provider::Local {}) => None,
            Some(topology::Provider::Kubernetes(spec)) => {
                Some(Self::Kubernetes(Kubernetes::open(spec, cluster, login()?, &site.folder)?))
            }
            Some(topology::Provider::Command(spec)) => Some(Self::Scripts(Scripts {
                spec,
                cluster: cluster.clone(),
                login: login()?,
                folder: site.folder.clone(),
            })),
        })
    }

    async fn create(&self, node: &NodeName) -> Result<(), String> {
        match self {
            Self::Kubernetes(provider) => provider.create(node).await,
            Self::Scripts(provider) => provider.create(node).await,
        }
    }

    async fn delete(&self, node: &NodeName) -> Result<(), String> {
        match self {
            Self::Kubernetes(provider) => provider.delete(node).await,
            Self::Scripts(provider) => provider.delete(node).await,
        }
    }

    pub async fn list(&self) -> Result<Vec<NodeName>, String> {
        match self {
            Self::Kubernetes(provider) => provider.list().await,
            Self::Scripts(provider) => provider.list().await,
        }
    }
}

struct Calls {
    remote: Remote,
    cluster: Mailbox<Event>,
    turns: Semaphore,
    /// Each listing asks again for what is still under way.
    deleting: RefCell<BTreeSet<NodeName>>,
}

impl Calls {
    async fn make(self: Rc<Self>, task: Task) {
        let complain = |what: String, problem: &str| {
            metrics::counter!("sunward_provider_failures_total").increment(1);
            tracing::warn!("the provider failed to {what}: {}", problem.escape_debug());
        };
        match task {
            Task::Create(node) => {
                let _turn = self.turns.acquire().await;
                let created = self
                    .remote
                    .create(&node)
                    .await
                    .inspect_err(|problem| complain(format!("create {node}"), problem));
                self.cluster.tell(if created.is_ok() {
                    Event::Created(node)
                } else {
                    Event::CreateFailed(node)
                });
            }
            // Only a listing confirms it.
            Task::Delete(node) if self.deleting.borrow_mut().insert(node.clone()) => {
                let _turn = self.turns.acquire().await;
                _ = self
                    .remote
                    .delete(&node)
                    .await
                    .inspect_err(|problem| complain(format!("delete {node}"), problem));
                self.deleting.borrow_mut().remove(&node);
            }
            Task::Delete(_) => {}
            Task::List => {
                let listed = self
                    .remote
                    .list()
                    .await
                    .inspect_err(|problem| complain("list its nodes".into(), problem));
                self.cluster.tell(listed.map_or(Event::ListFailed, Event::Listed));
            }
        }
    }
}

/// Whatever a listing shows that has no lease is deleted, so it may show nothing but this cluster's own.
fn lease_of(cluster: &topology::Cluster, name: &str) -> Result<NodeName, String> {
    let is_ours =
        |node: &NodeName| node.stem_and_number().is_some_and(|(stem, _)| stem == cluster.name.as_str());
    name.parse()
        .ok()
        .filter(is_ours)
        .ok_or_else(|| format!("it lists {name:.80}, which is not a name like {}-1", cluster.name))
}
