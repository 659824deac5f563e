//! Sunward as web pages: the live dashboard, and the report of a simulation.
//!
//! The dashboard is a client of the NATS API like any other. It asks with each visitor's own login, so it
//! can show nobody more than the CLI would. Pages are written on the server by templates that escape every value.

pub mod axis;
mod chart;
mod frame;
mod pages;
mod parts;
mod recent;
mod report;
mod server;
mod visitors;

pub use report::{Report, Run};
pub use server::serve;
pub use visitors::sign_in_url;
