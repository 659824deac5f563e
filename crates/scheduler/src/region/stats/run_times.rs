//! The estimate of a job's run time: the median of recent similar runs that lasted at least as long as it
//! has.

use std::collections::{BTreeMap, VecDeque};

use sunward_domain::demand::PastJob;
use sunward_domain::{Duration, Job, TeamName};

const RUNS_KEPT: usize = 15;
const GROUPS_KEPT: usize = 10_000;
/// The runs that a group needs before it is used. A group of jobs with the same name needs only one.
const MIN_RUNS: usize = 5;

/// What jobs of one team have in common, from the closest match to the loosest.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Similarity {
    Name(String),
    Limit(Duration),
    Team,
}

type Group = (TeamName, Similarity);

#[derive(Clone, Copy)]
struct Run {
    ran: Duration,
    limit: Duration,
}

#[derive(Default)]
pub struct RunTimes {
    /// The latest runs of each group, newest first.
    runs: BTreeMap<Group, VecDeque<Run>>,
    /// The groups in the order in which they were first seen, so that the oldest can be evicted.
    groups: VecDeque<Group>,
}

/// The groups that a job belongs to, closest match first.
fn groups_of(team: &TeamName, name: Option<&String>, limit: Duration) -> impl Iterator<Item = Group> {
    let by_name = name.cloned().map(Similarity::Name);
    let similarities = by_name.into_iter().chain([Similarity::Limit(limit), Similarity::Team]);
    similarities.map(|similarity| (team.clone(), similarity))
}

impl RunTimes {
    pub fn learn(&mut self, job: &Job, ran: Duration) {
        for group in groups_of(&job.owner.team, job.spec.name.as_ref(), job.terms.time) {
            let runs = self.runs_of(group);
            runs.push_front(Run { ran, limit: job.terms.time });
            runs.truncate(RUNS_KEPT);
        }
    }

    /// Learns from imported jobs, which are given oldest first. They never displace the region's own runs.
    pub fn learn_older(&mut self, jobs: &[PastJob]) {
        for PastJob { team, ran, limit, .. } in jobs.iter().rev() {
            for group in groups_of(team, None, *limit) {
                if self.groups.len() < GROUPS_KEPT {
                    let runs = self.runs_of(group);
                    runs.push_back(Run { ran: *ran, limit: *limit });
                    runs.truncate(RUNS_KEPT);
                }
            }
        }
    }

    fn runs_of(&mut self, group: Group) -> &mut VecDeque<Run> {
        if !self.runs.contains_key(&group) {
            if self.groups.len() == GROUPS_KEPT {
                self.groups.pop_front().and_then(|oldest| self.runs.remove(&oldest));
            }
            self.groups.push_back(group.clone());
        }
        self.runs.entry(group).or_default()
    }

    /// The job's expected total run time. With too little history it is the time limit.
    pub fn estimate(&self, job: &Job) -> Duration {
        let limit = job.terms.time;
        let done = job.progress.kept();
        let median = |group: Group| {
            let has_same_name = matches!(group.1, Similarity::Name(_));
            // Runs with another name may do different work, so only the fraction of their limit that they
            // used is applied to this job.
            let length =
                |run: &Run| if has_same_name { run.ran } else { limit * run.ran.per(run.limit).min(1.0) };
            let mut lengths: Vec<_> =
                self.runs.get(&group)?.iter().map(length).filter(|length| *length >= done).collect();
            if !has_same_name && lengths.len() < MIN_RUNS {
                return None;
            }
            lengths.sort_unstable();
            lengths.get(lengths.len() / 2).copied()
        };
        let estimate = groups_of(&job.owner.team, job.spec.name.as_ref(), limit).find_map(median);
        estimate.map_or(limit, |time| time.min(limit))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::region::testing::*;

    #[test]
    fn one_run_of_the_same_name_is_enough_and_other_jobs_need_five() {
        let env = env("");
        let named = |name: &str| job(&env, 1, &format!("name: {name}, time: 4h"));
        let mut run_times = RunTimes::default();

        run_times.learn(&named("train"), duration("1h"));
        assert_eq!(run_times.estimate(&named("train")), duration("1h"));
        assert_eq!(run_times.estimate(&named("eval")), duration("4h"));

        (0..4).for_each(|_| run_times.learn(&named("train"), duration("1h")));
        assert_eq!(run_times.estimate(&named("eval")), duration("1h"));
    }
}
