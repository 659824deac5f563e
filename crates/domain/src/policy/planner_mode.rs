//! The operator's switch for the planner.

keywords!(
    #[derive(Default)]
    PlannerMode, "a mode of the planner", {
        #[default]
        Active => "active",
        /// Its advice is recorded, and not followed.
        Advising => "advising",
        Paused => "paused",
    }
);
