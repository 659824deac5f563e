//! Runs one rank of an attempt as real processes.
//!
//! Each rank gets a folder and a small supervisor process. The supervisor outlives the node agent, and
//! the two speak only through files in that folder, so a restarted agent finds everything as it was.

mod attempt;
mod environment;
mod lock;
mod log;
mod stopping;
mod supervisor;
mod tree;

pub use attempt::{AttemptFolder, Launch, remove_folder, write_atomically};
pub use environment::environment;
pub use lock::PidLock;
pub use supervisor::supervise;
