//! Times on the reader's own clock, which `TZ` sets.

use chrono::Local;
use sunward_domain::Timestamp;
use sunward_domain::text::pieces_and_times;

pub fn local_time(time: Timestamp) -> String {
    time.utc().with_timezone(&Local).format("%Y-%m-%d %H:%M:%S").to_string()
}

/// A region does not know who will read its reasons, so it writes the times in them in UTC.
pub fn with_local_times(text: &str) -> String {
    pieces_and_times(text)
        .map(|(piece, time)| piece.to_owned() + &time.map(local_time).unwrap_or_default())
        .collect()
}
