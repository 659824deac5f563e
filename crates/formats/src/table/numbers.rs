//! Parsing of numbers with a decimal point or a decimal comma, and with or without thousands separators.

use super::{Habit, Row};
use crate::document::Malformed;

const GROUPING: [char; 7] = [',', '.', ' ', '\u{a0}', '\u{202f}', '\'', '’'];

impl Row<'_> {
    /// Reads a number from zero to `most`.
    pub fn number(&self, column: &str, most: f64) -> Result<Option<f64>, Malformed> {
        let Some(cell) = self.text(column) else { return Ok(None) };
        let unclear = || {
            self.refusal(
                column,
                "may be thousands or a decimal; write it without grouping, or with a fourth decimal",
            )
        };
        let number = match readings(cell) {
            [Some(by_point), Some(by_comma)] if by_point != by_comma => {
                Some(if self.decimal_mark(column, cell).ok_or_else(unclear)? == '.' {
                    by_point
                } else {
                    by_comma
                })
            }
            [by_point, by_comma] => by_point.or(by_comma),
        };
        let wrong = || self.refusal(column, format!("is not a number from 0 to {most}"));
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
        let shows = |habit| self.column_shows(column, habit);
        let mark = match (shows(Habit::DecimalPoint), shows(Habit::DecimalComma)) {
            (true, false) => '.',
            (false, true) => ',',
            (false, false) if self.table.header.separator == b',' => '.',
            _ => return None,
        };
        (cell.contains(mark) || shows(Habit::GroupedThousands)).then_some(mark)
    }
}

pub(super) fn is_number(cell: &str) -> bool {
    readings(cell) != [None, None]
}

/// The number formats that `cell` proves its column to use. An ambiguous cell proves none.
pub(super) fn habits(cell: &str) -> impl Iterator<Item = Habit> {
    let shown = match readings(cell) {
        [Some(_), None] => [Some(Habit::DecimalPoint), cell.contains(',').then_some(Habit::GroupedThousands)],
        [None, Some(_)] => [Some(Habit::DecimalComma), cell.contains('.').then_some(Habit::GroupedThousands)],
        _ => [None, None],
    };
    shown.into_iter().flatten()
}

/// Parses `cell` twice: with a decimal point, and with a decimal comma.
fn readings(cell: &str) -> [Option<f64>; 2] {
    let text = cell.trim_start_matches(['$', '+', '\'']).trim_end_matches('$').trim();
    ['.', ','].map(|mark| {
        let (whole, fraction) = text.split_at(text.find(mark).unwrap_or(text.len()));
        let plain = ungrouped(whole)? + fraction.replacen(mark, ".", 1).as_str();
        plain.parse().ok().filter(|number: &f64| number.is_finite())
    })
}

/// Removes the thousands separators from the integer part of a number. Groups must have three digits, or two
/// in the middle as in India, so that `1.2.3` is an error rather than 123.
fn ungrouped(whole: &str) -> Option<String> {
    let Some(mark) = whole.chars().find(|c| GROUPING.contains(c)) else { return Some(whole.into()) };
    let groups: Vec<_> = whole.split(mark).collect();
    let [first, middle @ .., last] = &groups[..] else { return None };
    let is_grouped = (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && middle.iter().all(|group| (2..=3).contains(&group.len()))
        && last.len() == 3;
    Some(groups.concat()).filter(|digits| is_grouped && digits.bytes().all(|byte| byte.is_ascii_digit()))
}
