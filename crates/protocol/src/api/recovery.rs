//! Lost regions, and backups.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use sunward_domain::{RegionName, Timestamp};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LostRequest {
    pub region: RegionName,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BackupRequest {
    /// Without it, the region at which the request enters.
    pub region: Option<RegionName>,
    /// Begin one now. It is listed once it is whole, with a `taken_at` no earlier than this reply's `as_of`.
    pub now: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Backups {
    pub region: RegionName,
    /// By the region's clock.
    pub as_of: Timestamp,
    /// Oldest first.
    pub backups: Vec<Backup>,
    /// Why the last try came to nothing, if it did.
    pub failure: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Backup {
    /// Its path in the region's store.
    pub name: String,
    /// It has everything that was acknowledged before this.
    pub taken_at: Timestamp,
    pub bytes: u64,
}
