//! Gzipped lines, the form of backups, of the archive, of the second copy and of the shared log.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};

use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;

/// The most bytes that are read as one line, which is well above the size of the longest record.
const MAX_LINE_BYTES: u64 = 16 << 20;

pub(crate) struct LineWriter<W: Write>(BufWriter<GzEncoder<W>>);

impl<W: Write> LineWriter<W> {
    pub fn new(to: W) -> Self {
        Self(BufWriter::new(GzEncoder::new(to, Compression::fast())))
    }

    pub fn line(&mut self, json: &[u8]) -> io::Result<()> {
        self.0.write_all(json).and_then(|()| self.0.write_all(b"\n"))
    }

    pub fn finish(self) -> io::Result<W> {
        self.0.into_inner()?.finish()
    }
}

/// Reads the lines of a gzipped file.
/// gzip's checksum comes last, so the file is known to be undamaged only once the iterator ends without an error.
pub(crate) fn read_lines(gzipped: impl Read) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    let mut text = BufReader::new(MultiGzDecoder::new(gzipped));
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        let read = text.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line);
        read.map(|bytes| (bytes > 0).then_some(line)).transpose()
    })
}
