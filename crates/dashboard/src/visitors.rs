//! Sign-in. A visitor is a user whose client file was given to the dashboard.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use sunward_client::{Client, read_client_file};
use sunward_domain::RegionName;
use sunward_protocol::api::{Caller, ClientFile};
use tokio::sync::{Mutex, OnceCell};

use crate::recent::Recent;

/// How long the client files are cached. An added, replaced or revoked login takes effect within
/// this time.
const READ_AGAIN_AFTER: Duration = Duration::from_secs(2);

/// Derives a sign-in token from a login with a one-way hash. The token needs no storage, and stops
/// working when the login changes.
fn token(file: &ClientFile) -> blake3::Hash {
    let login = [&file.subject_prefix, &file.password, file.creds.as_deref().unwrap_or_default()].join("\n");
    blake3::derive_key("sunward dashboard token 1", login.as_bytes()).into()
}

/// Returns the link that signs the user of `file` in to the dashboard at `base`.
pub fn sign_in_url(base: &str, file: &ClientFile) -> String {
    format!("{}/?token={}", base.trim_end_matches('/'), token(file))
}

pub(crate) struct Visitor {
    pub region: RegionName,
    pub caller: Caller,
    pub recent: Recent,
    file: ClientFile,
    client: OnceCell<Client>,
}

impl Visitor {
    pub async fn client(&self) -> Result<&Client, sunward_client::Error> {
        self.client
            .get_or_try_init(async || Client::connect(&self.file).await.map(Client::without_retries))
            .await
    }
}

pub(crate) struct Visitors {
    /// Client files, or folders of them.
    sources: Vec<PathBuf>,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    read_at: Option<Instant>,
    by_token: HashMap<blake3::Hash, Arc<Visitor>>,
}

impl Visitors {
    pub fn new(sources: Vec<PathBuf>) -> Self {
        Self { sources, known: Mutex::default() }
    }

    pub async fn with_token(&self, text: &str) -> Option<Arc<Visitor>> {
        let wanted = blake3::Hash::from_hex(text).ok()?;
        let mut known = self.known.lock().await;
        if known.read_at.is_none_or(|read_at| read_at.elapsed() >= READ_AGAIN_AFTER) {
            let files = self.sources.iter().flat_map(|source| files_in(source));
            let visitors = files.filter_map(|path| read_client_file(&path).ok()).filter_map(|file| {
                let token = token(&file);
                let (region, caller) = file.identity()?;
                let new =
                    || Visitor { region, caller, recent: Recent::default(), file, client: OnceCell::new() };
                Some((token, known.by_token.get(&token).cloned().unwrap_or_else(|| new().into())))
            });
            *known = Known { by_token: visitors.collect(), read_at: Some(Instant::now()) };
        }
        known.by_token.get(&wanted).cloned()
    }
}

fn files_in(source: &Path) -> Vec<PathBuf> {
    match source.read_dir() {
        Ok(entries) => entries.flatten().map(|entry| entry.path()).collect(),
        Err(_) => vec![source.into()],
    }
}
