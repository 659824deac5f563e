//! Path handling for manifests, which store paths as text that can represent any bytes that Linux allows.
//!
//! A byte that is not valid UTF-8 is encoded as NUL followed by two hex digits. A real name never contains
//! NUL, so the encoding is unambiguous.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

/// The maximum length of a file name on Linux, in bytes.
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

/// Whether [`encode`] could have produced `text`. A non-canonical escape could decode to `/` or `..`.
pub(crate) fn is_canonical(text: &str) -> bool {
    !text.contains('\0') || encode(&decode(text)) == text
}

/// Appends `suffix` to `name`, truncating the name if the result would exceed [`NAME_MAX`]. A truncated name
/// gets a hash of the full name, so that it stays distinct.
pub(crate) fn shortened(name: &str, suffix: &str) -> String {
    let bytes = decode(name);
    if bytes.len() + suffix.len() <= NAME_MAX {
        return format!("{name}{suffix}");
    }
    let ending = format!("~{:.8}{suffix}", crate::digest(&bytes).to_string());
    encode(&bytes[..NAME_MAX - ending.len()]) + &ending
}

/// Decodes one path component to its name on disk, shortened if it is too long.
pub(crate) fn on_disk(name: &str) -> OsString {
    OsString::from_vec(decode(&shortened(name, "")))
}

/// Formats a path for a message, with `\xNN` for each byte that is not valid UTF-8.
pub(crate) fn display(path: &str) -> String {
    path.replace('\0', "\\x")
}

/// Splits `path` into its parent folder and its last component. The parent of a top-level entry is empty.
pub(crate) fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

pub(crate) fn join(folder: &str, path: &str) -> String {
    if folder.is_empty() || path.is_empty() { format!("{folder}{path}") } else { format!("{folder}/{path}") }
}

/// `path` relative to `folder`: empty if they are equal, and `None` if `path` is outside `folder`.
pub(crate) fn below<'a>(folder: &str, path: &'a str) -> Option<&'a str> {
    let rest = path.strip_prefix(folder)?;
    if folder.is_empty() || rest.is_empty() { Some(rest) } else { rest.strip_prefix('/') }
}

/// The folders that contain `path`, nearest first.
pub(crate) fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    path.rmatch_indices('/').map(|(end, _)| &path[..end])
}
