//! Validation of a job, topology, policy or request after it has been parsed.

use std::fmt;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Duration;

/// A file or request that a person writes, and that has rules which deserialization alone does not check.
pub trait Document: DeserializeOwned {
    fn check(&self) -> Result<(), Invalid>;
}

/// A validation error: the field that breaks a rule, and what is wrong with it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("`{field}` {problem}")]
pub struct Invalid {
    pub field: String,
    pub problem: String,
}

/// Returns an error about `field` unless `holds` is true. `problem` completes a sentence that starts with the
/// field's name.
pub fn ensure(holds: bool, field: &str, problem: impl fmt::Display) -> Result<(), Invalid> {
    if holds { Ok(()) } else { Err(Invalid { field: field.into(), problem: problem.to_string() }) }
}

/// Checks that a latency is at most five seconds. This catches a missing unit, since a bare number is read as
/// minutes.
pub(crate) fn check_latency(latency: Option<Duration>, field: &str) -> Result<(), Invalid> {
    ensure(
        latency.is_none_or(|time| time <= Duration::seconds(5)),
        field,
        "must be at most 5s; write it with its unit, as in 80ms",
    )
}

/// The version of the file's format. It is 1 if absent. A version that this build does not know is refused.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "u32", into = "u32")]
pub struct Version;

impl TryFrom<u32> for Version {
    type Error = String;

    fn try_from(version: u32) -> Result<Self, String> {
        match version {
            1 => Ok(Self),
            _ => Err(format!(
                "this build reads version 1, not {version}; upgrade Sunward or correct `version`"
            )),
        }
    }
}

impl From<Version> for u32 {
    fn from(_: Version) -> Self {
        1
    }
}

/// The entry of `known` that is most similar to `word`, to suggest after a typo.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.to_lowercase().chars().take(64).collect();
    let likeness = |name: &str| strsim::jaro_winkler(&word, name);
    known.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

/// Checks one environment variable of the table whose field is `table`.
pub(crate) fn check_variable(table: &str, name: &str, value: &str) -> Result<(), Invalid> {
    let field = format!("{table}.{}", name.escape_debug());
    ensure(!name.is_empty() && !name.contains(['=', '\0']), &field, "needs a name without = or NUL")?;
    ensure(!value.contains('\0'), &field, "contains a NUL character; remove it")?;
    let is_reserved =
        name.starts_with("SUNWARD_") || ["CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"].contains(&name);
    ensure(!is_reserved, &field, "is set by Sunward; remove it")
}
