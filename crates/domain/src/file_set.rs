//! A reference to a folder of files in a store.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Digest;

/// A folder in a store, identified by the digest of its root chunk.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct FileSet {
    pub root: Digest,
    /// The total size of the folder's files, in bytes.
    pub bytes: u64,
}
