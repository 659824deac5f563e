//! Printing. Users' text stays text, and a closed pipe ends the command quietly.

use std::io::{ErrorKind, IsTerminal, Write};

use chrono::Local;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use sunward_domain::Timestamp;
use unicode_width::UnicodeWidthStr;

/// A line of the result, on standard output.
macro_rules! say {
    ($($format:tt)*) => { $crate::terminal::write(&(format!($($format)*) + "\n")) };
}

/// A line of progress or an error, on standard error.
macro_rules! note {
    ($($format:tt)*) => {{
        use std::io::Write;
        _ = writeln!(std::io::stderr(), $($format)*);
    }};
}

pub fn write(text: &str) {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Ok(()) => {}
        // As if by SIGPIPE.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(141),
        Err(error) => {
            note!("error: cannot write the output: {error}");
            std::process::exit(1);
        }
    }
}

pub fn json(value: &impl Serialize) {
    say!("{}", serde_json::to_string_pretty(value).expect("replies are plain data"));
}

/// Spells out what a terminal would act on: control characters and changes of writing direction.
pub fn plain(text: &str) -> String {
    let is_active =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if is_active(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

pub fn plain_lines(text: &str) -> String {
    text.split('\n').map(plain).collect::<Vec<_>>().join("\n")
}

/// A job's output. A pipe gets it as it is; a terminal gets its colours and progress bars, and no more.
pub fn write_job_output(text: &str) {
    if std::io::stdout().is_terminal() { write(&tamed(text)) } else { write(text) }
}

fn tamed(text: &str) -> String {
    let is_harmless = |after_escape: &str| {
        let command = after_escape
            .strip_prefix('[')
            .map(|rest| rest.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';'));
        command.is_some_and(|command| command.starts_with(['m', 'K']))
    };
    let tame = |(at, c): (usize, char)| match c {
        '\x1b' if is_harmless(&text[at + 1..]) => c.into(),
        '\n' | '\r' | '\t' | '\x08' => c.into(),
        _ => plain(c.encode_utf8(&mut [0; 4])),
    };
    text.char_indices().map(tame).collect()
}

pub fn local_time(time: Timestamp) -> String {
    time.utc().with_timezone(&Local).format("%Y-%m-%d %H:%M:%S").to_string()
}

pub fn sparkline(values: &[f32], range: std::ops::Range<f32>) -> String {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let height = |value: &f32| ((value - range.start) / (range.end - range.start) * 7.0).round() as usize;
    values.iter().map(|value| BARS[height(value).min(7)]).collect()
}

/// Does `work` under a progress bar, if standard error is a terminal. It reports the share that is done.
pub fn with_progress<T>(label: String, work: impl FnOnce(&dyn Fn(f32)) -> T) -> T {
    const TICKS: f32 = 1000.0;
    let style =
        ProgressStyle::with_template("{msg} {bar:32} {percent:>3}%, {eta} left").expect("a valid template");
    let bar = ProgressBar::new(TICKS as u64).with_style(style).with_message(label);
    let result = work(&|share| bar.set_position((share * TICKS) as u64));
    bar.finish_and_clear();
    result
}

/// Prints rows in aligned columns.
pub fn table(rows: impl IntoIterator<Item: AsRef<[String]>>) {
    let rows: Vec<Vec<_>> =
        rows.into_iter().map(|row| row.as_ref().iter().map(|cell| plain(cell)).collect()).collect();
    let width = |column: usize| rows.iter().filter_map(|row| Some(row.get(column)?.width())).max();
    let widths: Vec<_> = (0..).map_while(width).collect();
    let line = |row: &Vec<String>| {
        let cells: String = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| cell.clone() + &" ".repeat(width - cell.width() + 2))
            .collect();
        cells.trim_end().to_owned() + "\n"
    };
    write(&rows.iter().map(line).collect::<String>());
}

pub fn headed_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    table([header.map(str::to_owned)].into_iter().chain(rows));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_drive_the_terminal() {
        assert_eq!(plain("a\x1b[2J\nb\u{202e}日本"), "a\\u{1b}[2J\\nb\\u{202e}日本");
    }

    #[test]
    fn a_log_keeps_its_colours_and_nothing_else() {
        assert_eq!(tamed("\x1b[1;31mred\x1b[0m\r\n"), "\x1b[1;31mred\x1b[0m\r\n");
        assert_eq!(tamed("\x1b]52;c;x\x07"), "\\u{1b}]52;c;x\\u{7}");
    }
}
