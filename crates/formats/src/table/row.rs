//! One row of a table, with typed access to its cells by column name.

use std::fmt::Display;
use std::str::FromStr;

use csv::StringRecord;
use sunward_domain::Timestamp;

use super::cells::content;
use super::column_format::ColumnFormat;
use super::column_scan::ColumnScan;
use super::dates::{self, ParsedTime};
use super::header::Header;
use super::numbers;
use crate::document::Malformed;

const TOTAL_LABELS: [&str; 5] = ["total", "totals", "grand total", "subtotal", "sum"];

pub struct Row<'a> {
    header: &'a Header,
    formats: &'a ColumnScan<'a>,
    record: &'a StringRecord,
    line: u64,
}

impl<'a> Row<'a> {
    pub(super) fn new(
        header: &'a Header,
        formats: &'a ColumnScan<'a>,
        record: &'a StringRecord,
        line: u64,
    ) -> Self {
        Self { header, formats, record, line }
    }

    pub fn error(&self, column: &str, problem: impl Display) -> Malformed {
        Malformed::new(Some(self.line), format!("`{column}`: {problem}"))
    }

    /// An error that quotes the cell's text before `problem`.
    pub fn value_error(&self, column: &str, problem: impl Display) -> Malformed {
        let text: String = self.text(column).unwrap_or_default().chars().take(80).collect();
        self.error(column, format!("{text:?} {problem}"))
    }

    pub fn line(&self) -> u64 {
        self.line
    }

    pub fn has_any(&self, columns: &[&str]) -> bool {
        self.header.has_any(columns)
    }

    /// The first of a required column's accepted `names` that the file uses.
    pub fn first_of<'n>(&self, names: &[&'n str]) -> &'n str {
        names.iter().copied().find(|name| self.has_any(&[*name])).unwrap_or(names[0])
    }

    /// The text of a cell, or `None` if the column is absent or the cell has no value.
    pub fn text(&self, column: &str) -> Option<&str> {
        content(self.record.get(self.header.position(column)?)?)
    }

    /// Reads a cell with `read`, and treats a missing value as an error.
    pub fn require<T>(
        &self,
        column: &str,
        read: impl Fn(&Self, &str) -> Result<Option<T>, Malformed>,
    ) -> Result<T, Malformed> {
        read(self, column)?.ok_or_else(|| self.empty_error(column))
    }

    /// The error for a required cell that is empty. It suggests removing the row, which is often a note or a
    /// row of units.
    pub fn empty_error(&self, column: &str) -> Malformed {
        self.error(column, "is empty; fill it in, or remove the row")
    }

    pub fn parse<T: FromStr<Err: Display>>(&self, column: &str) -> Result<Option<T>, Malformed> {
        self.text(column).map(|cell| cell.parse().map_err(|error| self.error(column, error))).transpose()
    }

    /// Whether this is a row of totals: a label such as `Total`, followed only by numbers. Call it only after
    /// the row has failed to parse as data, because a job may have such a name.
    pub fn is_total(&self) -> bool {
        let mut cells = self.record.iter().filter_map(content);
        let is_label =
            |cell: &str| TOTAL_LABELS.contains(&cell.trim_end_matches(':').to_lowercase().as_str());
        cells.next().is_some_and(is_label) && cells.all(numbers::is_number)
    }

    /// Reads a number from zero to `most`.
    pub fn number(&self, column: &str, most: f64) -> Result<Option<f64>, Malformed> {
        let Some(cell) = self.text(column) else { return Ok(None) };
        let unclear = || {
            self.value_error(
                column,
                "may be thousands or a decimal; write it without grouping, or with a fourth decimal",
            )
        };
        let number = match numbers::readings(cell) {
            [Some(by_point), Some(by_comma)] if by_point != by_comma => {
                Some(if self.decimal_mark(column, cell).ok_or_else(unclear)? == '.' {
                    by_point
                } else {
                    by_comma
                })
            }
            [by_point, by_comma] => by_point.or(by_comma),
        };
        let wrong = || self.value_error(column, format!("is not a number from 0 to {most}"));
        number.filter(|number| (0.0..=most).contains(number)).map(Some).ok_or_else(wrong)
    }

    /// Reads a whole number from zero to `most`.
    pub fn count(&self, column: &str, most: u32) -> Result<Option<u32>, Malformed> {
        match self.number(column, most.into())? {
            Some(number) if number.fract() != 0.0 => {
                Err(self.error(column, format!("{number} is not a whole number")))
            }
            number => Ok(number.map(|number| number as u32)),
        }
    }

    /// The decimal mark of an ambiguous cell such as `1.234`, if its column shows which is used. A neighbour
    /// such as `6,25` is not enough to make the point a thousands separator, because people add rows by hand
    /// in their own style.
    fn decimal_mark(&self, column: &str, cell: &str) -> Option<char> {
        let shows = |format| self.column_shows(column, format);
        let mark = match (shows(ColumnFormat::DecimalPoint), shows(ColumnFormat::DecimalComma)) {
            (true, false) => '.',
            (false, true) => ',',
            (false, false) if self.header.separator == b',' => '.',
            _ => return None,
        };
        (cell.contains(mark) || shows(ColumnFormat::GroupedThousands)).then_some(mark)
    }

    /// Reads a time that must have a UTC offset, as in files that cover several regions.
    pub fn time(&self, column: &str) -> Result<Option<Timestamp>, Malformed> {
        match self.parsed_time(column)? {
            Some(ParsedTime::Instant(time)) => Ok(Some(time)),
            Some(ParsedTime::Local(_)) => Err(self
                .value_error(column, "is not a time with an offset; add Z for UTC, or one such as +09:00")),
            None => Ok(None),
        }
    }

    pub(super) fn parsed_time(&self, column: &str) -> Result<Option<ParsedTime>, Malformed> {
        let parse = |cell| dates::parse(cell, |format| self.column_shows(column, format));
        self.text(column).map(parse).transpose().map_err(|problem| self.value_error(column, problem))
    }

    fn column_shows(&self, column: &str, format: ColumnFormat) -> bool {
        self.header.position(column).is_some_and(|at| self.formats.shows(at, format))
    }
}
