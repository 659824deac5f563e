//! Why a job waits, stops or moves, as data, with the figures that decided it.
//! The wording here is the only wording; no code matches on it.

mod notes;
mod planning;
mod stops;
mod waits;

pub use self::notes::Note;
pub use self::planning::{Booking, FleetNote, WhyMove};
pub use self::stops::{Crashes, Rule, Stop};
pub use self::waits::{Unfit, WhyPending};
