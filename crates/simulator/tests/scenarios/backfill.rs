//! Backfill: reservations for waiting jobs, and the jobs that may start ahead of them.

use sunward_domain::JobState::*;
use sunward_domain::Timestamp;

use crate::story::*;

#[test]
fn a_large_job_starts_by_its_reservation_though_small_ones_arrive_without_end() {
    for (backfill, small) in
        [("easy", "time: 20m"), ("easy", "time: 10m, name: n"), ("conservative", "time: 20m")]
    {
        let mut story = fleet().site("a", 2).policy(&format!("queue.backfill = '{backfill}'")).start();
        let arrive = |story: &mut Story, minutes: usize| {
            for turn in 0..minutes * 3 {
                story.submit("a", job("8m", small).by(["a.x", "a.y", "a.z"][turn % 3]));
                story.pass("20s");
            }
        };
        arrive(&mut story, 9);
        let large = story.submit("a", job("1h", "gpus: 8").by("a.big"));
        arrive(&mut story, 1);
        let (waits, _) = story.explain(&large);
        let by: Timestamp =
            name(waits.iter().find(|why| why["kind"] == "reserved").unwrap()["by"].as_str().unwrap());

        arrive(&mut story, 20);

        assert!(story.status(&large).attempts[0].started_at <= by, "{backfill} {small}");
    }
}

/// A fleet of one node, half of which is busy for an hour. Also returns the job that waits for the whole
/// node.
fn reserved_node(policy: &str) -> (Story, sunward_domain::JobId) {
    let mut story = fleet().site("a", 1).policy(policy).start();
    story.submit("a", job("1h", "gpus: 4, time: 1h"));
    let large = story.submit("a", job("1h", "gpus: 8, time: 1h"));
    (story, large)
}

#[test]
fn a_job_slips_in_only_if_it_ends_in_time_or_can_be_preempted() {
    let (mut story, large) = reserved_node("");

    let ids =
        ["time: 2h", "time: 50m", "time: 2h, class: batch"].map(|asks| story.submit("a", job("45m", asks)));

    assert_eq!(ids.clone().map(|id| story.state(&id)), [Pending, Running, Running]);
    assert_eq!(story.explain(&ids[0]).0[0]["job"], serde_json::json!(large));
}

#[test]
fn estimates_by_name_keep_a_job_out_that_the_limits_alone_would_let_in() {
    let mut story = fleet().site("a", 1).start();
    let quick = job("10m", "gpus: 4, time: 9h, name: quick");
    story.submit("a", quick.clone());
    story.pass("11m");
    story.submit("a", quick);
    let large = story.submit("a", job("1h", "gpus: 8"));

    let slow = story.submit("a", job("1h", "time: 1h"));

    assert_eq!(story.state(&slow), Pending);
    assert_eq!(story.prospect(&large).estimated_start, Some(story.world.now() + time("10m")));
}

#[test]
fn conservative_backfill_also_protects_the_second_job_in_line() {
    for (backfill, expected) in [("easy", Running), ("conservative", Pending)] {
        let mut story = fleet().site("a", 2).policy(&format!("queue.backfill = '{backfill}'")).start();
        story.submit("a", job("1h", "gpus: 8, time: 1h"));
        story.submit("a", job("2h", "gpus: 4, time: 2h"));
        story.submit("a", job("5h", "gpus: 8, time: 5h"));
        story.submit("a", job("5h", "gpus: 8, time: 5h"));

        let late = story.submit("a", job("5h", "gpus: 4, time: 5h"));

        assert_eq!(story.state(&late), expected, "{backfill}");
    }
}

#[test]
fn of_two_gangs_that_each_need_the_cluster_the_second_holds_nothing() {
    let mut story = fleet().site("a", 2).start();
    story.submit("a", job("1h", "nodes: 2, gpus: 6, time: 1h"));
    story.submit("a", job("1h", "nodes: 2, gpus: 6, time: 1h"));

    let beside = story.submit("a", job("5h", "nodes: 2, gpus: 2"));

    assert_eq!((story.state(&beside), story.world.milli_gpus_in_use()), (Running, 16_000));
}

#[test]
fn a_waiting_job_ages_past_a_higher_class_and_is_then_safe_from_it() {
    for (aging, attempts) in [("1h", "a succeeded"), ("9d", "")] {
        let mut story = fleet().site("a", 1).policy(&format!("queue.aging = '{aging}'")).start();
        story.submit("a", job("50m", "gpus: 8"));
        let old = story.submit("a", job("2h", "gpus: 8, class: batch"));

        for _ in 0..10 {
            story.pass("49m");
            story.submit("a", job("50m", "gpus: 8"));
        }

        assert_eq!(story.attempts(&old), attempts);
    }
}

#[test]
fn a_users_only_short_job_goes_ahead_and_a_flood_of_them_does_not() {
    let mut story = fleet().site("a", 1).policy("queue.backfill = 'off'").start();
    let long = [(); 3].map(|()| story.submit("a", job("1h", "gpus: 8")));

    let short = [(); 2].map(|()| story.submit("a", job("5m", "gpus: 8, time: 10m")));
    story.pass("66m");

    assert_eq!([&short[0], &long[1], &short[1]].map(|id| story.state(id)), [Succeeded, Running, Pending]);
}

#[test]
fn training_gains_priority_as_its_deadline_nears() {
    let mut story = fleet().site("a", 1).policy("queue.backfill = 'off'").start();
    story.submit("a", job("3h", "gpus: 8, resumable: false").by("b"));
    let relaxed = story.submit("a", job("1h", "gpus: 8").by("a"));
    let urgent = story.submit("a", job("1h", "gpus: 8, time: 1h, deadline: 267m").by("b"));

    story.pass("181m");

    assert_eq!([story.state(&urgent), story.state(&relaxed)], [Running, Pending]);
}

#[test]
fn a_job_whose_limit_is_raised_leaves_the_express_lane() {
    let mut story = fleet().site("a", 1).start();
    let long = [(); 2].map(|()| story.submit("a", job("1h", "gpus: 8")));
    let sneak = story.submit("a", job("1h", "gpus: 8, time: 10m"));

    story.update(&sneak, r#""time": "9h""#);
    story.pass("61m");

    assert_eq!([story.state(&long[1]), story.state(&sneak)], [Running, Pending]);
}

#[test]
fn behind_a_job_that_has_outrun_its_estimate_the_start_is_estimated_by_its_limit() {
    let mut story = fleet().site("a", 1).no_planner().start();
    (0..20).for_each(|_| _ = story.submit("a", job("1s", "time: 1h")));
    story.pass("5m");
    story.submit("a", job("1h", "time: 1h"));
    story.pass("10m");

    let large = story.submit("a", job("1m", "gpus: 8"));

    let wait = story.prospect(&large).estimated_start.unwrap() - story.world.now();
    assert_eq!((wait.as_hours() * 60.0).round(), 50.0);
}
