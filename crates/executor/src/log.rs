//! A job's output on disk, capped. The end is kept as well as the start, since that is where errors are.

use std::collections::VecDeque;
use std::io::Write;

use sunward_domain::Bytes;

const TAIL_BYTES: usize = 64 << 10;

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

#[cfg(test)]
mod tests {
    use super::*;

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
