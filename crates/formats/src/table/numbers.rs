//! Parsing of numbers with a decimal point or a decimal comma, and with or without thousands separators.

use super::column_format::ColumnFormat;

const GROUPING: [char; 7] = [',', '.', ' ', '\u{a0}', '\u{202f}', '\'', '’'];

pub(super) fn is_number(cell: &str) -> bool {
    readings(cell) != [None, None]
}

/// The number formats that `cell` proves its column to use. An ambiguous cell proves none.
pub(super) fn formats_in(cell: &str) -> impl Iterator<Item = ColumnFormat> {
    let shown = match readings(cell) {
        [Some(_), None] => {
            [Some(ColumnFormat::DecimalPoint), cell.contains(',').then_some(ColumnFormat::GroupedThousands)]
        }
        [None, Some(_)] => {
            [Some(ColumnFormat::DecimalComma), cell.contains('.').then_some(ColumnFormat::GroupedThousands)]
        }
        _ => [None, None],
    };
    shown.into_iter().flatten()
}

/// Parses `cell` twice: with a decimal point, and with a decimal comma.
pub(super) fn readings(cell: &str) -> [Option<f64>; 2] {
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
    let digits = groups.concat();
    (is_grouped && digits.bytes().all(|byte| byte.is_ascii_digit())).then_some(digits)
}
