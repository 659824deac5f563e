//! The errors that API requests return.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The body of the reply to a request that failed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Failure {
    pub error: ApiError,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub code: ErrorCode,
    pub message: String,
    /// Whether the same request may succeed later.
    pub retryable: bool,
    /// How long to wait before a retry, in milliseconds. Null unless the error is retryable.
    #[serde(default)]
    pub retry_after_ms: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ErrorCode {
    InvalidRequest,
    NotFound,
    Forbidden,
    /// The idempotency key was already used for a different job.
    KeyConflict,
    /// No cluster could ever run the job, or the move is not allowed.
    Unsatisfiable,
    /// The job's current state does not allow the request.
    Conflict,
    /// The team has reached its limit of unfinished jobs.
    QueueFull,
    /// The region's store, or the team's quota of it, is full.
    StorageFull,
    /// The caller has made more requests than the policy allows.
    RateLimited,
    Unavailable,
    /// A code from a newer release, which this one does not know.
    #[serde(other)]
    Unknown,
}

impl ApiError {
    pub fn bad_cursor() -> Self {
        ErrorCode::InvalidRequest
            .because("`cursor` is not valid; pass the cursor that an earlier page returned")
    }
}

impl ErrorCode {
    pub fn because(self, message: impl fmt::Display) -> ApiError {
        let retry_after_ms = match self {
            Self::QueueFull => Some(10_000),
            Self::Unavailable | Self::RateLimited => Some(250),
            _ => None,
        };
        ApiError {
            code: self,
            message: message.to_string(),
            retryable: retry_after_ms.is_some(),
            retry_after_ms,
        }
    }
}
