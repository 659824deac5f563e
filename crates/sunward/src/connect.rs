//! Finds the client file, and connects with it.

use std::path::PathBuf;

use anyhow::Context;
use sunward_client::{Client, read_client_file};

use crate::{init, up};

pub fn find_client_file() -> anyhow::Result<PathBuf> {
    let named = std::env::var_os("SUNWARD_CLIENT").filter(|path| !path.is_empty()).map(PathBuf::from);
    let path = named.or_else(|| Some(up::running_fleet()?.join(init::DEFAULT_CLIENT)));
    path.context("no fleet to talk to; start one with `sunward up`, or set SUNWARD_CLIENT to a client file")
}

pub async fn connect() -> anyhow::Result<Client> {
    Ok(Client::connect(&read_client_file(&find_client_file()?)?).await?)
}
