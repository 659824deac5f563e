//! A job's output on its way to disk: secrets masked, and the whole capped.

use std::collections::VecDeque;
use std::io::{self, Write};

use sunward_domain::Bytes;

const TAIL_BYTES: usize = 64 << 10;
const MASK: &[u8] = b"***";

/// The end is kept as well as the start, since that is where errors are.
/// Failed writes are ignored: a full disk must not block or kill the job.
pub(crate) struct CappedLog<W> {
    file: W,
    limit: u64,
    seen: u64,
    tail: VecDeque<u8>,
}

impl<W: Write> CappedLog<W> {
    pub fn new(file: W, limit: u64) -> Self {
        Self { file, limit, seen: 0, tail: VecDeque::new() }
    }

    pub fn add(&mut self, output: &[u8]) {
        let (kept, over) = output.split_at(output.len().min(self.limit.saturating_sub(self.seen) as usize));
        _ = self.file.write_all(kept);
        if !over.is_empty() && self.seen <= self.limit {
            let limit = Bytes(self.limit).rounded();
            _ = writeln!(
                self.file,
                "\nsunward: this log has reached its limit of {limit}; its end follows when the attempt ends"
            );
        }
        self.seen += output.len() as u64;
        self.tail.extend(over);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
    }

    pub fn finish(mut self) {
        if !self.tail.is_empty() {
            let left_out = Bytes(self.seen - self.limit - self.tail.len() as u64).rounded();
            _ = writeln!(self.file, "sunward: {left_out} of output left out here");
            _ = self.file.write_all(self.tail.make_contiguous());
        }
    }
}

/// Replaces secrets, even where one comes in two pieces.
pub(crate) struct Masked<W> {
    log: CappedLog<W>,
    /// Longest first.
    secrets: Vec<Vec<u8>>,
    /// It may be the start of a secret.
    held: Vec<u8>,
}

impl<W: Write> Masked<W> {
    pub fn new<'a>(log: CappedLog<W>, secrets: impl Iterator<Item = &'a String>) -> Self {
        let mut secrets: Vec<_> =
            secrets.filter(|secret| !secret.is_empty()).map(|secret| secret.as_bytes().to_vec()).collect();
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Self { log, secrets, held: Vec::new() }
    }

    fn pass_on(&mut self, more_may_come: bool) {
        let (mut from, mut at) = (0, 0);
        while at < self.held.len() {
            let rest = &self.held[at..];
            if more_may_come
                && self.secrets.iter().any(|secret| secret.len() > rest.len() && secret.starts_with(rest))
            {
                break;
            }
            match self.secrets.iter().find(|secret| rest[0] == secret[0] && rest.starts_with(secret)) {
                Some(secret) => {
                    self.log.add(&self.held[from..at]);
                    self.log.add(MASK);
                    at += secret.len();
                    from = at;
                }
                None => at += 1,
            }
        }
        self.log.add(&self.held[from..at]);
        self.held.drain(..at);
    }

    pub fn finish(mut self) -> CappedLog<W> {
        self.pass_on(false);
        self.log
    }
}

impl<W: Write> Write for Masked<W> {
    fn write(&mut self, output: &[u8]) -> io::Result<usize> {
        if self.secrets.is_empty() {
            self.log.add(output);
        } else {
            self.held.extend(output);
            self.pass_on(true);
        }
        Ok(output.len())
    }

    fn flush(&mut self) -> io::Result<()> {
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
        assert!(text.ends_with("...the end") && text.len() < TAIL_BYTES + 200);
    }
}
