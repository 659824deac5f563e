//! The requests and replies about lost regions and backups.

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
    /// The region to ask. Default: the region that receives the request.
    pub region: Option<RegionName>,
    /// If true, start a backup now. It is listed once it is complete, with a `taken_at` no earlier than this
    /// reply's `as_of`.
    pub now: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Backups {
    pub region: RegionName,
    /// When this list was made, by the region's clock.
    pub as_of: Timestamp,
    /// The backups, oldest first.
    pub backups: Vec<Backup>,
    /// The error from the latest backup, if it failed.
    pub failure: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Backup {
    /// The backup's path in the region's store.
    pub name: String,
    /// The backup contains every change that was acknowledged before this time.
    pub taken_at: Timestamp,
    pub bytes: u64,
}
