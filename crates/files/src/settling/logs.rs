//! Recognises, by their behaviour, files that are not named like logs but should be treated as logs.

use std::collections::HashMap;

use sunward_domain::Duration;

use super::change::Change;
use super::history::History;
use super::naming;
use super::series::Series;

/// How long a text file must only grow before it counts as a log, in settle times.
const TEXT_BECOMES_LOG: f64 = 6.0;
/// How long a stream of small files must last before it counts as a log, in settle times.
const STREAM_BECOMES_LOG: f64 = 12.0;
/// The size of the largest file that can belong to a stream.
const MAX_STREAM_FILE_BYTES: u64 = 64 << 20;

/// Whether a file whose latest write has lasted a long time is a log, as opposed to a slow save.
///
/// A text file is a log if it has grown for long enough, or if its first write overlapped a write of another
/// file. A binary file is a log if its first write overlapped two writes of larger files.
pub(super) fn behaves_as_log(series: &Series, history: &History, settle: Duration) -> bool {
    let write = series.latest;
    if write.duration() < settle || naming::is_save(&series.path) {
        return false;
    }
    let is_first_write = series.count == 1;
    let mut other_sizes = history.sizes_of_new_writes(write.began, write.ended - settle);
    if series.is_text {
        write.duration() >= settle * TEXT_BECOMES_LOG || (is_first_write && other_sizes.next().is_some())
    } else {
        is_first_write && other_sizes.filter(|bytes| *bytes > write.bytes).count() >= 2
    }
}

/// The current stream of small files for each file extension.
///
/// A *stream* is a sequence of files with new names, such as generated samples, that are written less than a
/// settle time apart.
#[derive(Default)]
pub(super) struct FileStreams {
    by_extension: HashMap<String, Stream>,
}

struct Stream {
    first_at: Duration,
    latest_at: Duration,
}

impl FileStreams {
    /// Records a file with a new name, and returns whether its stream has lasted long enough to count as a
    /// log.
    pub fn add(&mut self, change: &Change, settle: Duration) -> bool {
        if change.bytes > MAX_STREAM_FILE_BYTES {
            return false;
        }
        let extension = naming::extension(&change.path).to_owned();
        let stream = self
            .by_extension
            .entry(extension)
            .or_insert(Stream { first_at: change.at, latest_at: change.at });
        if change.at - stream.latest_at >= settle {
            stream.first_at = change.at;
        }
        stream.latest_at = change.at;
        stream.latest_at - stream.first_at >= settle * STREAM_BECOMES_LOG
    }
}
