//! Scripts that save on their own schedule and have no signal handler, and resubmitted jobs that continue
//! from an ended job's checkpoint.

use sunward_domain::{Checkpoints, Duration, JobId, JobState, Owner};
use sunward_protocol::api::{ApiError, Caller, ErrorCode, ResubmitRequest};
use sunward_scheduler::region::{Request, Response};

use crate::story::*;

fn two_sites() -> Story {
    fleet().site("a", 2).site("b", 2).no_planner().start()
}

fn minutes(duration: Duration) -> i64 {
    (duration.millis() + 30_000) / 60_000
}

#[test]
fn a_move_keeps_the_last_save_and_says_what_was_lost_after_it() {
    for nodes in [1, 2] {
        let mut story = two_sites();
        let id = story.submit("a", job("2h", &format!("nodes: {nodes}")).ordinary("10m"));
        story.pass("34m");

        story.migrate(&id, "b");
        story.pass("5m");

        let status = story.status(&id);
        assert_eq!(story.attempts(&id), "a migrated, b running");
        assert_eq!((minutes(status.kept), minutes(status.attempts[0].lost)), (30, 4));
        assert!(status.lost_work().unwrap().ends_with("after attempt 1 it went back to the last checkpoint"));
    }
}

#[test]
fn a_lost_node_costs_only_the_work_since_the_last_save() {
    let mut story = two_sites();
    let id = story.submit("a", job("2h", "").ordinary("10m"));
    story.pass("25m");

    story.world.destroy_node(&node("a", "a-0"));
    story.pass("5m");

    assert_eq!(story.attempts(&id), "a lost, a running");
    assert_eq!(story.status(&id).attempts[1].resumed_with.map(minutes), Some(20));
}

#[test]
fn a_restart_with_no_save_says_that_the_job_began_again() {
    let mut story = two_sites();
    let id = story.submit("a", job("2h", "").ordinary("1h"));
    story.pass("20m");

    story.migrate(&id, "b");
    story.pass("5m");

    assert!(
        story.status(&id).lost_work().unwrap().ends_with("went back to the beginning, with no checkpoint")
    );
}

#[test]
fn an_explicit_jobs_own_saves_are_not_taken() {
    let mut story = two_sites();
    let mut explicit = job("2h", "").ordinary("10m");
    explicit.spec.checkpoints = Checkpoints::Explicit;
    let id = story.submit("a", explicit);

    story.pass("1h");

    assert_eq!(story.status(&id).checkpoint, None);
}

#[test]
fn a_job_that_saves_every_second_is_committed_less_often_and_still_loses_nothing_to_a_move() {
    let mut story = two_sites();
    let id = story.submit("a", job("2h", "").ordinary("1s"));
    story.pass("1h");
    let commits: std::collections::BTreeSet<_> = (0..60)
        .map(|_| {
            story.pass("10s");
            story.status(&id).checkpoint_at
        })
        .collect();

    story.migrate(&id, "b");
    story.pass("5m");

    assert!((3..=5).contains(&commits.len()), "{commits:?}");
    assert!(story.status(&id).attempts[0].lost <= time("1s"));
}

#[test]
fn the_planner_moves_a_job_only_soon_after_a_save() {
    let lost_by_the_move = |saves_every| {
        let mut story = fleet().site("a", 1).cluster("spot", "spot", 1, 2.0).start();
        story.submit("a", job("1h", "gpus: 8"));
        let id = story.submit("a", job("10h", "gpus: 8").ordinary(saves_every));
        story.pass("4h");
        let first = story.status(&id).attempts.remove(0);
        assert_eq!(first.cluster.as_str(), "spot");
        first.outcome.map(|_| first.lost)
    };

    assert_eq!(lost_by_the_move("5h"), None);
    assert!(lost_by_the_move("90m").unwrap() < time("6m"));
}

#[test]
fn a_resume_that_fails_at_once_tries_the_save_before_even_from_another_region() {
    let mut story = two_sites();
    // The job fails 30 seconds after its third save.
    let id = story.submit("a", job("30m30s", "").ordinary("10m").failing(0, 1));
    story.pass("30m10s");

    story.migrate(&id, "b");
    story.pass("1h");

    let status = story.status(&id);
    let resumed: Vec<_> = status.attempts.iter().map(|attempt| attempt.resumed_with.map(minutes)).collect();
    assert_eq!(story.attempts(&id), "a migrated, b failed, b failed");
    assert_eq!(resumed, [None, Some(30), Some(20)]);
}

fn resubmit(story: &mut Story, user: &str, id: &JobId, failed: bool) -> Result<JobId, ApiError> {
    let caller = Caller::Member(Owner { team: name("vision"), user: name(user) });
    let request =
        || Request::Resubmit(ResubmitRequest { id: id.clone(), key: None, time: Some(time("1h")), failed });
    let Response::Submitted(new) = story.world.request(&id.home, &caller, request)? else { panic!() };
    Ok(new.id)
}

#[test]
fn a_job_that_ran_out_of_time_elsewhere_is_resubmitted_by_its_owner_and_goes_on() {
    let mut story = two_sites();
    let id = story.submit("a", job("90m", "time: 1h"));
    story.pass("1m");
    story.migrate(&id, "b");
    assert_eq!(resubmit(&mut story, "user", &id, false).unwrap_err().code, ErrorCode::Conflict);
    story.pass("2h");
    assert_eq!(resubmit(&mut story, "teammate", &id, false).unwrap_err().code, ErrorCode::Forbidden);

    let new = resubmit(&mut story, "user", &id, false).unwrap();
    story.pass("40m");

    assert_eq!(story.attempts(&id), "a migrated, b timed-out");
    assert_eq!((story.state(&new), story.attempts(&new).as_str()), (JobState::Succeeded, "a succeeded"));
}
