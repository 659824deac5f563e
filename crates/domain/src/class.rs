//! The classes of job. Their rules are in `policy::ClassRules`.

keywords!(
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
