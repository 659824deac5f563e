//! How a request fails.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Failure {
    pub error: ApiError,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub code: ErrorCode,
    pub message: String,
    /// The same request may succeed later.
    pub retryable: bool,
    /// How long to wait first. Null unless it is retryable.
    #[serde(default)]
    pub retry_after_ms: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ErrorCode {
    InvalidRequest,
    NotFound,
    Forbidden,
    KeyConflict,
    /// No cluster could ever run the job, or the move is not allowed.
    Unsatisfiable,
    /// The job's state does not allow it.
    Conflict,
    /// The team has as many unfinished jobs as it may.
    QueueFull,
    /// The caller has made more requests than the policy allows.
    RateLimited,
    Unavailable,
    /// A code from a later release.
    #[serde(other)]
    Unknown,
}

impl ApiError {
    pub fn bad_cursor() -> Self {
        ErrorCode::InvalidRequest.because("`cursor` must be one that an earlier page gave")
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
