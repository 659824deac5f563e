//! Uploads a job's working directory, and warns about files that the upload leaves out.

use std::path::{Path, PathBuf};

use anyhow::Context;
use sunward_client::Client;
use sunward_domain::FileSet;

use crate::terminal::{plain, transfer_bar};

const PATHS_NAMED: usize = 10;

/// Expands a leading `~`. A shell does that in a separate argument, but not after `=` or in a job
/// file.
pub fn with_home(folder: PathBuf) -> anyhow::Result<PathBuf> {
    let Ok(rest) = folder.strip_prefix("~") else { return Ok(folder) };
    Ok(std::env::home_dir().context("`workdir` begins with ~, and HOME is not set")?.join(rest))
}

pub async fn upload(client: &Client, folder: &Path) -> anyhow::Result<FileSet> {
    let upload = client.upload(folder, transfer_bar("Uploading")).await;
    let upload = upload.context("cannot upload the working directory")?;
    if !upload.ignored.is_empty() {
        note!("left out of the upload by .gitignore or .sunwardignore: {}", some_of(&upload.ignored));
    }
    if !upload.dangling.is_empty() {
        let links: Vec<_> =
            upload.dangling.iter().map(|(link, target)| format!("{link} -> {target}")).collect();
        note!(
            "warning: these symbolic links point outside the upload, so they are broken unless the node has the target: {}",
            some_of(&links)
        );
    }
    Ok(upload.files)
}

fn some_of(paths: &[String]) -> String {
    let (named, rest) = paths.split_at(paths.len().min(PATHS_NAMED));
    let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
    plain(&named.join(", ")) + &more
}
