//! Passes each step of an exec session to the node on which the job runs.

use sunward_domain::{JobSpec, RegionName};
use sunward_protocol::api::{ApiError, Base64, ErrorCode, ExecInput, ExecReply, ExecRequest, ExecStep};
use sunward_scheduler::region::AttemptLocation;

use crate::relay::{Relay, calls, to_json};

const MAX_SESSION_NAME_BYTES: usize = 64;
const MAX_STDIN_BYTES: usize = 32 << 10;

pub(super) struct ExecProxy {
    region: RegionName,
    relay: Relay,
}

impl ExecProxy {
    pub fn new(region: RegionName, relay: Relay) -> Self {
        Self { region, relay }
    }

    /// Sends one step to the node of the requested rank.
    /// The state machine gives out a `location` only to the job's owner, so the caller is already authorised.
    pub async fn step(&self, location: AttemptLocation, request: ExecRequest) -> Result<ExecReply, ApiError> {
        check_limits(&request).map_err(|problem| ErrorCode::InvalidRequest.because(problem))?;
        let ExecRequest { id, rank, session, step } = request;
        let Some(node) = location.nodes.get(usize::from(rank)) else {
            let message = format!("`rank`: {id} has ranks from 0 to {}", location.nodes.len() - 1);
            return Err(ErrorCode::InvalidRequest.because(message));
        };
        let call = calls::Exec { attempt: location.attempt, session };
        Ok(self.relay.call_node(&self.region, node, call, step).await?)
    }
}

fn check_limits(ExecRequest { session, step, .. }: &ExecRequest) -> Result<(), &'static str> {
    let is_printable = session.bytes().all(|byte| byte.is_ascii_graphic());
    if !is_printable || !(1..=MAX_SESSION_NAME_BYTES).contains(&session.len()) {
        return Err("`session` must be 1 to 64 ASCII letters, digits or punctuation marks");
    }
    match step {
        ExecStep::Write { input: ExecInput::Stdin(Base64(bytes)), .. } if bytes.len() > MAX_STDIN_BYTES => {
            Err("`stdin` may be at most 32 KiB")
        }
        ExecStep::Open { .. } if to_json(step).len() > JobSpec::MAX_BYTES => {
            Err("`command` may be at most 64 KiB")
        }
        _ => Ok(()),
    }
}
