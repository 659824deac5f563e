//! Records what a job has done to its files. The rules that judge this record are in `rules`.

use std::collections::HashMap;

use sunward_domain::Duration;

use super::change::{Change, ChangeKind};
use super::history::{Event, History};
use super::logs::{FileStreams, behaves_as_log};
use super::naming::{self, Patterns};
use super::series::Series;
use super::settle_time::SettleTime;

/// How long a launcher may outlive a program that died during a write.
const EXIT_TIME: Duration = Duration::seconds(1);

/// The kind of file that a change affected.
pub(super) enum Affected {
    Log,
    /// A file that may be part of a save. Every removal counts as this, unless the file is named like a log.
    Save,
}

/// The write history of a job's files.
pub(super) struct Activity {
    settle: SettleTime,
    patterns: Patterns,
    /// Each file's series, by pattern.
    series: HashMap<String, Series>,
    series_begun: usize,
    history: History,
    streams: FileStreams,
}

impl Activity {
    pub fn new(settle: Duration) -> Self {
        Self {
            settle: SettleTime::new(settle),
            patterns: Patterns::default(),
            series: HashMap::new(),
            series_begun: 0,
            history: History::default(),
            streams: FileStreams::default(),
        }
    }

    pub fn settle(&self) -> &SettleTime {
        &self.settle
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    /// Every series that is not a log, including those whose file was recently removed.
    pub fn non_logs(&self) -> impl Iterator<Item = &Series> {
        self.series.values().filter(|series| !series.is_log)
    }

    /// The series that may be part of a save: those whose file exists and is not a log.
    pub fn save_files(&self) -> impl Iterator<Item = &Series> {
        self.series.values().filter(|series| series.is_save_file())
    }

    /// The latest change to one of the [`Self::save_files`], with that file's series. `None` if the history
    /// has no such change.
    pub fn latest_save_event(&self) -> Option<(&Event, &Series)> {
        self.history.newest_first().find_map(|event| {
            let series = self.series.get(&event.pattern)?;
            series.is_save_file().then_some((event, series))
        })
    }

    pub fn add(&mut self, change: &Change) -> Affected {
        if naming::is_log(&change.path) {
            return Affected::Log;
        }
        let mut pattern = self.patterns.of(&change.path, change.kind == ChangeKind::NewFolder);
        if change.kind == ChangeKind::Removed {
            self.remove(pattern, change);
            return Affected::Save;
        }
        let is_log = match self.series.get(&pattern) {
            Some(series) => series.is_log && series.is_appended_to_by(change),
            None => self.streams.add(change, self.settle.base()),
        };
        if is_log {
            if !naming::is_save(&change.path) {
                return Affected::Log;
            }
            // A model file is never a log. If such files form a stream, the numbers in their names must be
            // counting saves.
            pattern = naming::without_numbers(&change.path);
        }
        self.write(pattern, change);
        Affected::Save
    }

    /// Updates which files are open and which are logs, and forgets the files that were removed permanently.
    /// Call this after adding the changes that a poll found.
    pub fn refresh(&mut self, previous_poll: Duration, now: Duration, mut is_open: impl FnMut(&str) -> bool) {
        let settle = self.settle.base();
        for series in self.series.values_mut().filter(|series| !series.is_log) {
            if series.is_open || series.latest.ended >= previous_poll {
                series.is_open = series.removed_at.is_none() && is_open(&series.path);
            }
            if series.is_open {
                series.latest.ended = series.latest.ended.max(now);
            }
            series.is_log = behaves_as_log(series, &self.history, settle);
        }
        self.series.retain(|_, series| !series.is_permanently_removed(now, settle));
    }

    /// Records which files are open at the moment when the job is signalled.
    pub fn note_signal(&mut self) {
        self.series.values_mut().for_each(|series| series.was_open_at_signal = series.is_open);
    }

    /// Marks as open the files that the end of the job may have truncated.
    ///
    /// A file that was being written at the end counts as complete only if the job `has_exited` without being
    /// killed, and the file is at least as large as after its previous write.
    pub fn note_end(&mut self, previous_poll: Duration, now: Duration, has_exited: bool) {
        let may_be_truncated = |series: &Series| {
            series.latest.ended >= previous_poll
                || (series.is_smaller() && now - series.latest.ended < EXIT_TIME)
        };
        for series in self.series.values_mut().filter(|series| may_be_truncated(series)) {
            let is_complete =
                has_exited && series.previous.is_some_and(|previous| series.latest.bytes >= previous.bytes);
            series.is_open =
                !is_complete && (series.is_open || series.latest.bytes > 0 || series.has_shrunk());
        }
    }

    fn write(&mut self, pattern: String, change: &Change) {
        let appended_to = self.series.get(&pattern).filter(|series| series.is_appended_to_by(change));
        let grown_from = appended_to.map(|series| series.latest.bytes);
        let is_append = grown_from.is_some();
        let pause_before = self.end_pause(change, is_append);
        self.settle.record(change, grown_from);
        let initial_bytes = if is_append { None } else { Some(change.bytes) };
        self.history.push(Event { at: change.at, pause_before, pattern: pattern.clone(), initial_bytes });
        match self.series.get_mut(&pattern) {
            Some(series) if is_append => series.grow(change),
            Some(series) => series.write_again(change),
            None => self.begin_series(pattern, change),
        }
    }

    /// Returns the length of the pause that `change` ends, and records it on the write that came before.
    fn end_pause(&mut self, change: &Change, is_append: bool) -> Duration {
        let Some(last) = self.history.last() else { return Duration::ZERO };
        let mut pause = (change.at - last.at).at_least_zero();
        if let Some(series) = self.series.get_mut(&last.pattern) {
            if series.is_open && is_append && series.path == change.path {
                // A wait while a file is open is not a pause between files.
                pause = Duration::ZERO;
            }
            series.latest.pause_after = pause;
        }
        pause
    }

    /// Records a removal. Removing a file of an older save is harmless, but removing the latest file of a
    /// series may be the first step in replacing it.
    fn remove(&mut self, pattern: String, change: &Change) {
        if !self.series.contains_key(&pattern) {
            // The file has existed since the attempt started. Treat it as written one settle time ago.
            let at = change.at - self.settle.base();
            self.begin_series(pattern.clone(), &Change { at, ..change.clone() });
        }
        if let Some(series) = self.series.get_mut(&pattern)
            && series.path == change.path
        {
            series.removed_at = Some(change.at);
        }
    }

    fn begin_series(&mut self, pattern: String, change: &Change) {
        self.series_begun += 1;
        self.series.insert(pattern, Series::begin(change, self.series_begun));
    }
}
