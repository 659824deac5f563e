//! The built binary, with real NATS servers and real processes.

mod api;
mod commands;
mod compose;
mod fleet;
mod forecasts;
mod gangs;
mod migration;
mod outages;
mod planning;
mod processes;
mod queueing;
mod simulation;
