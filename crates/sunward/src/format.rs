//! The `--json` flag that most commands share.

use clap::Args;

use crate::terminal;

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Format {
    pub fn print<T: serde::Serialize>(self, value: &T, print_text: impl FnOnce(&T)) {
        if self.json { terminal::json(value) } else { print_text(value) }
    }
}
