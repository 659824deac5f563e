//! Stories of the four machines together, on virtual time.

mod backfill;
mod batches;
mod caps;
mod chaos;
mod checker;
mod data;
mod deadlines;
mod demand;
mod fairness;
mod handoffs;
mod later;
mod lifecycle;
mod machines;
mod markets;
mod operations;
mod outages;
mod placement;
mod planning;
mod queueing;
mod renting;
mod replays;
mod stability;
mod steering;
mod story;
