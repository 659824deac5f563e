//! A reference to a folder of files in a store.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Digest;

/// A folder in a store: the digest of its root chunk, and the size of its files.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct FileSet {
    pub root: Digest,
    pub bytes: u64,
}
