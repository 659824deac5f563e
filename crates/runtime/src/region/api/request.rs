//! An API request whose body has not been parsed yet.

use bytes::Bytes;
use serde::de::DeserializeOwned;
use sunward_domain::TeamName;
use sunward_protocol::api::{ApiError, Caller, ErrorCode, Verb};

use crate::relay::{calls, from_json};

/// A user's request. It keeps the body as it arrived, so that the request can be forwarded unchanged.
pub(crate) struct ApiRequest {
    pub caller: Caller,
    pub verb: Verb,
    pub body: Bytes,
    /// The number of times that the request has been forwarded from one region to another.
    hops: u8,
}

impl ApiRequest {
    /// A request that starts in this region.
    pub(super) fn new(caller: Caller, verb: Verb, body: Bytes) -> Self {
        Self { caller, verb, body, hops: 0 }
    }

    /// A request that another region has forwarded. It fails if the verb may not be forwarded.
    pub fn forwarded(call: calls::Forward, body: Bytes) -> Result<Self, ApiError> {
        let calls::Forward { caller, verb, hops } = call;
        if !may_be_forwarded(verb) {
            return Err(ErrorCode::Forbidden.because(format!("a region may not forward {verb}")));
        }
        Ok(Self { caller, verb, body, hops: hops.max(1) })
    }

    pub(super) fn hops(&self) -> u8 {
        self.hops
    }

    pub(super) fn is_forwarded(&self) -> bool {
        self.hops > 0
    }

    /// The header of a call that forwards this request, with `hops` as its hop count.
    pub(super) fn to_call(&self, hops: u8) -> calls::Forward {
        calls::Forward { caller: self.caller.clone(), verb: self.verb, hops }
    }

    /// The body as JSON text. An empty body counts as an empty object.
    pub(super) fn json(&self) -> &[u8] {
        if self.body.is_empty() { b"{}" } else { &self.body }
    }

    pub(super) fn parse<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        from_json(self.json())
    }

    /// The caller's team. It fails for an operator, who has none.
    pub(super) fn team(&self) -> Result<&TeamName, ApiError> {
        match &self.caller {
            Caller::Member(owner) => Ok(&owner.team),
            Caller::Operator(_) => {
                Err(ErrorCode::Forbidden.because("an operator belongs to no team; use a team's client file"))
            }
        }
    }
}

/// Returns whether another region may send this verb on behalf of a user.
/// Only a region's own clients may submit jobs to it, upload to its store, or read its audit log.
#[deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]
fn may_be_forwarded(verb: Verb) -> bool {
    match verb {
        Verb::Submit | Verb::Resubmit | Verb::PutChunk | Verb::Audit => false,
        Verb::Preview
        | Verb::Status
        | Verb::List
        | Verb::Logs
        | Verb::Cancel
        | Verb::Purge
        | Verb::Migrate
        | Verb::Update
        | Verb::Explain
        | Verb::Exec
        | Verb::Fleet
        | Verb::Drain
        | Verb::Undrain
        | Verb::Forecast
        | Verb::Lost
        | Verb::Backup
        | Verb::Reclaim
        | Verb::Price
        | Verb::Plan
        | Verb::Mode
        | Verb::Events
        | Verb::Usage
        | Verb::MissingChunks
        | Verb::GetChunk => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn forwarded(verb: Verb, hops: u8) -> Result<ApiRequest, ApiError> {
        let caller = Caller::from_tokens("team", "user").unwrap();
        ApiRequest::forwarded(calls::Forward { caller, verb, hops }, Bytes::new())
    }

    #[test]
    fn another_region_cannot_submit_upload_or_read_the_audit_log() {
        for verb in [Verb::Submit, Verb::Resubmit, Verb::PutChunk, Verb::Audit] {
            assert_eq!(forwarded(verb, 1).err().unwrap().code, ErrorCode::Forbidden);
        }
    }

    #[test]
    fn a_forwarded_request_never_counts_as_a_clients_own() {
        assert!(forwarded(Verb::Fleet, 0).unwrap().is_forwarded());
    }
}
