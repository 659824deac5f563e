//! Sunward's messages: the public API, the protocol between agents, and the NATS subjects that carry them.

pub mod agent;
pub mod api;
pub mod subjects;
