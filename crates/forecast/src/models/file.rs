//! The model file format: safetensors, with a versioned header that describes the model and holds a checksum.

use std::collections::HashMap;
use std::io::Read;
use std::path::Path;

use safetensors::{SafeTensors, View};
use serde::{Deserialize, Serialize};
use sunward_domain::demand::Step;
use sunward_domain::validation::Version;
use sunward_formats::document::{FileError, Malformed};

use super::auto::{Auto, Blend};
use super::{Fitted, Form, Kind};
use crate::neural::{Trained, Weights};
use crate::{Device, Error};

const BUILT_IN: &[u8] = include_bytes!("../../../../models/pretrained.safetensors");
const MAX_FILE_BYTES: u64 = 64 << 20;
/// The only key in the safetensors metadata. Several keys would be written in a different order on each run.
const HEADER: &str = "sunward";

#[derive(Serialize, Deserialize)]
struct Header {
    version: Version,
    model: Kind,
    step: Step,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    blend: Option<Blend>,
    /// The BLAKE3 hash of the header with this field empty, followed by each tensor's name and bytes in name
    /// order.
    blake3: String,
}

impl Header {
    fn checksum(&self, weights: &Weights) -> String {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&serde_json::to_vec(&Self { blake3: String::new(), ..*self }).expect("plain data"));
        for (name, tensor) in weights {
            hasher.update(name.as_bytes()).update(&tensor.data());
        }
        hasher.finalize().to_string()
    }
}

pub(super) fn built_in(device: &Device) -> Result<Trained, Error> {
    let weights = candle_core::safetensors::load_buffer(BUILT_IN, &device.0)?;
    Trained::load(Kind::Pretrained, Step::Hour, weights.into_iter().collect(), device)
}

impl Fitted {
    /// Writes the model to `path` atomically.
    pub fn save(&self, path: &Path) -> Result<(), FileError> {
        let (weights, blend) = match &self.form {
            Form::Rule(_) => (&Weights::new(), None),
            Form::Network(network) => (network.weights(), None),
            Form::Auto(auto) => (auto.network.weights(), Some(auto.blend)),
        };
        let mut header =
            Header { version: Version, model: self.kind, step: self.step, blend, blake3: String::new() };
        header.blake3 = header.checksum(weights);
        let metadata = HashMap::from([(HEADER.into(), serde_json::to_string(&header).expect("plain data"))]);
        let write = || {
            let bytes = safetensors::serialize(weights, Some(metadata)).map_err(std::io::Error::other)?;
            let partial = path.with_added_extension("partial");
            std::fs::write(&partial, bytes)?;
            std::fs::rename(&partial, path).inspect_err(|_| _ = std::fs::remove_file(&partial))
        };
        write().map_err(|error| Malformed::new(None, format!("cannot be written: {error}")).in_file(path))
    }

    pub fn load(path: &Path, device: &Device) -> Result<Self, FileError> {
        let mut bytes = Vec::new();
        let fail = |problem: String| Malformed::new(None, problem).in_file(path);
        let read =
            std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
        read.map_err(|error| fail(error.to_string()))?;
        Self::from_bytes(&bytes, device).map_err(fail)
    }

    fn from_bytes(bytes: &[u8], device: &Device) -> Result<Self, String> {
        let damaged = |cause: &dyn std::fmt::Display| {
            format!("is damaged, or is not a Sunward model ({cause}); train it again")
        };
        let (_, metadata) = SafeTensors::read_metadata(bytes).map_err(|error| damaged(&error))?;
        let header = metadata.metadata().as_ref().and_then(|metadata| metadata.get(HEADER));
        let header: serde_json::Value = serde_json::from_str(header.ok_or_else(|| damaged(&"no header"))?)
            .map_err(|error| damaged(&error))?;
        Version::deserialize(&header["version"]).map_err(|error| error.to_string())?;
        let header = Header::deserialize(header).map_err(|error| damaged(&error))?;
        let weights =
            candle_core::safetensors::load_buffer(bytes, &device.0).map_err(|error| damaged(&error))?;
        let weights: Weights = weights.into_iter().collect();
        if header.checksum(&weights) != header.blake3 {
            return Err(damaged(&"its checksum is wrong"));
        }
        let Header { model: kind, step, blend, .. } = header;
        kind.check_step(step).map_err(|error| damaged(&error))?;
        let network = |kind| Trained::load(kind, step, weights, device).map_err(|error| damaged(&error));
        let form = match (kind.rule(), kind, blend) {
            (Some(rule), ..) => Form::Rule(rule),
            (_, Kind::Auto, Some(blend)) => Form::Auto(Auto { network: network(Kind::Pretrained)?, blend }),
            _ => Form::Network(network(kind)?),
        };
        Ok(Self { kind, step, form })
    }
}
