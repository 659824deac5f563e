//! Paths as a manifest has them: text that stands for any bytes which Linux allows.
//!
//! A byte that is not UTF-8 is written as NUL and two hex digits. No real name holds a NUL, so no two names
//! share a spelling.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

/// The longest name that Linux's file systems take.
const NAME_MAX: usize = 255;

pub(crate) fn encode(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().map(|byte| format!("\0{byte:02x}")));
    }
    text
}

pub(crate) fn decode(text: &str) -> Vec<u8> {
    let mut pieces = text.split('\0');
    let mut bytes = pieces.next().unwrap_or_default().as_bytes().to_vec();
    for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(2)) {
        bytes.extend(u8::from_str_radix(digits, 16));
        bytes.extend(rest.as_bytes());
    }
    bytes
}

/// Whether [`encode`] could have written `text`. Any other escape might spell a `/` or a `..`.
pub(crate) fn is_canonical(text: &str) -> bool {
    !text.contains('\0') || encode(&decode(text)) == text
}

/// `name` with `suffix`, cut to a length that a file system takes. A hash stands in for what is cut.
pub(crate) fn fitted(name: &str, suffix: &str) -> String {
    let bytes = decode(name);
    if bytes.len() + suffix.len() <= NAME_MAX {
        return format!("{name}{suffix}");
    }
    let ending = format!("~{:.8}{suffix}", crate::digest(&bytes).to_string());
    encode(&bytes[..NAME_MAX - ending.len()]) + &ending
}

/// One name of a path, as it is on a disk.
pub(crate) fn on_disk(name: &str) -> OsString {
    OsString::from_vec(decode(&fitted(name, "")))
}

/// A path for a message, with `\xNN` for a byte that is not UTF-8.
pub(crate) fn shown(path: &str) -> String {
    path.replace('\0', "\\x")
}

/// The folder, which is empty at the top, and the name.
pub(crate) fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

pub(crate) fn join(folder: &str, path: &str) -> String {
    if folder.is_empty() || path.is_empty() { format!("{folder}{path}") } else { format!("{folder}/{path}") }
}

/// The rest of `path` below `folder`, which is empty if they are the same.
pub(crate) fn below<'a>(folder: &str, path: &'a str) -> Option<&'a str> {
    let rest = path.strip_prefix(folder)?;
    if folder.is_empty() || rest.is_empty() { Some(rest) } else { rest.strip_prefix('/') }
}

/// The folders that hold `path`, the nearest first.
pub(crate) fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    path.rmatch_indices('/').map(|(end, _)| &path[..end])
}
