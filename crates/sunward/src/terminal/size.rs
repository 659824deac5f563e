//! How large the terminal is.

use std::io::{self, IsTerminal};

#[derive(Clone, Copy)]
pub struct Size {
    pub columns: usize,
    pub rows: usize,
}

/// Of standard output, if that is a terminal. `COLUMNS` and `LINES` override what it says of itself.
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
