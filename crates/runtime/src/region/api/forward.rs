//! Forwards a request to the region that can answer it, within a limit on hops.

use bytes::Bytes;
use futures::future::join_all;
use sunward_domain::RegionName;
use sunward_protocol::api::{ApiError, ErrorCode};

use super::request::ApiRequest;
use crate::relay::{CallError, Relay};

/// The most times that a request is forwarded: to the job's home, from there to its holder, and once more
/// if the job has just moved.
const MAX_HOPS: u8 = 3;

pub(super) struct Forwarder {
    relay: Relay,
}

impl Forwarder {
    pub fn new(relay: Relay) -> Self {
        Self { relay }
    }

    /// Forwards a request to one region, and returns that region's reply.
    pub async fn forward(&self, region: &RegionName, request: &ApiRequest) -> Result<Bytes, ApiError> {
        if request.hops() >= MAX_HOPS {
            return Err(ErrorCode::Unavailable.because("the job is moving between regions; try again"));
        }
        Ok(self.send(region, request, request.hops() + 1).await?)
    }

    /// Forwards a request about a job whose home is lost to all `candidates`, and returns the holder's reply.
    pub async fn forward_to_holder(
        &self,
        candidates: &[RegionName],
        request: &ApiRequest,
    ) -> Result<Bytes, ApiError> {
        if request.hops() >= MAX_HOPS {
            return holders_reply(Vec::new());
        }
        // The hop count is set to the limit, so that no candidate forwards the request again.
        holders_reply(join_all(candidates.iter().map(|region| self.send(region, request, MAX_HOPS))).await)
    }

    async fn send(&self, region: &RegionName, request: &ApiRequest, hops: u8) -> Result<Bytes, CallError> {
        self.relay.call(region, request.to_call(hops), request.body.clone()).await
    }
}

/// Picks the first reply that is not an `unavailable` error, which is what a region without the job returns.
/// If there is no such reply, the error lists the regions that did not answer, with the causes.
fn holders_reply(replies: Vec<Result<Bytes, CallError>>) -> Result<Bytes, ApiError> {
    let mut message =
        String::from("the job's home has been declared lost, and no region that answers holds the job");
    for reply in replies {
        match reply {
            Err(error @ CallError::NoAnswer { .. }) => message += &format!("; {}", ApiError::from(error)),
            Err(error) if error.code() == ErrorCode::Unavailable => {}
            reply => return Ok(reply?),
        }
    }
    Err(ErrorCode::Unavailable.because(message))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::relay::NoAnswer;

    fn timed_out() -> Result<Bytes, CallError> {
        Err(CallError::NoAnswer {
            callee: "region oslo".into(),
            source: NoAnswer::TimedOut(Duration::from_secs(3)),
        })
    }

    fn refused(code: ErrorCode) -> Result<Bytes, CallError> {
        Err(CallError::Refused(code.because("refused")))
    }

    #[test]
    fn the_holders_reply_is_returned_even_if_it_is_a_refusal() {
        let reply = holders_reply(vec![timed_out(), refused(ErrorCode::Unavailable), Ok("status".into())]);
        let refusal = holders_reply(vec![timed_out(), refused(ErrorCode::Forbidden)]);

        assert_eq!(reply.unwrap(), "status");
        assert_eq!(refusal.unwrap_err().code, ErrorCode::Forbidden);
    }

    #[test]
    fn without_a_holder_the_error_names_the_regions_that_did_not_answer() {
        let error = holders_reply(vec![refused(ErrorCode::Unavailable), timed_out()]).unwrap_err();

        assert_eq!(error.code, ErrorCode::Unavailable);
        assert!(
            error.message.ends_with("job; region oslo did not answer: the call timed out after 3s"),
            "{error}"
        );
    }
}
