//! Generated passwords, kept so that a second `init` locks nobody out.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sunward_domain::RegionName;
use sunward_domain::api::Caller;
use sunward_domain::document::{self, Version};

pub struct Login {
    pub user: String,
    pub password: String,
}

#[derive(Default, Serialize, Deserialize)]
struct LoginsFile {
    version: Version,
    passwords: BTreeMap<String, String>,
}

pub struct Logins {
    path: PathBuf,
    earlier: BTreeMap<String, String>,
    /// Only these are saved, so a user who is removed and added again gets a new password.
    in_use: BTreeMap<String, String>,
}

impl Logins {
    pub fn open(folder: &Path) -> anyhow::Result<Self> {
        let path = folder.join("logins.json");
        let file = if path.exists() {
            document::load(&path, |text| document::from_json(text.as_bytes()))?
        } else {
            LoginsFile::default()
        };
        Ok(Self { path, earlier: file.passwords, in_use: BTreeMap::new() })
    }

    pub fn save(self) -> anyhow::Result<()> {
        super::write_json(&self.path, &LoginsFile { version: Version, passwords: self.in_use })
    }

    pub fn global(&mut self) -> Login {
        self.login("global".into())
    }

    /// A region's NATS server, at the hub.
    pub fn leaf(&mut self, region: &RegionName) -> Login {
        self.login(format!("{region}.leaf"))
    }

    pub fn region(&mut self, region: &RegionName) -> Login {
        self.login(format!("{region}.region"))
    }

    pub fn nodes(&mut self, region: &RegionName) -> Login {
        self.login(format!("{region}.nodes"))
    }

    pub fn caller(&mut self, region: &RegionName, caller: &Caller) -> Login {
        self.login(format!("{region}.{caller}"))
    }

    fn login(&mut self, user: String) -> Login {
        // 122 random bits from the operating system.
        let generate = || uuid::Uuid::new_v4().simple().to_string();
        let password = self
            .in_use
            .entry(user.clone())
            .or_insert_with(|| self.earlier.remove(&user).unwrap_or_else(generate));
        Login { password: password.clone(), user }
    }
}
