//! The file `format.json`, which names the version and the region of a state folder.
//!
//! The file is outside sled, so that a database from a newer build is refused before sled modifies it.

use std::fs;
use std::path::Path;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use sunward_domain::RegionName;
use sunward_files::write_atomically;
use sunward_formats::document;

use crate::Error;
use crate::region::storage::version::RecordsVersion;

#[derive(Serialize, Deserialize)]
struct Format {
    version: RecordsVersion,
    region: RegionName,
}

/// Checks that this build can read the state folder, and that it is of `region`. It then marks the folder with
/// this build's version, so that an older build refuses the records that this one adds.
pub(super) fn check_or_create(state: &Path, region: &RegionName) -> Result<(), Error> {
    let path = &state.join("format.json");
    if path.exists() && read_version(path, region)? == RecordsVersion::CURRENT {
        return Ok(());
    }
    let format = Format { version: RecordsVersion::CURRENT, region: region.clone() };
    write_atomically(path, &serde_json::to_vec(&format).map_err(Error::at(path))?).map_err(Error::at(path))
}

fn read_version(path: &Path, region: &RegionName) -> Result<RecordsVersion, Error> {
    // Invalid JSON is damage, which a restore repairs. Valid JSON of another version or region is not.
    if let Err(error) = serde_json::from_slice::<IgnoredAny>(&fs::read(path).map_err(Error::at(path))?) {
        return Err(Error::Damaged { path: path.into(), problem: error.to_string() });
    }
    let format: Format = document::load(path, |text| document::from_json(text.as_bytes()))?;
    if format.region != *region {
        let message = format!("{} belongs to region {}, not {region}", path.display(), format.region);
        return Err(Error::Config(message));
    }
    Ok(format.version)
}
