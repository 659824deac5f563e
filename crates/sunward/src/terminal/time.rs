//! Times on the reader's own clock, which `TZ` sets.

use chrono::Local;
use sunward_domain::Timestamp;

pub fn local_time(time: Timestamp) -> String {
    time.utc().with_timezone(&Local).format("%Y-%m-%d %H:%M:%S").to_string()
}

/// A region does not know who will read its reasons, so it writes the times in them in UTC.
pub fn with_local_times(text: &str) -> String {
    const LENGTH: usize = "2027-01-31T09:00:00.000Z".len();
    let localise = |part: &str| {
        let (before, written) = part.split_at_checked(part.len().checked_sub(LENGTH)?)?;
        let time = written.parse().ok().filter(|time: &Timestamp| time.to_string() == written)?;
        Some(before.to_owned() + &local_time(time))
    };
    text.split_inclusive('Z').map(|part| localise(part).unwrap_or_else(|| part.to_owned())).collect()
}
