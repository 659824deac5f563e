//! Remote procedure calls between agents, over NATS.
//!
//! The calls carry chunks, logs, settings, secrets and users' forwarded requests. NATS is therefore the
//! only port that a site has to open.

pub(crate) mod calls;
mod logs;
mod payload;

use std::rc::Rc;
use std::time::Duration;

use async_nats::{HeaderMap, Message, RequestError, RequestErrorKind};
use bytes::Bytes;
use futures::StreamExt;
use sunward_domain::{NodeName, RegionName};
use sunward_protocol::agent::Address;
use sunward_protocol::api::{ApiError, ErrorCode};
use sunward_protocol::subjects;
use tokio::task::JoinHandle;

pub(crate) use self::calls::{Call, Rpc};
pub(crate) use self::logs::{LogId, LogPiece, LogRead, LogTail, PieceDetail, Writing};
use self::payload::Payload;
pub(crate) use self::payload::{from_json, to_json};
use crate::bus;
use crate::lease_keys::{Channel, LeaseKeys};

/// The request header that holds the [`Call`], as JSON.
const CALL_HEADER: &str = "Sunward-Call";
/// The reply header whose presence marks the body as an [`ApiError`].
const ERROR_HEADER: &str = "Sunward-Error";
const MAX_CONCURRENT_CALLS: usize = 256;

/// Why a call failed. Converting it to an [`ApiError`] puts its cause in the message.
#[derive(Debug, thiserror::Error)]
pub(crate) enum CallError {
    #[error("{callee} did not answer")]
    NoAnswer { callee: String, source: NoAnswer },
    /// The callee answered with an error.
    #[error("{0}")]
    Refused(ApiError),
    #[error("{callee} sent an unreadable reply: {problem}")]
    UnreadableReply { callee: String, problem: ApiError },
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum NoAnswer {
    #[error("the call timed out after {0:?}")]
    TimedOut(Duration),
    #[error("its agent is not running, or is not connected to NATS")]
    NoResponder,
    #[error("NATS: {0}")]
    Nats(RequestError),
}

impl From<RequestError> for NoAnswer {
    fn from(error: RequestError) -> Self {
        if error.kind() == RequestErrorKind::NoResponders { Self::NoResponder } else { Self::Nats(error) }
    }
}

impl CallError {
    /// The code under which a user sees this error.
    pub fn code(&self) -> ErrorCode {
        match self {
            Self::NoAnswer { .. } => ErrorCode::Unavailable,
            Self::Refused(error) | Self::UnreadableReply { problem: error, .. } => error.code,
        }
    }
}

impl From<CallError> for ApiError {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Refused(refusal) => refusal,
            failure => failure.code().because(crate::with_causes(failure)),
        }
    }
}

/// One agent's end of the relay, with which it makes calls and serves them.
#[derive(Clone)]
pub(crate) struct Relay {
    pub nats: async_nats::Client,
    pub keys: LeaseKeys,
    own_address: Address,
}

impl Relay {
    pub fn new(nats: async_nats::Client, own_address: Address) -> Self {
        Self { nats, keys: LeaseKeys::None, own_address }
    }

    pub fn with_keys(self, keys: LeaseKeys) -> Self {
        Self { keys, ..self }
    }

    /// Makes a call to a region, once.
    pub async fn call<C: Rpc>(
        &self,
        region: &RegionName,
        call: C,
        request: C::Request,
    ) -> Result<C::Reply, CallError> {
        let channel = self.keys.channel_to(&Address::Region(region.clone()));
        self.request(subjects::relay(region), channel, format!("region {region}"), call, request).await
    }

    /// Makes a call to a node agent, once.
    pub async fn call_node<C: Rpc>(
        &self,
        region: &RegionName,
        node: &NodeName,
        call: C,
        request: C::Request,
    ) -> Result<C::Reply, CallError> {
        let receiver = Address::Node(region.clone(), node.clone());
        self.request(
            receiver.to_string(),
            self.keys.channel_to(&receiver),
            format!("node {node}"),
            call,
            request,
        )
        .await
    }

    /// Sends a call to the subject tokens `receiver`. Errors refer to the receiver as `callee`.
    async fn request<C: Rpc>(
        &self,
        receiver: String,
        channel: Channel,
        callee: String,
        call: C,
        request: C::Request,
    ) -> Result<C::Reply, CallError> {
        let header = serde_json::to_string(&call.into_call()).expect("a call is plain data");
        let subject = subjects::between(receiver, &self.own_address);
        let body = channel.seal(&[&subject, &header], request.encode());
        let mut headers = HeaderMap::new();
        headers.insert(CALL_HEADER, header);
        match tokio::time::timeout(C::TIMEOUT, self.nats.request_with_headers(subject, headers, body)).await {
            Ok(Ok(reply)) => match channel.open(&[&reply.subject], reply.payload) {
                Some(body) => decode_reply(callee, reply.headers, body),
                None => Err(CallError::UnreadableReply { callee, problem: wrong_key() }),
            },
            Ok(Err(error)) => Err(CallError::NoAnswer { callee, source: error.into() }),
            Err(_) => Err(CallError::NoAnswer { callee, source: NoAnswer::TimedOut(C::TIMEOUT) }),
        }
    }

    /// Starts a task that answers the calls from `senders` to `receiver`, until it is aborted.
    pub async fn serve(
        &self,
        receiver: String,
        senders: &[String],
        answer: impl AsyncFn(Address, Call, Bytes) -> Result<Bytes, ApiError> + 'static,
    ) -> Result<JoinHandle<()>, crate::Error> {
        let calls = bus::subscribe(&self.nats, receiver, senders).await?;
        let relay = Rc::new(self.clone());
        let answer = Rc::new(answer);
        Ok(actix::spawn(calls.for_each_concurrent(MAX_CONCURRENT_CALLS, move |message| {
            let relay = relay.clone();
            let answer = answer.clone();
            async move { relay.respond(message, &*answer).await }
        })))
    }

    async fn respond(
        &self,
        message: Message,
        answer: impl AsyncFn(Address, Call, Bytes) -> Result<Bytes, ApiError>,
    ) {
        let Some(sender) = subjects::sender(&message.subject) else { return };
        // The sender chooses the reply subject, so any subject outside its own inbox is ignored.
        let inbox = format!("{}.", subjects::inbox(&sender));
        let Some(reply_to) = message.reply.filter(|subject| subject.starts_with(&inbox)) else { return };
        let Some(header) = message.headers.as_ref().and_then(|headers| headers.get(CALL_HEADER)) else {
            return;
        };
        let channel = self.keys.channel_to(&sender);
        let result = match (
            from_json(header.as_str().as_bytes()),
            channel.open(&[&message.subject, header.as_str()], message.payload),
        ) {
            (Ok(call), Some(body)) => answer(sender.clone(), call, body).await,
            (Err(error), _) => Err(error),
            (_, None) => Err(wrong_key()),
        };
        let mut headers = HeaderMap::new();
        let body = result.unwrap_or_else(|error| {
            headers.insert(ERROR_HEADER, "1");
            to_json(&error)
        });
        let body = channel.seal(&[&reply_to], body);
        if let Err(error) = self.nats.publish_with_headers(reply_to, headers, body).await {
            tracing::warn!("cannot send the reply to a call from {sender}: {error}");
        }
    }
}

fn wrong_key() -> ApiError {
    ErrorCode::Forbidden
        .because("the region has another key for this lease; a rented node must run its own start-up script")
}

fn decode_reply<T: Payload>(callee: String, headers: Option<HeaderMap>, body: Bytes) -> Result<T, CallError> {
    let unreadable = |problem| CallError::UnreadableReply { callee, problem };
    if headers.is_some_and(|headers| headers.get(ERROR_HEADER).is_some()) {
        Err(from_json(&body).map_or_else(unreadable, CallError::Refused))
    } else {
        T::decode(body).map_err(unreadable)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_and_a_missing_responder_are_told_apart() {
        let error = |source| ApiError::from(CallError::NoAnswer { callee: "region oslo".into(), source });

        let timeout = error(NoAnswer::TimedOut(Duration::from_secs(3)));
        let no_responder = error(RequestError::from(RequestErrorKind::NoResponders).into());

        assert_eq!(
            timeout,
            ErrorCode::Unavailable.because("region oslo did not answer: the call timed out after 3s")
        );
        assert_eq!(no_responder.code, ErrorCode::Unavailable);
        assert!(no_responder.message.starts_with("region oslo did not answer: its agent is not running"));
    }

    #[test]
    fn a_refusal_reaches_the_caller_unchanged() {
        let refusal = ErrorCode::NotFound.because("no such chunk");
        let mut headers = HeaderMap::new();
        headers.insert(ERROR_HEADER, "1");

        let error =
            decode_reply::<Bytes>("region oslo".into(), Some(headers), to_json(&refusal)).unwrap_err();

        assert_eq!(ApiError::from(error), refusal);
    }

    #[test]
    fn an_unreadable_reply_names_its_sender() {
        let error = decode_reply::<Vec<u64>>("region oslo".into(), None, "[1,".into()).unwrap_err();

        assert!(ApiError::from(error).message.starts_with("region oslo sent an unreadable reply: "));
    }
}
