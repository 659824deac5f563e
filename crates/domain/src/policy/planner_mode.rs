//! The operator's switch for the planner.

keywords!(
    /// Whether the regions follow the planner's advice.
    #[derive(Default)]
    PlannerMode, "a mode of the planner", {
        #[default]
        Active => "active",
        /// The regions record the planner's advice but do not follow it.
        Advising => "advising",
        Paused => "paused",
    }
);
