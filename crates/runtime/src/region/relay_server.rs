//! Answers other agents' calls: chunks and logs for this region's nodes and its peers.

use std::rc::Rc;

use async_nats::{HeaderMap, Message};
use bytes::Bytes;
use futures::StreamExt;
use sunward_domain::Digest;
use sunward_domain::api::{ApiError, ErrorCode};
use sunward_domain::wire::Address;
use sunward_files::Store;

use super::api::{Api, store_failure};
use super::logs::read_log;
use crate::Error;
use crate::bus::{self, subjects};
use crate::relay::{CALL_HEADER, Call, ERROR_HEADER, from_json, to_json};

const CALLS_AT_ONCE: usize = 256;

pub(super) async fn serve(api: Api, senders: &[String]) -> Result<(), Error> {
    let calls = bus::subscribe(&api.relay.nats, format!("{0}.relay.{0}", api.region), senders).await?;
    let api = Rc::new(api);
    actix::spawn(calls.for_each_concurrent(CALLS_AT_ONCE, move |message| {
        let api = api.clone();
        async move { _ = respond(&api, message).await }
    }));
    Ok(())
}

async fn respond(api: &Api, message: Message) -> Option<()> {
    let (_, from) = subjects::parse(&message.subject)?;
    let reply_to =
        message.reply.filter(|reply_to| reply_to.starts_with(&format!("{}.", subjects::inbox(&from))))?;
    let call = from_json(message.headers?.get(CALL_HEADER)?.as_str().as_bytes());
    let mut headers = HeaderMap::new();
    let reply = async { answer(api, &from, call?, message.payload).await }.await.unwrap_or_else(|error| {
        headers.insert(ERROR_HEADER, "1");
        to_json(&error)
    });
    api.relay.nats.publish_with_headers(reply_to, headers, reply).await.ok()
}

/// Only this region's nodes write to its store, and only other regions speak for users.
async fn answer(api: &Api, from: &Address, call: Call, body: Bytes) -> Result<Bytes, ApiError> {
    let is_own_node = matches!(from, Address::Node(region, _) if *region == api.region);
    let is_peer = matches!(from, Address::Region(_));
    let done = |result: Result<(), _>| result.map(|()| Bytes::new()).map_err(store_failure);
    match call {
        Call::Get { team, digest } if is_own_node || is_peer => {
            api.store.of(&team).get(digest).await.map_err(store_failure)
        }
        Call::Missing { team } if is_own_node => {
            let missing = api.store.of(&team).missing(&from_json::<Vec<Digest>>(&body)?).await;
            Ok(to_json(&missing.map_err(store_failure)?))
        }
        Call::Put { team } if is_own_node => done(api.store.of(&team).put(body).await),
        Call::PutLogPage { log, rank, page } if is_own_node => {
            done(api.store.put_log_page(&log, rank, page, body).await)
        }
        Call::ReadLog { log, has_ended } if is_peer => {
            Ok(to_json(&read_log(&api.store, &log, from_json(&body)?, has_ended).await?))
        }
        call if is_peer => api.answer_peer(call, body).await,
        _ => Err(ErrorCode::Forbidden.because(format!("{from} may not make this call"))),
    }
}
