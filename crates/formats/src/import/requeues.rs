//! Merging the runs of a requeued job into one.

use super::{Assumed, RowCounts, Run, RunState, Skipped};

/// Removes duplicate runs, and sorts the rest by job and then by time.
pub(super) fn without_repeats(mut runs: Vec<Run>, skipped: &mut RowCounts<Skipped>) -> Vec<Run> {
    // If two exports both contain a run, sort the more recent record first, so that it is kept.
    runs.sort_by(|a, b| {
        let order =
            |run: &Run| (run.submit, run.start.is_none(), run.start, std::cmp::Reverse((run.state, run.ran)));
        (&a.cluster, &a.id, order(a)).cmp(&(&b.cluster, &b.id, order(b)))
    });
    runs.dedup_by(|later, first| {
        let is_same = is_same_job(first, later)
            && later.submit == first.submit
            && (later.start.is_none() || later.start == first.start);
        if is_same {
            skipped.add(Skipped::Repeated, later.line);
        }
        is_same
    });
    runs
}

/// Merges the runs of each requeued job, given the output of `without_repeats`. The merged run has the first
/// submit time and the sum of the run times.
pub(super) fn join(mut runs: Vec<Run>) -> Vec<Run> {
    runs.dedup_by(|later, job| {
        let is_continuation =
            is_same_job(job, later) && matches!(job.state, RunState::Requeued | RunState::Interrupted);
        if is_continuation {
            job.ran += later.ran;
            job.state = later.state;
            job.limit = later.limit.or(job.limit);
            if later.gpus > job.gpus {
                job.gpus = later.gpus;
                job.nodes = later.nodes;
            }
            if !job.assumed.contains(&Assumed::Requeued) {
                job.assumed.push(Assumed::Requeued);
            }
        }
        is_continuation
    });
    runs
}

fn is_same_job(a: &Run, b: &Run) -> bool {
    (&a.cluster, &a.id) == (&b.cluster, &b.id)
}
