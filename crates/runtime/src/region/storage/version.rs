//! The version of the set of records, which every file that holds records states.

use serde::{Deserialize, Serialize};

/// Each version has every kind of record that the earlier ones have, so nothing needs converting.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "u32")]
pub(crate) struct RecordsVersion(u32);

impl RecordsVersion {
    pub const CURRENT: Self = Self(2);
}

impl TryFrom<u32> for RecordsVersion {
    type Error = String;

    fn try_from(version: u32) -> Result<Self, String> {
        let Self(newest) = Self::CURRENT;
        if (1..=newest).contains(&version) {
            return Ok(Self(version));
        }
        Err(format!("this build reads versions 1 to {newest}, not {version}; upgrade Sunward"))
    }
}
