//! Reloads the policy file when it is edited. An invalid edit is rejected, and the previous policy stays in
//! force.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use sunward_domain::{Policy, Topology};
use sunward_files::write_atomically;
use sunward_formats::document::{self, FileError};
use tokio::sync::watch;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The copy of the last accepted policy, in the agent's state folder.
const LAST_GOOD: &str = "policy.last-good.toml";

pub struct PolicyFile {
    path: PathBuf,
    /// The file's text at the last poll.
    last_read: String,
    /// The text that was last accepted or rejected.
    last_parsed: String,
}

pub(crate) fn read(path: &Path, topology: &Topology) -> Result<(Policy, String), FileError> {
    document::load(path, |text| Ok((document::policy_from_toml(text, topology)?, text.to_owned())))
}

/// Reads the policy file. If it is invalid, falls back to the last accepted policy, so that an agent can
/// still restart.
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
    /// `text` is the text of the policy that is in force.
    pub fn new(path: PathBuf, text: &str) -> Self {
        Self { path, last_read: text.into(), last_parsed: text.into() }
    }

    /// Waits for an edit, and returns the new policy with its text.
    ///
    /// The file must be the same in two consecutive polls. An editor may truncate it before writing, and an
    /// empty policy is valid.
    pub async fn next_edit(&mut self, topology: &Topology) -> Result<(Policy, String), FileError> {
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let Ok(text) = document::load(&self.path, |text| Ok(text.to_owned())) else { continue };
            let is_stable = text == self.last_read;
            self.last_read = text;
            if is_stable && self.last_read != self.last_parsed {
                self.last_parsed.clone_from(&self.last_read);
                let policy = document::policy_from_toml(&self.last_parsed, topology)
                    .map_err(|problem| problem.in_file(&self.path))?;
                return Ok((policy, self.last_parsed.clone()));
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
    let state = state.map(Path::to_owned);
    save_last_good(state.as_deref(), &file.last_parsed);
    actix::spawn(async move {
        loop {
            match file.next_edit(&topology).await {
                Ok((policy, text)) => {
                    save_last_good(state.as_deref(), &text);
                    tracing::info!("the policy is reloaded");
                    sender.send_replace(policy.into());
                }
                Err(error) => tracing::error!("keeping the policy as it was: {error}"),
            }
        }
    });
    receiver
}

/// Saves an accepted policy for [`read_or_last_good`]. A failure is logged, and the policy still takes effect.
fn save_last_good(state: Option<&Path>, text: &str) {
    let Some(state) = state else { return };
    let path = state.join(LAST_GOOD);
    if let Err(error) = write_atomically(&path, text.as_bytes()) {
        tracing::warn!(
            "cannot save a copy of the policy in {}: {error}; if the policy file is invalid at the next restart, \
             the agent will use an older policy or fail to start",
            path.display()
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_to_save_the_last_good_policy_is_logged() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let subscriber = tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish();
        let not_a_folder = log.path();

        tracing::subscriber::with_default(subscriber, || save_last_good(Some(not_a_folder), ""));

        let logged = std::fs::read_to_string(log.path()).unwrap();
        assert!(logged.contains("WARN"), "{logged}");
        assert!(logged.contains(LAST_GOOD), "{logged}");
    }
}
