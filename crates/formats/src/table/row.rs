//! One row of a table, with typed access to its cells by column name.

use std::fmt::Display;
use std::str::FromStr;

use csv::StringRecord;

use super::{Table, numbers};
use crate::document::Malformed;

const NOTHING: [&str; 7] = ["", "-", "n/a", "#n/a", "null", "none", "nan"];
const TOTALS: [&str; 5] = ["total", "totals", "grand total", "subtotal", "sum"];

pub struct Row<'a> {
    pub(super) table: &'a Table<'a>,
    pub(super) record: &'a StringRecord,
    pub(super) line: u64,
}

/// The trimmed text of a cell, or `None` if it is empty or a marker such as `n/a`. Quotes are stripped here
/// because the CSV reader leaves them on a cell that has a space after its separator.
pub(super) fn content(cell: &str) -> Option<&str> {
    let cell = cell.trim();
    let cell = cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(cell).trim();
    (!NOTHING.iter().any(|word| cell.eq_ignore_ascii_case(word))).then_some(cell)
}

impl Row<'_> {
    pub fn error(&self, column: &str, problem: impl Display) -> Malformed {
        Malformed::new(Some(self.line), format!("`{column}`: {problem}"))
    }

    /// An error that quotes the cell's text before `problem`.
    pub fn refusal(&self, column: &str, problem: impl Display) -> Malformed {
        let text: String = self.text(column).unwrap_or_default().chars().take(80).collect();
        self.error(column, format!("{text:?} {problem}"))
    }

    pub fn line(&self) -> u64 {
        self.line
    }

    pub fn has_any(&self, columns: &[&str]) -> bool {
        self.table.has_any(columns)
    }

    /// The first of a required column's accepted `names` that the file uses.
    pub fn first_of<'a>(&self, names: &[&'a str]) -> &'a str {
        names.iter().copied().find(|name| self.has_any(&[*name])).unwrap_or(names[0])
    }

    /// The text of a cell, or `None` if the column is absent or the cell has no value.
    pub fn text(&self, column: &str) -> Option<&str> {
        content(self.record.get(self.table.header.position(column)?)?)
    }

    /// Reads a cell with `read`, and treats a missing value as an error.
    pub fn require<T>(
        &self,
        column: &str,
        read: impl Fn(&Self, &str) -> Result<Option<T>, Malformed>,
    ) -> Result<T, Malformed> {
        read(self, column)?.ok_or_else(|| self.empty(column))
    }

    /// The error for a required cell that is empty. It suggests removing the row, which is often a note or a
    /// row of units.
    pub fn empty(&self, column: &str) -> Malformed {
        self.error(column, "is empty; fill it in, or remove the row")
    }

    pub fn word<T: FromStr<Err: Display>>(&self, column: &str) -> Result<Option<T>, Malformed> {
        self.text(column).map(|cell| cell.parse().map_err(|error| self.error(column, error))).transpose()
    }

    /// Whether this is a row of totals: a label such as `Total`, followed only by numbers. Call it only after
    /// the row has failed to parse as data, because a job may have such a name.
    pub fn is_total(&self) -> bool {
        let mut cells = self.record.iter().filter_map(content);
        let is_label = |cell: &str| TOTALS.contains(&cell.trim_end_matches(':').to_lowercase().as_str());
        cells.next().is_some_and(is_label) && cells.all(numbers::is_number)
    }
}
