//! The estimate of a job's run time: the mean of recent similar runs that lasted longer than it has so far.
//!
//! Costs and loads are sums over jobs, so they need the mean. The median of real run times is far below it.

use std::collections::{BTreeMap, VecDeque};

use sunward_domain::demand::PastJob;
use sunward_domain::{Duration, Job, TeamName};

const RUNS_KEPT: usize = 100;
const GROUPS_KEPT: usize = 2_000;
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

    /// The expected total run time of a job that has run for `done`. `None` if too few similar jobs ran so long.
    pub fn estimate(&self, job: &Job, done: Duration) -> Option<Duration> {
        let limit = job.terms.time;
        let mean = |group: Group| {
            let has_same_name = matches!(group.1, Similarity::Name(_));
            // Runs with another name may do different work, so only the fraction of their limit that they
            // used is applied to this job.
            let length =
                |run: &Run| if has_same_name { run.ran } else { limit * run.ran.per(run.limit).min(1.0) };
            let longer = self.runs.get(&group)?.iter().map(length).filter(|length| *length > done);
            let (count, total) =
                longer.fold((0, Duration::ZERO), |(count, total), length| (count + 1, total + length));
            (count >= if has_same_name { 1 } else { MIN_RUNS }).then(|| total * (1.0 / count as f64))
        };
        let estimate = groups_of(&job.owner.team, job.spec.name.as_ref(), limit).find_map(mean);
        estimate.map(|time| time.min(limit))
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
        assert_eq!(run_times.estimate(&named("train"), Duration::ZERO), Some(duration("1h")));
        assert_eq!(run_times.estimate(&named("eval"), Duration::ZERO), None);

        (0..4).for_each(|_| run_times.learn(&named("train"), duration("1h")));
        assert_eq!(run_times.estimate(&named("eval"), Duration::ZERO), Some(duration("1h")));
    }
}
