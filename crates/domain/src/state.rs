//! The states of a job and the outcomes of an attempt.

keywords!(Outcome, "an outcome", {
    Succeeded => "succeeded",
    Failed => "failed",
    Cancelled => "cancelled",
    TimedOut => "timed-out",
    Preempted => "preempted",
    Migrated => "migrated",
    Resized => "resized",
    Reclaimed => "reclaimed",
    Lost => "lost",
    /// Its home took the job back from a region that was lost. Nothing that it did counts.
    Superseded => "superseded",
});

keywords!(JobState, "a job state", {
    Pending => "pending",
    Running => "running",
    Succeeded => "succeeded",
    Failed => "failed",
    Cancelled => "cancelled",
});
