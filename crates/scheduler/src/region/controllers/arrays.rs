//! Runs an array: releases its tasks up to its throttle, passes a cancel on to them, and ends when they all
//! have.

use std::collections::BTreeMap;

use sunward_domain::{JobId, JobState};

use super::endings::JobEnd;
use crate::region::env::Env;
use crate::region::outbox::Outbox;
use crate::region::rules::phase::Phase;
use crate::region::state::{ArrayStep, Jobs};

pub fn reconcile(env: &Env, out: &mut Outbox, jobs: &mut Jobs, id: &JobId) -> Option<JobEnd> {
    let may_release = Phase::of(env, jobs, id) == Phase::Array;
    let task = |index| id.with_task(Some(index));
    match jobs.step_array(id, may_release) {
        ArrayStep::Wait => {}
        ArrayStep::Release(indices) => {
            for task in indices.into_iter().map(task) {
                let progress = jobs.edit(env, &task);
                progress.is_throttled = false;
                progress.settled_at = env.now;
                out.enqueue(&task);
            }
        }
        ArrayStep::Cancel(indices) => {
            indices.into_iter().for_each(|index| jobs.cancel(env, out, &task(index)))
        }
        ArrayStep::AllEnded => return jobs[id].progress.ending.is_none().then(|| end_of(jobs, id)),
    }
    None
}

fn end_of(jobs: &Jobs, array: &JobId) -> JobEnd {
    let counts = jobs.count_tasks(array);
    let state = if jobs[array].progress.cancelled {
        JobState::Cancelled
    } else {
        let mut worst_first = [JobState::Failed, JobState::Cancelled].into_iter();
        worst_first.find(|state| counts.contains_key(state)).unwrap_or(JobState::Succeeded)
    };
    let exit_code = jobs.tasks_of(array).filter_map(|task| task.progress.ending.as_ref()?.exit_code).max();
    JobEnd { state, exit_code, reason: describe(&counts) }
}

/// The tasks in each state, as in "tasks: 3 running, 5 succeeded".
pub fn describe(counts: &BTreeMap<JobState, usize>) -> String {
    let counts: Vec<_> = counts.iter().map(|(state, tasks)| format!("{tasks} {state}")).collect();
    format!("tasks: {}", counts.join(", "))
}
