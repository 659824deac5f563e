//! The states of a job and the outcomes of an attempt.

keywords!(
    /// How an attempt ended.
    Outcome, "an outcome", {
        Succeeded => "succeeded",
        Failed => "failed",
        Cancelled => "cancelled",
        TimedOut => "timed-out",
        Preempted => "preempted",
        Migrated => "migrated",
        Resized => "resized",
        Reclaimed => "reclaimed",
        Lost => "lost",
        /// The attempt ran in a region that was declared lost, and the job's home took the job back. None of the
        /// attempt's work counts.
        Superseded => "superseded",
    }
);

keywords!(
    /// The state of a job, as users see it.
    JobState, "a job state", {
        Pending => "pending",
        Running => "running",
        Succeeded => "succeeded",
        Failed => "failed",
        Cancelled => "cancelled",
    }
);
