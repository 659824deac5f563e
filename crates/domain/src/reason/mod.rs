//! The reasons why a job waits, stops or moves, as data with the figures behind each decision.
//!
//! The `Display` implementations here are the only source of their wording, and no code matches on
//! it.

mod notes;
mod planning;
mod stops;
mod waits;

pub use self::notes::Note;
pub use self::planning::{Booking, FleetNote, WhyMove};
pub use self::stops::{Crashes, Rule, Stop};
pub use self::waits::{Refusal, Unfit, WhyPending};
