//! Who did what: a line of JSON for each request that changes something, in numbered files.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bytes::Bytes;
use serde_json::{Map, Value};
use sunward_domain::{Owner, Policy};
use sunward_protocol::api::{
    AccessPolicy, ApiError, AuditEntry, AuditPage, AuditRequest, Caller, ErrorCode, Verb,
};

use crate::{Error, wall_clock};

const FILE_BYTES: u64 = 16 << 20;
const FILES_KEPT: u64 = 64;
const BYTES_PER_PAGE: u64 = 512 << 10;
/// All that is kept of a request. Anything else might hold a secret.
const DETAILS: [&str; 16] = [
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
    /// The newest file, and its number.
    current: RefCell<(File, u64)>,
}

fn numbers_in(folder: &Path) -> impl Iterator<Item = u64> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.strip_suffix(".jsonl")?.parse().ok())
}

fn path_of(folder: &Path, number: u64) -> PathBuf {
    folder.join(format!("{number:06}.jsonl"))
}

fn append_to(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(path)
}

impl AuditLog {
    pub fn open(state: &Path) -> Result<Self, Error> {
        let folder = state.join("audit/v1");
        let number = numbers_in(&folder).max().unwrap_or(1);
        let mut file = fs::create_dir_all(&folder)
            .and_then(|()| append_to(&path_of(&folder, number)))
            .map_err(Error::at(&folder))?;
        // A power cut may have torn the last line.
        if fs::read(path_of(&folder, number)).is_ok_and(|text| text.last().is_some_and(|last| *last != b'\n'))
        {
            file.write_all(b"\n").map_err(Error::at(&folder))?;
        }
        Ok(Self { folder, current: (file, number).into() })
    }

    pub fn record(&self, caller: &Caller, verb: Verb, request: &[u8], reply: &Result<Bytes, ApiError>) {
        let fields = |json: &[u8]| serde_json::from_slice::<Map<String, Value>>(json).unwrap_or_default();
        let mut details = match verb {
            Verb::Submit | Verb::Resubmit => reply.as_deref().map(fields).unwrap_or_default(),
            Verb::Cancel
            | Verb::Migrate
            | Verb::Update
            | Verb::Drain
            | Verb::Undrain
            | Verb::Reclaim
            | Verb::Price
            | Verb::Lost
            | Verb::Mode => fields(request),
            Verb::Exec => match fields(request) {
                fields if fields.get("step").is_some_and(|step| step.get("open").is_some()) => fields,
                _ => return,
            },
            _ => return,
        };
        details.retain(|name, value| {
            DETAILS.contains(&name.as_str()) && !value.is_null() && value.to_string().len() <= 100
        });
        let team = if let Caller::Member(owner) = caller { Some(owner.team.clone()) } else { None };
        let error = reply.as_ref().err().map(|error| error.code);
        let entry = AuditEntry {
            at: wall_clock(),
            team,
            user: caller.user().clone(),
            action: verb.to_string(),
            details,
            error,
        };
        _ = self
            .append(&entry)
            .inspect_err(|error| tracing::error!("cannot write the audit log: {error}; it lacks {entry:?}"));
    }

    fn append(&self, entry: &AuditEntry) -> io::Result<()> {
        let (file, number) = &mut *self.current.borrow_mut();
        if file.metadata()?.len() >= FILE_BYTES {
            *file = append_to(&path_of(&self.folder, *number + 1))?;
            *number += 1;
            numbers_in(&self.folder)
                .filter(|old| old + FILES_KEPT <= *number)
                .for_each(|old| _ = fs::remove_file(path_of(&self.folder, old)));
        }
        file.write_all((serde_json::to_string(entry)? + "\n").as_bytes())
    }

    /// The cursor is a file's number and a place in it.
    pub fn read(
        &self,
        caller: &Caller,
        policy: &Policy,
        AuditRequest { since, cursor }: AuditRequest,
    ) -> Result<AuditPage, ApiError> {
        let place = cursor
            .as_deref()
            .unwrap_or("0:0")
            .split_once(':')
            .and_then(|(number, offset)| number.parse().ok().zip(offset.parse::<u64>().ok()));
        let (least, offset): (u64, u64) = place.ok_or_else(ApiError::bad_cursor)?;
        let is_recent = |number: &u64| {
            let written = fs::metadata(path_of(&self.folder, *number)).and_then(|file| file.modified()).ok();
            // A file's time may be a little behind the clock.
            since.zip(written).is_none_or(|(since, written)| {
                written + std::time::Duration::from_secs(2) >= SystemTime::from(since.utc())
            })
        };
        let Some(number) = numbers_in(&self.folder).filter(|number| *number >= least).filter(is_recent).min()
        else {
            return Ok(AuditPage::default());
        };
        let offset = if number == least { offset } else { 0 };
        let (text, has_more) = read_lines(&path_of(&self.folder, number), offset)
            .map_err(|error| ErrorCode::Unavailable.because(error))?;
        let is_shown = |entry: &AuditEntry| {
            let owner = entry.team.clone().map(|team| Owner { team, user: entry.user.clone() });
            since.is_none_or(|since| entry.at >= since)
                && owner.map_or(caller.check_operator().is_ok(), |owner| policy.oversees(caller, &owner))
        };
        let entries = text
            .split(|byte| *byte == b'\n')
            .filter_map(|line| serde_json::from_slice(line).ok())
            .filter(is_shown)
            .collect();
        let next = match has_more {
            true => Some((number, offset + text.len() as u64)),
            false => (number < self.current.borrow().1).then_some((number + 1, 0)),
        };
        Ok(AuditPage { entries, cursor: next.map(|(number, offset)| format!("{number}:{offset}")) })
    }
}

/// A page of whole lines, and whether the file has more.
fn read_lines(path: &Path, offset: u64) -> io::Result<(Vec<u8>, bool)> {
    let (mut file, mut text) = (BufReader::new(File::open(path)?), Vec::new());
    file.seek(SeekFrom::Start(offset.min(2 * FILE_BYTES)))?;
    (&mut file).take(BYTES_PER_PAGE).read_to_end(&mut text)?;
    file.read_until(b'\n', &mut text)?;
    Ok((text, !file.fill_buf()?.is_empty()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_entry_is_read_once_across_pages_files_and_a_torn_line() {
        let (state, caller) = (tempfile::tempdir().unwrap(), Caller::Operator("o".parse().unwrap()));
        let write = |log: &AuditLog, ids: std::ops::Range<usize>| {
            ids.for_each(|id| {
                log.record(
                    &caller,
                    Verb::Cancel,
                    format!(r#"{{"id": {id}, "other": "x"}}"#).as_bytes(),
                    &Ok(Bytes::new()),
                )
            })
        };
        write(&AuditLog::open(state.path()).unwrap(), 0..6000);
        fs::write(state.path().join("audit/v1/000002.jsonl"), r#"{"at":"#).unwrap();
        let log = AuditLog::open(state.path()).unwrap();
        write(&log, 6000..6010);

        let (mut ids, mut cursor, mut pages) = (Vec::new(), None, 0);
        while pages == 0 || cursor.is_some() {
            let page = log.read(&caller, &Policy::default(), AuditRequest { since: None, cursor }).unwrap();
            ids.extend(page.entries.into_iter().map(|entry| Value::from(entry.details).to_string()));
            (cursor, pages) = (page.cursor, pages + 1);
        }

        assert!(pages == 3 && ids == (0..6010).map(|id| format!(r#"{{"id":{id}}}"#)).collect::<Vec<_>>());
    }
}
