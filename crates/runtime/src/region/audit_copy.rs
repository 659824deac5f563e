//! Keeps the audit log's lines in the state database too, so that they are in every backup and copy, and on the
//! standby. The files stay what users and log collectors read.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Bound;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use sunward_scheduler::region::{AuditPosition, Order, Record};
use tokio::sync::oneshot;

use super::api::audit::{AuditCommits, AuditLog, file_numbers, file_path};
use super::storage::journal::Journal;
use super::storage::local::keys_under;

const INTERVAL: Duration = Duration::from_millis(300);
const BYTES_PER_RECORD: u64 = 32 << 10;
/// The name of the folder, beside that of the files, whose lines must follow those that the database has.
const LATER_FOLDER: &str = "later";

/// Moves the files out of the way of an earlier region's lines. The next start appends them to those.
pub(super) fn set_aside(state: &Path) -> io::Result<()> {
    let folder = AuditLog::folder(state);
    if folder.exists() { fs::rename(&folder, folder.with_file_name(LATER_FOLDER)) } else { Ok(()) }
}

fn append_later_lines(folder: &Path) -> io::Result<()> {
    let later = folder.with_file_name(LATER_FOLDER);
    for number in BTreeSet::from_iter(file_numbers(&later)) {
        let next = file_numbers(folder).max().unwrap_or(0) + 1;
        fs::rename(file_path(&later, number), file_path(folder, next))?;
    }
    if later.exists() { fs::remove_dir(later) } else { Ok(()) }
}

pub(super) struct AuditCopy {
    folder: PathBuf,
    journal: Arc<Journal>,
    /// The end of the lines that the database has.
    copied: AuditPosition,
}

impl AuditCopy {
    /// Writes the lines that only the database has to the files, as after a restore or a failover.
    pub fn open(folder: PathBuf, journal: Arc<Journal>) -> io::Result<Self> {
        fs::create_dir_all(&folder)?;
        let newest_file = AuditPosition { file: file_numbers(&folder).max().unwrap_or(0), offset: 0 };
        let (_, end) = keys_under(Record::AUDIT);
        for record in journal.local().records((Bound::Included(newest_file.key()), end), Order::Ascending) {
            if let Record::Audit(at, lines) = record? {
                let file = File::options()
                    .write(true)
                    .create(true)
                    .truncate(false)
                    .open(file_path(&folder, at.file))?;
                file.write_all_at(lines.as_bytes(), at.offset)?;
            }
        }
        append_later_lines(&folder)?;
        let copied =
            match journal.local().records(keys_under(Record::AUDIT), Order::Descending).next().transpose()? {
                Some(Record::Audit(at, lines)) => {
                    AuditPosition { offset: at.offset + lines.len() as u64, ..at }
                }
                _ => AuditPosition::default(),
            };
        Ok(Self { folder, journal, copied })
    }

    /// Starts a thread that copies new lines to the database, at intervals and whenever somebody waits for them.
    /// It ends when the handle is dropped.
    pub fn start(mut self) -> AuditCommits {
        let (commits, waiters) = mpsc::channel::<oneshot::Sender<()>>();
        std::thread::spawn(move || {
            loop {
                let first = waiters.recv_timeout(INTERVAL);
                if matches!(first, Err(mpsc::RecvTimeoutError::Disconnected)) {
                    return;
                }
                let waiting: Vec<_> = first.into_iter().chain(waiters.try_iter()).collect();
                if let Err(error) = self.copy_all() {
                    tracing::error!("cannot copy the audit log to the state database: {error}");
                }
                waiting.into_iter().for_each(|waiter| _ = waiter.send(()));
            }
        });
        AuditCommits(commits)
    }

    fn copy_all(&mut self) -> io::Result<()> {
        while self.copy_next()? {}
        Ok(())
    }

    /// Copies some lines, or moves on to the next file. Returns whether more may be waiting.
    fn copy_next(&mut self) -> io::Result<bool> {
        // A file is complete only if the next one existed before it was read.
        let next_file = file_numbers(&self.folder).filter(|number| *number > self.copied.file).min();
        let lines = self.uncopied_lines()?;
        if !lines.is_empty() {
            let at = self.copied;
            self.copied.offset += lines.len() as u64;
            let is_full = lines.len() as u64 >= BYTES_PER_RECORD;
            self.journal.commit(vec![Record::Audit(at, lines)]);
            return Ok(is_full || next_file.is_some());
        }
        let Some(file) = next_file else { return Ok(false) };
        self.copied = AuditPosition { file, offset: 0 };
        self.forget_deleted_files()?;
        Ok(true)
    }

    fn uncopied_lines(&self) -> io::Result<String> {
        let mut file = match File::open(file_path(&self.folder, self.copied.file)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(String::new()),
            file => BufReader::new(file?),
        };
        let mut bytes = Vec::new();
        file.seek(SeekFrom::Start(self.copied.offset))?;
        (&mut file).take(BYTES_PER_RECORD).read_to_end(&mut bytes)?;
        file.read_until(b'\n', &mut bytes)?;
        bytes.truncate(bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1));
        // A power cut may have torn a character. Replacing its bytes one for one keeps the offsets right.
        let text = |chunk: std::str::Utf8Chunk| chunk.valid().to_owned() + &"?".repeat(chunk.invalid().len());
        Ok(bytes.utf8_chunks().map(text).collect())
    }

    fn forget_deleted_files(&self) -> io::Result<()> {
        let oldest_file = AuditPosition { file: file_numbers(&self.folder).min().unwrap_or(0), offset: 0 };
        let (start, _) = keys_under(Record::AUDIT);
        let mut removals = Vec::new();
        for record in
            self.journal.local().records((start, Bound::Excluded(oldest_file.key())), Order::Ascending)
        {
            if let Record::Audit(at, _) = record? {
                removals.push(Record::ForgetAudit(at));
            }
        }
        if !removals.is_empty() {
            self.journal.commit(removals);
        }
        Ok(())
    }
}
