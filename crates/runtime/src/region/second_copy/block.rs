//! One block of a second copy.
//!
//! A block is its length as a little-endian `u32`, a nonce, and gzipped lines of JSON that are encrypted with
//! ChaCha20-Poly1305. The first line is a [`Header`], and the others are records. The block's place is
//! authenticated with it, so a keeper cannot reorder blocks.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};
use sunward_domain::Timestamp;
use sunward_formats::document;

use crate::cipher::Cipher;
use crate::region::storage::version::RecordsVersion;
use crate::{AgentConfig, Error};

#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    pub version: RecordsVersion,
    pub written_at: Timestamp,
    /// Whether the copy, up to this block, has every commit that was made before `written_at`.
    pub is_complete: bool,
    /// The jurisdictions that the copy stays within. It lacks the jobs that must stay in any other.
    pub jurisdictions: Vec<String>,
    /// The region's first session. Files with a lower number are of an earlier region with the same name.
    pub first_session: u64,
}

/// The key of a region's second copy. Only that region's configuration folder has it.
#[derive(Clone)]
pub(crate) struct CopyKey(Cipher);

/// Where a block begins: the number of its file, and its offset there.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub file: u64,
    pub offset: u64,
}

impl Place {
    fn context(self) -> Vec<u8> {
        [self.file.to_le_bytes(), self.offset.to_le_bytes()].concat()
    }
}

impl CopyKey {
    /// Reads the key from a region's configuration folder. Returns `None` if the folder has none.
    pub fn read(folder: &Path) -> Result<Option<Self>, Error> {
        let path = folder.join(AgentConfig::COPY_KEY);
        Ok(path.exists().then(|| document::read_text(&path, 1024)).transpose()?.map(|text| Self::of(&text)))
    }

    fn of(random_text: &str) -> Self {
        Self(Cipher::new(random_text.trim()))
    }

    /// Makes the block that holds `gzipped`.
    pub(super) fn seal(&self, place: Place, gzipped: Vec<u8>) -> io::Result<Vec<u8>> {
        let sealed = self.0.seal(&place.context(), &gzipped);
        let length = u32::try_from(sealed.len()).map_err(io::Error::other)?;
        Ok([&length.to_le_bytes()[..], &sealed].concat())
    }

    /// Decrypts the blocks of a file. A last block that was cut short is left out. The error is the offset of a
    /// block that is damaged, or was made with another key.
    pub(super) fn open(&self, file: u64, bytes: &[u8]) -> impl Iterator<Item = Result<Vec<u8>, u64>> {
        let mut rest = bytes;
        std::iter::from_fn(move || {
            let place = Place { file, offset: (bytes.len() - rest.len()) as u64 };
            let (length, after_length) = rest.split_first_chunk()?;
            let (block, after_block) = after_length.split_at_checked(u32::from_le_bytes(*length) as usize)?;
            rest = after_block;
            Some(self.0.open(&place.context(), block).ok_or(place.offset))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_open_only_with_their_key_and_in_their_place_and_a_torn_one_is_left_out() {
        let key = CopyKey::of("secret");
        let mut file = key.seal(Place { file: 7, offset: 0 }, b"first".into()).unwrap();
        let second_at = file.len() as u64;
        file.extend(key.seal(Place { file: 7, offset: second_at }, b"second".into()).unwrap());
        let open = |key: &CopyKey, number, bytes: &[u8]| key.open(number, bytes).collect::<Vec<_>>();

        assert_eq!(open(&key, 7, &file), [Ok(b"first".into()), Ok(b"second".into())]);
        assert_eq!(open(&key, 7, &file[..file.len() - 1]), [Ok(b"first".into())]);
        assert_eq!(open(&key, 8, &file), [Err(0), Err(second_at)]);
        assert_eq!(open(&CopyKey::of("other"), 7, &file), [Err(0), Err(second_at)]);
    }
}
