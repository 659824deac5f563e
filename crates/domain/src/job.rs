//! A job as its holder stores it: what was asked, the terms fixed at submit, and what has happened.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::reason::{Note, Stop};
use crate::{
    Account, AttemptId, Checkpoints, ClusterName, Dependency, Duration, FileSet, JobId, JobSpec, JobState,
    Needs, NodeName, Outcome, Owner, Policy, RegionName, Shape, TeamName, Timestamp, is_default,
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub owner: Owner,
    pub spec: Arc<JobSpec>,
    pub terms: Terms,
    pub progress: Progress,
}

/// Defaults as they stood at submit, so that a later policy does not change a job. Only `update` does.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    pub submitted_at: Timestamp,
    pub time: Duration,
    pub grace: Duration,
    pub deadline: Option<Timestamp>,
    pub priority: i16,
    /// For an exclusive job: how long it may run on after its region has last said so.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub permit: Option<Duration>,
}

/// Everything about a job that changes. Only the holder writes it, and it reports it to the home.
/// A region may have a million of these, so the large parts that a waiting job lacks are boxed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub holder: RegionName,
    /// Rises with each handoff.
    #[serde(default, skip_serializing_if = "is_default")]
    pub epoch: u32,
    /// Rises with each change.
    #[serde(default, skip_serializing_if = "is_default")]
    pub revision: u64,
    pub changed_at: Timestamp,
    /// When the job last started, stopped or changed hands.
    pub settled_at: Timestamp,
    /// The latest `MAX_ATTEMPTS`, oldest first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub attempts: Vec<Attempt>,
    /// Complete and verified in the holder's store.
    #[serde(default, skip_serializing_if = "is_default")]
    pub checkpoint: Option<Checkpoint>,
    /// The one to fall back on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub previous_checkpoint: Option<Box<Checkpoint>>,
    /// The region whose store has that one, if it is not the holder.
    #[serde(default, skip_serializing_if = "is_default")]
    pub previous_in: Option<RegionName>,
    /// The two have changed places, as a resume from the newer failed at once.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_fallen_back: bool,
    /// It has been seen to save when it is signalled.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_saved_on_signal: bool,
    /// It has asked for a commit, so nothing else is taken for a save.
    #[serde(default, skip_serializing_if = "is_default")]
    pub asks_for_commits: bool,
    /// The job from which it was resubmitted, or the first of several. Its folders keep that job's name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub continues: Option<Box<JobId>>,
    /// Which of its files could not be stored, and where they are kept.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unstored: Option<Box<str>>,
    /// For each region that has handed the job over, the checkpoint that it had then. Oldest first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub left_behind: Vec<(RegionName, Checkpoint)>,
    /// Its holder is fetching the last of those, to resume from.
    #[serde(rename = "is_salvaging", default, skip_serializing_if = "is_default")]
    pub is_recovering_checkpoint: bool,
    /// The number of its home's latest roll call, as the region that last handed it over knew it.
    #[serde(rename = "roll_call", default, skip_serializing_if = "is_default")]
    pub sync_number: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub outputs: Option<Box<FileSet>>,
    /// Regions other than the home that have a copy of the inputs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub inputs_in: Vec<RegionName>,
    /// Attempts that failed by themselves, which is what `retries` limits.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failures: u16,
    #[serde(default, skip_serializing_if = "is_default")]
    pub cancelled: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_held: bool,
    /// A task that its array has not let go yet.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_throttled: bool,
    /// Dependencies that are not met yet.
    #[serde(default, skip_serializing_if = "is_default")]
    pub awaits: Vec<Dependency>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub not_before: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub ending: Option<Box<Ending>>,
    /// The latest `MAX_NOTES` decisions, oldest first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub notes: Vec<(Timestamp, Note)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub files: FileSet,
    /// The work that it holds, over all attempts.
    pub kept: Duration,
    pub committed_at: Timestamp,
    /// For a save that was noticed, which the job has not vouched for: the size of its largest file.
    #[serde(default, skip_serializing_if = "is_default")]
    pub noticed_bytes: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub number: u32,
    pub region: RegionName,
    pub cluster: ClusterName,
    pub nodes: u16,
    pub placed_at: Timestamp,
    /// When every rank's process had started.
    pub running_since: Option<Timestamp>,
    pub resumed_from: Option<Checkpoint>,
    /// Dropped when the attempt ends, to keep the record small.
    pub placement: Option<Placement>,
    /// Our record of having asked it to stop. This decides a requeue, never the exit code.
    pub stop: Option<Stop>,
    /// The serial of the last checkpoint that this attempt asked for and the region answered.
    pub last_request: u32,
    /// How long it had run when it made the last save that was committed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub saved_after: Option<Duration>,
    /// Its work after that, if the job had to run again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lost: Duration,
    pub ended_at: Option<Timestamp>,
    pub outcome: Option<Outcome>,
    pub exit_code: Option<i32>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    /// One for each rank, in order.
    pub slots: Arc<[Slot]>,
    pub priority: u16,
    /// Teams that were waiting for their share when it was placed, and lost to it fairly.
    pub safe_from: Vec<TeamName>,
    pub master_addr: String,
    pub master_port: u16,
}

/// Devices on one node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    pub node: NodeName,
    pub gpus: Vec<u16>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub at: Timestamp,
    pub state: JobState,
    pub exit_code: Option<i32>,
    pub reason: String,
}

impl Job {
    pub fn new(id: JobId, owner: Owner, spec: JobSpec, policy: &Policy, now: Timestamp) -> Self {
        let terms = Terms {
            submitted_at: now,
            time: spec.time.unwrap_or(if policy.class(spec.class).restarts {
                Duration::LONGEST
            } else {
                policy.jobs.time
            }),
            priority: spec.priority,
            permit: spec.exclusive.then_some(policy.timing.node_timeout),
            grace: spec.grace.unwrap_or(policy.jobs.grace),
            deadline: spec.deadline.map(|deadline| deadline.resolve(now)),
        };
        let progress = Progress {
            holder: id.home.clone(),
            epoch: 0,
            revision: 0,
            changed_at: now,
            settled_at: now,
            attempts: Vec::new(),
            checkpoint: None,
            previous_checkpoint: None,
            previous_in: None,
            has_fallen_back: false,
            has_saved_on_signal: false,
            asks_for_commits: false,
            continues: None,
            unstored: None,
            left_behind: Vec::new(),
            is_recovering_checkpoint: false,
            sync_number: 0,
            outputs: None,
            inputs_in: Vec::new(),
            failures: 0,
            cancelled: false,
            is_held: spec.hold,
            is_throttled: false,
            awaits: spec.after.clone(),
            not_before: spec.start_after.map(|time| time.resolve(now)),
            ending: None,
            notes: Vec::new(),
        };
        Self { id, owner, spec: Arc::new(spec), terms, progress }
    }

    /// As it runs, or the least that it can start with.
    pub fn shape(&self) -> Shape {
        let spec = &self.spec;
        Shape {
            nodes: self.progress.live().map_or(spec.nodes.least, |attempt| attempt.nodes),
            gpus: spec.gpus.amount,
            cpus: spec.cpus,
            memory: spec.memory,
        }
    }

    pub fn needs(&self, policy: &Policy) -> Needs {
        let class = policy.class(self.spec.class);
        Needs {
            shape: Shape { nodes: self.spec.nodes.least, ..self.shape() },
            gpu_memory: self.spec.gpu_memory,
            labels: self.spec.labels.clone(),
            gpu_model: self.spec.gpus.model.clone(),
            regions: self.spec.regions.clone(),
            residency: self.spec.residency.clone(),
            datasets: self.spec.datasets.clone(),
            secrets: self.spec.secrets.values().cloned().collect(),
            has_image: self.spec.image.is_some(),
            mounts: self.spec.mounts.keys().cloned().collect(),
            max_latency: self.spec.max_latency,
            stays_home: class.stays_home,
            may_use_spot: class.spot
                && (self.can_resume() || self.terms.time <= policy.renting.unsaved_on_spot),
        }
    }

    pub fn account(&self) -> Account {
        Account {
            team: self.owner.team.clone(),
            project: self.spec.project.clone(),
            user: self.owner.user.clone(),
        }
    }

    /// The array itself, which never runs. Its tasks are jobs of their own.
    pub fn is_array(&self) -> bool {
        self.spec.array.is_some() && self.id.task.is_none()
    }

    /// Dependencies, a start time and a hold at submit are the array's to wait for.
    pub fn task(&self, index: u32) -> Self {
        let progress = Progress {
            is_throttled: true,
            is_held: false,
            awaits: Vec::new(),
            not_before: None,
            ..self.progress.clone()
        };
        Self { id: self.id.with_task(Some(index)), progress, ..self.clone() }
    }

    pub fn can_resume(&self) -> bool {
        self.spec.resumable || self.progress.checkpoint.is_some()
    }

    /// Whether a signal can be expected to make it save.
    pub fn saves_on_signal(&self) -> bool {
        self.spec.resumable && (!self.is_watched() || self.progress.has_saved_on_signal)
    }

    /// Whether its own saves are committed once they have settled.
    pub fn is_watched(&self) -> bool {
        self.spec.resumable && self.spec.checkpoints == Checkpoints::Auto && !self.progress.asks_for_commits
    }

    pub fn live_attempt_id(&self) -> Option<AttemptId> {
        self.progress.live().map(|attempt| attempt.id(&self.id))
    }
}

impl Attempt {
    pub fn new(
        number: u32,
        region: RegionName,
        cluster: ClusterName,
        placement: Placement,
        now: Timestamp,
    ) -> Self {
        Self {
            number,
            region,
            cluster,
            nodes: placement.slots.len() as u16,
            placed_at: now,
            running_since: None,
            resumed_from: None,
            placement: Some(placement),
            stop: None,
            last_request: 0,
            saved_after: None,
            lost: Duration::ZERO,
            ended_at: None,
            outcome: None,
            exit_code: None,
        }
    }

    pub fn id(&self, job: &JobId) -> AttemptId {
        AttemptId { job: job.clone(), number: self.number, placed_at: self.placed_at }
    }

    /// The work in the checkpoint that it resumed from.
    pub fn kept_before(&self) -> Duration {
        self.resumed_from.map_or(Duration::ZERO, |checkpoint| checkpoint.kept)
    }
}

impl Progress {
    const MAX_ATTEMPTS: usize = 500;
    const MAX_NOTES: usize = 40;

    pub fn state(&self) -> JobState {
        match (&self.ending, self.live()) {
            (Some(ending), _) => ending.state,
            (None, Some(_)) => JobState::Running,
            (None, None) => JobState::Pending,
        }
    }

    /// The attempt that has not ended, if any.
    pub fn live(&self) -> Option<&Attempt> {
        self.attempts.last().filter(|attempt| attempt.outcome.is_none())
    }

    pub fn live_mut(&mut self) -> Option<&mut Attempt> {
        self.attempts.last_mut().filter(|attempt| attempt.outcome.is_none())
    }

    /// Since when nothing but the lack of room has kept it from running.
    pub fn waiting_since(&self) -> Timestamp {
        self.settled_at.max(self.not_before.unwrap_or_default())
    }

    pub fn attempts_made(&self) -> u32 {
        self.attempts.last().map_or(0, |attempt| attempt.number)
    }

    pub fn kept(&self) -> Duration {
        self.checkpoint.map_or(Duration::ZERO, |checkpoint| checkpoint.kept)
    }

    /// Notes that `region` keeps a copy of the checkpoint as it is now.
    pub fn leave_checkpoint_in(&mut self, region: &RegionName) {
        if let Some(checkpoint) = self.checkpoint {
            self.left_behind.retain(|(place, _)| place != region);
            self.left_behind.push((region.clone(), checkpoint));
        }
    }

    /// Makes `checkpoint`, which lies in the store of `region`, the one to resume from. If that is not the
    /// holder's, the job waits for a copy.
    pub fn resume_from(&mut self, checkpoint: Checkpoint, region: Option<RegionName>) {
        match region.filter(|region| *region != self.holder) {
            None => self.checkpoint = Some(checkpoint),
            Some(region) => {
                self.left_behind.push((region, checkpoint));
                self.checkpoint = None;
                self.is_recovering_checkpoint = true;
            }
        }
    }

    /// Swaps the checkpoint with the one before. Returns false if there is none.
    pub fn fall_back(&mut self) -> bool {
        let Some(previous) = self.previous_checkpoint.take() else { return false };
        self.previous_checkpoint = self.checkpoint.map(Box::new);
        let region = self.previous_in.take();
        self.resume_from(*previous, region);
        true
    }

    pub fn add_attempt(&mut self, attempt: Attempt) {
        push_bounded(&mut self.attempts, attempt, Self::MAX_ATTEMPTS);
    }

    pub fn note(&mut self, at: Timestamp, note: Note) {
        push_bounded(&mut self.notes, (at, note), Self::MAX_NOTES);
    }

    /// An upper bound on the written size that is cheap to take.
    pub fn size_bound(&self) -> usize {
        let slots = self.live().map_or(0, |attempt| usize::from(attempt.nodes));
        4096 + 800 * self.attempts.len() + 1024 * self.notes.len() + 256 * (slots + self.left_behind.len())
    }
}

fn push_bounded<T>(items: &mut Vec<T>, item: T, most: usize) {
    if items.len() == most {
        items.remove(0);
    }
    // Most jobs have one attempt and two notes, and a finished job is kept for a long time.
    items.reserve_exact(1);
    items.push(item);
}
