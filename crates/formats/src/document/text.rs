//! Reading a file as text, in the encodings and with the line endings that common systems use.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use flate2::read::MultiGzDecoder;

use super::{FileError, Malformed};

/// Reads a file in UTF-8, or in UTF-16 with a byte-order mark. Any other encoding is an error.
pub fn read_text(path: &Path, max_bytes: u64) -> Result<String, FileError> {
    let text = read_file(path, max_bytes).and_then(|bytes| match decode(&bytes) {
        (text, false) => Ok(text),
        (_, true) => Err("is not UTF-8 or UTF-16 text; save it as UTF-8".into()),
    });
    text.map_err(|problem| Malformed::new(None, problem).in_file(path))
}

/// Reads a file that another program exported. Unlike `read_text`, it accepts gzip, and replaces invalid
/// bytes, because such a file may contain names in any encoding.
pub fn read_export(path: &Path, max_bytes: u64) -> Result<String, FileError> {
    let bytes = read_file(path, max_bytes).and_then(|bytes| match bytes[..] {
        [0x1f, 0x8b, ..] => read_bytes(MultiGzDecoder::new(&bytes[..]), max_bytes),
        _ => Ok(bytes),
    });
    bytes.map(|bytes| decode(&bytes).0).map_err(|problem| Malformed::new(None, problem).in_file(path))
}

fn read_file(path: &Path, max_bytes: u64) -> Result<Vec<u8>, String> {
    let file = File::open(path).map_err(|error| error.to_string())?;
    check_size(file.metadata().map_or(0, |metadata| metadata.len()), max_bytes)?;
    read_bytes(file, max_bytes)
}

/// Reads at most `max_bytes`. The limit is checked while reading, because the size of a pipe or of gzipped
/// data is not known in advance.
fn read_bytes(source: impl Read, max_bytes: u64) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    source.take(max_bytes + 1).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
    check_size(bytes.len() as u64, max_bytes).map(|()| bytes)
}

fn check_size(bytes: u64, max_bytes: u64) -> Result<(), String> {
    if bytes > max_bytes {
        Err(format!("is larger than the limit of {} MiB", max_bytes >> 20))
    } else {
        Ok(())
    }
}

/// Decodes UTF-8 or, given a byte-order mark, UTF-16, and converts all line endings to `\n`. Returns the
/// text, and whether any invalid bytes were replaced.
pub fn decode(bytes: &[u8]) -> (String, bool) {
    let (text, _, had_errors) = encoding_rs::UTF_8.decode(bytes);
    (text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"), had_errors)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_and_line_ending_gives_the_same_text() {
        let saved = "\u{feff}é\r\nb\rc\n";
        let utf16 = |bytes: fn(u16) -> [u8; 2]| saved.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
        for bytes in [saved.into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
            assert_eq!(decode(&bytes), ("é\nb\nc\n".into(), false));
        }
        assert!(decode(b"caf\xe9").1);
    }
}
