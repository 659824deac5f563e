//! The built binary, with real NATS servers and real processes.

mod access;
mod api;
mod clouds;
mod commands;
mod compose;
mod containers;
mod deployed;
mod doctor;
mod exec;
mod fleet;
mod forecasts;
mod gangs;
mod gpus;
mod installation;
mod isolation;
mod migration;
mod notices;
mod outages;
mod planning;
mod processes;
mod providers;
mod queueing;
mod simulation;
mod sites;
mod stores;
mod torchrun;
