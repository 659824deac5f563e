//! The two ways into a running job: its owner's commands, and its secrets.

use std::collections::BTreeMap;

use bytes::Bytes;
use sunward_domain::{AttemptId, JobSpec, NodeName, Owner};
use sunward_protocol::api::{ApiError, Base64, Caller, ErrorCode, ExecInput, ExecRequest, ExecStep};
use sunward_scheduler::region::{AttemptLocation, Request, Response};

use super::Api;
use crate::config::read_secret;
use crate::relay::calls::{self, SecretValues};
use crate::relay::to_json;

const MAX_INPUT_BYTES: usize = 32 << 10;

impl Api {
    pub(crate) async fn exec(&self, place: AttemptLocation, request: ExecRequest) -> Result<Bytes, ApiError> {
        let ExecRequest { id, rank, session, step } = request;
        let problem = match &step {
            _ if !(1..=64).contains(&session.len())
                || !session.bytes().all(|byte| byte.is_ascii_graphic()) =>
            {
                Some("`session` must be 1 to 64 letters, digits and marks")
            }
            ExecStep::Write { input: ExecInput::Stdin(Base64(bytes)), .. }
                if bytes.len() > MAX_INPUT_BYTES =>
            {
                Some("`stdin` may be at most 32 KiB")
            }
            ExecStep::Open { .. } if to_json(&step).len() > JobSpec::MAX_BYTES => {
                Some("`command` passes 64 KiB")
            }
            _ => None,
        };
        problem.map_or(Ok(()), |problem| Err(ErrorCode::InvalidRequest.because(problem)))?;
        let no_rank = || {
            ErrorCode::InvalidRequest
                .because(format!("`rank`: {id} has ranks from 0 to {}", place.nodes.len() - 1))
        };
        let node = place.nodes.get(usize::from(rank)).ok_or_else(no_rank)?;
        let call = calls::Exec { attempt: place.attempt, session };
        Ok(to_json(&self.relay.call_node(&self.region, node, call, step).await?))
    }

    /// Only to a node on which that very attempt is placed now.
    pub(crate) async fn secrets(
        &self,
        node: &NodeName,
        owner: Owner,
        attempt: &AttemptId,
    ) -> Result<SecretValues, ApiError> {
        let secrets = match self
            .ask(&Caller::Member(owner), Request::AttemptLocation(attempt.job.clone()))
            .await?
        {
            Response::AttemptLocation(place) if place.attempt == *attempt && place.nodes.contains(node) => {
                place.secrets
            }
            _ => return Err(ErrorCode::Forbidden.because(format!("{attempt} is not placed on {node}"))),
        };
        let values = secrets.into_iter().map(|(variable, name)| {
            let absent = |problem| ErrorCode::NotFound.because(format!("{} has no value for the secret {name}, as {problem}; an operator puts it in secrets/{name}", self.region));
            Ok((variable, read_secret(&self.site, &name).map_err(absent)?))
        });
        Ok(SecretValues(values.collect::<Result<BTreeMap<_, _>, ApiError>>()?))
    }
}
