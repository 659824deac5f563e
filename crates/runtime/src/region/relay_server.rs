//! Answers other agents' calls: those of this region's nodes, and of its peers.

use bytes::Bytes;
use sunward_domain::{ClusterName, Digest, NodeName};
use sunward_files::Store;
use sunward_protocol::agent::{Address, NodeSettings};
use sunward_protocol::api::{ApiError, ErrorCode, Verb};
use sunward_protocol::subjects;

use super::api::Api;
use super::storage::log_reader;
use super::storage::store::LogPageId;
use super::storage::store_failure;
use crate::relay::{Call, from_json, to_json};
use crate::{Error, wall_clock};

pub(super) async fn serve(api: Api, senders: &[String]) -> Result<(), Error> {
    let (relay, receiver) = (api.relay.clone(), subjects::relay(&api.region));
    let answer = async move |from, call, body| match (from, call) {
        (_, Call::Ping) => Ok(to_json(&wall_clock())),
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
    let done = |result: Result<(), _>| result.map(|()| Bytes::new()).map_err(store_failure);
    match call {
        Call::Get { team, digest } => api.store.of(&team).get(digest).await.map_err(store_failure),
        Call::Missing { team } => {
            let missing = api.store.of(&team).missing(&from_json::<Vec<Digest>>(&body)?).await;
            Ok(to_json(&missing.map_err(store_failure)?))
        }
        Call::Put { team } => done(api.store.of(&team).put(body).await),
        Call::PutLogPage { log, rank, page } => {
            done(api.store.put_log_page(LogPageId::text(&log, rank, page), body).await)
        }
        Call::PutLogTimes { log, rank, page } => {
            done(api.store.put_log_page(LogPageId::times(&log, rank, page), body).await)
        }
        Call::Settings { cluster } => settings(api, &cluster),
        Call::Secrets { owner, attempt } => api.secrets(node, owner, &attempt).await,
        _ => Err(forbidden()),
    }
}

/// Only other regions speak for users, and never to start a job: that is done at its home or not at all.
async fn answer_region(api: &Api, call: Call, body: Bytes) -> Result<Bytes, ApiError> {
    match call {
        Call::Get { team, digest } => api.store.of(&team).get(digest).await.map_err(store_failure),
        Call::ReadLog(query) => Ok(to_json(
            &log_reader::read(&api.store, &query, from_json(&body)?).await.map_err(store_failure)?,
        )),
        Call::FindLogTail { log, ranks, lines } => {
            Ok(to_json(&log_reader::find_tail(&api.store, &log, ranks, lines).await.map_err(store_failure)?))
        }
        Call::Forward { verb: Verb::Submit | Verb::Resubmit | Verb::PutChunk | Verb::Audit, .. } => {
            Err(forbidden())
        }
        Call::Forward { caller, verb, hops } => api.handle_and_record(&caller, verb, body, hops.max(1)).await,
        call => api.answer_peer(call, body).await,
    }
}

fn settings(api: &Api, cluster: &ClusterName) -> Result<Bytes, ApiError> {
    let found = api.topology.cluster(cluster).filter(|(region, _)| region.name == api.region);
    let unknown = || {
        ErrorCode::NotFound
            .because(format!("{} has no cluster {cluster}; restart it with the new topology", api.region))
    };
    let (region, cluster) = found.ok_or_else(unknown)?;
    Ok(to_json(&NodeSettings::new(region, cluster, &api.policies.borrow())))
}
