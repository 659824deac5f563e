//! A view that is redrawn in place, on the terminal's alternate screen.

use std::io;

use nix::sys::signal::{Signal, raise};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use super::{Size, colour, size, write};

const ENTER: &str = "\x1b[?1049h";
const LEAVE: &str = "\x1b[?1049l";
const HOME: &str = "\x1b[H";
const CLEAR_LINE: &str = "\x1b[2K";
const CLEAR_BELOW: &str = "\x1b[J";
const WRAP_OFF: &str = "\x1b[?7l";
const WRAP_ON: &str = "\x1b[?7h";

pub fn can_redraw() -> bool {
    colour::understands_escapes(io::stdout())
}

/// Redraws the screen whenever `shown` or the terminal's size changes, until the user quits.
pub async fn fill_screen<T>(
    mut shown: watch::Receiver<T>,
    draw: impl Fn(&T, Size) -> Vec<String>,
) -> io::Result<()> {
    let stopped = crate::stop::signal()?;
    tokio::pin!(stopped);
    let mut quit = signal(SignalKind::quit())?;
    let mut resized = signal(SignalKind::window_change())?;
    let mut suspended = signal(SignalKind::from_raw(Signal::SIGTSTP as i32))?;
    let mut screen = Screen::enter();
    // The size is `None` once the terminal has closed.
    while let Some(Size { columns, rows }) = size() {
        // Keep the last row for the cursor. A line there would scroll the first row off the screen.
        let available = Size { columns, rows: rows - 1 };
        screen.show(draw(&shown.borrow_and_update(), available).into_iter().take(available.rows));
        tokio::select! {
            Ok(()) = shown.changed() => {}
            _ = resized.recv() => {}
            _ = suspended.recv() => {
                drop(screen);
                raise(Signal::SIGSTOP)?;
                screen = Screen::enter();
            }
            _ = quit.recv() => break,
            () = &mut stopped => break,
        }
    }
    Ok(())
}

/// A guard for the alternate screen. Dropping it restores the terminal's previous contents.
struct Screen;

impl Screen {
    fn enter() -> Self {
        write(ENTER);
        Self
    }

    fn show(&self, lines: impl Iterator<Item = String>) {
        let lines: String = lines.map(|line| format!("{CLEAR_LINE}{line}\n")).collect();
        write(&format!("{WRAP_OFF}{HOME}{lines}{CLEAR_BELOW}{WRAP_ON}"));
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        write(LEAVE);
    }
}
