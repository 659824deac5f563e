//! The forecasts, through the crate's own interface.

mod calendars;
mod made_up;
mod models;
mod region;
mod scores;
mod semantics;
mod series;
