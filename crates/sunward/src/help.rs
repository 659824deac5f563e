//! Parses the command line, and prints help and usage errors through the `terminal` module.

use std::io;

use clap::Parser;

use crate::terminal::{self, colour};
use crate::{examples, slurm_hints};

/// The maximum width of help text, in columns. Longer lines are hard to read.
const MAX_WIDTH: usize = 100;

pub fn parse<Arguments: Parser>() -> Result<Arguments, clap::Error> {
    let command = examples::attach(Arguments::command());
    let command = match terminal::size() {
        Some(size) => command.term_width(size.columns.min(MAX_WIDTH)),
        None => command,
    };
    Arguments::from_arg_matches_mut(&mut command.try_get_matches()?)
}

pub fn print(usage: &clap::Error) {
    let text = usage.render();
    let submits = std::env::args_os().nth(1).is_some_and(|command| command == "submit" || command == "run");
    if let Some(hint) = slurm_hints::hint(usage, submits) {
        note!("{hint}");
    } else if usage.use_stderr() {
        // The error may quote an argument, so escape any control characters in it.
        note!("{}", terminal::plain_lines(text.to_string().trim_end()));
    } else if colour::is_wanted(io::stdout()) {
        terminal::write(&text.ansi().to_string());
    } else {
        terminal::write(&text.to_string());
    }
}
