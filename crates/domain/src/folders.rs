//! A job's folders, by the paths that it sees. They are the same in every attempt and on every node.

/// Holds a folder named for each job. The others lie in that.
pub const ROOT: &str = "/sunward";
pub const WORK: &str = "work";
pub const HOME: &str = "home";
pub const CHECKPOINT: &str = "files/checkpoint";
pub const OUTPUT: &str = "files/output";
