//! Finished jobs that a region has moved from memory to disk.

use sunward_domain::JobId;
use sunward_domain::JobState::*;
use sunward_protocol::api::{Caller, ListRequest, ResubmitRequest};
use sunward_scheduler::region::{Request, Response};

use crate::story::*;

fn keeping_four_in_memory(policy: &str) -> Story {
    let mut story = fleet().site("a", 2).site("b", 1).no_planner().policy(policy).start();
    story.world.limit_finished_in_memory(4);
    story.world.restart_region(&name("a"));
    story.pass("10s");
    story
}

fn run_jobs(story: &mut Story, count: usize) -> Vec<JobId> {
    let ids = (0..count).map(|_| story.submit("a", job("1s", ""))).collect();
    story.pass("5m");
    ids
}

fn list(story: &mut Story, newest_first: bool) -> Vec<JobId> {
    let (mut ids, mut cursor) = (Vec::new(), None);
    loop {
        let limit = 7.try_into().ok();
        let request = ListRequest { all: true, newest_first, limit, cursor, ..ListRequest::default() };
        let Ok(Response::Page(page)) = story.operate(|| Request::List(request.clone())) else { panic!() };
        ids.extend(page.jobs.into_iter().map(|job| job.id));
        cursor = page.cursor;
        if cursor.is_none() {
            return ids;
        }
    }
}

#[test]
fn status_keys_dependencies_and_resubmission_work_for_a_job_on_disk() {
    let mut story = keeping_four_in_memory("");
    let mut keyed = job("1s", "");
    keyed.key = Some("k".into());
    let first = story.submit("a", keyed.clone());
    let array = story.submit("a", job("1s", "array: 0-2").failing(0, 3));
    run_jobs(&mut story, 20);
    story.world.restart_region(&name("a"));
    story.pass("10s");
    assert!(story.world.stored(&name("a")).jobs.len() <= 4);

    assert_eq!(story.submit("a", keyed), first);
    assert_eq!(story.attempts(&first), "a succeeded");
    assert_eq!(story.status(&array).tasks, Some([(Failed, 3)].into()));
    let dependents = ["a", "b"].map(|home| story.submit(home, job("1s", &format!("after: [{first}]"))));
    let owner = Caller::Member(story.world.stored_job(&array).unwrap().owner);
    let again = ResubmitRequest { id: array, key: None, time: None, failed: true };
    let Ok(Response::Submitted(again)) =
        story.world.request(&name("a"), &owner, || Request::Resubmit(again.clone()))
    else {
        panic!()
    };
    story.cancel(&again.id);
    story.pass("1m");
    assert_eq!(story.status(&again.id).tasks.unwrap().values().sum::<usize>(), 3);
    assert!(dependents.iter().all(|id| story.state(id) == Succeeded));
}

#[test]
fn a_list_has_each_job_once_and_in_order_wherever_it_is_kept() {
    let mut story = keeping_four_in_memory("");
    let mut ids = run_jobs(&mut story, 12);
    ids.push(story.submit("a", job("9h", "")));
    ids.extend(run_jobs(&mut story, 12));

    assert_eq!(list(&mut story, false), ids);
    ids.reverse();
    assert_eq!(list(&mut story, true), ids);
}

#[test]
fn a_job_on_disk_is_archived_when_its_time_is_up_and_its_key_is_free_again() {
    let mut story = keeping_four_in_memory("jobs.keep_finished = '7d'");
    let mut keyed = job("1s", "array: 0-1");
    keyed.key = Some("k".into());
    let long = story.submit("a", job("4h", ""));
    let first = story.submit("a", keyed.clone());
    run_jobs(&mut story, 10);
    story.pass("4h");
    let mut kept = vec![long];
    kept.extend(run_jobs(&mut story, 10));

    story.pass("166h");

    assert_eq!(list(&mut story, false), kept);
    assert_ne!(story.submit("a", keyed), first);
}
