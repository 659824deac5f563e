//! Sunward's web pages: the live dashboard, and the report of a simulation.
//!
//! The dashboard is an ordinary client of the NATS API. It makes each request with the visitor's
//! own login, so it shows nobody more than the CLI would. Pages are rendered on the server, by
//! templates that escape every value.

pub mod axis;
pub mod chart;
mod components;
mod layout;
mod pages;
mod recent;
mod report;
mod server;
mod visitors;

pub use report::{Report, Run};
pub use server::serve;
pub use visitors::sign_in_url;
