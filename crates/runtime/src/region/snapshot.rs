//! A backup or a second copy that has been fetched, and the restore of a state database from several of them.

use std::io;
use std::path::Path;

use bytes::Bytes;
use sunward_domain::{RegionName, Timestamp};
use sunward_scheduler::region::{Reach, Record, Stored};

use super::audit_copy;
use super::storage::lines::read_lines;
use super::storage::local::{LocalDatabase, Replacement};
use crate::{Error, wall_clock};

/// The time that stands for that of a missing backup. No state database is older, so ids that are counted from
/// this time cannot repeat a lost one.
const FIRST_RELEASE: &str = "2026-12-01T00:00:00Z";

pub(super) struct Snapshot {
    /// What it is, as in "the second copy in oslo".
    pub origin: String,
    /// The time of its newest change.
    pub written_at: Timestamp,
    /// The time up to which it has every commit, or `None` if it never held the whole database.
    pub complete_until: Option<Timestamp>,
    /// The jurisdictions that a second copy stayed within. `None` for a backup, which has every record.
    pub jurisdictions: Option<Vec<String>>,
    /// Gzipped lines of JSON. The first line of each part is a header, and the others are records.
    pub parts: Vec<Bytes>,
}

impl Snapshot {
    pub fn records(&self) -> impl Iterator<Item = io::Result<Record>> {
        let lines = self.parts.iter().flat_map(|part| read_lines(&part[..]).skip(1));
        lines.map(|line| Ok(serde_json::from_slice(&line?)?))
    }

    /// The time by which snapshots are ranked. Changes after a gap do not count, unless they are all that it has.
    fn as_of(&self) -> Timestamp {
        self.complete_until.unwrap_or(self.written_at)
    }

    fn may_hold(&self, reach: &Reach) -> bool {
        self.jurisdictions.as_ref().is_none_or(|names| reach.includes(names))
    }

    /// Whether a snapshot that is ranked before this one has nothing with this reach to add.
    fn supersedes(&self, reach: &Reach) -> bool {
        self.complete_until.is_some() && self.may_hold(reach)
    }
}

/// What a restore has made.
pub(super) struct Rebuilt {
    pub jobs: usize,
    /// The origin of the newest snapshot, and the time up to which the database has every commit. `None` if it
    /// was restored from nothing.
    pub source: Option<(String, Timestamp)>,
}

/// Replaces the state database with that of a new incarnation, which takes each record from the newest snapshot
/// that could hold it, and the jobs of the `mistaken` region. The previous database is moved to `set_aside`, or else
/// deleted.
pub(super) fn restore(
    state: &Path,
    region: &RegionName,
    mut snapshots: Vec<Snapshot>,
    mistaken: Option<Stored>,
    set_aside: Option<&Path>,
) -> Result<Rebuilt, Error> {
    let long_ago = FIRST_RELEASE.parse().expect("a valid time");
    snapshots.sort_by_key(Snapshot::as_of);
    let mut replacement = Replacement::begin(state, region)?;
    let mut stored = Stored::default();
    for (index, snapshot) in snapshots.iter().enumerate() {
        let add = |record: io::Result<Record>| {
            let mut record = record?;
            let reach = record.reach();
            if !record.is_removal() && snapshots[index + 1..].iter().any(|newer| newer.supersedes(&reach)) {
                return Ok(());
            }
            // A keeper that may not hold a job still hears of its move to disk, but only as a removal.
            if let Record::ForgetJob(id) = &record
                && stored.jobs.get(id).is_some_and(|known| !snapshot.may_hold(&known.reach()))
            {
                return Ok(());
            }
            record.mark_as_restored(snapshot.complete_until.unwrap_or(long_ago));
            let key = record.key();
            if Record::is_history(&key) || key.starts_with(Record::ARCHIVED) {
                return replacement.add(record);
            }
            stored.apply(record);
            Ok(())
        };
        snapshot.records().try_for_each(add).map_err(Error::at(Path::new(&snapshot.origin)))?;
    }
    let complete_until =
        snapshots.iter().filter_map(|snapshot| snapshot.complete_until).max().unwrap_or(long_ago);
    stored.bump_incarnation(region, complete_until, wall_clock());
    if let Some(mistaken) = mistaken {
        stored.add_jobs_of(region, mistaken, wall_clock());
        audit_copy::set_aside(state).map_err(Error::at(state))?;
    }
    stored.into_records().try_for_each(|record| replacement.add(record)).map_err(Error::at(state))?;
    replacement.finish(set_aside)?;
    let (journal, stored) = LocalDatabase::open(state, region)?;
    let jobs = stored.jobs.len() + journal.count_finished_jobs().map_err(Error::at(state))?;
    Ok(Rebuilt { jobs, source: snapshots.pop().map(|newest| (newest.origin, complete_until)) })
}

#[cfg(test)]
mod tests {
    use sunward_domain::{Duration, Job, Owner, Policy};
    use sunward_scheduler::region::JobRecord;

    use super::*;
    use crate::region::storage::lines::LineWriter;

    fn job(serial: u64, residency: Option<&str>) -> Record {
        let spec = serde_json::json!({"command": ["true"], "residency": residency});
        let owner = Owner { team: "t".parse().unwrap(), user: "u".parse().unwrap() };
        let id = format!("oslo-{serial}").parse().unwrap();
        let job =
            Job::new(id, owner, serde_json::from_value(spec).unwrap(), &Policy::default(), wall_clock());
        Record::Job(JobRecord::new(job, None))
    }

    fn snapshot(at: Timestamp, jurisdictions: Option<&[&str]>, records: &[Record]) -> Snapshot {
        let mut lines = LineWriter::new(Vec::new());
        lines.line(b"{}").unwrap();
        records.iter().for_each(|record| lines.line(&serde_json::to_vec(record).unwrap()).unwrap());
        Snapshot {
            origin: at.to_string(),
            written_at: at,
            complete_until: Some(at),
            jurisdictions: jurisdictions.map(|names| names.iter().map(ToString::to_string).collect()),
            parts: vec![lines.finish().unwrap().into()],
        }
    }

    #[test]
    fn each_job_comes_from_the_newest_snapshot_that_may_hold_it() {
        let state = tempfile::tempdir().unwrap();
        let oslo = "oslo".parse().unwrap();
        let [old, recent, newest] = [600, 2, 1].map(|seconds| wall_clock() - Duration::seconds(seconds));
        let snapshots = vec![
            Snapshot {
                written_at: wall_clock(),
                ..snapshot(old - Duration::hours(1), Some(&[]), &[job(6, None)])
            },
            snapshot(newest, Some(&[]), &[job(4, None), Record::ForgetJob("oslo-2".parse().unwrap())]),
            snapshot(old, None, &[job(1, None), job(2, Some("no")), job(3, Some("eu"))]),
            snapshot(recent, Some(&["eu"]), &[job(1, None), job(5, Some("eu"))]),
        ];

        restore(state.path(), &oslo, snapshots, None, None).unwrap();

        let (_, stored) = LocalDatabase::open(state.path(), &oslo).unwrap();
        let found: Vec<_> =
            stored.jobs.iter().map(|(id, record)| (id.serial, record.restored_as_of.unwrap())).collect();
        assert_eq!(found, [(2, old), (4, newest), (5, recent)]);
    }
}
