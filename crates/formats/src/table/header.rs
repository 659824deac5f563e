//! Detection of a table's header line and separator.

use std::collections::BTreeMap;

use csv::StringRecord;

use super::cells::reader;
use crate::document::Malformed;

const SEPARATORS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// The number of lines at the top of a file that are searched for the header.
const MAX_HEADER_LINE: usize = 30;

pub(super) struct Header {
    pub line: u64,
    pub separator: u8,
    pub is_quoted: bool,
    pub names: Vec<String>,
    positions: BTreeMap<String, usize>,
}

impl Header {
    /// Finds the line and separator that give the most `required` columns. Each required column is a list of
    /// accepted names.
    pub fn find(text: &str, required: &[&[&str]]) -> Result<Self, Malformed> {
        let readings = text.lines().take(MAX_HEADER_LINE).zip(1..).flat_map(|(text, line)| {
            SEPARATORS.map(|separator| {
                let cells = reader(text, separator).records().next().and_then(Result::ok).unwrap_or_default();
                (line, text, separator, cells.iter().map(column_name).collect::<Vec<_>>())
            })
        });
        let missing = |names: &[String]| {
            let is_there = |column: &[&str]| names.iter().any(|name| column.contains(&name.as_str()));
            required.iter().filter(|column| !is_there(column)).map(|column| column[0]).collect::<Vec<_>>()
        };
        let (line, text, separator, names) =
            readings.min_by_key(|(.., names)| missing(names).len()).unwrap_or((1, "", b',', Vec::new()));
        let wrong = |problem: String| Malformed::new(Some(line), problem);
        if let columns @ [_, ..] = &missing(&names)[..] {
            return Err(wrong(format!("the header lacks these columns: {}", columns.join(", "))));
        }
        let mut positions = BTreeMap::new();
        for (at, name) in names.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            if positions.insert(name.clone(), at).is_some() {
                return Err(wrong(format!("the column {name:?} is there twice; keep one")));
            }
        }
        Ok(Self { line, separator, is_quoted: text.contains('"'), names, positions })
    }

    pub fn position(&self, column: &str) -> Option<usize> {
        self.positions.get(column).copied()
    }

    pub fn has_any(&self, columns: &[&str]) -> bool {
        columns.iter().any(|column| self.position(column).is_some())
    }

    pub fn is_repeated_by(&self, record: &StringRecord) -> bool {
        record.iter().map(column_name).eq(self.names.iter().map(String::as_str))
    }
}

/// Normalizes a header cell to lower case with underscores. It strips byte-order marks too, because
/// concatenated files have one before each header.
fn column_name(cell: &str) -> String {
    let name =
        cell.trim_matches(|c: char| c.is_whitespace() || ['"', '\u{feff}'].contains(&c)).to_lowercase();
    let words = name.split(|c: char| c.is_whitespace() || c == '-').filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("_")
}
