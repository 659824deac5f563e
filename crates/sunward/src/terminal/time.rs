//! Formats times in the user's time zone, which `TZ` sets.

use chrono::Local;
use sunward_domain::Timestamp;
use sunward_domain::text::pieces_and_times;

pub fn local_time(time: Timestamp) -> String {
    time.utc().with_timezone(&Local).format("%Y-%m-%d %H:%M:%S").to_string()
}

/// Converts the UTC times within `text` to local time. A region writes its reasons in UTC, because
/// it does not know the reader's zone.
pub fn with_local_times(text: &str) -> String {
    pieces_and_times(text)
        .map(|(piece, time)| piece.to_owned() + &time.map(local_time).unwrap_or_default())
        .collect()
}
