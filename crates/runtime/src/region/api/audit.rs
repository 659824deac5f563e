//! The audit log: one line of JSON for each request that changes something, in rotating numbered files.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use serde_json::{Map, Value};
use sunward_domain::{Owner, Policy, Timestamp};
use sunward_protocol::api::{ApiError, AuditEntry, AuditPage, AuditRequest, Caller, ErrorCode, Verb};
use tokio::sync::oneshot;

use crate::{Error, wall_clock};

/// The size at which the next file is started.
const FILE_BYTES: u64 = 16 << 20;
const FILES_KEPT: u64 = 64;
const BYTES_PER_PAGE: u64 = 512 << 10;
/// How far a file's modification time may lag behind the clock.
const MODIFIED_TIME_LAG: Duration = Duration::from_secs(2);
/// The size of the longest field value that is recorded, as JSON.
const MAX_FIELD_BYTES: usize = 100;
/// The only fields that are recorded. Any other field might hold a secret.
const RECORDED_FIELDS: [&str; 16] = [
    "id",
    "rank",
    "to",
    "time",
    "deadline",
    "priority",
    "hold",
    "place",
    "force",
    "node",
    "cluster",
    "usd_per_gpu_hour",
    "nodes",
    "reset",
    "mode",
    "region",
];

pub(crate) struct AuditLog {
    folder: PathBuf,
    newest: RefCell<NewestFile>,
    /// If set, each entry is committed before its reply is sent, so that a standby has it too.
    commits: Option<AuditCommits>,
}

/// A handle for waiting until the state database has every line that has been written.
#[derive(Clone)]
pub(crate) struct AuditCommits(pub mpsc::Sender<oneshot::Sender<()>>);

impl AuditCommits {
    pub async fn wait(&self) {
        let (waiter, committed) = oneshot::channel();
        _ = self.0.send(waiter);
        _ = committed.await;
    }
}

struct NewestFile {
    file: File,
    number: u64,
}

impl AuditLog {
    pub fn folder(state: &Path) -> PathBuf {
        state.join("audit/v1")
    }

    pub fn open(state: &Path, commits: Option<AuditCommits>) -> Result<Self, Error> {
        let folder = Self::folder(state);
        let number = file_numbers(&folder).max().unwrap_or(1);
        let path = file_path(&folder, number);
        fs::create_dir_all(&folder).map_err(Error::at(&folder))?;
        let mut file = open_for_append(&path).map_err(Error::at(&folder))?;
        // A power cut may have left the last line incomplete, and the next entry must not continue that line.
        if fs::read(&path).is_ok_and(|text| text.last().is_some_and(|last| *last != b'\n')) {
            file.write_all(b"\n").map_err(Error::at(&folder))?;
        }
        Ok(Self { folder, newest: RefCell::new(NewestFile { file, number }), commits })
    }

    /// Appends an entry for a request that has been served or refused, if its verb is audited.
    pub(super) async fn record(
        &self,
        caller: &Caller,
        verb: Verb,
        request: &[u8],
        reply: &Result<Bytes, ApiError>,
    ) {
        let Some(mut details) = audited_fields(verb, request, reply) else { return };
        details.retain(|name, value| {
            RECORDED_FIELDS.contains(&name.as_str())
                && !value.is_null()
                && value.to_string().len() <= MAX_FIELD_BYTES
        });
        let team = match caller {
            Caller::Member(owner) => Some(owner.team.clone()),
            Caller::Operator(_) => None,
        };
        let entry = AuditEntry {
            at: wall_clock(),
            team,
            user: caller.user().clone(),
            action: verb.to_string(),
            details,
            error: reply.as_ref().err().map(|error| error.code),
        };
        if let Err(error) = self.append(&entry) {
            tracing::error!("cannot write the audit log: {error}; the lost entry is {entry:?}");
        }
        if let Some(commits) = &self.commits {
            commits.wait().await;
        }
    }

    fn append(&self, entry: &AuditEntry) -> io::Result<()> {
        let newest = &mut *self.newest.borrow_mut();
        if newest.file.metadata()?.len() >= FILE_BYTES {
            let number = newest.number + 1;
            *newest = NewestFile { file: open_for_append(&file_path(&self.folder, number))?, number };
            for old in file_numbers(&self.folder).filter(|old| old + FILES_KEPT <= number) {
                // A file that cannot be deleted is tried again at the next rotation.
                _ = fs::remove_file(file_path(&self.folder, old));
            }
        }
        newest.file.write_all((serde_json::to_string(entry)? + "\n").as_bytes())
    }

    /// Returns the next page of the entries that the caller may see, oldest first.
    pub(super) fn read(
        &self,
        caller: &Caller,
        policy: &Policy,
        AuditRequest { since, cursor }: AuditRequest,
    ) -> Result<AuditPage, ApiError> {
        let (cursor_file, cursor_offset) =
            parse_cursor(cursor.as_deref().unwrap_or("0:0")).ok_or_else(ApiError::bad_cursor)?;
        let files = file_numbers(&self.folder)
            .filter(|number| *number >= cursor_file)
            .filter(|number| since.is_none_or(|since| self.may_have_entries_since(*number, since)));
        let Some(number) = files.min() else { return Ok(AuditPage::default()) };
        let offset = if number == cursor_file { cursor_offset } else { 0 };
        let (text, file_has_more) = read_lines(&file_path(&self.folder, number), offset)
            .map_err(|error| ErrorCode::Unavailable.because(error))?;
        let entries = text
            .split(|byte| *byte == b'\n')
            .filter_map(|line| serde_json::from_slice::<AuditEntry>(line).ok())
            .filter(|entry| since.is_none_or(|since| entry.at >= since))
            .filter(|entry| may_see(caller, entry, policy))
            .collect();
        let cursor = if file_has_more {
            Some(format!("{number}:{}", offset + text.len() as u64))
        } else if number < self.newest.borrow().number {
            Some(format!("{}:0", number + 1))
        } else {
            None
        };
        Ok(AuditPage { entries, cursor })
    }

    fn may_have_entries_since(&self, number: u64, since: Timestamp) -> bool {
        let modified = fs::metadata(file_path(&self.folder, number)).and_then(|file| file.modified()).ok();
        modified.is_none_or(|modified| modified + MODIFIED_TIME_LAG >= SystemTime::from(since.utc()))
    }
}

/// Returns the fields that describe a request in the audit log, or `None` if the request is not audited.
#[deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]
fn audited_fields(verb: Verb, request: &[u8], reply: &Result<Bytes, ApiError>) -> Option<Map<String, Value>> {
    let fields_of = |json: &[u8]| serde_json::from_slice::<Map<String, Value>>(json).unwrap_or_default();
    match verb {
        // The new job's id is in the reply.
        Verb::Submit | Verb::Resubmit => Some(reply.as_deref().map(fields_of).unwrap_or_default()),
        Verb::Cancel
        | Verb::Purge
        | Verb::Migrate
        | Verb::Update
        | Verb::Drain
        | Verb::Undrain
        | Verb::Reclaim
        | Verb::Price
        | Verb::Lost
        | Verb::Mode => Some(fields_of(request)),
        // An exec session has many steps, and only the step that opens it is audited.
        Verb::Exec => {
            let fields = fields_of(request);
            let opens_session = fields.get("step").is_some_and(|step| step.get("open").is_some());
            opens_session.then_some(fields)
        }
        Verb::Preview
        | Verb::Status
        | Verb::List
        | Verb::Logs
        | Verb::Explain
        | Verb::Fleet
        | Verb::Forecast
        | Verb::Backup
        | Verb::Plan
        | Verb::Events
        | Verb::Audit
        | Verb::Usage
        | Verb::MissingChunks
        | Verb::PutChunk
        | Verb::GetChunk => None,
    }
}

/// Returns whether the caller may read an entry. Only operators may read what an operator did.
fn may_see(caller: &Caller, entry: &AuditEntry, policy: &Policy) -> bool {
    match &entry.team {
        Some(team) => caller.oversees(policy, &Owner { team: team.clone(), user: entry.user.clone() }),
        None => caller.check_operator().is_ok(),
    }
}

/// Parses a cursor, which is a file's number and a byte offset in that file, such as `3:4096`.
fn parse_cursor(text: &str) -> Option<(u64, u64)> {
    let (number, offset) = text.split_once(':')?;
    Some((number.parse().ok()?, offset.parse().ok()?))
}

pub(crate) fn file_numbers(folder: &Path) -> impl Iterator<Item = u64> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.strip_suffix(".jsonl")?.parse().ok())
}

pub(crate) fn file_path(folder: &Path, number: u64) -> PathBuf {
    folder.join(format!("{number:06}.jsonl"))
}

fn open_for_append(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(path)
}

/// Returns a page of whole lines from `offset`, and whether the file has more lines after them.
fn read_lines(path: &Path, offset: u64) -> io::Result<(Vec<u8>, bool)> {
    let mut file = BufReader::new(File::open(path)?);
    let mut text = Vec::new();
    // The offset comes from the caller, and a seek far beyond the end of a file would fail.
    file.seek(SeekFrom::Start(offset.min(2 * FILE_BYTES)))?;
    (&mut file).take(BYTES_PER_PAGE).read_to_end(&mut text)?;
    file.read_until(b'\n', &mut text)?;
    Ok((text, !file.fill_buf()?.is_empty()))
}

#[cfg(test)]
mod tests {
    use futures::executor::block_on;

    use super::*;

    #[test]
    fn every_entry_is_read_once_across_pages_files_and_a_torn_line() {
        let state = tempfile::tempdir().unwrap();
        let caller = Caller::Operator("o".parse().unwrap());
        let write = |log: &AuditLog, ids: std::ops::Range<usize>| {
            for id in ids {
                let request = format!(r#"{{"id": {id}, "other": "x"}}"#);
                block_on(log.record(&caller, Verb::Cancel, request.as_bytes(), &Ok(Bytes::new())));
            }
        };
        write(&AuditLog::open(state.path(), None).unwrap(), 0..6000);
        fs::write(state.path().join("audit/v1/000002.jsonl"), r#"{"at":"#).unwrap();
        let log = AuditLog::open(state.path(), None).unwrap();
        write(&log, 6000..6010);

        let mut details = Vec::new();
        let mut cursor = None;
        let mut pages = 0;
        while pages == 0 || cursor.is_some() {
            let page = log.read(&caller, &Policy::default(), AuditRequest { since: None, cursor }).unwrap();
            details.extend(page.entries.into_iter().map(|entry| Value::from(entry.details).to_string()));
            cursor = page.cursor;
            pages += 1;
        }

        assert_eq!(pages, 3);
        assert_eq!(details, (0..6010).map(|id| format!(r#"{{"id":{id}}}"#)).collect::<Vec<_>>());
    }
}
