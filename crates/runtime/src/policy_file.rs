//! Follows a policy file as it is edited. A bad edit is refused, and the policy before it stays.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use sunward_domain::{Policy, Topology};
use sunward_files::write_atomically;
use sunward_formats::document::{self, FileError};
use tokio::sync::watch;

const LOOK_EVERY: Duration = Duration::from_millis(250);
const LAST_GOOD: &str = "policy.last-good.toml";

pub struct PolicyFile {
    path: PathBuf,
    /// What the file held at the last look, and when it was last judged.
    seen: String,
    judged: String,
}

pub(crate) fn read(path: &Path, topology: &Topology) -> Result<(Policy, String), FileError> {
    document::load(path, |text| Ok((document::policy_from_toml(text, topology)?, text.to_owned())))
}

/// An agent that restarts while its policy file is broken goes on with the last one that it accepted.
pub(crate) fn read_or_last_good(
    path: &Path,
    state: Option<&Path>,
    topology: &Topology,
) -> Result<(Policy, String), FileError> {
    read(path, topology).or_else(|error| match state.map(|state| read(&state.join(LAST_GOOD), topology)) {
        Some(Ok(last_good)) => {
            tracing::error!("keeping the last good policy: {error}");
            Ok(last_good)
        }
        _ => Err(error),
    })
}

impl PolicyFile {
    /// `text` is the policy now in force.
    pub fn new(path: PathBuf, text: &str) -> Self {
        Self { path, seen: text.into(), judged: text.into() }
    }

    /// Waits for an edit, and returns the policy with its text. It must read the same twice running,
    /// since an editor may empty the file first, and an empty policy is a valid one.
    pub async fn next_edit(&mut self, topology: &Topology) -> Result<(Policy, String), FileError> {
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            let Ok(text) = document::load(&self.path, |text| Ok(text.to_owned())) else { continue };
            if std::mem::replace(&mut self.seen, text) == self.seen && self.seen != self.judged {
                self.judged.clone_from(&self.seen);
                let policy = document::policy_from_toml(&self.judged, topology)
                    .map_err(|problem| problem.in_file(&self.path))?;
                return Ok((policy, self.judged.clone()));
            }
        }
    }
}

/// Watches `file` in the background, and publishes each valid edit. `current` is the policy that `file` began with.
///
/// Each accepted policy is also saved in the agent's `state` folder, if it has one.
pub(crate) fn follow(
    mut file: PolicyFile,
    current: Arc<Policy>,
    topology: Arc<Topology>,
    state: Option<&Path>,
) -> watch::Receiver<Arc<Policy>> {
    let (sender, receiver) = watch::channel(current);
    let last_good = state.map(|state| state.join(LAST_GOOD));
    let keep =
        move |text: &str| last_good.iter().for_each(|path| _ = write_atomically(path, text.as_bytes()));
    keep(&file.judged);
    actix::spawn(async move {
        loop {
            match file.next_edit(&topology).await {
                Ok((policy, text)) => {
                    keep(&text);
                    tracing::info!("the policy is reloaded");
                    sender.send_replace(policy.into());
                }
                Err(error) => tracing::error!("keeping the policy as it was: {error}"),
            }
        }
    });
    receiver
}
