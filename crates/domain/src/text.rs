//! Formatting and escaping of values for terminals, web pages and CSV files.

use crate::Timestamp;

/// Escapes the characters that a terminal would act on: control characters and changes of writing direction.
pub fn plain(text: &str) -> String {
    let is_active =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if is_active(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

/// Escapes `text` as `plain` does, but keeps its line breaks.
pub fn plain_lines(text: &str) -> String {
    text.split('\n').map(plain).collect::<Vec<_>>().join("\n")
}

/// Strips a leading ANSI escape sequence that only sets colours or clears the line. Returns `None` if `text`
/// does not start with one.
pub fn after_style(text: &str) -> Option<&str> {
    text.strip_prefix("\x1b[")?
        .trim_start_matches(|c: char| c.is_ascii_digit() || c == ';')
        .strip_prefix(['m', 'K'])
}

/// Splits `text` into pieces, each with the timestamp that follows it, if any, so that the caller can
/// reformat the times. Only the exact form that `Timestamp` displays is recognized.
pub fn pieces_and_times(text: &str) -> impl Iterator<Item = (&str, Option<Timestamp>)> {
    const LENGTH: usize = "2027-01-31T09:00:00.000Z".len();
    text.split_inclusive('Z').map(|piece| {
        let split = piece.len().checked_sub(LENGTH).and_then(|at| piece.split_at_checked(at));
        let timed = split.and_then(|(before, written)| {
            Some((before, Some(written.parse().ok().filter(|time: &Timestamp| time.to_string() == written)?)))
        });
        timed.unwrap_or((piece, None))
    })
}

/// Joins `words` into one command line, quoted for a shell.
pub fn command_line(words: &[String]) -> String {
    let quoted = |word: &String| {
        let is_bare =
            !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_./=:,+@".contains(c));
        if is_bare { word.clone() } else { format!("'{}'", word.replace('\'', r"'\''")) }
    };
    words.iter().map(quoted).collect::<Vec<_>>().join(" ")
}

/// Escapes `text` for a cell of a CSV file. Text that a spreadsheet would run as a formula gets a leading
/// `'`, which marks it as text.
pub fn cell(text: &str) -> String {
    let is_a_formula = text.starts_with(['=', '+', '-', '@']) && text.parse::<f64>().is_err();
    format!("{}{}", if is_a_formula { "'" } else { "" }, plain(text))
}

/// Formats a number with about three significant digits, such as `0.25`, `12.5` or `1,250`.
pub fn amount(value: f64) -> String {
    let decimals = match value.abs() {
        ..0.005 => return if value == 0.0 { "0" } else { "<0.01" }.into(),
        ..10.0 => 2,
        ..100.0 => 1,
        _ => return with_thousands(value),
    };
    format!("{value:.decimals$}").trim_end_matches('0').trim_end_matches('.').into()
}

/// Rounds `rough` up to 1, 2 or 5 times a power of ten, such as for the spacing of a chart's axis.
pub fn round_step(rough: f32) -> f32 {
    let power = 10f32.powf(rough.max(1e-3).log10().floor());
    [1.0, 2.0, 5.0].into_iter().map(|times| times * power).find(|step| *step >= rough).unwrap_or(10.0 * power)
}

pub(crate) fn with_thousands(value: f64) -> String {
    let digits = format!("{:.0}", value.abs());
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    format!("{}{}", if value < 0.0 { "-" } else { "" }, groups.join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped() {
        assert_eq!(plain("a\x1b[2J\nb\u{202e}日本"), "a\\u{1b}[2J\\nb\\u{202e}日本");
    }

    #[test]
    fn an_amount_has_about_three_figures() {
        let amounts = [0.0, 0.001, 0.25, 9.999, 12.54, 99.99, 1250.4].map(amount);

        assert_eq!(amounts, ["0", "<0.01", "0.25", "10", "12.5", "100", "1,250"]);
    }
}
