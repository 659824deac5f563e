//! The classes of job. Their rules are in `policy::ClassRules`.

keywords!(
    /// The kind of work that a job does. The class sets the job's priority, and whether it may be preempted
    /// or moved.
    #[derive(Default)]
    Class, "a class", {
        Inference => "inference",
        Development => "development",
        #[default]
        Training => "training",
        Tuning => "tuning",
        Batch => "batch",
    }
);
