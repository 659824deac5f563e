//! Terminal output. Tables fit the terminal's width, control characters in users' text are escaped,
//! and output to a pipe is never truncated.

#[macro_use]
mod streams;

pub mod colour;
mod layout;
mod progress;
mod screen;
mod size;
mod sparkline;
mod table;
mod text;
mod time;

pub use sunward_domain::text::{plain, plain_lines};

pub use self::progress::{transfer_bar, with_progress};
pub use self::screen::{can_redraw, fill_screen};
pub use self::size::{Size, size};
pub use self::sparkline::sparkline;
pub use self::streams::{
    exit_on_closed_pipe, exit_when_reader_closes, json, write, write_job_output, write_note,
};
pub use self::table::{Table, headed_table, table};
pub use self::time::{local_time, with_local_times};
