//! Standard output and error. A closed pipe ends the command quietly.

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::Serialize;

use super::colour;
use super::text::sanitized;

const SIGPIPE_EXIT_CODE: i32 = 141;

/// Prints a line of the command's result to standard output.
macro_rules! say {
    ($($format:tt)*) => { $crate::terminal::write(&(format!($($format)*) + "\n")) };
}

/// Prints a progress message, a warning or an error to standard error.
macro_rules! note {
    ($($format:tt)*) => { $crate::terminal::write_note(&format!($($format)*)) };
}

pub fn write(text: &str) {
    write_bytes(text.as_bytes());
}

fn write_bytes(bytes: &[u8]) {
    let mut stdout = io::stdout().lock();
    if let Err(error) = stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        exit_on_closed_pipe(&error);
        note!("error: cannot write the output: {error}");
        std::process::exit(1);
    }
}

/// Writes a line to standard error, and colours a leading `error:` or `warning:`.
pub fn write_note(line: &str) {
    let labels = [("error:", colour::BAD.bold()), ("warning:", colour::WARNING.bold())];
    let labelled =
        labels.into_iter().find_map(|(label, style)| Some((label, style, line.strip_prefix(label)?)));
    _ = match labelled {
        Some((label, style, rest)) if colour::is_wanted(io::stderr()) => {
            writeln!(io::stderr(), "{style}{label}{style:#}{rest}")
        }
        _ => writeln!(io::stderr(), "{line}"),
    };
}

pub fn json(value: &impl Serialize) {
    say!("{}", serde_json::to_string_pretty(value).expect("replies are plain data"));
}

/// Writes a job's output. A pipe gets the bytes unchanged. A terminal gets colours and progress
/// bars, with all other control sequences escaped.
pub fn write_job_output(output: &[u8]) {
    if io::stdout().is_terminal() {
        write(&sanitized(&String::from_utf8_lossy(output)))
    } else {
        write_bytes(output)
    }
}

pub fn exit_on_closed_pipe(error: &io::Error) {
    if error.kind() == ErrorKind::BrokenPipe {
        std::process::exit(SIGPIPE_EXIT_CODE);
    }
}

/// Exits the process as soon as the reader of standard output closes the pipe. Otherwise a command
/// such as `logs -f | head` would run until its next write, which may be hours away.
pub fn exit_when_reader_closes() {
    std::thread::spawn(|| {
        let stdout = io::stdout();
        let mut watched = [PollFd::new(stdout.as_fd(), PollFlags::empty())];
        while poll(&mut watched, PollTimeout::NONE) == Err(Errno::EINTR) {}
        if watched[0].revents().is_some_and(|events| events.contains(PollFlags::POLLERR)) {
            std::process::exit(SIGPIPE_EXIT_CODE);
        }
    });
}
