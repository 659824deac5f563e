//! Arrays, dependencies, holds and updates.

use sunward_domain::JobState::*;
use sunward_protocol::api::ErrorCode;

use crate::story::*;

#[test]
fn an_array_keeps_to_its_throttle_across_a_restart_and_ends_with_its_tasks() {
    let mut story = fleet().site("a", 1).start();
    let id = story.submit("a", job("10m", "array: 0-5%2"));

    story.pass("11m");
    story.world.restart_region(&name("a"));
    story.pass("1m");
    assert_eq!(story.status(&id).tasks, Some([(Pending, 2), (Running, 2), (Succeeded, 2)].into()));
    story.pass("20m");

    assert_eq!([story.state(&id), story.state(&id.with_task(Some(5)))], [Succeeded; 2]);
}

#[test]
fn an_array_fails_if_a_task_does_and_a_cancel_reaches_tasks_in_other_regions() {
    let mut story = fleet().site("a", 1).site("b", 1).start();
    let failing = story.submit("a", job("1s", "array: '1,3'").failing(0, 9));
    let spread = story.submit("a", job("9h", "array: 0-4%3, gpus: 8"));
    story.pass("5m");
    assert_eq!((story.state(&failing), story.status(&failing).summary.exit_code), (Failed, Some(9)));
    assert_eq!(story.world.live_ranks(), 2);

    story.cancel(&spread);
    story.pass("1m");

    assert_eq!(
        (story.status(&spread).tasks, story.state(&spread)),
        (Some([(Cancelled, 5)].into()), Cancelled)
    );
}

#[test]
fn a_dependent_runs_or_ends_saying_why_in_any_region() {
    for home in ["a", "b"] {
        let mut story = fleet().site("a", 1).site("b", 1).start();
        let good = story.submit("a", job("10m", "regions: [b]"));
        let bad = story.submit("a", job("10m", "").failing(0, 1));
        let afters = [
            format!("{good}"),
            format!("{bad}"),
            format!("'failure:{bad}'"),
            format!("'failure:{good}'"),
            format!("'any:{bad}', {good}"),
        ];
        let ids = afters.map(|after| story.submit(home, job("1m", &format!("after: [{after}]"))));
        let downstream = story.submit("a", job("1m", &format!("after: [{}], array: 0-1", ids[1])));

        story.pass("5m");
        assert_eq!(story.explain(&ids[0]).0[0]["kind"], "dependency");
        ["a", "b"].into_iter().for_each(|region| story.world.restart_region(&name(region)));
        story.pass("10m");

        assert_eq!(
            ids.clone().map(|id| story.state(&id)),
            [Succeeded, Cancelled, Succeeded, Cancelled, Succeeded]
        );
        assert_eq!(
            story.status(&ids[1]).summary.reason,
            format!("it needed the success of {bad}, which ended as failed")
        );
        assert_eq!(story.status(&downstream).tasks, Some([(Cancelled, 2)].into()));
    }
}

#[test]
fn a_dependency_on_no_job_or_on_another_teams_is_refused_or_ends_the_job() {
    let mut story = fleet().site("a", 1).site("b", 1).start();
    let foreign = story.submit("a", job("1h", "").by("other"));

    for after in [foreign.to_string(), "a-99".into()] {
        let dependent = job("1m", &format!("after: [{after}]"));
        assert_eq!(story.try_submit("a", dependent.clone()).unwrap_err().code, ErrorCode::NotFound);
        let far = story.submit("b", dependent);
        assert!(story.status(&far).summary.reason.ends_with("there is no such job"));
    }
}

#[test]
fn a_job_waits_for_its_release_and_its_start_time() {
    let mut story = fleet().site("a", 1).start();
    let [held, array, later] = ["hold: true", "hold: true, array: 0-1", "start_after: 1h"]
        .map(|asks| story.submit("a", job("9h", asks)));

    assert!(story.try_update(&array.with_task(Some(1)), r#""hold": false"#).is_err());
    story.pass("59m");
    assert_eq!(story.world.live_ranks(), 0);
    [&held, &array].into_iter().for_each(|id| story.hold(id, false));
    story.pass("1m");

    assert_eq!([held, array, later].map(|id| story.state(&id)), [Running; 3]);
}

#[test]
fn an_update_changes_the_order_the_limit_and_the_deadline_wherever_the_job_is() {
    let mut story = fleet().site("a", 1).site("b", 1).no_planner().policy("queue.backfill = 'off'").start();
    let away = story.submit("a", job("2h", "regions: [b], time: 1h"));
    let [first, second, third] = [(); 3].map(|()| story.submit("a", job("1h", "gpus: 8, time: 1h")));

    story.update(&away, r#""time": "3h""#);
    story.update(&third, r#""priority": 1"#);
    story.pass("61m");
    assert_eq!([&first, &second, &third].map(|id| story.state(id)), [Succeeded, Pending, Running]);
    story.update(&second, r#""deadline": "70m""#);
    story.pass("65m");

    assert_eq!((story.state(&away), story.status(&away).time), (Succeeded, time("3h")));
    assert_eq!([story.attempts(&second), story.attempts(&third)], ["a succeeded", "a preempted, a running"]);
}

#[test]
fn inference_is_started_again_when_it_ends_and_ever_more_slowly_if_it_keeps_crashing() {
    let mut story = fleet().site("a", 1).start();
    let steady = story.submit("a", job("25m", "class: inference"));
    let crashing = story.submit("a", job("1s", "class: inference").failing(0, 1));

    story.pass("1h");

    assert_eq!(story.attempts(&steady), "a succeeded, a succeeded, a running");
    assert!((12..25).contains(&story.status(&crashing).attempts.len()));
}

#[test]
fn the_largest_array_is_cancelled_in_one_step() {
    let mut story = fleet().site("a", 1).start();
    let id = story.submit("a", job("9h", "array: 1-10000, hold: true"));

    story.cancel(&id);

    assert_eq!(story.status(&id).tasks, Some([(Cancelled, 10_000)].into()));
}
