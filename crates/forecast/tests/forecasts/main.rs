//! Tests of the forecast crate through its public interface.

mod calendars;
mod files;
mod fixtures;
mod models;
mod region;
mod scores;
mod semantics;
mod series;
