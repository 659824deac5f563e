//! Accepts the planner's bookings: its decisions to keep a job waiting for cheaper capacity.

use sunward_domain::JobId;
use sunward_domain::reason::{Booking, Note};

use crate::region::env::Env;
use crate::region::outbox::Outbox;
use crate::region::state::{Jobs, PlanState};

/// Keeps a booking for a job that still waits. Each plan renews the booking, and the job's history gets it
/// only once.
pub fn accept(
    env: &Env,
    out: &mut Outbox,
    jobs: &mut Jobs,
    plan: &mut PlanState,
    id: JobId,
    booking: Booking,
) {
    let Some(job) = jobs.held(&id).filter(|job| job.progress.live().is_none()) else { return };
    if !matches!(job.progress.notes.last(), Some((_, Note::Booked(_)))) {
        jobs.note(env, out, &id, Note::Booked(booking.clone()));
    }
    plan.book(id, booking);
}
