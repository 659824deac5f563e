//! The list of a file set's entries, version 1.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sunward_domain::document::Version;
use sunward_domain::{Digest, FileSet};

use crate::{CHUNK_BYTES, Error, Store, digest};

/// 128 MiB of manifest, which is about 700,000 files.
const MAX_MANIFEST_CHUNKS: usize = 256;

/// Entries by path. A folder sorts before what it holds.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Manifest(pub BTreeMap<String, Entry>);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Entry {
    Folder,
    File {
        content: Content,
        modified_ms: Option<u64>,
    },
    /// Stored and restored as text, and never followed.
    Link {
        target: String,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Content {
    pub mode: u32,
    pub bytes: u64,
    pub chunks: Vec<Digest>,
}

#[derive(Serialize, Deserialize)]
struct Root {
    version: Version,
    manifest: Vec<Digest>,
}

impl Entry {
    pub fn content(&self) -> Option<&Content> {
        if let Self::File { content, .. } = self { Some(content) } else { None }
    }

    /// Equal but for when it was written.
    pub fn is_like(&self, other: &Self) -> bool {
        self == other || self.content().is_some_and(|content| Some(content) == other.content())
    }
}

impl Manifest {
    /// Also returns the chunks that hold the manifest, the root last.
    pub async fn load(store: &impl Store, files: FileSet) -> Result<(Self, Vec<Digest>), Error> {
        let bad = |error: serde_json::Error| Error::BadManifest(error.to_string());
        let Root { manifest: mut own_chunks, .. } =
            serde_json::from_slice(&store.get_verified(files.root).await?).map_err(bad)?;
        check_size(own_chunks.len())?;
        let mut json = Vec::new();
        for chunk in &own_chunks {
            json.extend_from_slice(&store.get_verified(*chunk).await?);
        }
        let manifest: Self = serde_json::from_slice(&json).map_err(bad)?;
        manifest.check()?;
        if manifest.bytes() != files.bytes {
            return Err(Error::BadManifest(format!(
                "it holds {} bytes, not {}",
                manifest.bytes(),
                files.bytes
            )));
        }
        own_chunks.push(files.root);
        Ok((manifest, own_chunks))
    }

    /// Call it once the files' chunks are stored: the root goes last, and makes the set whole.
    pub async fn save(&self, store: &impl Store) -> Result<FileSet, Error> {
        let json = Bytes::from(serde_json::to_vec(self).expect("a manifest is plain data"));
        check_size(json.len().div_ceil(CHUNK_BYTES))?;
        let root = Root { version: Version, manifest: json.chunks(CHUNK_BYTES).map(digest).collect() };
        let root = Bytes::from(serde_json::to_vec(&root).expect("a root is plain data"));
        let files = FileSet { root: digest(&root), bytes: self.bytes() };
        for chunk in json.chunks(CHUNK_BYTES).map(|chunk| json.slice_ref(chunk)).chain([root]) {
            store.put(chunk).await?;
        }
        Ok(files)
    }

    pub fn contents(&self) -> impl Iterator<Item = &Content> {
        self.0.values().filter_map(Entry::content)
    }

    fn bytes(&self) -> u64 {
        self.contents().map(|content| content.bytes).sum()
    }

    /// Every entry lies in a folder of the same manifest, so none is reached through a link or `..`.
    pub fn check(&self) -> Result<(), Error> {
        for (path, entry) in &self.0 {
            let (parent, name) =
                path.rsplit_once('/').map_or((None, path.as_str()), |(parent, name)| (Some(parent), name));
            let is_in_folder = parent.is_none_or(|parent| self.0.get(parent) == Some(&Entry::Folder));
            if !is_in_folder || ["", ".", ".."].contains(&name) || name.contains('\0') {
                return Err(Error::BadManifest(format!("{path:?} is not inside one of its folders")));
            }
            if entry.content().is_some_and(|content| {
                content.bytes.div_ceil(CHUNK_BYTES as u64) != content.chunks.len() as u64
            }) {
                return Err(Error::BadManifest(format!("the size of {path:?} does not match its chunks")));
            }
        }
        Ok(())
    }
}

fn check_size(chunks: usize) -> Result<(), Error> {
    let too_many = || Error::BadManifest("it is over 128 MiB; pack small files into an archive".into());
    (chunks <= MAX_MANIFEST_CHUNKS).then_some(()).ok_or_else(too_many)
}
