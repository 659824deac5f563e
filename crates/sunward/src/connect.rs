//! Finds the client file, and connects with it.

use std::path::PathBuf;

use anyhow::Context;
use backon::Retryable;
use sunward_client::{Client, Error, read_client_file};
use sunward_connection::QUICK_BACKOFF;

use crate::{init, up};

pub fn find_client_file() -> anyhow::Result<PathBuf> {
    let named = std::env::var_os("SUNWARD_CLIENT").filter(|path| !path.is_empty()).map(PathBuf::from);
    let path = named.or_else(|| Some(up::running_fleet()?.join(init::DEFAULT_CLIENT)));
    path.context("no fleet to talk to; start one with `sunward up`, or set SUNWARD_CLIENT to a client file")
}

pub async fn connect() -> anyhow::Result<Client> {
    Ok(Client::connect(&read_client_file(&find_client_file()?)?).await?)
}

/// Connects like [`connect`], but waits for an outage to end instead of failing.
pub async fn connect_with_retries() -> anyhow::Result<Client> {
    let file = read_client_file(&find_client_file()?)?;
    Ok(retry_through_outage(async || Client::connect_once(&file).await).await?)
}

/// Repeats `call` for as long as it fails with an outage, and reports the outage once.
pub async fn retry_through_outage<T>(call: impl AsyncFn() -> Result<T, Error>) -> Result<T, Error> {
    let mut is_reported = false;
    let report = |error: &Error, _| {
        if !is_reported {
            note!("{error}; still trying");
            is_reported = true;
        }
    };
    (|| call()).retry(QUICK_BACKOFF).when(Error::is_outage).notify(report).await
}
