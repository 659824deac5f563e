//! The writers that store a job's output. They mask secrets, cap the log's size and record timestamps.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use sunward_domain::Bytes;

/// How much of the end of a capped log is always kept.
const TAIL_BYTES: usize = 64 << 10;
/// The average rate at which a log may grow past its limit. It comes to 84 MiB a day.
const BYTES_PER_SECOND: f64 = 1024.0;
/// How often the latest lines are written, when a job past its limit prints faster than that rate.
pub(crate) const SAMPLE_EVERY: Duration = Duration::from_secs(1);
const MASK: &[u8] = b"***";

/// A timestamp in a log: the bytes from `offset` onwards were written in the Unix second `second`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TimeMark {
    pub offset: u64,
    /// Unix time, in seconds.
    pub second: u32,
}

impl TimeMark {
    pub const BYTES: usize = 12;

    pub fn to_bytes(self) -> Vec<u8> {
        [&self.offset.to_le_bytes()[..], &self.second.to_le_bytes()].concat()
    }

    /// Decodes the marks in `bytes`, and ignores a partial one at the end.
    pub fn read_all(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes.chunks_exact(Self::BYTES).filter_map(|mark| {
            let (offset, second) = (*mark.first_chunk()?, *mark.last_chunk()?);
            Some(Self { offset: u64::from_le_bytes(offset), second: u32::from_le_bytes(second) })
        })
    }
}

/// A log file, together with the file of its [`TimeMark`]s.
pub(crate) struct LogFile {
    text: File,
    times: File,
    second: u32,
}

impl LogFile {
    pub fn open(text: &Path, times: &Path) -> io::Result<Self> {
        let open = |path| File::options().create(true).append(true).open(path);
        Ok(Self { text: open(text)?, times: open(times)?, second: 0 })
    }
}

impl Write for LogFile {
    fn write(&mut self, output: &[u8]) -> io::Result<usize> {
        let second = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() as u32;
        if std::mem::replace(&mut self.second, second) != second {
            _ = self.times.write_all(&TimeMark { offset: self.text.metadata()?.len(), second }.to_bytes());
        }
        self.text.write(output)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A log that keeps all output up to a limit, then samples of the latest lines, and finally the end of the
/// output.
///
/// Failed writes are ignored, because a full disk must not block or kill the job.
pub(crate) struct CappedLog<W> {
    file: W,
    limit: u64,
    /// The total bytes of output so far.
    seen: u64,
    /// The latest output beyond the limit, up to [`TAIL_BYTES`].
    tail: VecDeque<u8>,
    /// The number of bytes received since the last byte that was written.
    unwritten: u64,
    /// The offset in the output from which the file has no gap.
    contiguous_from: u64,
    /// The number of bytes that may be written now: a token bucket that refills at [`BYTES_PER_SECOND`].
    allowance: f64,
    refilled_at: Instant,
    written_at: Instant,
}

impl<W: Write> CappedLog<W> {
    pub fn new(file: W, limit: u64) -> Self {
        let now = Instant::now();
        let tail = VecDeque::new();
        Self {
            file,
            limit,
            seen: 0,
            tail,
            unwritten: 0,
            contiguous_from: 0,
            allowance: 0.0,
            refilled_at: now,
            written_at: now,
        }
    }

    pub fn add(&mut self, output: &[u8]) {
        let (kept, over) = output.split_at(output.len().min(self.limit.saturating_sub(self.seen) as usize));
        _ = self.file.write_all(kept);
        if !over.is_empty() && self.seen <= self.limit {
            let limit = Bytes(self.limit).rounded();
            _ = writeln!(
                self.file,
                "\nsunward: this log has reached its limit of {limit}; from here it keeps up to 1 KiB a second, and its end"
            );
        }
        self.seen += output.len() as u64;
        self.unwritten += over.len() as u64;
        self.tail.extend(over);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
    }

    /// Writes the output beyond the limit if the allowance covers it, and otherwise its latest lines once a
    /// second.
    pub fn write_sample(&mut self, now: Instant) {
        let earned = (now - std::mem::replace(&mut self.refilled_at, now)).as_secs_f64() * BYTES_PER_SECOND;
        self.allowance = (self.allowance + earned).min(TAIL_BYTES as f64 / 4.0);
        let count = if self.unwritten <= self.allowance as u64 {
            self.unwritten as usize
        } else if now >= self.written_at + SAMPLE_EVERY {
            let latest = self.tail.range(self.tail.len() - self.allowance as usize..);
            let line_start = latest.take(self.allowance as usize / 2).position(|byte| *byte == b'\n');
            self.allowance as usize - line_start.map_or(0, |newline| newline + 1)
        } else {
            return;
        };
        self.allowance -= count as f64;
        self.written_at = now;
        self.write_last(count);
    }

    /// Writes the last `count` bytes of output, after a note of how much was skipped before them.
    fn write_last(&mut self, count: usize) {
        let left_out = std::mem::take(&mut self.unwritten).saturating_sub(count as u64);
        if left_out > 0 {
            self.contiguous_from = self.seen - count as u64;
            _ = writeln!(self.file, "\nsunward: {} of output left out here", Bytes(left_out).rounded());
        }
        let start = self.tail.len() - count;
        _ = self.file.write_all(&self.tail.make_contiguous()[start..]);
    }

    /// Writes the end of the output without a gap, because that is where error messages are.
    pub fn finish(mut self) {
        let tail = self.tail.len() as u64;
        if self.unwritten < tail && self.seen - self.contiguous_from < tail {
            _ = writeln!(self.file, "\nsunward: the last {} of output, in full:", Bytes(tail).rounded());
            self.unwritten = tail;
        }
        self.write_last(self.unwritten.min(tail) as usize);
    }
}

/// A writer that replaces secrets with `***`, even if a secret is split between two writes.
pub(crate) struct Masked<W> {
    log: CappedLog<W>,
    /// The secrets, longest first, so that a secret which begins with another is masked whole.
    secrets: Vec<Vec<u8>>,
    /// Output that is held back because it may be the start of a secret.
    pending: Vec<u8>,
}

impl<W: Write> Masked<W> {
    pub fn new<'a>(log: CappedLog<W>, secrets: impl Iterator<Item = &'a String>) -> Self {
        let mut secrets: Vec<_> =
            secrets.filter(|secret| !secret.is_empty()).map(|secret| secret.as_bytes().to_vec()).collect();
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Self { log, secrets, pending: Vec::new() }
    }

    fn write_masked(&mut self, more_may_come: bool) {
        let mut from = 0;
        let mut at = 0;
        while at < self.pending.len() {
            let rest = &self.pending[at..];
            if more_may_come
                && self.secrets.iter().any(|secret| secret.len() > rest.len() && secret.starts_with(rest))
            {
                break;
            }
            match self.secrets.iter().find(|secret| rest[0] == secret[0] && rest.starts_with(secret)) {
                Some(secret) => {
                    self.log.add(&self.pending[from..at]);
                    self.log.add(MASK);
                    at += secret.len();
                    from = at;
                }
                None => at += 1,
            }
        }
        self.log.add(&self.pending[from..at]);
        self.pending.drain(..at);
    }

    pub fn finish(mut self) -> CappedLog<W> {
        self.write_masked(false);
        self.log
    }
}

impl<W: Write> Write for Masked<W> {
    fn write(&mut self, output: &[u8]) -> io::Result<usize> {
        if self.secrets.is_empty() {
            self.log.add(output);
        } else {
            self.pending.extend(output);
            self.write_masked(true);
        }
        Ok(output.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.log.write_sample(Instant::now());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_masked_however_the_output_is_cut() {
        let secrets = ["hunter2".to_owned(), "hunter22".to_owned()];
        for size in 1..20 {
            let mut written = Vec::new();
            let mut log = Masked::new(CappedLog::new(&mut written, 100), secrets.iter());
            b"hhunter2, hunter22 and hunt hunter2"
                .chunks(size)
                .for_each(|piece| log.write_all(piece).unwrap());
            log.finish().finish();

            assert_eq!(String::from_utf8(written).unwrap(), "h***, *** and hunt ***");
        }
    }

    #[test]
    fn an_endless_log_keeps_its_start_and_end_and_says_so() {
        let mut written = Vec::new();
        let mut log = CappedLog::new(&mut written, 5);
        log.add(b"start");
        (0..1024).for_each(|_| log.add(&[b'.'; 1024]));
        log.add(b"the end");
        log.finish();

        let text = String::from_utf8(written).unwrap();
        assert!(text.starts_with("start\nsunward: this log has reached its limit of 5 B"));
        assert!(text.contains("sunward: 960.0 KiB of output left out here\n"));
        assert!(text.ends_with("...the end"));
        assert!(text.len() < TAIL_BYTES + 200);
    }

    #[test]
    fn past_its_limit_a_log_shows_the_latest_lines_of_a_flood_and_all_of_a_trickle() {
        let mut written = Vec::new();
        let mut log = CappedLog::new(&mut written, 5);
        let start = Instant::now();
        for second in 1..=100 {
            log.add(&b"a flood\n".repeat(if second <= 50 { 10_000 } else { 0 }));
            log.add(format!("second {second}\n").as_bytes());
            log.write_sample(start + Duration::from_secs(second));

            assert!(log.file.ends_with(format!("\nsecond {second}\n").as_bytes()), "{second}");
        }
        assert!(log.file.len() < 60 << 10);
        log.finish();

        let text = String::from_utf8(written).unwrap();
        let (_, end) = text.split_once("of output, in full:\n").unwrap();
        assert!(end.ends_with("second 100\n"));
        assert_eq!(end.len(), TAIL_BYTES);
        assert!(!end.contains("sunward"));
    }
}
