//! Serves the relay calls that this region receives from its own nodes and from other regions.
//!
//! NATS permissions guarantee the sender's address, and each kind of sender has its own list of allowed calls.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use sunward_domain::{ClusterName, NodeName, Policy, RegionName, Topology};
use sunward_files::Store;
use sunward_formats::document;
use sunward_protocol::agent::{Address, NodeSettings};
use sunward_protocol::api::{ApiError, Caller, ErrorCode};
use sunward_protocol::subjects;
use sunward_scheduler::gc::Released;
use sunward_scheduler::region::{Request, Response};
use tokio::sync::{mpsc, watch};

use super::api::{Api, ApiRequest};
use super::gc;
use super::handle::RegionHandle;
use super::repair::RepairingStore;
use super::second_copy::Keeper;
use super::storage::log_pages::LogPages;
use super::storage::store::{LogPageId, RegionStore};
use super::storage::{log_reader, store_failure};
use crate::config::read_secret;
use crate::leadership::Leadership;
use crate::lease_keys::LeaseKeys;
use crate::relay::calls::{self, SecretValues};
use crate::relay::{Call, Relay, Rpc};
use crate::{AgentConfig, Error, wall_clock};

pub(super) struct RelayServer {
    pub region: RegionHandle,
    pub api: Rc<Api>,
    pub store: RegionStore,
    pub repairing_store: RepairingStore,
    pub log_pages: Rc<LogPages>,
    pub keys: LeaseKeys,
    pub keeper: Keeper,
    /// The queue to this region's garbage collector.
    pub releases: mpsc::UnboundedSender<Released>,
    pub topology: Arc<Topology>,
    pub policies: watch::Receiver<Arc<Policy>>,
    /// The folder of the region's configuration, which holds the values of secrets.
    pub config_folder: PathBuf,
}

impl RelayServer {
    /// Starts to answer the calls of the agents that match the subject patterns `senders`.
    pub async fn serve(self, relay: &Relay, senders: &[String], leadership: Leadership) -> Result<(), Error> {
        let receiver = subjects::relay(self.region.name());
        relay
            .serve(receiver, senders, async move |sender, call, body| {
                leadership.held().await;
                self.answer(sender, call, body).await
            })
            .await
            .map(drop)
    }

    async fn answer(&self, sender: Address, call: Call, body: Bytes) -> Result<Bytes, ApiError> {
        match sender {
            Address::Node(region, node) if region == *self.region.name() => {
                self.check_lease(&node).await?;
                self.answer_node(&node, call, body).await
            }
            Address::Region(peer) => self.answer_region(&peer, call, body).await,
            _ if matches!(call, Call::Ping) => ping(body).await,
            _ => Err(forbidden()),
        }
    }

    /// Refuses a node whose lease has ended.
    async fn check_lease(&self, node: &NodeName) -> Result<(), ApiError> {
        if !self.keys.is_leased(node) || self.region.has_lease(node).await? {
            return Ok(());
        }
        Err(ErrorCode::Forbidden.because(format!("{} has no lease on {node}", self.region.name())))
    }

    /// Answers one of this region's nodes. No other agent may write to the region's logs.
    #[deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]
    async fn answer_node(&self, node: &NodeName, call: Call, body: Bytes) -> Result<Bytes, ApiError> {
        match call {
            Call::Ping => ping(body).await,
            Call::GetChunk(call) => {
                call.answer(body, async |call, ()| {
                    self.repairing_store.get(call).await.map_err(store_failure)
                })
                .await
            }
            Call::MissingChunks(call) => self.missing_chunks(call, body).await,
            Call::PutChunk(call) => self.put_chunk(call, body).await,
            Call::Release => self.release(body).await,
            Call::PutLogPage(call) => {
                call.answer(body, async |call, text| {
                    self.log_pages.put_text(call, text).await.map_err(store_failure)
                })
                .await
            }
            Call::PutLogTimes(call) => {
                call.answer(body, async |call, times| {
                    self.log_pages.put_times(call, times).await.map_err(store_failure)
                })
                .await
            }
            Call::GetSettings(call) => call.answer(body, async |call, ()| self.settings(&call.cluster)).await,
            Call::GetSecrets(call) => {
                call.answer(body, async |call, ()| self.secrets(node, call).await).await
            }
            Call::ReadLog(_)
            | Call::FindLogTail(_)
            | Call::GetProspect(_)
            | Call::Forward(_)
            | Call::ListKept
            | Call::GetLogPage(_)
            | Call::ListCopy
            | Call::ReadCopy(_)
            | Call::WriteCopy(_)
            | Call::Exec(_) => Err(forbidden()),
        }
    }

    /// Answers another region. No other agent may make a request on behalf of a user.
    #[deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]
    async fn answer_region(&self, peer: &RegionName, call: Call, body: Bytes) -> Result<Bytes, ApiError> {
        let store = &self.store;
        match call {
            Call::Ping => ping(body).await,
            Call::GetChunk(call) => {
                call.answer(body, async |call, ()| {
                    store.of(&call.team).get(call.digest).await.map_err(store_failure)
                })
                .await
            }
            Call::MissingChunks(call) => self.missing_chunks(call, body).await,
            Call::PutChunk(call) => self.put_chunk(call, body).await,
            Call::Release => self.release(body).await,
            Call::GetLogPage(call) => {
                call.answer(body, async |call, ()| {
                    let page = if call.is_times { LogPageId::times } else { LogPageId::text };
                    store.log_page(page(&call.log, call.rank, call.page)).await.map_err(store_failure)
                })
                .await
            }
            Call::ReadLog(call) => {
                call.answer(body, async |call, offsets| {
                    log_reader::read(store, &call, offsets).await.map_err(store_failure)
                })
                .await
            }
            Call::FindLogTail(call) => {
                call.answer(body, async |call, ()| {
                    log_reader::find_tail(store, &call.log, call.ranks, call.lines)
                        .await
                        .map_err(store_failure)
                })
                .await
            }
            Call::GetProspect(call) => {
                call.answer(body, async |call, needs| {
                    self.region.prospect(&call.caller, call.job, needs).await
                })
                .await
            }
            Call::Forward(call) => {
                call.answer(body, async |call, body| {
                    self.api.handle(&ApiRequest::forwarded(call, body)?).await
                })
                .await
            }
            Call::ListKept => {
                calls::ListKept.answer(body, async |_, request| gc::kept(&self.region, request).await).await
            }
            Call::ListCopy | Call::ReadCopy(_) | Call::WriteCopy(_) => {
                self.keeper.answer(peer, call, body).await
            }
            Call::PutLogPage(_)
            | Call::PutLogTimes(_)
            | Call::GetSettings(_)
            | Call::GetSecrets(_)
            | Call::Exec(_) => Err(forbidden()),
        }
    }

    async fn missing_chunks(&self, call: calls::MissingChunks, body: Bytes) -> Result<Bytes, ApiError> {
        call.answer(body, async |call, digests| {
            self.store.of(&call.team).missing(&digests).await.map_err(store_failure)
        })
        .await
    }

    async fn put_chunk(&self, call: calls::PutChunk, body: Bytes) -> Result<Bytes, ApiError> {
        call.answer(body, async |call, chunk| {
            self.store.of(&call.team).put(chunk).await.map_err(store_failure)
        })
        .await
    }

    /// Passes a release to the garbage collector, which still deletes nothing that a job needs.
    async fn release(&self, body: Bytes) -> Result<Bytes, ApiError> {
        let stopping = |_| ErrorCode::Unavailable.because("the region is stopping");
        calls::Release.answer(body, async |_, released| self.releases.send(released).map_err(stopping)).await
    }

    fn settings(&self, cluster: &ClusterName) -> Result<NodeSettings, ApiError> {
        let own_name = self.region.name();
        match self.topology.cluster(cluster) {
            Some((region, cluster)) if region.name == *own_name => {
                Ok(NodeSettings::new(region, cluster, &self.policies.borrow()))
            }
            _ => Err(ErrorCode::NotFound
                .because(format!("{own_name} has no cluster {cluster}; restart it with the new topology"))),
        }
    }

    /// Returns the values of an attempt's secrets, provided that this attempt is currently placed on `node`.
    /// The topology is read again, so that a secret that has been withdrawn is refused without a restart.
    async fn secrets(&self, node: &NodeName, call: calls::GetSecrets) -> Result<SecretValues, ApiError> {
        let calls::GetSecrets { owner, attempt } = call;
        let not_placed = || ErrorCode::Forbidden.because(format!("{attempt} is not placed on {node}"));
        let team = owner.team.clone();
        let query = Request::AttemptLocation(attempt.job.clone());
        let Response::AttemptLocation(location) = self.region.ask(&Caller::Member(owner), query).await?
        else {
            return Err(not_placed());
        };
        if location.attempt != attempt || !location.nodes.contains(node) {
            return Err(not_placed());
        }
        let mut values = BTreeMap::new();
        let on_disk = document::load(&self.config_folder.join(AgentConfig::TOPOLOGY), document::from_toml);
        let topology: &Topology = on_disk.as_ref().unwrap_or(&self.topology);
        for (variable, name) in location.secrets {
            let secret = topology.secret(&name);
            if !secret.is_some_and(|secret| secret.teams.contains(&team) && secret.is_in(self.region.name()))
            {
                continue;
            }
            let value = read_secret(&self.config_folder, &name).map_err(|problem| {
                ErrorCode::NotFound.because(format!(
                    "{} has no value for the secret {name}, as {problem}; ask an operator to put it in secrets/{name}",
                    self.region.name()
                ))
            })?;
            values.insert(variable, value);
        }
        Ok(SecretValues(values))
    }
}

async fn ping(body: Bytes) -> Result<Bytes, ApiError> {
    calls::Ping.answer(body, async |_, ()| Ok(wall_clock())).await
}

fn forbidden() -> ApiError {
    ErrorCode::Forbidden.because("this agent may not make this call")
}
