//! Fetches a region's own second copy from a keeper.

use bytes::Bytes;
use sunward_domain::RegionName;
use sunward_formats::document;
use sunward_protocol::api::ApiError;

use super::block::{CopyKey, Header};
use crate::Error;
use crate::region::snapshot::Snapshot;
use crate::region::storage::lines::read_lines;
use crate::relay::Relay;
use crate::relay::calls::{ListCopy, ReadCopy};

/// A keeper's files of this region, oldest first, each with its number.
pub(crate) struct Downloaded {
    keeper: RegionName,
    files: Vec<(u64, Vec<u8>)>,
}

/// Downloads the files of this region that `keeper` has, and whose numbers are below `before`. It fails if the
/// keeper does not answer.
pub(crate) async fn download(
    relay: &Relay,
    keeper: &RegionName,
    before: u64,
) -> Result<Downloaded, ApiError> {
    let mut files = Vec::new();
    for file in relay.call(keeper, ListCopy, ()).await?.into_iter().filter(|file| *file < before) {
        let mut bytes = Vec::new();
        loop {
            let piece = relay.call(keeper, ReadCopy { file, offset: bytes.len() as u64 }, ()).await?;
            if piece.is_empty() {
                break;
            }
            bytes.extend(piece);
        }
        files.push((file, bytes));
    }
    Ok(Downloaded { keeper: keeper.clone(), files })
}

impl Downloaded {
    /// Decrypts the copy, as far as it is undamaged. Returns `None` if the keeper had nothing.
    pub fn open(self, key: Option<&CopyKey>) -> Result<Option<Snapshot>, Error> {
        let Self { keeper, files } = self;
        let origin = format!("the second copy in {keeper}");
        let problem = |problem: &dyn std::fmt::Display| Error::Config(format!("{origin}: {problem}"));
        let mut blocks = Vec::new();
        let mut is_unreadable = key.is_none() && !files.is_empty();
        for (key, (file, bytes)) in key.into_iter().cycle().zip(&files) {
            let mut has_bad_block = false;
            for gzipped in
                key.open(*file, bytes).map_while(|block| block.inspect_err(|_| has_bad_block = true).ok())
            {
                let first_line =
                    read_lines(&gzipped[..]).next().transpose().map_err(|error| problem(&error))?;
                let header: Header =
                    document::from_json(&first_line.unwrap_or_default()).map_err(|error| problem(&error))?;
                blocks.push((*file, header, Bytes::from(gzipped)));
            }
            is_unreadable |= has_bad_block;
            // A later file may continue this one, and would hide the gap.
            if has_bad_block && !blocks.is_empty() {
                break;
            }
        }
        let Some((_, newest, _)) = blocks.last() else {
            let advice = "it is damaged, or was made with another copy.key; deliver the folder that the region had, or run `sunward record restore --empty`";
            return if is_unreadable { Err(problem(&advice)) } else { Ok(None) };
        };
        let (written_at, first_session) = (newest.written_at, newest.first_session);
        let jurisdictions = Some(newest.jurisdictions.clone());
        blocks.retain(|(file, ..)| *file >= first_session);
        let complete_until =
            blocks.iter().rfind(|(_, header, _)| header.is_complete).map(|(_, header, _)| header.written_at);
        let parts = blocks.into_iter().map(|(_, _, gzipped)| gzipped).collect();
        Ok(Some(Snapshot { origin, written_at, complete_until, jurisdictions, parts }))
    }
}
