//! A job as its holder stores it: the specification, the terms fixed at submission, and the progress so far.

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

/// A job's settings, with the policy's defaults filled in at submission. A later change of policy does not
/// affect them; only an update request does.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    pub submitted_at: Timestamp,
    /// The time limit on kept work, summed over all attempts.
    pub time: Duration,
    pub grace: Duration,
    pub deadline: Option<Timestamp>,
    /// The priority among the user's own jobs of the same class.
    pub priority: i16,
    /// The length of an exclusive job's permit: how long the job may keep running after its region last
    /// confirmed that it may. `None` for other jobs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub permit: Option<Duration>,
}

/// The mutable state of a job. Only the holder writes it, and the holder reports it to the home.
///
/// A region may hold a million of these, so the large fields that a waiting job lacks are boxed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The one region that may run the job at present.
    pub holder: RegionName,
    /// A counter that increases with each handoff.
    #[serde(default, skip_serializing_if = "is_default")]
    pub epoch: u32,
    /// A counter that increases with each change to this state.
    #[serde(default, skip_serializing_if = "is_default")]
    pub revision: u64,
    pub changed_at: Timestamp,
    /// When the job last started, stopped or was handed off.
    pub settled_at: Timestamp,
    /// When the job was handed to its holder, until it first starts there.
    #[serde(default, skip_serializing_if = "is_default")]
    pub arrived_at: Option<Timestamp>,
    /// The latest `MAX_ATTEMPTS` attempts, oldest first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub attempts: Vec<Attempt>,
    /// The checkpoint to resume from. It is complete and verified in the holder's store.
    #[serde(default, skip_serializing_if = "is_default")]
    pub checkpoint: Option<Checkpoint>,
    /// The checkpoint to fall back on if the job cannot resume from `checkpoint`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub previous_checkpoint: Option<Box<Checkpoint>>,
    /// The region whose store has `previous_checkpoint`, if that region is not the holder.
    #[serde(default, skip_serializing_if = "is_default")]
    pub previous_in: Option<RegionName>,
    /// Whether `checkpoint` and `previous_checkpoint` have been swapped, because the job failed soon after it
    /// resumed from the newer one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_fallen_back: bool,
    /// Whether the job has been observed to save in response to the stop signal.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_saved_on_signal: bool,
    /// Whether the job has ever requested a commit. If it has, Sunward stops detecting its saves from its
    /// files.
    #[serde(default, skip_serializing_if = "is_default")]
    pub asks_for_commits: bool,
    /// The original job, if this one is a resubmission: the first job in the chain of resubmissions. This
    /// job's folders keep the original's name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub continues: Option<Box<JobId>>,
    /// The job's image by its digest, as the first attempt found it, so that a tag that moves does not change it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pinned_image: Option<Box<str>>,
    /// A message that names the files that could not be stored, and where a node is keeping them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unstored: Option<Box<str>>,
    /// The checkpoints that other regions still store, oldest first. Each region that hands the job off keeps
    /// the checkpoint that it had at that time, and so does one that was sent a second copy.
    #[serde(default, skip_serializing_if = "is_default")]
    pub left_behind: Vec<(RegionName, Checkpoint)>,
    /// Whether the holder is fetching the last checkpoint in `left_behind`, for the job to resume from.
    #[serde(rename = "is_salvaging", default, skip_serializing_if = "is_default")]
    pub is_recovering_checkpoint: bool,
    /// The number of the home's latest ownership sync, as known to the region that last handed the job off.
    /// The target refuses the handoff if it knows a different number.
    #[serde(rename = "roll_call", default, skip_serializing_if = "is_default")]
    pub sync_number: u64,
    /// The job's result files.
    #[serde(default, skip_serializing_if = "is_default")]
    pub outputs: Option<Box<FileSet>>,
    /// Whether the home has copied the outputs and logs from the other regions in which the job ran.
    #[serde(default, skip_serializing_if = "is_default")]
    pub are_results_home: bool,
    /// Whether a user has had the finished job's files deleted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_purged: bool,
    /// The regions, other than the home, that have a copy of the job's inputs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub inputs_in: Vec<RegionName>,
    /// The number of attempts in which the job's own program failed. `JobSpec::retries` limits this number.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failures: u16,
    #[serde(default, skip_serializing_if = "is_default")]
    pub cancelled: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_held: bool,
    /// Whether this is an array task that the array's throttle has not yet released to the queue.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_throttled: bool,
    /// The dependencies that are not met yet.
    #[serde(default, skip_serializing_if = "is_default")]
    pub awaits: Vec<Dependency>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub not_before: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub ending: Option<Box<Ending>>,
    /// The latest `MAX_NOTES` scheduling decisions about the job, oldest first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub notes: Vec<(Timestamp, Note)>,
}

/// A stored copy of a job's save, from which a later attempt can resume.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub files: FileSet,
    /// The run time that this checkpoint preserves, summed over all attempts.
    pub kept: Duration,
    pub committed_at: Timestamp,
    /// The size in bytes of the save's largest file, if Sunward detected the save by watching files. `None`
    /// if the job itself confirmed the save.
    #[serde(rename = "noticed_bytes", default, skip_serializing_if = "is_default")]
    pub detected_bytes: Option<u64>,
}

/// One run of a job on one set of nodes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub number: u32,
    pub region: RegionName,
    pub cluster: ClusterName,
    pub nodes: u16,
    pub placed_at: Timestamp,
    /// When the last rank's process started, or `None` until every rank has started.
    pub running_since: Option<Timestamp>,
    pub resumed_from: Option<Checkpoint>,
    /// Where the attempt runs. It is dropped when the attempt ends, to keep the stored job small.
    pub placement: Option<Placement>,
    /// Why the region asked the attempt to stop, if it did. This field, never the exit code, decides whether
    /// the job is requeued.
    pub stop: Option<Stop>,
    /// When the region asked the attempt to stop.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stopped_at: Option<Timestamp>,
    /// How long the program took to load its checkpoint: the time by which its first save came later than the
    /// interval between its saves. `None` until a resumed attempt has saved twice by itself.
    #[serde(default, skip_serializing_if = "is_default")]
    pub load_took: Option<Duration>,
    /// The serial number of the attempt's latest checkpoint request that the region has handled.
    pub last_request: u32,
    /// How long the attempt had run when it made its last committed save.
    #[serde(default, skip_serializing_if = "is_default")]
    pub saved_after: Option<Duration>,
    /// The run time after the last committed save, if the job had to run again and repeat it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lost: Duration,
    pub ended_at: Option<Timestamp>,
    pub outcome: Option<Outcome>,
    pub exit_code: Option<i32>,
}

/// The nodes and GPUs that a live attempt runs on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    /// The node and GPUs of each rank, in rank order.
    pub slots: Arc<[Slot]>,
    /// The priority that protects the attempt from preemption.
    pub priority: u16,
    /// The teams that may not preempt the attempt to reclaim their fair share. They were already waiting for
    /// their share when it was placed, and it started ahead of them by the rules.
    pub safe_from: Vec<TeamName>,
    /// The address of rank 0, at which the ranks of a gang rendezvous.
    pub master_addr: String,
    pub master_port: u16,
}

/// A node, and the indices of the GPUs that one rank uses on it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    pub node: NodeName,
    pub gpus: Vec<u16>,
}

/// When and how a job ended.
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
            arrived_at: None,
            attempts: Vec::new(),
            checkpoint: None,
            previous_checkpoint: None,
            previous_in: None,
            has_fallen_back: false,
            has_saved_on_signal: false,
            asks_for_commits: false,
            continues: None,
            pinned_image: None,
            unstored: None,
            left_behind: Vec::new(),
            is_recovering_checkpoint: false,
            sync_number: 0,
            outputs: None,
            are_results_home: false,
            is_purged: false,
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

    /// The shape of the live attempt, or the smallest shape that the job can start with if no attempt is
    /// live.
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
            gpu_models: self.spec.gpus.models.clone(),
            regions: self.spec.regions.clone(),
            residency: self.spec.residency.clone(),
            datasets: self.spec.datasets.clone(),
            secrets: self.spec.secrets.values().cloned().collect(),
            has_image: self.spec.image.is_some(),
            mounts: self.spec.mounts.keys().cloned().collect(),
            mount_places: self.spec.mounts.values().filter(|_| self.spec.image.is_none()).cloned().collect(),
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

    /// Whether this is the parent job of an array. The parent never runs; its tasks are separate jobs.
    pub fn is_array(&self) -> bool {
        self.spec.array.is_some() && self.id.task.is_none()
    }

    /// Creates task `index` of this array. The task has no dependencies, start time or hold, because the
    /// parent waits for those.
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

    /// Whether the job can be expected to save when it receives the stop signal.
    pub fn saves_on_signal(&self) -> bool {
        self.spec.resumable && (!self.is_watched() || self.progress.has_saved_on_signal)
    }

    /// Whether Sunward watches the job's files, to detect its saves and commit them.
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
            stopped_at: None,
            load_took: None,
            last_request: 0,
            saved_after: None,
            lost: Duration::ZERO,
            ended_at: None,
            outcome: None,
            exit_code: None,
        }
    }

    /// The node of a rank, while the attempt is live.
    pub fn node_of(&self, rank: u16) -> Option<&NodeName> {
        Some(&self.placement.as_ref()?.slots.get(usize::from(rank))?.node)
    }

    pub fn id(&self, job: &JobId) -> AttemptId {
        AttemptId { job: job.clone(), number: self.number, placed_at: self.placed_at }
    }

    /// The kept work in the checkpoint that this attempt resumed from, or zero if there was none.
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

    /// The time since which the job has waited only for capacity.
    pub fn waiting_since(&self) -> Timestamp {
        self.settled_at.max(self.not_before.unwrap_or_default())
    }

    pub fn attempts_made(&self) -> u32 {
        self.attempts.last().map_or(0, |attempt| attempt.number)
    }

    /// The run time that the current checkpoint preserves.
    pub fn kept(&self) -> Duration {
        self.checkpoint.map_or(Duration::ZERO, |checkpoint| checkpoint.kept)
    }

    /// Every checkpoint of the job, with the region whose store has it.
    pub fn stored_checkpoints(&self) -> Vec<(RegionName, FileSet)> {
        let latest = self.checkpoint.iter().map(|latest| (&self.holder, latest));
        let previous = self
            .previous_checkpoint
            .as_deref()
            .map(|it| (self.previous_in.as_ref().unwrap_or(&self.holder), it));
        let all = latest.chain(previous).chain(self.left_behind.iter().map(|(region, copy)| (region, copy)));
        all.map(|(region, checkpoint)| (region.clone(), checkpoint.files)).collect()
    }

    /// Records that `region` keeps a copy of the current checkpoint.
    pub fn leave_checkpoint_in(&mut self, region: &RegionName) {
        if let Some(checkpoint) = self.checkpoint {
            self.left_behind.retain(|(place, _)| place != region);
            self.left_behind.push((region.clone(), checkpoint));
        }
    }

    /// Makes `checkpoint` the one to resume from. `region` is the region whose store has it, or `None` for
    /// the holder. If another region has it, the job waits until the holder has fetched a copy.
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

    /// Swaps the checkpoint with the previous one. Returns false if there is no previous checkpoint.
    pub fn fall_back(&mut self) -> bool {
        let Some(previous) = self.previous_checkpoint.take() else { return false };
        self.previous_checkpoint = self.checkpoint.map(Box::new);
        let region = self.previous_in.take();
        self.resume_from(*previous, region);
        true
    }

    /// Ends the live attempt, if there is one.
    pub fn end_live_attempt(&mut self, outcome: Outcome, at: Timestamp) {
        if let Some(attempt) = self.live_mut() {
            attempt.outcome = Some(outcome);
            attempt.ended_at = Some(at);
            attempt.placement = None;
        }
    }

    pub fn add_attempt(&mut self, attempt: Attempt) {
        self.arrived_at = None;
        push_bounded(&mut self.attempts, attempt, Self::MAX_ATTEMPTS);
    }

    pub fn note(&mut self, at: Timestamp, note: Note) {
        push_bounded(&mut self.notes, (at, note), Self::MAX_NOTES);
    }

    /// An upper bound on the serialized size in bytes, computed without serializing.
    pub fn size_bound(&self) -> usize {
        let slots = self.live().map_or(0, |attempt| usize::from(attempt.nodes));
        4096 + 800 * self.attempts.len() + 1024 * self.notes.len() + 256 * (slots + self.left_behind.len())
    }
}

fn push_bounded<T>(items: &mut Vec<T>, item: T, most: usize) {
    if items.len() == most {
        items.remove(0);
    }
    // Grow by one element only: most jobs have one attempt and two notes, and finished jobs are kept for a
    // long time.
    items.reserve_exact(1);
    items.push(item);
}
