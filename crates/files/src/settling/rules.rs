//! The rules that decide whether a job's files have settled. They only read the job's [`Activity`].

use std::ops::Range;

use sunward_domain::Duration;
use sunward_protocol::agent::Save;

use super::activity::Activity;
use super::naming;
use super::series::Series;
use crate::names;

/// How long to wait for the file that came next in the previous save, in settle times.
const WAIT_FOR_NEXT_FILE: f64 = 3.0;
/// How long to wait after a file has become much smaller than in the previous save, in settle times. The
/// process that was writing it may have died.
const WAIT_FOR_SHRUNK_FILE: f64 = 12.0;
/// The shortest pause that can be measured, because file times are only as precise as the kernel's tick.
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);

/// A file that has not settled.
pub(super) struct Unsettled<'a> {
    series: &'a Series,
    /// Whether the save is known to be unfinished, as opposed to being too recent to judge.
    pub is_partial: bool,
}

impl<'a> Unsettled<'a> {
    fn partial(series: &'a Series) -> Self {
        Self { series, is_partial: true }
    }

    fn too_recent(series: &'a Series) -> Self {
        Self { series, is_partial: false }
    }

    /// The file's path, shortened for a message.
    pub fn path(&self) -> String {
        format!("{:.200}", names::display(&self.series.path))
    }
}

/// The rules, applied to a job's activity at one moment.
pub(super) struct Rules<'a> {
    pub activity: &'a Activity,
    pub now: Duration,
    /// The number of writes of a file after which its period is trusted.
    pub trusted_after: u32,
    /// Whether the job has ended. No further pause can then be observed, so the pause at the same point of
    /// the previous save is used instead.
    pub has_ended: bool,
}

impl<'a> Rules<'a> {
    /// The first file that has not settled, or `None` if the job is between two saves.
    pub fn unsettled(&self) -> Option<Unsettled<'a>> {
        if let Some(series) = self.open_or_missing().or_else(|| self.awaited()) {
            return Some(Unsettled::partial(series));
        }
        self.recently_written().or_else(|| self.in_a_short_pause()).map(Unsettled::too_recent)
    }

    /// A file that was open when the job was signalled, and has not reached its previous size. A signal
    /// handler that simply exits closes such a file normally, although the file is unfinished.
    pub fn truncated_by_signal(&self) -> Option<Unsettled<'a>> {
        let settle = self.activity.settle().base();
        let may_be_a_log = |series: &Series| series.is_text && series.latest.duration() >= settle;
        let is_short =
            |series: &Series| series.is_smaller() || (series.previous.is_none() && !may_be_a_log(series));
        let mut files = self.activity.save_files();
        files.find(|series| series.was_open_at_signal && is_short(series)).map(Unsettled::partial)
    }

    /// Describes the latest save by its main file. That is preferably a file named like a model, then one
    /// that has been written more than once, and then the largest. `None` if no file may be part of a save.
    pub fn last_save(&self) -> Option<Save> {
        let is_model = |series: &Series| naming::is_save(&series.path);
        let main = self
            .activity
            .save_files()
            .max_by_key(|series| (is_model(series), series.count > 1, series.latest.bytes, series.order))?;
        let alike = self.activity.save_files().filter(|series| is_model(series) == is_model(main));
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

    fn settle_time(&self) -> Duration {
        self.activity.settle().current()
    }

    /// A file that is open for writing, or that was removed and may be about to be replaced.
    fn open_or_missing(&self) -> Option<&'a Series> {
        self.activity.non_logs().find(|series| match series.removed_at {
            Some(_) => !series.is_permanently_removed(self.now, self.activity.settle().base()),
            None => series.is_open,
        })
    }

    /// A file that followed another file in the previous save, and has not been written since that other file
    /// was rewritten.
    fn awaited(&self) -> Option<&'a Series> {
        let timeout = self.settle_time() * WAIT_FOR_NEXT_FILE;
        let mut in_order: Vec<_> = self.activity.save_files().collect();
        in_order.sort_unstable_by_key(|series| series.order);
        let mut cycles: Vec<SaveCycle> = Vec::new();
        for series in in_order {
            if cycles.iter().any(|cycle| cycle.awaits(series)) {
                return Some(series);
            }
            if let Some(previous) = series.previous
                && self.now - series.latest.ended < timeout
            {
                let own = SaveCycle { span: previous.began..series.latest.began, writes: series.count };
                match cycles.iter_mut().find(|cycle| cycle.overlaps(&own)) {
                    Some(cycle) => cycle.merge(own),
                    None => cycles.push(own),
                }
            }
        }
        None
    }

    /// A file that has not yet been unchanged for its [`Self::quiet_time`].
    fn recently_written(&self) -> Option<&'a Series> {
        self.activity.save_files().find(|series| self.now - series.latest.ended < self.quiet_time(series))
    }

    /// How long one file must stay unchanged: a tenth of its period if that is trusted, and otherwise the
    /// settle time. Each file has its own time, so that a rare save is not accepted early merely because
    /// another file is written constantly.
    fn quiet_time(&self, series: &Series) -> Duration {
        if series.has_shrunk() {
            return self.settle_time().max(self.activity.settle().base() * WAIT_FOR_SHRUNK_FILE);
        }
        let trusted_period = if series.count >= self.trusted_after { series.period() } else { None };
        match trusted_period {
            Some(_) if self.has_ended => Duration::ZERO,
            Some(period) => (period * 0.1).max(SHORTEST_PAUSE).min(self.settle_time()),
            None => self.settle_time(),
        }
    }

    /// The file that was written last, if the current pause is too short to mark the end of a save, and
    /// otherwise `None`. The pause must reach the settle time, or half of the longest pause since that file's
    /// previous write.
    fn in_a_short_pause(&self) -> Option<&'a Series> {
        let (last, series) = self.activity.latest_save_event()?;
        let previous = series.previous?;
        let longest = self.activity.history().longest_pause_since(previous.ended);
        let observed = self.now - last.at;
        let pause = if self.has_ended { previous.pause_after.max(observed) } else { observed };
        (pause < (longest * 0.5).min(self.settle_time())).then_some(series)
    }
}

/// The interval from a file's previous write to its latest, merged with the overlapping intervals of other
/// files.
///
/// A later file whose latest write falls inside the interval belongs to the previous save, and is still to be
/// rewritten.
struct SaveCycle {
    span: Range<Duration>,
    /// The highest number of writes among the files of this cycle.
    writes: u32,
}

impl SaveCycle {
    /// Whether `series` was last written during this cycle, and so has yet to be written for the current
    /// save.
    fn awaits(&self, series: &Series) -> bool {
        // `Series::order` may be wrong for files that had the same timestamp in the first save. So do not
        // wait for a file that has been written as often as this cycle's files.
        let is_up_to_date = series.count >= self.writes
            && series.previous.is_some_and(|write| write.ended + SHORTEST_PAUSE >= self.span.start);
        self.span.contains(&series.latest.ended) && !is_up_to_date
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.span.start <= other.span.end && other.span.start <= self.span.end
    }

    fn merge(&mut self, other: Self) {
        self.span = self.span.start.min(other.span.start)..self.span.end.max(other.span.end);
        self.writes = self.writes.max(other.writes);
    }
}
