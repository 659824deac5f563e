//! Refuses a request whose job id has been given twice, as after a late restore. Whoever follows the job that had
//! the id first would otherwise read, wait for or cancel the other one.

use sunward_domain::{Duration, JobId};
use sunward_protocol::api::{ApiError, Caller, ErrorCode};

use super::routing;
use crate::region::env::Env;
use crate::region::interface::{Counters, Request};
use crate::region::state::Jobs;

/// How long the id is refused to the team of the renumbered job.
const REFUSAL_PERIOD: Duration = Duration::hours(1);

pub fn check(
    env: &Env,
    counters: &Counters,
    jobs: &Jobs,
    caller: &Caller,
    request: &Request,
) -> Result<(), ApiError> {
    let (Some(renumbering), Caller::Member(owner)) = (counters.renumbering, caller) else { return Ok(()) };
    // A node asks for an attempt's location on the owner's behalf, when it needs the job's secrets.
    let id = routing::job_of(request).filter(|_| !matches!(request, Request::AttemptLocation(_)));
    let Some(id) = id else { return Ok(()) };
    let until = renumbering.at + REFUSAL_PERIOD;
    if id.home != env.name || id.serial > renumbering.last_job || until <= env.now {
        return Ok(());
    }
    let new_id = JobId { serial: id.serial + renumbering.offset, ..id.clone() };
    if jobs.end_state(&new_id, &owner.team).is_none() {
        return Ok(());
    }
    Err(ErrorCode::Conflict.because(format!(
        "{} has been restored, and the job that it last accepted as {id} is now {new_id}; until {until}, only an operator can name an earlier job {id}",
        env.name
    )))
}
