//! The paths of a job's folders, as the job sees them. They are the same in every attempt and on every node.

/// The parent of each job's own folder, which is named after the job. The other paths here are relative to
/// the job's folder.
pub const ROOT: &str = "/sunward";
pub const WORK: &str = "work";
pub const HOME: &str = "home";
pub const CHECKPOINT: &str = "files/checkpoint";
pub const OUTPUT: &str = "files/output";
