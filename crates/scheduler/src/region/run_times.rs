//! How long a job is likely to run: the median of the last runs most like it that got as far as it has.

use std::collections::{BTreeMap, VecDeque};

use sunward_domain::demand::PastJob;
use sunward_domain::{Duration, Job, TeamName};

const RUNS_KEPT: usize = 15;
const KINDS_KEPT: usize = 10_000;
/// One run under the same name says much. Of looser likenesses it takes this many.
const RUNS_TO_TRUST: usize = 5;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Likeness {
    Name(String),
    Limit(Duration),
    Team,
}

type Kind = (TeamName, Likeness);

#[derive(Clone, Copy)]
struct Run {
    ran: Duration,
    limit: Duration,
}

#[derive(Default)]
pub(super) struct RunTimes {
    /// Newest first.
    runs: BTreeMap<Kind, VecDeque<Run>>,
    /// Oldest first.
    kinds: VecDeque<Kind>,
}

/// The closest first.
fn kinds(team: &TeamName, name: Option<&String>, limit: Duration) -> impl Iterator<Item = Kind> {
    let likenesses =
        name.cloned().map(Likeness::Name).into_iter().chain([Likeness::Limit(limit), Likeness::Team]);
    likenesses.map(|likeness| (team.clone(), likeness))
}

impl RunTimes {
    pub fn learn(&mut self, job: &Job, ran: Duration) {
        for kind in kinds(&job.owner.team, job.spec.name.as_ref(), job.terms.time) {
            let runs = self.runs_of(kind);
            runs.push_front(Run { ran, limit: job.terms.time });
            runs.truncate(RUNS_KEPT);
        }
    }

    /// Imported jobs, oldest first, fill what room the region's own have left.
    pub fn learn_older(&mut self, jobs: &[PastJob]) {
        for PastJob { team, ran, limit, .. } in jobs.iter().rev() {
            for kind in kinds(team, None, *limit) {
                if self.kinds.len() < KINDS_KEPT {
                    let runs = self.runs_of(kind);
                    runs.push_back(Run { ran: *ran, limit: *limit });
                    runs.truncate(RUNS_KEPT);
                }
            }
        }
    }

    fn runs_of(&mut self, kind: Kind) -> &mut VecDeque<Run> {
        if !self.runs.contains_key(&kind) {
            if self.kinds.len() == KINDS_KEPT {
                self.kinds.pop_front().and_then(|oldest| self.runs.remove(&oldest));
            }
            self.kinds.push_back(kind.clone());
        }
        self.runs.entry(kind).or_default()
    }

    /// With nothing to go by, the time limit.
    pub fn estimate(&self, job: &Job) -> Duration {
        let (limit, done) = (job.terms.time, job.progress.kept());
        let median = |kind: Kind| {
            let is_namesake = matches!(kind.1, Likeness::Name(_));
            // Jobs of other names tell only what share of its limit a job uses.
            let length =
                |run: &Run| if is_namesake { run.ran } else { limit * run.ran.per(run.limit).min(1.0) };
            let mut lengths: Vec<_> =
                self.runs.get(&kind)?.iter().map(length).filter(|length| *length >= done).collect();
            lengths.sort_unstable();
            lengths.get(lengths.len() / 2).copied().filter(|_| is_namesake || lengths.len() >= RUNS_TO_TRUST)
        };
        kinds(&job.owner.team, job.spec.name.as_ref(), limit)
            .find_map(median)
            .map_or(limit, |time| time.min(limit))
    }
}
