//! The terminal's size.

use std::io::{self, IsTerminal};

#[derive(Clone, Copy)]
pub struct Size {
    pub columns: usize,
    pub rows: usize,
}

/// Returns the size of standard output, if it is a terminal. `COLUMNS` and `LINES` override the
/// size that the terminal reports.
pub fn size() -> Option<Size> {
    let own = rustix::termios::tcgetwinsize(io::stdout()).ok();
    let measure = |variable: &str, own: Option<u16>, usual: u16| {
        let set = std::env::var(variable).ok().and_then(|value| value.trim().parse().ok());
        usize::from([set, own].into_iter().flatten().find(|length| *length > 0).unwrap_or(usual))
    };
    io::stdout().is_terminal().then(|| Size {
        columns: measure("COLUMNS", own.map(|own| own.ws_col), 80),
        rows: measure("LINES", own.map(|own| own.ws_row), 24),
    })
}
