//! Splitting text into cells, and recognizing the cells that have no value.

const EMPTY_MARKERS: [&str; 7] = ["", "-", "n/a", "#n/a", "null", "none", "nan"];

pub(super) fn reader(text: &str, separator: u8) -> csv::Reader<&[u8]> {
    csv::ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .trim(csv::Trim::All)
        .from_reader(text.as_bytes())
}

/// The trimmed text of a cell, or `None` if it is empty or a marker such as `n/a`. Quotes are stripped here
/// because the CSV reader leaves them on a cell that has a space after its separator.
pub(super) fn content(cell: &str) -> Option<&str> {
    let cell = cell.trim();
    let cell = cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(cell).trim();
    (!EMPTY_MARKERS.iter().any(|word| cell.eq_ignore_ascii_case(word))).then_some(cell)
}
