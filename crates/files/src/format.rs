//! The stored format of a manifest, version 1.
//!
//! The root chunk lists the chunks of the *listing*, a JSON object with an entry for every path. The listing
//! is all that a reader needs to recover the files' content. The optional *attributes* hold the remaining
//! metadata. They are stored in the root chunk, or in separate chunks if they are large.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize, Serializer};
use sunward_domain::validation::Version;
use sunward_domain::{Digest, FileSet};

use crate::manifest::{Content, Entry, File, Folder, Manifest, RankCopy};
use crate::{CHUNK_BYTES, CHUNKS_IN_FLIGHT, Error, Store, blocking_if, digest};

/// The size limit of the listing and the attributes together: about four million files.
pub(crate) const MAX_MANIFEST_BYTES: usize = 1 << 30;
/// The largest attributes that are stored in the root chunk. The other half of the chunk is reserved for the
/// digests of the largest possible listing.
const MAX_INLINE_BYTES: usize = CHUNK_BYTES / 2;
const NANOS_PER_MILLI: i64 = 1_000_000;

/// The JSON in a file set's root chunk.
#[derive(Serialize, Deserialize)]
struct Root {
    version: Version,
    /// The chunks of the listing.
    manifest: Vec<Digest>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    attributes: Option<Attributes>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    attribute_chunks: Vec<Digest>,
}

/// An entry as it is stored in the listing.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Listed {
    Folder,
    File {
        content: Content,
        modified_ms: Option<u64>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        modified_ns: Option<i64>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        sparse: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        link_group: Option<String>,
    },
    Link {
        target: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        modified_ns: Option<i64>,
    },
}

/// The parts of a manifest that are not in the listing.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Attributes {
    folders: BTreeMap<String, Folder>,
    deleted: Vec<String>,
    rank_copies: BTreeMap<String, RankCopy>,
    ignored: BTreeSet<String>,
}

impl Listed {
    fn of(entry: &Entry) -> Option<Self> {
        Some(match entry.clone() {
            Entry::Folder(_) => Self::Folder,
            Entry::File(File { content, modified, is_sparse, link_group }) => Self::File {
                content,
                modified_ms: modified.and_then(|nanos| (nanos / NANOS_PER_MILLI).try_into().ok()),
                modified_ns: modified,
                sparse: is_sparse,
                link_group,
            },
            Entry::Link { target, modified } => Self::Link { target, modified_ns: modified },
            Entry::Deleted => return None,
        })
    }
}

impl<'de> Deserialize<'de> for Entry {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(match Listed::deserialize(deserializer)? {
            Listed::Folder => Self::Folder(Folder::default()),
            Listed::File { content, modified_ms, modified_ns, sparse, link_group } => {
                let coarse = || i64::try_from(modified_ms?).ok()?.checked_mul(NANOS_PER_MILLI);
                Self::File(File {
                    content,
                    modified: modified_ns.or_else(coarse),
                    is_sparse: sparse,
                    link_group,
                })
            }
            Listed::Link { target, modified_ns } => Self::Link { target, modified: modified_ns },
        })
    }
}

/// An upper bound, in bytes, on what the entry of a file of size `bytes` adds to the stored manifest.
pub(crate) fn size_bound(path: &str, bytes: u64) -> usize {
    let escapes = path.bytes().filter(|byte| *byte < b' ' || b"\"\\".contains(byte)).count();
    160 + 2 * (path.len() + 5 * escapes) + 67 * bytes.div_ceil(CHUNK_BYTES as u64) as usize
}

pub(crate) async fn load_manifest(store: &impl Store, files: FileSet) -> Result<Manifest, Error> {
    Ok(load_manifest_with_chunks(store, files).await?.0)
}

/// Loads a manifest, and also returns the digests of the chunks that store it, with the root chunk last.
pub(crate) async fn load_manifest_with_chunks(
    store: &impl Store,
    files: FileSet,
) -> Result<(Manifest, Vec<Digest>), Error> {
    let root: Root = serde_json::from_slice(&store.get_verified(files.root).await?).map_err(not_valid)?;
    let Root { manifest: listing_chunks, attributes, attribute_chunks, .. } = root;
    check_size((listing_chunks.len() + attribute_chunks.len()).saturating_sub(2) * CHUNK_BYTES)?;
    let listing = read(store, &listing_chunks).await?;
    let large_attributes = read(store, &attribute_chunks).await?;
    let manifest = blocking_if(listing.len() > CHUNK_BYTES, move || match &large_attributes[..] {
        [] => parse(&listing, attributes.unwrap_or_default()),
        json => parse(&listing, serde_json::from_slice(json).map_err(not_valid)?),
    })
    .await?;
    if manifest.bytes() != files.bytes {
        return Err(Error::BadManifest(format!(
            "its files total {} bytes, but {} were expected",
            manifest.bytes(),
            files.bytes
        )));
    }
    Ok((manifest, [listing_chunks, attribute_chunks, vec![files.root]].concat()))
}

fn parse(listing: &[u8], attributes: Attributes) -> Result<Manifest, Error> {
    let mut entries: BTreeMap<String, Entry> = serde_json::from_slice(listing).map_err(not_valid)?;
    let Attributes { folders, deleted, rank_copies, ignored } = attributes;
    entries.extend(folders.into_iter().map(|(path, folder)| (path, Entry::Folder(folder))));
    entries.extend(deleted.into_iter().map(|path| (path, Entry::Deleted)));
    let manifest = Manifest { entries, rank_copies, ignored };
    manifest.check().map(|()| manifest)
}

/// Stores a manifest, and returns the file set that it describes. Store the files' chunks first, because
/// the root chunk is written last and marks the file set as complete.
pub(crate) async fn save_manifest(manifest: Manifest, store: &impl Store) -> Result<FileSet, Error> {
    let bytes = manifest.bytes();
    let (listing, attributes, json) = blocking_if(manifest.is_large(), move || {
        let (listing, attributes) = into_parts(manifest)?;
        serde_json::to_vec(&attributes).map(|json| (listing, attributes, json))
    })
    .await
    .map_err(not_valid)?;
    check_size(listing.len() + json.len())?;
    let listing_chunks = write_chunks(store, listing.into()).await?;
    let mut root =
        Root { version: Version, manifest: listing_chunks, attributes: None, attribute_chunks: Vec::new() };
    if json.len() > MAX_INLINE_BYTES {
        root.attribute_chunks = write_chunks(store, json.into()).await?;
    } else if attributes != Attributes::default() {
        root.attributes = Some(attributes);
    }
    let root = Bytes::from(serde_json::to_vec(&root).map_err(not_valid)?);
    store.put(root.clone()).await.map(|()| FileSet { root: digest(&root), bytes })
}

/// Splits a manifest into its listing, as JSON, and its attributes.
fn into_parts(manifest: Manifest) -> serde_json::Result<(Vec<u8>, Attributes)> {
    let mut listing = Vec::new();
    let listed = manifest.entries.iter().filter_map(|(path, entry)| Some((path, Listed::of(entry)?)));
    serde_json::Serializer::new(&mut listing).collect_map(listed)?;
    let mut attributes =
        Attributes { rank_copies: manifest.rank_copies, ignored: manifest.ignored, ..Attributes::default() };
    for (path, entry) in manifest.entries {
        match entry {
            Entry::Folder(folder) if folder != Folder::default() => {
                _ = attributes.folders.insert(path, folder)
            }
            Entry::Deleted => attributes.deleted.push(path),
            _ => {}
        }
    }
    Ok((listing, attributes))
}

async fn read(store: &impl Store, chunks: &[Digest]) -> Result<Vec<u8>, Error> {
    let chunks = stream::iter(chunks).map(|chunk| store.get_verified(*chunk)).buffered(CHUNKS_IN_FLIGHT);
    chunks.map_ok(Vec::from).try_concat().await
}

async fn write_chunks(store: &impl Store, json: Bytes) -> Result<Vec<Digest>, Error> {
    let put = async |chunk: &[u8]| store.put(json.slice_ref(chunk)).await.map(|()| digest(chunk));
    stream::iter(json.chunks(CHUNK_BYTES)).map(put).buffered(CHUNKS_IN_FLIGHT).try_collect().await
}

fn not_valid(error: serde_json::Error) -> Error {
    Error::BadManifest(error.to_string())
}

fn check_size(bytes: usize) -> Result<(), Error> {
    if bytes > MAX_MANIFEST_BYTES {
        return Err(Error::BadManifest("it is over 1 GiB; pack small files into an archive".into()));
    }
    Ok(())
}
