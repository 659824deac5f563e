//! Finds the client file, and connects with it.

use std::path::{Path, PathBuf};

use anyhow::Context;
use sunward_client::Client;
use sunward_domain::api::ClientFile;
use sunward_domain::document;

use crate::{init, up};

pub fn find_client_file() -> anyhow::Result<ClientFile> {
    let named = std::env::var_os("SUNWARD_CLIENT").filter(|path| !path.is_empty()).map(PathBuf::from);
    let path = named.or_else(|| Some(up::running_fleet()?.join(init::DEFAULT_CLIENT)));
    read_client_file(&path.context(
        "no fleet to talk to; start one with `sunward up`, or set SUNWARD_CLIENT to a client file",
    )?)
}

pub fn read_client_file(path: &Path) -> anyhow::Result<ClientFile> {
    Ok(document::load(path, |text| document::from_json(text.as_bytes()))?)
}

pub async fn connect() -> anyhow::Result<Client> {
    Ok(Client::connect(&find_client_file()?).await?)
}
