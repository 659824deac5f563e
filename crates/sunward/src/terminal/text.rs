//! Escapes, truncates and wraps users' text. Widths are in terminal columns, so a wide character
//! counts as two.

use sunward_domain::text::{after_style, plain};
use unicode_width::UnicodeWidthStr;

/// Escapes all control sequences except those that colours and progress bars need.
pub(super) fn sanitized(text: &str) -> String {
    let sanitize = |(at, c): (usize, char)| match c {
        '\x1b' if after_style(&text[at..]).is_some() => c.into(),
        '\n' | '\r' | '\t' | '\x08' => c.into(),
        _ => plain(c.encode_utf8(&mut [0; 4])),
    };
    text.char_indices().map(sanitize).collect()
}

/// Splits `text` into the longest prefix that fits `width`, and the rest.
fn split_at_width(text: &str, width: usize) -> (&str, &str) {
    let ends = text.char_indices().map(|(at, c)| at + c.len_utf8());
    text.split_at(ends.take_while(|end| text[..*end].width() <= width).last().unwrap_or(0))
}

/// Truncates `text` to `width`, ending it with an ellipsis. A word that contains a digit is kept
/// whole or dropped, because part of an id or a number would read as a different one.
pub(super) fn truncated(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.to_owned();
    }
    let (kept, rest) = split_at_width(text, width.saturating_sub(1));
    let is_figure = |word: &str| word.contains(|c: char| c.is_ascii_digit());
    let kept = match (kept.rsplit_once(' '), rest.split(' ').next()) {
        (Some((before, head)), Some(tail)) if !tail.is_empty() && (is_figure(head) || is_figure(tail)) => {
            before
        }
        _ => kept,
    };
    format!("{}…", kept.trim_end())
}

/// Wraps `text` at spaces, and within a word only if the word is longer than a line.
pub(super) fn wrapped(text: &str, width: usize) -> Vec<String> {
    // Ids contain hyphens, so a hyphen is not a place to break.
    let options = textwrap::Options::new(width).word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::wrap(text, options).into_iter().map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_keeps_its_colours_and_nothing_else() {
        assert_eq!(sanitized("\x1b[1;31mred\x1b[0m\r\n"), "\x1b[1;31mred\x1b[0m\r\n");
        assert_eq!(sanitized("\x1b]52;c;x\x07"), "\\u{1b}]52;c;x\\u{7}");
    }

    #[test]
    fn shortening_splits_no_wide_character_id_or_number() {
        assert_eq!(truncated("日本語の学習", 12), "日本語の学習");
        assert_eq!(truncated("日本語の学習", 8), "日本語…");
        assert_eq!(truncated("waiting for tokyo-421 to end", 20), "waiting for…");
        assert_eq!(truncated("waiting for tokyo-421 to end", 22), "waiting for tokyo-421…");
    }

    #[test]
    fn wrapping_loses_nothing() {
        assert_eq!(wrapped("one two three", 7), ["one two", "three"]);
        assert_eq!(wrapped("a 日本語の学習", 5), ["a", "日本", "語の", "学習"]);
    }
}
