//! Sets up an agent's log, which goes to standard error.

use clap::ValueEnum;
use tracing_subscriber::EnvFilter;

use crate::terminal::colour;

/// Libraries whose logging is always off, because it can show what they send, including
/// credentials.
const SILENCED: [&str; 7] = ["async_nats", "object_store", "reqwest", "hyper", "h2", "rustls", "axum"];

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    /// Plain text
    Text,
    /// One JSON object on each line
    Json,
}

pub fn start(format: LogFormat) -> anyhow::Result<()> {
    let mut filter = EnvFilter::try_from_env("SUNWARD_LOG").unwrap_or_else(|_| "info".into());
    for library in SILENCED {
        filter = filter.add_directive(format!("{library}=off").parse()?);
    }
    let logger = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    match format {
        LogFormat::Text => logger.with_ansi(colour::is_wanted(std::io::stderr())).init(),
        LogFormat::Json => logger.json().flatten_event(true).init(),
    }
    Ok(())
}
