use std::collections::BTreeSet;
use std::fs;

use sunward_scheduler::region::Counters;

use super::*;

fn tokyo() -> RegionName {
    "tokyo".parse().unwrap()
}

fn counters(last_job: u64) -> Record {
    Record::Counters(Counters { last_job, ..Counters::default() })
}

pub(super) fn fetched(number: u64) -> Record {
    Record::Fetched(format!("d{number}").parse().unwrap(), format!("{number:0500}"))
}

pub(super) fn copy_of(folder: &Path) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    let copied = std::process::Command::new("cp").arg("-rT").args([folder, copy.path()]).status();
    assert!(copied.unwrap().success());
    copy
}

#[test]
fn a_restart_finds_the_last_record_of_each_key() {
    let state = tempfile::tempdir().unwrap();
    let (journal, _) = LocalDatabase::open(state.path(), &tokyo()).unwrap();
    journal.commit(vec![counters(1), Record::Arrivals(5, Default::default()), counters(2)]).unwrap();
    journal.commit(vec![Record::Arrivals(6, Default::default()), Record::ForgetArrivals(5)]).unwrap();
    drop(journal);

    let (_, stored) = LocalDatabase::open(state.path(), &tokyo()).unwrap();

    assert_eq!(stored.counters.last_job, 2);
    assert_eq!(stored.arrivals.into_keys().collect::<Vec<_>>(), [6]);
}

#[test]
fn a_snapshot_that_sled_did_not_finish_loses_no_record() {
    let state = tempfile::tempdir().unwrap();
    for (written, start) in [&b""[..], b"the start of a snapshot"].into_iter().zip([0, 1000]) {
        let (journal, _) = LocalDatabase::open(state.path(), &tokyo()).unwrap();
        journal.commit((start..start + 1000).map(fetched).collect()).unwrap();
        drop(journal);
        fs::write(state.path().join("records/snap.00000000FFFFFFFF.generating"), written).unwrap();

        let (_, stored) = LocalDatabase::open(state.path(), &tokyo()).unwrap();

        assert_eq!(stored.fetched.len() as u64, start + 1000);
    }
}

#[test]
fn a_database_from_a_newer_build_or_another_region_is_refused_untouched() {
    let state = tempfile::tempdir().unwrap();
    for (format, expected) in
        [(r#"{"version":3,"region":"tokyo"}"#, "not 3"), (r#"{"version":1,"region":"oslo"}"#, "oslo")]
    {
        fs::write(state.path().join("format.json"), format).unwrap();

        let error = LocalDatabase::open(state.path(), &tokyo()).err().unwrap().to_string();

        assert!(error.contains(expected), "{error}");
        assert_eq!(fs::read_dir(state.path()).unwrap().count(), 1);
    }
}

#[test]
fn an_export_is_consistent_while_commits_continue() {
    let state = tempfile::tempdir().unwrap();
    let (journal, _) = LocalDatabase::open(state.path(), &tokyo()).unwrap();
    let records = |number| {
        vec![
            counters(number),
            fetched(number),
            Record::Arrivals(number as i64, Vec::new()),
            Record::ForgetArrivals(number as i64 - 1),
        ]
    };
    (1..=20).for_each(|number| journal.commit(records(number)).unwrap());

    let mut exported = Stored::default();
    let mut numbers = 21..=30;
    let mut emit = |json: &[u8]| {
        exported.apply(serde_json::from_slice(json)?);
        numbers.next().map_or(Ok(()), |number| journal.commit(records(number)))
    };
    journal.export(&mut emit).unwrap();
    drop(journal);

    assert_eq!(exported.counters.last_job, 30);
    assert!(exported == LocalDatabase::open(state.path(), &tokyo()).unwrap().1);
}

#[test]
fn a_damaged_database_opens_complete_or_is_reported_as_damaged() {
    let good = tempfile::tempdir().unwrap();
    let (journal, _) = LocalDatabase::open(good.path(), &tokyo()).unwrap();
    (1..=130).for_each(|last| {
        journal.commit((last * 10..last * 10 + 10).map(fetched).chain([counters(last)]).collect()).unwrap()
    });
    drop(journal);

    for file in ["records/db", "records/redo"] {
        let whole = fs::read(good.path().join(file)).unwrap();
        let mut refusals = 0;
        for (offset, kind) in (0..whole.len()).step_by(whole.len() / 40).zip((0..3).cycle()) {
            let state = copy_of(good.path());
            let mut bytes = whole.clone();
            match kind {
                0 => bytes.truncate(offset),
                1 => bytes[offset] ^= 0x10,
                _ => bytes[offset..].iter_mut().take(4096).for_each(|byte| *byte = 0),
            }
            fs::write(state.path().join(file), bytes).unwrap();

            match LocalDatabase::open(state.path(), &tokyo()) {
                Ok((_, stored)) => assert_eq!((stored.counters.last_job, stored.fetched.len()), (130, 1300)),
                Err(Error::Damaged { .. }) => refusals += 1,
                Err(other) => panic!("{other}"),
            }
        }
        assert!(refusals > 10, "{file}: {refusals}");
    }
}

#[test]
fn a_torn_commit_is_dropped_entirely_and_later_commits_are_kept() {
    let state = tempfile::tempdir().unwrap();
    let (journal, _) = LocalDatabase::open(state.path(), &tokyo()).unwrap();
    let read = |file: &str| fs::read(state.path().join(FOLDER).join(file)).unwrap();
    // These commits wrap around the redo log, so that stale entries follow the newest one.
    (1..=500).for_each(|number| journal.commit(vec![counters(number), fetched(number)]).unwrap());
    let before = read(REDO_FILE);
    let commits = read(COMMITS_FILE);
    journal.commit(vec![counters(501), fetched(501)]).unwrap();
    drop(journal);
    let after = read(REDO_FILE);
    let changed: Vec<_> = (0..after.len()).filter(|offset| before[*offset] != after[*offset]).collect();
    assert!(changed.len() > 4);

    for cut in changed.iter().step_by(changed.len() / 4) {
        let state = copy_of(state.path());
        let write = |file: &str, bytes| fs::write(state.path().join(FOLDER).join(file), bytes).unwrap();
        write(REDO_FILE, [&after[..*cut], &before[*cut..]].concat());
        write(COMMITS_FILE, commits.clone());

        for last in 500..503 {
            let (journal, stored) = LocalDatabase::open(state.path(), &tokyo()).unwrap();
            assert_eq!((stored.counters.last_job, stored.fetched.len() as u64), (last, last));
            journal.commit(vec![fetched(last + 1)]).unwrap();
            journal.commit(vec![counters(last + 1)]).unwrap();
        }
    }
}

#[test]
fn a_read_sees_every_commit_whether_or_not_it_has_been_flushed() {
    let state = tempfile::tempdir().unwrap();
    let (journal, _) = LocalDatabase::open(state.path(), &tokyo()).unwrap();
    let mut expected = BTreeSet::new();
    for round in 0..40 {
        let added = (0..50).map(|index| 1000 + (round * 50 + index) * 7 % 900);
        let removed = (0..30).map(|index| 1000 + (round * 30 + index) * 11 % 900);
        expected.extend(added.clone());
        removed.clone().for_each(|hour| _ = expected.remove(&hour));
        let records =
            added.map(|hour| Record::Arrivals(hour, Vec::new())).chain(removed.map(Record::ForgetArrivals));
        journal.commit(records.collect()).unwrap();
        if round % 7 == 6 {
            journal.flush(&mut journal.writer()).unwrap();
        }

        let read = |order| -> Vec<_> {
            journal.records(keys_under("arrivals/"), order).map(|record| record.unwrap().key()).collect()
        };

        let mut keys: Vec<_> = expected.iter().map(|hour| format!("arrivals/{hour}")).collect();
        assert_eq!(read(Order::Ascending), keys);
        keys.reverse();
        assert_eq!(read(Order::Descending), keys);
    }
}

#[test]
fn the_history_survives_a_restart_and_its_loss_is_reported_as_damage() {
    let state = tempfile::tempdir().unwrap();
    let (journal, _) = LocalDatabase::open(state.path(), &tokyo()).unwrap();
    (0..20_000).step_by(100).for_each(|first| {
        let added = (first..first + 100).map(|serial| Record::JobKey(7, serial));
        journal.commit(added.chain([Record::ForgetJobKey(7, first)]).collect()).unwrap()
    });
    drop(journal);

    let (journal, _) = LocalDatabase::open(state.path(), &tokyo()).unwrap();
    assert_eq!(
        journal.records(keys_under(&Record::prefix_of_job_keys(7)), Order::Descending).count(),
        19_800
    );
    drop(journal);

    fs::remove_file(state.path().join("records/history")).unwrap();
    assert!(matches!(LocalDatabase::open(state.path(), &tokyo()), Err(Error::Damaged { .. })));
}
