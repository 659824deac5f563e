//! Save detection: decides from the changes to a job's files whether the job is between two saves. This
//! module does no I/O and has no clock.
//!
//! A file has *settled* when it is closed and has not changed for the *settle time*. A job that saves more
//! often than that is compared with its previous save instead: it must have rewritten the same files in the
//! same order, and then paused for half as long as its longest pause since that save. Both rules ignore logs.
//! `docs/guides/checkpoints.md` describes these rules for users, with the cases that they miss.

mod naming;
mod series;

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use sunward_domain::Duration;
use sunward_protocol::agent::{Save, Saves, Settled};

use self::naming::Patterns;
use self::series::Series;
use crate::names;

/// In settle times: how long a file is waited for that came next in the last save.
const WAIT_FOR_NEXT_FILE: f64 = 3.0;
/// In settle times: how long a file is waited for that is much smaller than in the last save. Its writer may have died.
const WAIT_FOR_SHRUNK_FILE: f64 = 12.0;
/// In settle times: how long the files may stay unsettled before the job is told.
const STALLED_AFTER: f64 = 60.0;
/// In settle times: a text file that has only grown for this long is a log.
const TEXT_BECOMES_LOG: f64 = 6.0;
/// In settle times: small files under ever new names that have kept coming for this long are treated as a log.
const ITEMS_BECOME_LOG: f64 = 12.0;
const LARGEST_ITEM_BYTES: u64 = 64 << 20;
/// In settle times: how often logs are worth a commit when nothing else changes.
const LOGS_COMMITTED_EVERY: f64 = 12.0;
/// A large save has long pauses, in which the next part is gathered. This much adds a second to the settle time.
const BYTES_PER_EXTRA_SECOND: u64 = 100_000_000;
const LARGE_FILE_BYTES: u64 = 1 << 20;
const LONGEST_EXTRA_TIME: Duration = Duration::minutes(2);
/// File times are only as fine as the kernel's tick.
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
/// How long a launcher may outlive a program that died while it wrote.
const EXIT_TIME: Duration = Duration::seconds(1);
const EVENTS_KEPT: usize = 1024;

/// Times are since the attempt started.
#[derive(Debug, Clone)]
pub(crate) struct Change {
    pub path: String,
    pub at: Duration,
    pub kind: ChangeKind,
    pub bytes: u64,
    pub is_text: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum ChangeKind {
    NewFolder,
    /// It is new, or its content was replaced.
    Written,
    /// More was added to what it had.
    Grown,
    Removed,
}

/// A change to a file that is not a log.
struct Event {
    at: Duration,
    pause_before: Duration,
    series: String,
    /// The file's size, if this began a write.
    began_with: Option<u64>,
}

pub(crate) struct SaveDetector {
    settle: Duration,
    /// How often a file must have been written before its rhythm is trusted.
    trusted_after: u32,
    now: Duration,
    patterns: Patterns,
    series: HashMap<String, Series>,
    series_begun: usize,
    events: VecDeque<Event>,
    /// By extension, when the present run of small files under new names began, and when its latest came.
    items: HashMap<String, (Duration, Duration)>,
    /// What has been written to large files since the last pause as long as the settle time, and when last.
    burst: (u64, Duration),
    /// When the files were last found settled, or the job was told that they are not.
    settled_at: Duration,
    /// Rises with every change that a snapshot must not overlap.
    version: u64,
    version_at: Duration,
    have_logs_changed: bool,
    signalled_at: Option<Duration>,
}

impl SaveDetector {
    /// A gang's ranks compare how often they have saved, which each knows only from its second save. So a rank
    /// trusts its rhythm from the third.
    pub fn new(settle: Duration, is_gang: bool, first_version: u64) -> Self {
        Self {
            settle,
            trusted_after: if is_gang { 3 } else { 2 },
            now: Duration::ZERO,
            patterns: Patterns::default(),
            series: HashMap::new(),
            series_begun: 0,
            events: VecDeque::new(),
            items: HashMap::new(),
            burst: (0, Duration::ZERO),
            settled_at: Duration::ZERO,
            version: first_version,
            version_at: Duration::ZERO,
            have_logs_changed: false,
            signalled_at: None,
        }
    }

    /// Takes in what has changed up to `now`, oldest first. `is_open` says if a process is writing to a path.
    pub fn observe(&mut self, now: Duration, changes: &[Change], mut is_open: impl FnMut(&str) -> bool) {
        let before = std::mem::replace(&mut self.now, now);
        changes.iter().for_each(|change| self.add(change));
        for series in self.series.values_mut().filter(|series| !series.is_log) {
            if series.is_open || series.latest.ended >= before {
                series.is_open = series.removed_at.is_none() && is_open(&series.path);
            }
            if series.is_open {
                series.latest.ended = series.latest.ended.max(now);
            }
            series.is_log = behaves_as_log(series, &self.events, self.settle);
        }
        self.series.retain(|_, series| !has_gone_for_good(series, now, self.settle));
    }

    /// Counts what the logs have gained as a change, if it is time. Call it when no snapshot is under way.
    pub fn count_logs(&mut self) {
        if self.have_logs_changed && self.now >= self.version_at + self.settle * LOGS_COMMITTED_EVERY {
            self.next_version();
        }
    }

    fn next_version(&mut self) {
        self.version += 1;
        self.version_at = self.now;
        self.have_logs_changed = false;
    }

    fn add(&mut self, change: &Change) {
        if naming::is_log(&change.path) {
            self.have_logs_changed = true;
            return;
        }
        let mut pattern = self.patterns.of(&change.path, change.kind == ChangeKind::NewFolder);
        if change.kind == ChangeKind::Removed {
            return self.remove(pattern, change);
        }
        let is_growing = |series: &Series| change.kind == ChangeKind::Grown && series.path == change.path;
        let mut is_log = match self.series.get(&pattern) {
            Some(series) => series.is_log && is_growing(series),
            None => self.is_an_item(change),
        };
        if is_log && naming::is_save(&change.path) {
            // Its numbers have turned out to count saves after all.
            (is_log, pattern) = (false, naming::without_numbers(&change.path));
        }
        if is_log {
            self.have_logs_changed = true;
            return;
        }
        let grown_from =
            self.series.get(&pattern).filter(|series| is_growing(series)).map(|series| series.latest.bytes);
        self.record(&pattern, change, grown_from);
        match self.series.get_mut(&pattern) {
            Some(series) if grown_from.is_some() => series.grow(change),
            Some(series) => series.write_again(change),
            None => self.begin_series(pattern, change),
        }
    }

    fn begin_series(&mut self, pattern: String, change: &Change) {
        self.series_begun += 1;
        self.series.insert(pattern, Series::begin(change, self.series_begun));
    }

    /// To remove an older save is harmless. To remove the latest may be the first step of replacing it.
    fn remove(&mut self, pattern: String, change: &Change) {
        self.next_version();
        if !self.series.contains_key(&pattern) {
            // It was there from the start.
            self.begin_series(pattern.clone(), &Change { at: change.at - self.settle, ..change.clone() });
        }
        if let Some(series) = self.series.get_mut(&pattern).filter(|series| series.path == change.path) {
            series.removed_at = Some(change.at);
        }
    }

    fn record(&mut self, pattern: &str, change: &Change, grown_from: Option<u64>) {
        let last = self.events.back();
        let mut pause_before = last.map_or(Duration::ZERO, |last| (change.at - last.at).at_least_zero());
        if let Some(series) = last.and_then(|last| self.series.get_mut(&last.series)) {
            if series.is_open && grown_from.is_some() && series.path == change.path {
                // A wait within an open file says nothing of the pauses between files.
                pause_before = Duration::ZERO;
            }
            series.latest.pause_after = pause_before;
        }
        if change.bytes >= LARGE_FILE_BYTES {
            let (bytes, written_at) = self.burst;
            let before = if change.at - written_at < self.settle_time() { bytes } else { 0 };
            self.burst = (before + change.bytes.saturating_sub(grown_from.unwrap_or(0)), change.at);
        }
        if self.events.len() == EVENTS_KEPT {
            self.events.pop_front();
        }
        let began_with = grown_from.is_none().then_some(change.bytes);
        self.events.push_back(Event { at: change.at, pause_before, series: pattern.to_owned(), began_with });
        self.next_version();
    }

    /// Whether a file under a new name is one of many that the job writes as it goes, such as samples.
    fn is_an_item(&mut self, change: &Change) -> bool {
        if change.bytes > LARGEST_ITEM_BYTES {
            return false;
        }
        let extension = naming::extension(&change.path).to_owned();
        let (first, latest) = self.items.entry(extension).or_insert((change.at, change.at));
        if change.at - *latest >= self.settle {
            *first = change.at;
        }
        *latest = change.at;
        *latest - *first >= self.settle * ITEMS_BECOME_LOG
    }

    fn settle_time(&self) -> Duration {
        let extra = Duration::seconds((self.burst.0 / BYTES_PER_EXTRA_SECOND) as i64);
        self.settle + extra.min(LONGEST_EXTRA_TIME)
    }

    /// Whether anything but a log has changed of late, so that it is worth looking often.
    pub fn is_busy(&self) -> bool {
        self.now
            < self.events.back().map_or(Duration::ZERO, |last| last.at) + self.settle * LOGS_COMMITTED_EVERY
    }

    /// How the files of a running job stand.
    pub fn saves(&self) -> Saves {
        match self.unsettled(false) {
            Some(_) => Saves::Changing,
            None => Saves::Settled(Settled { version: self.version, last: self.last_save() }),
        }
    }

    /// A file that keeps the job from settling, each time that that has gone on for long.
    pub fn stalled_by(&mut self) -> Option<String> {
        let is_due = self.now - self.settled_at >= self.settle * STALLED_AFTER;
        let unsettled = self.unsettled(false);
        let path = unsettled.as_ref().filter(|_| is_due).map(Unsettled::path);
        if is_due || unsettled.is_none() {
            self.settled_at = self.now;
        }
        path
    }

    /// Call it just after a look.
    pub fn note_signal(&mut self) {
        self.signalled_at = Some(self.now);
        self.series.values_mut().for_each(|series| series.was_open_at_signal = series.is_open);
    }

    /// Whether it has written since the signal a file about as large as any before.
    pub fn has_saved_on_signal(&self) -> bool {
        let largest = self.saves_so_far().map(|series| series.latest.bytes).max().unwrap_or(0);
        self.written_since_signal().any(|series| series.latest.bytes >= largest / 2)
    }

    fn written_since_signal(&self) -> impl Iterator<Item = &Series> {
        let is_since = |series: &&Series| self.signalled_at.is_some_and(|time| series.latest.ended >= time);
        self.saves_so_far().filter(is_since).filter(|series| !series.was_open_at_signal)
    }

    /// A file that was being written at the signal, unless it has reached the size that it had before. A handler that
    /// merely exits closes it in good order, unfinished as it is.
    fn cut_short_by_signal(&self) -> Option<Unsettled<'_>> {
        let may_be_a_log =
            |series: &Series| series.is_text && series.latest.ended - series.latest.began >= self.settle;
        let is_short =
            |series: &Series| series.is_smaller() || (series.previous.is_none() && !may_be_a_log(series));
        let series = self.saves_so_far().find(|series| series.was_open_at_signal && is_short(series))?;
        Some(Unsettled { series, is_partial: true })
    }

    /// Takes in the last `changes` of a job that has ended, and says how its files were left.
    ///
    /// A file that was being written then may be cut short. It is taken for whole only if the job `has_exited`
    /// by itself and the file is as large as last time.
    pub fn finish(&mut self, now: Duration, changes: &[Change], has_exited: bool) -> Saves {
        let last_look = std::mem::replace(&mut self.now, now);
        changes.iter().for_each(|change| self.add(change));
        let may_be_cut_short = |series: &Series| {
            series.latest.ended >= last_look || (series.is_smaller() && now - series.latest.ended < EXIT_TIME)
        };
        for series in self.series.values_mut().filter(|series| may_be_cut_short(series)) {
            let is_whole =
                has_exited && series.previous.is_some_and(|before| series.latest.bytes >= before.bytes);
            series.is_open = !is_whole && (series.is_open || series.latest.bytes > 0 || series.has_shrunk());
        }
        if self.have_logs_changed {
            self.next_version();
        }
        match self.cut_short_by_signal().or_else(|| self.unsettled(true)) {
            Some(unsettled) => Saves::Unfinished {
                path: unsettled.path(),
                is_partial: unsettled.is_partial && self.written_since_signal().next().is_none(),
            },
            None => Saves::Settled(Settled { version: self.version, last: self.last_save() }),
        }
    }

    fn saves_so_far(&self) -> impl Iterator<Item = &Series> {
        self.series.values().filter(|series| !series.is_log && series.removed_at.is_none())
    }

    /// The first file that has not settled. For a job that `has_ended` no more pause can be seen, so the one that
    /// came at the same point of the last save stands in for it.
    fn unsettled(&self, has_ended: bool) -> Option<Unsettled<'_>> {
        let partial = |series| Unsettled { series, is_partial: true };
        let too_recent = |series| Unsettled { series, is_partial: false };
        let mut all = self.series.values().filter(|series| !series.is_log);
        let is_missing = |series: &Series| {
            series.removed_at.is_some() && !has_gone_for_good(series, self.now, self.settle)
        };
        if let Some(series) =
            all.find(|series| is_missing(series) || (series.is_open && series.removed_at.is_none()))
        {
            return Some(partial(series));
        }
        let is_restless =
            |series: &&Series| self.now - series.latest.ended < self.rest_needed(series, has_ended);
        self.awaited()
            .map(partial)
            .or_else(|| self.saves_so_far().find(is_restless).map(too_recent))
            .or_else(|| self.in_a_short_pause(has_ended).map(too_recent))
    }

    /// How long one file must be left alone. The share of its period keeps a rare save from being taken early
    /// because some other file is written all the time.
    fn rest_needed(&self, series: &Series, has_ended: bool) -> Duration {
        match series.period().filter(|_| series.count >= self.trusted_after) {
            _ if series.has_shrunk() => self.settle_time().max(self.settle * WAIT_FOR_SHRUNK_FILE),
            Some(_) if has_ended => Duration::ZERO,
            Some(period) => (period * 0.1).max(SHORTEST_PAUSE).min(self.settle_time()),
            None => self.settle_time(),
        }
    }

    /// A file that followed another last time, and has not been written since that other was written again.
    fn awaited(&self) -> Option<&Series> {
        let patience = self.settle_time() * WAIT_FOR_NEXT_FILE;
        let mut in_order: Vec<_> = self.saves_so_far().collect();
        in_order.sort_unstable_by_key(|series| series.order);
        // From a file's write before to its latest, with its number of writes. Those that overlap are joined.
        let mut spans: Vec<(Range<Duration>, u32)> = Vec::new();
        for series in in_order {
            // Files with one time in the first save may be out of order. Such a file has had its turn already.
            let has_kept_up = |span: &Range<Duration>, count: u32| {
                series.count >= count
                    && series.previous.is_some_and(|write| write.ended + SHORTEST_PAUSE >= span.start)
            };
            if spans
                .iter()
                .any(|(span, count)| span.contains(&series.latest.ended) && !has_kept_up(span, *count))
            {
                return Some(series);
            }
            if let Some(previous) = series.previous.filter(|_| self.now - series.latest.ended < patience) {
                let own = previous.began..series.latest.began;
                match spans.iter_mut().find(|(span, _)| span.start <= own.end && own.start <= span.end) {
                    Some((span, count)) => {
                        (*span, *count) =
                            (span.start.min(own.start)..span.end.max(own.end), series.count.max(*count))
                    }
                    None => spans.push((own, series.count)),
                }
            }
        }
        None
    }

    /// The file that was written last, if the pause since is under half of the longest since its write before.
    fn in_a_short_pause(&self, has_ended: bool) -> Option<&Series> {
        let (last, series) = self.events.iter().rev().find_map(|event| {
            let series = self.series.get(&event.series)?;
            (!series.is_log && series.removed_at.is_none()).then_some((event, series))
        })?;
        let previous = series.previous?;
        let since_then = self.events.iter().rev().take_while(|event| event.at > previous.ended);
        let longest = since_then.map(|event| event.pause_before).max().unwrap_or_default();
        let pause = if has_ended { previous.pause_after.max(self.now - last.at) } else { self.now - last.at };
        (pause < (longest * 0.5).min(self.settle_time())).then_some(series)
    }

    /// Described by one file: one that is named as models are, then one that is written again and again, then the largest.
    fn last_save(&self) -> Option<Save> {
        let is_model = |series: &Series| naming::is_save(&series.path);
        let main = self
            .saves_so_far()
            .max_by_key(|series| (is_model(series), series.count > 1, series.latest.bytes, series.order))?;
        let alike = self.saves_so_far().filter(|series| is_model(series) == is_model(main));
        let after =
            if main.count > 1 { main.latest.ended } else { alike.map(|series| series.latest.ended).max()? };
        Some(Save {
            after,
            bytes: main.latest.bytes,
            count: main.count,
            period: main.period(),
            is_recent: self.now - after < self.settle_time() * WAIT_FOR_NEXT_FILE,
        })
    }
}

struct Unsettled<'a> {
    series: &'a Series,
    /// The save is known to be unfinished, and is not merely too recent to tell.
    is_partial: bool,
}

impl Unsettled<'_> {
    fn path(&self) -> String {
        format!("{:.200}", names::display(&self.series.path))
    }
}

/// A file that is removed may be about to be replaced, until it has been gone for as long as it was there.
fn has_gone_for_good(series: &Series, now: Duration, settle: Duration) -> bool {
    series.removed_at.is_some_and(|removed_at| {
        naming::is_temporary(&series.path)
            || now - removed_at >= (removed_at - series.latest.began).min(settle)
    })
}

/// A file that only grows is a log, and not a slow save, if the job has saved other files meanwhile.
fn behaves_as_log(series: &Series, events: &VecDeque<Event>, settle: Duration) -> bool {
    let write = series.latest;
    if write.ended - write.began < settle || naming::is_save(&series.path) {
        return false;
    }
    let meanwhile = events.iter().filter(|event| event.at > write.began && event.at + settle <= write.ended);
    let mut sizes = meanwhile.filter_map(|event| event.began_with).filter(|_| series.count == 1);
    if series.is_text {
        write.ended - write.began >= settle * TEXT_BECOMES_LOG || sizes.next().is_some()
    } else {
        sizes.filter(|bytes| *bytes > write.bytes).count() >= 2
    }
}

#[cfg(test)]
mod tests;
