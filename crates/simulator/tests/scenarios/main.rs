//! Stories of the four machines together, on virtual time.

mod chaos;
mod handoffs;
mod lifecycle;
mod outages;
mod planning;
mod queueing;
mod renting;
mod replays;
mod story;
