//! Detection of the formats that each column of a table uses.

use std::cell::OnceCell;
use std::collections::BTreeSet;

use super::cells::{content, reader};
use super::column_format::ColumnFormat;
use super::header::Header;
use super::{dates, numbers};

/// The formats found in each column. A column is scanned only when one of its cells first proves ambiguous.
pub(super) struct ColumnScan<'a> {
    body: &'a str,
    separator: u8,
    columns: Vec<OnceCell<BTreeSet<ColumnFormat>>>,
}

impl<'a> ColumnScan<'a> {
    pub fn new(header: &Header, body: &'a str) -> Self {
        Self { body, separator: header.separator, columns: vec![OnceCell::new(); header.names.len()] }
    }

    /// Whether any cell of the column at index `at` has this format.
    pub fn shows(&self, at: usize, format: ColumnFormat) -> bool {
        self.columns[at].get_or_init(|| self.scan(at)).contains(&format)
    }

    fn scan(&self, at: usize) -> BTreeSet<ColumnFormat> {
        let mut formats = BTreeSet::new();
        for record in reader(self.body, self.separator).records().flatten() {
            if let Some(cell) = record.get(at).and_then(content) {
                formats.extend(numbers::formats_in(cell).chain(dates::format_of(cell)));
                if !cell.starts_with('#') {
                    formats.insert(ColumnFormat::Uncommented);
                }
            }
        }
        formats
    }
}
