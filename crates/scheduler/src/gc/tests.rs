use std::sync::Arc;

use sunward_domain::{Digest, FileSet, JobId};
use sunward_formats::document;

use super::*;
use crate::region::KeptRequest;

const START: Timestamp = Timestamp::from_millis(0);
const FIRST_ROUND: Timestamp = Timestamp::from_millis(60_000);

fn name<T: std::str::FromStr<Err: std::fmt::Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

fn job(serial: u64) -> JobId {
    JobId { home: name("a"), serial, task: None }
}

fn page_with_files(team: &str) -> Event {
    let files = FileSet { root: Digest([1; 32]), bytes: 1 };
    Event::Kept(Kept { files: vec![(name(team), files)], ..Kept::default() })
}

fn empty_page() -> Event {
    Event::Kept(Kept::default())
}

fn keeps_chunk(marks: &Marks, team: &str, digest: Digest) -> bool {
    marks.keeps(Object::Chunk { team, digest: &digest.to_string() })
}

/// The collector of region `b`, in a fleet of `a`, `b` and `c`.
fn collector() -> Collector {
    let regions = ["a", "b", "c"].map(|name| format!("[[region]]\nname = '{name}'\ntimezone = 'UTC'\n"));
    Collector::new(
        name("b"),
        &document::from_toml(&regions.concat()).unwrap(),
        &Policy::default(),
        BTreeMap::new(),
        START,
    )
}

/// Runs the first round with these answers, and returns the collector and every task.
fn round(answers: impl IntoIterator<Item = Event>) -> (Collector, Vec<Task>) {
    let mut collector = collector();
    let inputs = [Input::Tick].into_iter().chain(answers.into_iter().map(Input::Event));
    let tasks = inputs.flat_map(|input| collector.handle(FIRST_ROUND, input).tasks).collect();
    (collector, tasks)
}

fn outline(tasks: &[Task]) -> Vec<String> {
    let describe = |task: &Task| match task {
        Task::ListKept(region, KeptRequest { after: None, .. }) => format!("ask {region}"),
        Task::ListKept(region, KeptRequest { after: Some(job), .. }) => {
            format!("ask {region} after {}", job.serial)
        }
        Task::ReadManifest(team, _) => format!("read {team}"),
        Task::Sweep(_) => "sweep".into(),
        Task::Condemn(_) => "condemn".into(),
        Task::Delete(..) => "delete".into(),
    };
    tasks.iter().map(describe).collect()
}

fn marks_of(tasks: &[Task]) -> &Marks {
    let Some(Task::Sweep(marks)) = tasks.last() else { panic!("the round did not sweep: {tasks:?}") };
    marks
}

#[test]
fn a_round_asks_its_own_region_first_and_reads_every_page_before_it_sweeps() {
    let first_page = Event::Kept(Kept { logs: vec![job(7)], after: Some(job(7)), ..Kept::default() });

    let (_, tasks) = round([empty_page(), first_page, empty_page(), empty_page()]);

    assert_eq!(outline(&tasks), ["ask b", "ask a", "ask a after 7", "ask c", "sweep"]);
    assert!(marks_of(&tasks).keeps(Object::LogPage { job: &job(7).to_string() }));
    assert!(!marks_of(&tasks).keeps(Object::LogPage { job: &job(8).to_string() }));
}

#[test]
fn a_file_set_is_read_once_for_each_team_and_keeps_only_that_teams_chunks() {
    let chunk = Digest([2; 32]);

    let (_, tasks) = round([
        page_with_files("x"),
        Event::Manifest(ManifestRead::Chunks(vec![chunk])),
        page_with_files("x"),
        page_with_files("y"),
        Event::Manifest(ManifestRead::Missing),
    ]);

    assert_eq!(outline(&tasks), ["ask b", "read x", "ask a", "ask c", "read y", "sweep"]);
    assert!(keeps_chunk(marks_of(&tasks), "x", chunk));
    assert!(!keeps_chunk(marks_of(&tasks), "x", Digest([3; 32])));
    assert!(!keeps_chunk(marks_of(&tasks), "y", chunk));
}

#[test]
fn an_unreadable_manifest_keeps_every_chunk_of_its_team() {
    let unreadable = Event::Manifest(ManifestRead::Unreadable);

    let (_, tasks) = round([page_with_files("x"), unreadable, empty_page(), empty_page()]);

    assert!(keeps_chunk(marks_of(&tasks), "x", Digest([3; 32])));
    assert!(!keeps_chunk(marks_of(&tasks), "y", Digest([3; 32])));
}

#[test]
fn a_round_does_not_sweep_if_a_region_or_the_store_is_unavailable() {
    let (_, tasks) = round([empty_page(), Event::RegionUnavailable, page_with_files("x")]);
    assert_eq!(outline(&tasks), ["ask b", "ask a", "ask c"]);

    let (_, tasks) = round([page_with_files("x"), Event::Manifest(ManifestRead::StoreUnavailable)]);
    assert_eq!(outline(&tasks), ["ask b", "read x"]);
}

#[test]
fn rounds_are_at_least_keep_unused_apart_under_the_current_policy() {
    assert_eq!(collector().handle(START, Input::Tick).wake_at, Some(FIRST_ROUND));
    let (mut collector, _) = round([empty_page(), empty_page(), empty_page(), Event::SweepEnded]);

    let early = collector.handle(FIRST_ROUND + Duration::hours(2), Input::Tick);
    assert!(early.tasks.is_empty());
    assert_eq!(early.wake_at, Some(FIRST_ROUND + Duration::hours(6) + ROUND_DELAY));

    let policy = Arc::new(document::from_toml("jobs.keep_unused = '1h'").unwrap());
    let due = collector.handle(FIRST_ROUND + Duration::hours(2), Input::Policy(policy));
    assert_eq!(outline(&due.tasks), ["ask b"]);
}

#[test]
fn an_object_is_deleted_by_the_second_sweep_in_a_row_that_finds_it_unused() {
    let id = job(1).to_string();
    let log = Object::LogPage { job: &id };
    let unmarked = Marks::default();
    let mut marked = Marks::default();
    marked.keep_logs(&job(1));
    let mut condemned = Condemned::default();

    assert!(!condemned.should_delete("page", log, &unmarked));
    assert!(!condemned.should_delete("page", log, &marked));
    assert!(!condemned.should_delete("page", log, &unmarked));
    condemned.spare("page");
    assert!(!condemned.should_delete("page", log, &unmarked));
    assert!(condemned.should_delete("page", log, &unmarked));
}

#[test]
fn an_object_of_an_unknown_kind_is_never_deleted() {
    let mut condemned = Condemned::default();

    for _ in 0..3 {
        assert!(!condemned.should_delete("other", Object::Unknown, &Marks::default()));
    }
}

#[test]
fn a_region_that_stays_silent_for_a_week_is_no_longer_waited_for() {
    let (mut collector, _) = round([empty_page(), Event::RegionUnavailable, empty_page()]);
    let mut round_after = |days: i64| {
        let answers = [empty_page(), Event::RegionUnavailable, empty_page()].map(Input::Event);
        let now = FIRST_ROUND + Duration::hours(24 * days);
        let inputs = [Input::Tick].into_iter().chain(answers);
        outline(&inputs.flat_map(|input| collector.handle(now, input).tasks).collect::<Vec<_>>())
    };

    assert_eq!(round_after(6), ["ask b", "ask a", "ask c"]);
    assert_eq!(round_after(7), ["ask b", "ask a", "ask c", "sweep"]);
}

#[test]
fn released_files_wait_for_the_next_backup_unless_the_store_is_full() {
    let (mut collector, _) = round([empty_page(), empty_page(), empty_page(), Event::SweepEnded]);
    let files = vec![FileSet { root: Digest([1; 32]), bytes: 1 }];
    let released = Event::Released(Released { files, ..Released::nothing(name("x")) });

    let waiting = collector.handle(FIRST_ROUND, Input::Event(released));
    assert_eq!(waiting.wake_at, Some(FIRST_ROUND + Duration::minutes(11)));

    let read = Event::Manifest(ManifestRead::Chunks(vec![Digest([2; 32])]));
    let inputs = [Event::StoreFull, read, Event::Condemned].map(|event| (FIRST_ROUND, Input::Event(event)));
    let answers = [page_with_files("y"), empty_page(), empty_page()].map(Input::Event);
    let later = [Input::Tick].into_iter().chain(answers).map(|input| (FIRST_ROUND + REPORT_TIME, input));
    let tasks: Vec<_> =
        inputs.into_iter().chain(later).flat_map(|(now, input)| collector.handle(now, input).tasks).collect();
    assert_eq!(outline(&tasks), ["read x", "condemn", "ask b", "ask a", "ask c", "delete"]);
}

#[test]
fn a_released_chunk_stays_if_it_is_marked_or_has_been_asked_for_since() {
    let chunk = |digest| Object::Chunk { team: "x", digest };
    let mut marks = Marks::default();
    marks.keep_chunk(&name("x"), Digest([1; 32]));
    let marked = Digest([1; 32]).to_string();
    let mut condemned = Condemned::default();
    let digests = [marked.as_str(), "asked for", "unused"];
    digests.iter().for_each(|digest| condemned.release(digest));

    condemned.spare("asked for");

    assert_eq!(
        digests.map(|digest| condemned.should_delete_released(digest, chunk(digest), &marks)),
        [false, false, true]
    );
}
