//! A reader for CSV files as people save them: with any common separator, title lines, blank rows, and
//! headers in upper or lower case. An ambiguous value is refused, with its line number.

mod cells;
mod column_format;
mod column_scan;
mod dates;
mod header;
mod numbers;
mod row;
mod times;
pub(crate) mod unquoted;

use std::path::Path;

use csv::StringRecord;

use self::cells::reader;
use self::column_format::ColumnFormat;
use self::column_scan::ColumnScan;
use self::header::Header;
use crate::document::{FileError, Malformed, read_text};

pub use self::row::Row;
pub use self::times::LocalTimes;

const MAX_FILE_BYTES: u64 = 1 << 30;

/// Calls `read` on each row below the header, which is the first line that has all the `required` columns.
/// The header must be within the first 30 lines.
pub fn read_table<T>(
    path: &Path,
    required: &[&str],
    read: impl FnMut(&Row) -> Result<T, Malformed>,
) -> Result<Vec<T>, FileError> {
    read_table_of(path, &required.iter().map(std::slice::from_ref).collect::<Vec<_>>(), read)
}

/// Like `read_table`, but each required column is a list of accepted names.
pub(crate) fn read_table_of<T>(
    path: &Path,
    required: &[&[&str]],
    read: impl FnMut(&Row) -> Result<T, Malformed>,
) -> Result<Vec<T>, FileError> {
    parse(&read_text(path, MAX_FILE_BYTES)?, required, read).map_err(|problem| problem.in_file(path))
}

fn parse<T>(
    text: &str,
    required: &[&[&str]],
    read: impl FnMut(&Row) -> Result<T, Malformed>,
) -> Result<Vec<T>, Malformed> {
    CsvTable::find(text, required)?.read(read)
}

/// A CSV text whose header has been found.
pub struct CsvTable<'a> {
    header: Header,
    body: &'a str,
    formats: ColumnScan<'a>,
}

impl<'a> CsvTable<'a> {
    /// Finds the table in `text`. Its header is the first line that has an accepted name for each of the
    /// `required` columns.
    pub fn find(text: &'a str, required: &[&[&str]]) -> Result<Self, Malformed> {
        let header = Header::find(text, required)?;
        let body_at: usize = text.split_inclusive('\n').take(header.line as usize).map(str::len).sum();
        let body = &text[body_at..];
        Ok(Self { formats: ColumnScan::new(&header, body), header, body })
    }

    pub fn has_any(&self, columns: &[&str]) -> bool {
        self.header.has_any(columns)
    }

    /// Whether the cells are separated by `|` and are not quoted.
    pub fn is_unquoted_with_pipes(&self) -> bool {
        self.header.separator == b'|' && !self.header.is_quoted
    }

    /// Calls `read` on each data row. A row of totals that `read` refuses is skipped.
    pub fn read<T>(&self, mut read: impl FnMut(&Row) -> Result<T, Malformed>) -> Result<Vec<T>, Malformed> {
        let mut reader = reader(self.body, self.header.separator);
        let mut record = StringRecord::new();
        let mut rows = Vec::new();
        loop {
            let from = reader.position().clone();
            if !reader.read_record(&mut record).map_err(|error| Malformed::new(None, error))? {
                return Ok(rows);
            }
            let text = &self.body.as_bytes()[from.byte() as usize..reader.position().byte() as usize];
            // `from` is where the previous row ended, so count the blank lines between it and this row.
            let blank_lines = text.iter().take_while(|byte| **byte == b'\n').count() as u64;
            let row =
                Row::new(&self.header, &self.formats, &record, self.header.line + from.line() + blank_lines);
            if self.is_skippable(&record) {
                continue;
            }
            self.check_shape(&record, text).map_err(|problem| Malformed::new(Some(row.line()), problem))?;
            match read(&row) {
                Ok(value) => rows.push(value),
                Err(_) if row.is_total() => {}
                Err(problem) => return Err(problem),
            }
        }
    }

    /// Whether a record has no data: it is empty, a comment, or a repeat of the header.
    fn is_skippable(&self, record: &StringRecord) -> bool {
        record.iter().all(|cell| cell.trim().is_empty())
            || record[0].starts_with('#') && (record.len() == 1 || record[0].starts_with("# "))
            || self.header.is_repeated_by(record)
    }

    fn check_shape(&self, record: &StringRecord, text: &[u8]) -> Result<(), String> {
        let cells = record.len();
        let columns = self.header.names.len();
        if record.iter().any(|cell| cell.contains('\n')) && self.has_open_quote(text) {
            return Err(
                "has a quote that is not closed, so the next rows would become part of its cell; close or remove the quote".into(),
            );
        }
        if record[0].starts_with('#') && self.formats.shows(0, ColumnFormat::Uncommented) {
            return Err(
                "may be a comment or a row; put a space after the # for a comment, or remove the # for a row"
                    .into(),
            );
        }
        if record.iter().skip(columns).any(|cell| !cell.is_empty()) {
            return Err(format!(
                "has {cells} cells under {columns} columns; quote any cell that contains the separator"
            ));
        }
        Ok(())
    }

    /// Whether a record's raw `text` has an unclosed quote. Quotes must come in pairs, and a closing quote
    /// must end its cell.
    fn has_open_quote(&self, text: &[u8]) -> bool {
        let parts: Vec<_> = text.split(|byte| *byte == b'"').collect();
        let continues = |after: &&[u8]| {
            let next = after.iter().find(|byte| **byte != b' ');
            next.is_some_and(|byte| ![self.header.separator, b'\n'].contains(byte))
        };
        parts.len().is_multiple_of(2) || parts.iter().step_by(2).skip(1).any(continues)
    }
}

#[cfg(test)]
mod tests;
