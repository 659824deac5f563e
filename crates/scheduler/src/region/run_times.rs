//! How long a job is likely to run: the median of its team's last runs under the same name.

use std::collections::{BTreeMap, VecDeque};

use sunward_domain::{Duration, Job, TeamName};

const RUNS_KEPT: usize = 9;
const NAMES_KEPT: usize = 10_000;

#[derive(Default)]
pub(super) struct RunTimes {
    runs: BTreeMap<(TeamName, String), VecDeque<Duration>>,
    /// Oldest first.
    names: VecDeque<(TeamName, String)>,
}

fn key(job: &Job) -> Option<(TeamName, String)> {
    Some((job.owner.team.clone(), job.spec.name.clone()?))
}

impl RunTimes {
    pub fn learn(&mut self, job: &Job, ran: Duration) {
        let Some(key) = key(job) else { return };
        let runs = self.runs.entry(key.clone()).or_insert_with(|| {
            self.names.push_back(key);
            VecDeque::new()
        });
        runs.push_front(ran);
        runs.truncate(RUNS_KEPT);
        if self.names.len() > NAMES_KEPT {
            self.names.pop_front().and_then(|oldest| self.runs.remove(&oldest));
        }
    }

    /// With nothing to go by, the time limit.
    pub fn estimate(&self, job: &Job) -> Duration {
        let mut runs: Vec<_> =
            key(job).and_then(|key| self.runs.get(&key)).into_iter().flatten().copied().collect();
        runs.sort_unstable();
        runs.get(runs.len() / 2).map_or(job.terms.time, |median| job.terms.time.min(*median))
    }
}
