//! The colour palette, and the rules for when to use colour.

use std::io::IsTerminal;

use clap::builder::styling::AnsiColor;
pub use clap::builder::styling::Style;

pub const NONE: Style = Style::new();
pub const HEADING: Style = Style::new().bold();
pub const FAINT: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const ACTIVE: Style = AnsiColor::Cyan.on_default();
pub const WARNING: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

pub fn is_wanted(stream: impl IsTerminal) -> bool {
    understands_escapes(stream) && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

pub(super) fn understands_escapes(stream: impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_none_or(|kind| kind != "dumb")
}

/// Applies `style` to `text` if standard output accepts colour.
pub fn paint(style: Style, text: &str) -> String {
    let is_painted = style != NONE && !text.is_empty() && is_wanted(std::io::stdout());
    if is_painted { format!("{style}{text}{style:#}") } else { text.to_owned() }
}
