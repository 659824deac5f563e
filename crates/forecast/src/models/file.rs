//! The model file format: safetensors, with a versioned header that describes the model and holds a checksum.

use std::collections::HashMap;
use std::io::Read;
use std::path::Path;

use safetensors::{SafeTensors, View};
use serde::{Deserialize, Serialize};
use sunward_domain::demand::Step;
use sunward_formats::document::{FileError, Malformed};

use super::auto::Blend;
use crate::neural::Weights;
use crate::{Device, Kind};

const MAX_FILE_BYTES: u64 = 64 << 20;
/// The only key in the safetensors metadata. Several keys would be written in a different order on each run.
const HEADER: &str = "sunward";

/// The version of the format, which determines the networks' inputs and layers. Version 2 changed only the
/// hourly networks, so other models are still written as version 1.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "u32", into = "u32")]
pub(super) enum Version {
    One = 1,
    Two = 2,
}

impl TryFrom<u32> for Version {
    type Error = String;

    fn try_from(version: u32) -> Result<Self, String> {
        match version {
            1 => Ok(Self::One),
            2 => Ok(Self::Two),
            _ => Err(format!("this build reads versions 1 and 2, not {version}; upgrade Sunward")),
        }
    }
}

impl From<Version> for u32 {
    fn from(version: Version) -> Self {
        version as Self
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Header {
    version: Version,
    model: Kind,
    step: Step,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    blend: Option<Blend>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    widening: Option<f32>,
    /// The BLAKE3 hash of the header with this field empty, followed by each tensor's name and bytes in name
    /// order.
    blake3: String,
}

impl Header {
    fn checksum(&self, weights: &Weights) -> String {
        let mut hasher = blake3::Hasher::new();
        hasher.update(
            &serde_json::to_vec(&Self { blake3: String::new(), ..self.clone() }).expect("plain data"),
        );
        for (name, tensor) in weights {
            hasher.update(name.as_bytes()).update(&tensor.data());
        }
        hasher.finalize().to_string()
    }
}

/// The contents of a model file.
pub(super) struct ModelFile {
    pub version: Version,
    pub kind: Kind,
    pub step: Step,
    /// The blend of an `auto` model.
    pub blend: Option<Blend>,
    /// The factor that widens the p10 to p90 range of a calibrated network.
    pub widening: Option<f32>,
    /// The networks' tensors. A statistical model has none.
    pub weights: Weights,
}

impl ModelFile {
    /// Writes a temporary file, and renames it to `path`.
    pub fn write(&self, path: &Path) -> Result<(), FileError> {
        let mut header = Header {
            version: self.version,
            model: self.kind,
            step: self.step,
            blend: self.blend.clone(),
            widening: self.widening,
            blake3: String::new(),
        };
        header.blake3 = header.checksum(&self.weights);
        let metadata = HashMap::from([(HEADER.into(), serde_json::to_string(&header).expect("plain data"))]);
        let write = || {
            let bytes =
                safetensors::serialize(&self.weights, Some(metadata)).map_err(std::io::Error::other)?;
            let partial = path.with_added_extension("partial");
            std::fs::write(&partial, bytes)?;
            std::fs::rename(&partial, path).inspect_err(|_| _ = std::fs::remove_file(&partial))
        };
        write().map_err(|error| Malformed::new(None, format!("cannot be written: {error}")).in_file(path))
    }

    /// Reads a file, and checks its version and checksum. An error is a message to put after the file's name.
    pub fn read(path: &Path, device: &Device) -> Result<Self, String> {
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes))
            .map_err(|error| error.to_string())?;
        let (_, metadata) = SafeTensors::read_metadata(&bytes).map_err(damaged)?;
        let header = metadata.metadata().as_ref().and_then(|metadata| metadata.get(HEADER));
        let header: serde_json::Value =
            serde_json::from_str(header.ok_or_else(|| damaged("no header"))?).map_err(damaged)?;
        Version::deserialize(&header["version"]).map_err(|error| error.to_string())?;
        let header = Header::deserialize(header).map_err(damaged)?;
        let weights = candle_core::safetensors::load_buffer(&bytes, &device.0).map_err(damaged)?;
        let weights: Weights = weights.into_iter().collect();
        if header.checksum(&weights) != header.blake3 {
            return Err(damaged("its checksum is wrong"));
        }
        let Header { version, model: kind, step, blend, widening, .. } = header;
        Ok(Self { version, kind, step, blend, widening, weights })
    }
}

pub(super) fn damaged(cause: impl std::fmt::Display) -> String {
    format!("is damaged, or is not a Sunward model ({cause}); train it again")
}
