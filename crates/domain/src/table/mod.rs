//! Reads a CSV file as people save it: any common separator, title lines, blank rows, and headers in
//! any case. What could mean two things is refused, with its line.

mod times;
mod unquoted;

use std::fmt::Display;
use std::path::Path;
use std::str::FromStr;

use crate::Timestamp;
use crate::document::{FileError, Malformed, read_text};
use csv::StringRecord;

pub use self::times::LocalTimes;

const MAX_FILE_BYTES: u64 = 1 << 30;
const SEPARATORS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// How far down the header may be.
const TITLE_LINES: usize = 30;

pub struct Row<'a> {
    header: &'a [String],
    record: &'a StringRecord,
    line: u64,
    /// Files that separate with commas cannot use them in decimals.
    has_decimal_commas: bool,
}

/// Calls `read` on each row under the first line that has all the `required` columns.
pub fn read_table<T>(
    path: &Path,
    required: &[&str],
    read: impl FnMut(&Row) -> Result<T, Malformed>,
) -> Result<Vec<T>, FileError> {
    read_table_of(path, &required.iter().map(std::slice::from_ref).collect::<Vec<_>>(), read)
}

/// The same, where each required column may go by any of several names.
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
    Table::find(text, required)?.read(read)
}

pub struct Table<'a> {
    header: Vec<String>,
    has_quoted_header: bool,
    separator: u8,
    body: &'a str,
    lines_above: u64,
}

impl<'a> Table<'a> {
    /// It begins at the first line that has one name of each of the `required` columns.
    pub fn find(text: &'a str, required: &[&[&str]]) -> Result<Self, Malformed> {
        let (title_lines, separator, header) = find_header(text, required)?;
        let has_quoted_header = text.lines().nth(title_lines).is_some_and(|line| line.contains('"'));
        let body_at: usize = text.split_inclusive('\n').take(title_lines + 1).map(str::len).sum();
        Ok(Self {
            header,
            has_quoted_header,
            separator,
            body: &text[body_at..],
            lines_above: title_lines as u64 + 1,
        })
    }

    pub fn has_any(&self, columns: &[&str]) -> bool {
        has_any(&self.header, columns)
    }

    pub fn read<T>(&self, mut read: impl FnMut(&Row) -> Result<T, Malformed>) -> Result<Vec<T>, Malformed> {
        let (body, columns) = (self.body, self.header.len());
        let (mut reader, mut record, mut rows) =
            (reader(body, self.separator), StringRecord::new(), Vec::new());
        while reader.read_record(&mut record).map_err(|error| Malformed::new(None, error))? {
            // The reader's position is where it began to look, which may be blank lines earlier.
            let (looked_from, line) =
                record.position().map_or((0, 1), |position| (position.byte() as usize, position.line()));
            let blank_lines = body[looked_from..].bytes().take_while(|byte| *byte == b'\n').count() as u64;
            let line = self.lines_above + line + blank_lines;
            if self.is_filler(&record) {
                continue;
            }
            if record.iter().skip(columns).any(|cell| !cell.is_empty()) {
                let message = format!(
                    "has {} cells under {columns} columns; quote any cell that holds the separator",
                    record.len()
                );
                return Err(Malformed::new(Some(line), message));
            }
            rows.push(read(&self.row(&record, line))?);
        }
        Ok(rows)
    }

    /// An empty row, a comment, or the header once more.
    fn is_filler(&self, record: &StringRecord) -> bool {
        record.iter().all(|cell| cell.trim().is_empty())
            || record[0].starts_with('#') && record.len() == 1
            || record.iter().map(column_name).eq(self.header.iter().cloned())
    }

    fn row<'row>(&'row self, record: &'row StringRecord, line: u64) -> Row<'row> {
        Row { header: &self.header, record, line, has_decimal_commas: self.separator != b',' }
    }
}

fn has_any(header: &[String], columns: &[&str]) -> bool {
    header.iter().any(|name| columns.contains(&name.as_str()))
}

fn reader(text: &str, separator: u8) -> csv::Reader<&[u8]> {
    csv::ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .trim(csv::Trim::All)
        .from_reader(text.as_bytes())
}

fn column_name(cell: &str) -> String {
    cell.trim_matches(|c: char| c.is_whitespace() || c == '"')
        .to_lowercase()
        .replace([' ', '-', '\u{a0}'], "_")
}

/// The number of lines above the header, the separator, and the column names.
fn find_header(text: &str, required: &[&[&str]]) -> Result<(usize, u8, Vec<String>), Malformed> {
    let readings = text.lines().take(TITLE_LINES).enumerate().flat_map(|(index, line)| {
        SEPARATORS.map(|separator| {
            let cells = reader(line, separator).records().next().and_then(Result::ok).unwrap_or_default();
            (index, separator, cells.iter().map(column_name).collect::<Vec<_>>())
        })
    });
    let missing = |names: &[String]| {
        required.iter().filter(|column| !has_any(names, column)).map(|column| column[0]).collect::<Vec<_>>()
    };
    let (index, separator, names) =
        readings.min_by_key(|(.., names)| missing(names).len()).unwrap_or_default();
    let line = Some(index as u64 + 1);
    if let columns @ [_, ..] = &missing(&names)[..] {
        return Err(Malformed::new(line, format!("the header lacks these columns: {}", columns.join(", "))));
    }
    match names.iter().enumerate().find(|(at, name)| !name.is_empty() && names[..*at].contains(name)) {
        Some((_, name)) => Err(Malformed::new(line, format!("the column {name:?} is there twice; keep one"))),
        None => Ok((index, separator, names)),
    }
}

impl Row<'_> {
    pub fn error(&self, column: &str, problem: impl Display) -> Malformed {
        Malformed::new(Some(self.line), format!("`{column}`: {problem}"))
    }

    pub fn line(&self) -> u64 {
        self.line
    }

    pub fn has_any(&self, columns: &[&str]) -> bool {
        has_any(self.header, columns)
    }

    /// The first of a required column's names that the file uses.
    pub fn first_of<'a>(&self, names: &[&'a str]) -> &'a str {
        names.iter().find(|name| self.header.iter().any(|column| column == *name)).unwrap_or(&names[0])
    }

    /// `None` for a column that is absent, and for a cell that is empty or says so.
    pub fn text(&self, column: &str) -> Option<&str> {
        let cell = self
            .record
            .get(self.header.iter().position(|name| name == column)?)?
            .trim_matches(char::is_whitespace);
        let is_empty = ["", "-", "n/a", "#n/a", "null", "none", "nan"]
            .iter()
            .any(|word| cell.eq_ignore_ascii_case(word));
        (!is_empty).then_some(cell)
    }

    pub fn require<T>(
        &self,
        column: &str,
        read: impl Fn(&Self, &str) -> Result<Option<T>, Malformed>,
    ) -> Result<T, Malformed> {
        read(self, column)?.ok_or_else(|| self.error(column, "is empty; fill it in"))
    }

    pub fn word<T: FromStr<Err: Display>>(&self, column: &str) -> Result<Option<T>, Malformed> {
        self.text(column).map(|cell| cell.parse().map_err(|error| self.error(column, error))).transpose()
    }

    pub fn time(&self, column: &str) -> Result<Option<Timestamp>, Malformed> {
        match self.text(column).filter(|cell| cell.len() == 10).and_then(|cell| cell.parse::<u32>().ok()) {
            Some(unix_seconds) => Ok(Some(Timestamp::from_millis(i64::from(unix_seconds) * 1000))),
            None => self.word(column),
        }
    }

    /// A number from zero to `most`.
    pub fn number(&self, column: &str, most: f64) -> Result<Option<f64>, Malformed> {
        let Some(cell) = self.text(column) else { return Ok(None) };
        let digits = cell.replace([' ', '\u{a0}', '\u{202f}', '\'', '$'], "");
        let plain =
            match digits.rfind([',', '.']).map(|at| (&digits[..at], &digits[at..=at], &digits[at + 1..])) {
                Some((whole, mark, fraction)) if self.is_ambiguous(whole, mark, fraction) => {
                    return Err(self.error(
                        column,
                        format!("{cell:?} may be thousands or a decimal; write it without grouping"),
                    ));
                }
                Some((whole, mark, _)) if whole.contains(mark) => digits.replace(mark, ""),
                Some((whole, _, fraction)) => format!("{}.{fraction}", whole.replace([',', '.'], "")),
                None => digits.clone(),
            };
        let number = plain.parse().ok().filter(|number| (0.0..=most).contains(number));
        number
            .map(Some)
            .ok_or_else(|| self.error(column, format!("{cell:?} is not a number from 0 to {most}")))
    }

    fn is_ambiguous(&self, whole: &str, mark: &str, fraction: &str) -> bool {
        let looks_grouped = fraction.len() == 3 && (1..=3).contains(&whole.len()) && !whole.starts_with('0');
        looks_grouped && (mark == "," || self.has_decimal_commas)
    }

    pub fn count(&self, column: &str, most: u32) -> Result<Option<u32>, Malformed> {
        match self.number(column, most.into())? {
            Some(number) if number.fract() != 0.0 => {
                Err(self.error(column, format!("{number} is not a whole number")))
            }
            number => Ok(number.map(|number| number as u32)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prices(text: &str) -> Result<Vec<f64>, String> {
        parse(text, &[&["gpu_model"], &["usd"]], |row| {
            row.require("usd", |row, column| row.number(column, 1e9))
        })
        .map_err(|error| error.to_string())
    }

    #[test]
    fn a_file_as_people_save_it_reads_as_a_clean_one() {
        let savings = [
            "gpu_model,usd\nh100,6.25\na10,1234.5\n",
            "Prices, July\n\nGPU Model ; USD\nh100;6,25\n;\na10;1.234,5",
            "sep=\t\nusd\tgpu-model\tnote\n$6.25\th100\tx\n\n1 234.5\ta10\t\t\n",
            "\"gpu_model\",\"usd\"\nh100, 6.25\ngpu_model,usd\na10,\"1,234.50\"\n",
        ];
        for text in savings {
            assert_eq!(prices(text), Ok(vec![6.25, 1234.5]), "{text}");
        }
    }

    #[test]
    fn what_could_mean_two_things_is_refused_with_its_line() {
        let error = prices("Title\ngpu_model;usd\n\n\nh100;1,234\n").unwrap_err();
        assert_eq!(
            error,
            "line 5: `usd`: \"1,234\" may be thousands or a decimal; write it without grouping"
        );
        assert!(
            prices("gpu_model,usd\nh100,6,25\n")
                .unwrap_err()
                .starts_with("line 2: has 3 cells under 2 columns")
        );
    }

    #[test]
    fn a_missing_column_is_named() {
        assert_eq!(prices("gpu_model,price\n").unwrap_err(), "line 1: the header lacks these columns: usd");
    }
}
