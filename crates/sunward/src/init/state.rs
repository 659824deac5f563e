//! The passwords, ports and certificates that `init` has generated. They are saved so that a later
//! run keeps every login and address valid.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use sunward_domain::validation::{self, Version};
use sunward_domain::{RegionName, Timestamp};
use sunward_formats::document;

pub(super) const FILE: &str = "logins.json";
const PORTS: u16 = 100;

/// The contents of `logins.json`.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Generated {
    version: Version,
    pub fleet: String,
    pub first_port: u16,
    /// The paths of the operator's topology and policy, if they were given.
    pub sources: [Option<PathBuf>; 2],
    /// Each port's offset from `first_port`, keyed by its purpose.
    ports: BTreeMap<String, u16>,
    passwords: BTreeMap<String, String>,
    /// The key of each region's second copy. It never changes, since the copy could then not be read.
    #[serde(default)]
    copy_keys: BTreeMap<RegionName, String>,
    pub certificates: BTreeMap<String, Issued>,
    /// The files that `init` wrote. It never deletes any others.
    pub files: BTreeSet<PathBuf>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Issued {
    pub host: String,
    pub renew_at: Timestamp,
}

/// The generated values of the previous run and of this one. A value is carried over only if this
/// run requests it, so a user who is removed and added again gets a new password.
pub(super) struct InitState {
    pub previous: Generated,
    pub current: Generated,
}

/// Returns 122 random bits from the operating system, in hexadecimal.
fn random() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

impl InitState {
    pub fn open(folder: &Path, first_port: Option<u16>) -> anyhow::Result<Self> {
        let previous = if folder.join(FILE).exists() {
            document::load(&folder.join(FILE), |text| document::from_json(text.as_bytes()))?
        } else {
            Generated { fleet: random()[..8].into(), first_port: super::DEFAULT_PORT, ..Generated::default() }
        };
        let current = Generated {
            fleet: previous.fleet.clone(),
            sources: previous.sources.clone(),
            copy_keys: previous.copy_keys.clone(),
            first_port: first_port.unwrap_or(previous.first_port),
            ..Generated::default()
        };
        Ok(Self { previous, current })
    }

    pub fn save(&self, folder: &Path) -> anyhow::Result<()> {
        super::write_json(&folder.join(FILE), &self.current)
    }

    pub fn password(&mut self, login: &str) -> String {
        let earlier = || self.previous.passwords.remove(login).unwrap_or_else(random);
        self.current.passwords.entry(login.into()).or_insert_with(earlier).clone()
    }

    pub fn copy_key(&mut self, region: &RegionName) -> String {
        self.current.copy_keys.entry(region.clone()).or_insert_with(|| random() + &random() + "\n").clone()
    }

    pub fn forget_password(&mut self, name: &str) -> anyhow::Result<()> {
        let passwords = &mut self.previous.passwords;
        let is_meant = |login: &String| {
            login == name
                || (name.contains('.') && login.split_once('.').is_some_and(|(_, caller)| caller == name))
        };
        let forgotten = passwords.extract_if(.., |login, _| is_meant(login)).count();
        let nearest = validation::nearest(name, passwords.keys().map(String::as_str)).unwrap_or("none");
        ensure!(forgotten > 0, "--rotate: there is no login {name:?}; the nearest is {nearest}");
        Ok(())
    }

    /// Returns the previous run's logins that this run has not requested. Call this after every
    /// call to `password`.
    pub fn revoked(&self) -> Vec<String> {
        self.previous.passwords.keys().cloned().collect()
    }

    pub fn spare_ports(&self) -> Vec<u16> {
        let spare = (0..PORTS).filter(|offset| !self.current.ports.values().any(|taken| taken == offset));
        spare.map(|offset| self.current.first_port + offset).collect()
    }

    pub fn port(&mut self, purpose: &str) -> anyhow::Result<u16> {
        let is_free = |offset: &u16| {
            !self.previous.ports.values().chain(self.current.ports.values()).any(|taken| taken == offset)
        };
        let offset = self.previous.ports.get(purpose).copied().or_else(|| (0..PORTS).find(is_free));
        let offset = offset
            .context("the fleet's 100 ports are used up; remove the old regions first, then add the new")?;
        self.current.ports.insert(purpose.into(), offset);
        Ok(self.current.first_port + offset)
    }
}
