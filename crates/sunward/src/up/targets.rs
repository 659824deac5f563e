//! Assigns metrics ports to a local fleet's agents, and lists them in a file for Prometheus's
//! `file_sd_configs`.

use std::ffi::OsString;
use std::path::Path;

use serde_json::{Value, json};

pub(super) const FILE: &str = "targets.json";

pub(super) struct Targets {
    ports: std::vec::IntoIter<u16>,
    listed: Vec<Value>,
    left_out: usize,
}

impl Targets {
    pub fn on(ports: Vec<u16>) -> Self {
        Self { ports: ports.into_iter(), listed: Vec::new(), left_out: 0 }
    }

    /// Assigns a port to the agent whose folder is `site`, and returns the agent's `--metrics`
    /// arguments. They are empty if no port is left.
    pub fn add(&mut self, site: &Path) -> Vec<OsString> {
        let Some(address) = self.ports.next().map(|port| format!("127.0.0.1:{port}")) else {
            self.left_out += 1;
            return Vec::new();
        };
        let name = site.file_name().unwrap_or_default().to_string_lossy();
        self.listed.push(json!({ "targets": [address], "labels": { "instance": name } }));
        vec!["--metrics".into(), address.into()]
    }

    pub fn write(&self, folder: &Path) -> anyhow::Result<()> {
        if self.listed.is_empty() {
            return Ok(());
        }
        if self.left_out > 0 {
            note!(
                "warning: the fleet's ports are used up, so the last {} agents serve no metrics",
                self.left_out
            );
        }
        crate::init::write_json(&folder.join(FILE), &self.listed)
    }
}
