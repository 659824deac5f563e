//! Stories of the four machines together, on virtual time.

mod backfill;
mod batches;
mod chaos;
mod deadlines;
mod demand;
mod fairness;
mod handoffs;
mod lifecycle;
mod markets;
mod operations;
mod outages;
mod placement;
mod planning;
mod queueing;
mod renting;
mod replays;
mod story;
