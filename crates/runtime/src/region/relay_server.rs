//! Answers other agents' calls: those of this region's nodes, and of its peers.

use bytes::Bytes;
use sunward_domain::{ClusterName, NodeName};
use sunward_files::Store;
use sunward_protocol::agent::{Address, NodeSettings};
use sunward_protocol::api::{ApiError, ErrorCode, Verb};
use sunward_protocol::subjects;

use super::api::Api;
use super::storage::log_reader;
use super::storage::store::LogPageId;
use super::storage::store_failure;
use crate::relay::{Call, Rpc, calls};
use crate::{Error, wall_clock};

pub(super) async fn serve(api: Api, senders: &[String]) -> Result<(), Error> {
    let (relay, receiver) = (api.relay.clone(), subjects::relay(&api.region));
    let answer = async move |from, call, body| match (from, call) {
        (_, Call::Ping) => calls::Ping.answer(body, async |_, ()| Ok(wall_clock())).await,
        (Address::Node(region, node), call) if region == api.region => {
            answer_node(&api, &node, call, body).await
        }
        (Address::Region(_), call) => answer_region(&api, call, body).await,
        _ => Err(forbidden()),
    };
    relay.serve(receiver, senders, answer).await
}

fn forbidden() -> ApiError {
    ErrorCode::Forbidden.because("this agent may not make this call")
}

/// Only this region's nodes write to its store.
async fn answer_node(api: &Api, node: &NodeName, call: Call, body: Bytes) -> Result<Bytes, ApiError> {
    let store = &api.store;
    match call {
        Call::GetChunk(call) => {
            call.answer(body, async |call, ()| {
                store.of(&call.team).get(call.digest).await.map_err(store_failure)
            })
            .await
        }
        Call::MissingChunks(call) => {
            call.answer(body, async |call, digests| {
                store.of(&call.team).missing(&digests).await.map_err(store_failure)
            })
            .await
        }
        Call::PutChunk(call) => {
            call.answer(body, async |call, chunk| {
                store.of(&call.team).put(chunk).await.map_err(store_failure)
            })
            .await
        }
        Call::PutLogPage(call) => {
            call.answer(body, async |call, text| {
                store
                    .put_log_page(LogPageId::text(&call.log, call.rank, call.page), text)
                    .await
                    .map_err(store_failure)
            })
            .await
        }
        Call::PutLogTimes(call) => {
            call.answer(body, async |call, times| {
                store
                    .put_log_page(LogPageId::times(&call.log, call.rank, call.page), times)
                    .await
                    .map_err(store_failure)
            })
            .await
        }
        Call::GetSettings(call) => call.answer(body, async |call, ()| settings(api, &call.cluster)).await,
        Call::GetSecrets(call) => {
            call.answer(body, async |call, ()| api.secrets(node, call.owner, &call.attempt).await).await
        }
        _ => Err(forbidden()),
    }
}

/// Only other regions speak for users, and never to start a job: that is done at its home or not at all.
async fn answer_region(api: &Api, call: Call, body: Bytes) -> Result<Bytes, ApiError> {
    let store = &api.store;
    match call {
        Call::GetChunk(call) => {
            call.answer(body, async |call, ()| {
                store.of(&call.team).get(call.digest).await.map_err(store_failure)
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
                log_reader::find_tail(store, &call.log, call.ranks, call.lines).await.map_err(store_failure)
            })
            .await
        }
        Call::Forward(calls::Forward {
            verb: Verb::Submit | Verb::Resubmit | Verb::PutChunk | Verb::Audit,
            ..
        }) => Err(forbidden()),
        Call::Forward(calls::Forward { caller, verb, hops }) => {
            api.handle_and_record(&caller, verb, body, hops.max(1)).await
        }
        call => api.answer_peer(call, body).await,
    }
}

fn settings(api: &Api, cluster: &ClusterName) -> Result<NodeSettings, ApiError> {
    let found = api.topology.cluster(cluster).filter(|(region, _)| region.name == api.region);
    let unknown = || {
        ErrorCode::NotFound
            .because(format!("{} has no cluster {cluster}; restart it with the new topology", api.region))
    };
    let (region, cluster) = found.ok_or_else(unknown)?;
    Ok(NodeSettings::new(region, cluster, &api.policies.borrow()))
}
