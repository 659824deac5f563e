//! An array: a job that never runs, lets its tasks go a few at a time, and ends when they all have.

use std::collections::BTreeMap;

use sunward_domain::{Job, JobId, JobState};

use super::Region;

impl Region {
    pub(super) fn tasks_of(&self, array: &JobId) -> impl Iterator<Item = &Job> {
        self.jobs
            .range(array.with_task(Some(0))..=array.with_task(Some(u32::MAX)))
            .map(|(_, record)| &record.job)
    }

    pub(super) fn count_tasks(&self, array: &JobId) -> BTreeMap<JobState, usize> {
        let mut counts = BTreeMap::new();
        self.tasks_of(array).for_each(|task| *counts.entry(task.progress.state()).or_default() += 1);
        counts
    }

    pub(super) fn advance_array(&mut self, id: &JobId) {
        let array = self.job(id);
        let (has_ended, is_gated) = (array.progress.ending.is_some(), self.gate(array).is_some());
        let is_called_off = has_ended || array.progress.cancelled;
        let most = array
            .spec
            .array
            .as_ref()
            .and_then(|array| array.throttle)
            .map_or(usize::MAX, |most| most as usize);
        let tasks = self.census.arrays.entry(id.clone()).or_default();
        if tasks.throttled.is_empty() && tasks.under_way.is_empty() {
            self.census.arrays.remove(id);
            if !has_ended {
                self.end_array(id);
            }
        } else if is_called_off {
            if std::mem::replace(&mut tasks.are_called_off, true) {
                return;
            }
            let unfinished: Vec<_> = tasks.throttled.iter().chain(&tasks.under_way).copied().collect();
            unfinished.into_iter().for_each(|index| self.cancel(&id.with_task(Some(index))));
        } else if !is_gated {
            let room = most.saturating_sub(tasks.under_way.len());
            let let_go: Vec<_> = std::iter::from_fn(|| tasks.throttled.pop_first()).take(room).collect();
            tasks.under_way.extend(&let_go);
            let_go.into_iter().for_each(|index| self.let_task_go(&id.with_task(Some(index))));
        }
    }

    fn let_task_go(&mut self, task: &JobId) {
        let now = self.now;
        let progress = self.change(task);
        (progress.is_throttled, progress.settled_at) = (false, now);
        self.mark(task);
    }

    fn end_array(&mut self, id: &JobId) {
        let counts = self.count_tasks(id);
        let state = match self.job(id).progress.cancelled {
            false if counts.contains_key(&JobState::Failed) => JobState::Failed,
            false if !counts.contains_key(&JobState::Cancelled) => JobState::Succeeded,
            _ => JobState::Cancelled,
        };
        let worst_code = self.tasks_of(id).filter_map(|task| task.progress.ending.as_ref()?.exit_code).max();
        self.end_job(id, state, worst_code, describe(&counts));
    }
}

pub(super) fn describe(counts: &BTreeMap<JobState, usize>) -> String {
    let counts: Vec<_> = counts.iter().map(|(state, tasks)| format!("{tasks} {state}")).collect();
    format!("tasks: {}", counts.join(", "))
}
