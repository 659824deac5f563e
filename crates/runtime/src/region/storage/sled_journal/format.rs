//! The file `format.json`, which names the version and the region of a state folder.
//!
//! The file is outside sled, so that a database from a newer build is refused before sled modifies it.

use std::fs;
use std::path::Path;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use sunward_domain::RegionName;
use sunward_domain::validation::Version;
use sunward_files::write_atomically;
use sunward_formats::document;

use crate::Error;

#[derive(Serialize, Deserialize)]
struct Format {
    version: Version,
    region: RegionName,
}

/// Checks that the state folder is of this build's version and of `region`. A new folder gets the file.
pub(super) fn check_or_create(state: &Path, region: &RegionName) -> Result<(), Error> {
    let path = &state.join("format.json");
    if !path.exists() {
        let format = Format { version: Version, region: region.clone() };
        let json = serde_json::to_vec(&format).map_err(Error::at(path))?;
        return write_atomically(path, &json).map_err(Error::at(path));
    }
    // Invalid JSON is damage, which a restore repairs. Valid JSON of another version or region is not.
    if let Err(error) = serde_json::from_slice::<IgnoredAny>(&fs::read(path).map_err(Error::at(path))?) {
        return Err(Error::Damaged { path: path.clone(), problem: error.to_string() });
    }
    let format: Format = document::load(path, |text| document::from_json(text.as_bytes()))?;
    if format.region != *region {
        let message = format!("{} belongs to region {}, not {region}", path.display(), format.region);
        return Err(Error::Config(message));
    }
    Ok(())
}
