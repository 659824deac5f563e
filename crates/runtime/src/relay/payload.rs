//! The encodings of a call's request and reply: JSON, raw bytes, or nothing.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sunward_protocol::api::{ApiError, ErrorCode};

/// The most characters of a parse error that are kept. The parser may quote its whole input.
const MAX_ERROR_CHARS: usize = 1000;

/// A value that travels as the body of a NATS message.
pub(crate) trait Payload: Sized {
    fn encode(self) -> Bytes;
    fn decode(body: Bytes) -> Result<Self, ApiError>;
}

/// A marker for payloads that are encoded as JSON.
pub(super) trait JsonPayload: Serialize + DeserializeOwned {}

impl<T: JsonPayload> Payload for T {
    fn encode(self) -> Bytes {
        to_json(&self)
    }

    fn decode(body: Bytes) -> Result<Self, ApiError> {
        from_json(&body)
    }
}

impl Payload for Bytes {
    fn encode(self) -> Bytes {
        self
    }

    fn decode(body: Bytes) -> Result<Self, ApiError> {
        Ok(body)
    }
}

impl Payload for () {
    fn encode(self) -> Bytes {
        Bytes::new()
    }

    fn decode(_: Bytes) -> Result<Self, ApiError> {
        Ok(())
    }
}

pub(crate) fn to_json(value: &impl Serialize) -> Bytes {
    serde_json::to_vec(value).expect("replies and requests are plain data").into()
}

/// Parses JSON, and reports a failure as an invalid request.
pub(crate) fn from_json<T: DeserializeOwned>(json: &[u8]) -> Result<T, ApiError> {
    sunward_formats::document::from_json(json).map_err(|problem| {
        let message: String = problem.to_string().chars().take(MAX_ERROR_CHARS).collect();
        ErrorCode::InvalidRequest.because(message)
    })
}
