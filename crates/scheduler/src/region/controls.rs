//! Changes that users make to a job after submitting it.

use sunward_domain::reason::{Note, WhyMove};
use sunward_domain::{Duration, Job, JobId, JobState, RegionName, Terms};
use sunward_protocol::api::{ApiError, Caller, ErrorCode, UpdateRequest};

use super::Region;

fn conflict(message: String) -> Result<(), ApiError> {
    Err(ErrorCode::Conflict.because(message))
}

impl Region {
    fn check_changeable(&self, id: &JobId) -> Result<(), ApiError> {
        let progress = &self.job(id).progress;
        if progress.ending.is_some() || progress.cancelled {
            return conflict(format!("{id} has ended or been cancelled"));
        }
        let busy = || {
            ErrorCode::Unavailable.because(format!("{id} is being handed to {}; try again", progress.holder))
        };
        self.holds(id).then_some(()).ok_or_else(busy)
    }

    pub(super) fn migrate(&mut self, caller: &Caller, id: &JobId, to: RegionName) -> Result<(), ApiError> {
        let target =
            self.topology.known_region(&to).map_err(|problem| ErrorCode::InvalidRequest.because(problem))?;
        let job = self.job(id);
        if job.is_array() {
            return conflict(format!("{id} is an array; name one of its tasks, such as {id}.0"));
        }
        let bound_for = self.moves.get(id).map(|moving| &moving.to).filter(|to| **to != self.name);
        if job.progress.ending.is_none() && bound_for.unwrap_or(&job.progress.holder) == &to {
            return Ok(());
        }
        self.check_changeable(id)?;
        if let Some(why) = self.gate(job) {
            return conflict(format!("{id} cannot move yet: {why}"));
        }
        self.check_runnable(
            &job.needs(&self.policy),
            id,
            [target].into_iter(),
            &format!("{id} cannot go to {to}"),
        )?;
        if let Some(why) = self.bar_to_handoff(id, &to).filter(|_| to != self.name) {
            return conflict(format!("{id} cannot go to {to}: {why}"));
        }
        self.drop_move(id);
        self.mark(id);
        if to != self.name {
            self.begin_handoff(id, to, None, WhyMove::Asked { by: caller.user().clone() });
        }
        Ok(())
    }

    /// For an array, also changes those of its unfinished tasks that are in this region.
    pub(super) fn update(&mut self, caller: &Caller, request: &UpdateRequest) -> Result<(), ApiError> {
        let id = &request.id;
        self.check_changeable(id)?;
        request
            .deadline
            .map_or(Ok(()), |deadline| self.check_ahead("deadline", deadline.resolve(self.now)))?;
        if request.time == Some(Duration::ZERO) {
            return Err(ErrorCode::InvalidRequest.because("`time` must be more than zero"));
        }
        if request.hold == Some(true) && self.job(id).progress.state() == JobState::Running {
            return conflict(format!("{id} is running; only a job that waits can be held"));
        }
        let array = id.with_task(None);
        if request.hold == Some(false)
            && id.task.is_some()
            && self.jobs.get(&array).is_some_and(|array| array.job.progress.is_held)
        {
            return conflict(format!("the whole array is held; release {array}"));
        }
        if let Some(time) = request.time.filter(|_| self.job(id).progress.live().is_none()) {
            let lengthened = Job { terms: Terms { time, ..self.job(id).terms }, ..self.job(id).clone() };
            self.check_maintenance(&self.queue_terms(&lengthened, self.now).request)?;
        }
        let tasks = self.tasks_of(id).filter(|_| id.task.is_none()).map(|task| task.id.clone());
        let ids: Vec<_> =
            tasks.filter(|task| self.check_changeable(task).is_ok()).chain([id.clone()]).collect();
        if let Some(why) = request.time.and_then(|time| self.over_cap_with_limit(&ids, time)) {
            return conflict(format!("{id} is on rented nodes, and {why}"));
        }
        ids.iter().for_each(|id| self.apply_update(caller, id, request));
        Ok(())
    }

    fn apply_update(&mut self, caller: &Caller, id: &JobId, request: &UpdateRequest) {
        let (now, mut changes) = (self.now, Vec::new());
        let job = &mut self.jobs.get_mut(id).expect("it is held").job;
        if let Some(time) = request.time {
            job.terms.time = time;
            if time > self.policy.queue.express {
                self.census.leave_express(job);
            }
            changes.push(format!("set its time limit to {time}"));
        }
        if let Some(deadline) = request.deadline.map(|deadline| deadline.resolve(now)) {
            job.terms.deadline = Some(deadline);
            changes.push(format!("set its deadline to {deadline}"));
        }
        if let Some(priority) = request.priority {
            job.terms.priority = priority;
            changes.push(format!("set its priority to {priority}"));
        }
        if let Some(hold) =
            request.hold.filter(|hold| *hold != job.progress.is_held && job.progress.live().is_none())
        {
            (job.progress.is_held, job.progress.settled_at) = (hold, now);
            changes.push(if hold { "held it" } else { "released it" }.into());
            self.drop_move(id);
        }
        if !changes.is_empty() {
            self.note(id, Note::Changed { by: caller.user().clone(), what: changes.join(", and ") });
            self.mark(id);
        }
    }
}
