//! Jobs with deadlines: which jobs they preempt, and when they rent instead.

use sunward_simulator::OnSignal;

use crate::story::*;

const CAN_WAIT: &str = "gpus: 8, class: batch, time: 20h, deadline: 40h";

#[test]
fn a_job_displaces_one_with_more_time_to_spare_only_once_its_own_is_short() {
    let mut story = fleet().site("a", 1).start();
    let patient = story.submit("a", job("20h", CAN_WAIT));

    let hurried = story.submit("a", job("4h", "gpus: 8, time: 4h, deadline: 18h"));
    story.pass("150m");
    assert_eq!(story.attempts(&hurried), "");
    story.pass("12h");

    assert_eq!(
        [story.attempts(&hurried), story.attempts(&patient)],
        ["a succeeded", "a preempted, a running"]
    );
    assert!(story.explain(&patient).1.iter().any(|note| note["why"]["rule"]["kind"] == "deadline"));
}

#[test]
fn a_deadline_costs_a_job_none_of_its_rights_over_jobs_that_have_none() {
    let mut story = fleet().site("a", 1).start();
    story.submit("a", job("20h", "gpus: 8, class: batch"));

    let id = story.submit("a", job("4h", "gpus: 8, time: 4h, deadline: 40h"));
    story.pass("1m");

    assert_eq!(story.attempts(&id), "a running");
}

#[test]
fn a_job_that_is_short_of_time_displaces_one_in_another_region() {
    let mut story = fleet().site("a", 1).site("b", 1).start();
    story.submit("a", job("20h", "gpus: 8, class: development"));
    let patient = story.submit("b", job("20h", CAN_WAIT));

    let hurried = story.submit("a", job("4h", "gpus: 8, time: 4h, deadline: 7h"));
    story.pass("7h");

    assert_eq!(
        [story.attempts(&hurried), story.attempts(&patient)],
        ["b succeeded", "b preempted, b running"]
    );
}

#[test]
fn a_job_on_demand_takes_the_place_of_one_that_can_wait() {
    let mut story = fleet().site("a", 1).cluster("dear", "on-demand", 1, 10.0).site("b", 1).start();
    story.submit("a", job("20h", "gpus: 8, class: development"));
    story.submit("b", job("1h", "gpus: 8, class: development"));
    story.submit("b", job("20h", CAN_WAIT));

    let id = story.submit("a", job("9h", "gpus: 8, time: 9h, deadline: 560m"));
    story.pass("560m");

    assert_eq!(story.attempts(&id), "dear migrated, b succeeded");
}

#[test]
fn development_rents_rather_than_restart_a_gang_only_for_a_short_run_while_gpus_are_short() {
    for (backlog, limit, expected) in
        [(3, "30m", "dear running"), (3, "20h", "a running"), (0, "30m", "a running")]
    {
        let fleet = fleet().site("a", 4).cluster("dear", "on-demand", 1, 10.0);
        let mut story = fleet.policy("jobs = { save = '5m', restore = '10m' }").start();
        for _ in 0..=backlog {
            story.submit("a", job("10h", "nodes: 4, gpus: 8, time: 10h, deadline: 38h"));
        }
        story.pass("1m");

        let id = story.submit("a", job("30m", &format!("gpus: 8, class: development, time: {limit}")));
        story.pass("10m");

        assert_eq!(story.attempts(&id), expected, "{backlog} {limit}");
    }
}

#[test]
fn development_preempts_after_all_if_nothing_can_be_rented() {
    let fleet = fleet().site("a", 4).cluster("dear", "on-demand", 1, 10.0);
    let mut story = fleet.policy("jobs = { save = '5m', restore = '10m' }").start();
    story.submit("a", job("20h", "nodes: 4, gpus: 8, time: 20h, deadline: 40h"));
    let id = story.submit("a", job("30m", "gpus: 8, class: development, time: 30m"));

    story.offer("dear", 0, 10.0);
    story.pass("10m");

    assert_eq!(story.attempts(&id), "a running");
}

#[test]
fn a_tight_job_takes_the_spot_node_of_one_that_can_wait() {
    let mut story =
        fleet().site("a", 1).cluster("spot", "spot", 1, 2.0).cluster("dear", "on-demand", 1, 10.0).start();
    story.submit("a", job("23h", "gpus: 8, class: development"));
    let patient = story.submit("a", job("20h", CAN_WAIT));
    story.pass("5m");

    let hurried = story.submit("a", job("4h", "gpus: 8, time: 4h, deadline: 9h"));
    story.pass("9h");

    assert_eq!(
        [story.attempts(&hurried), story.attempts(&patient)],
        ["spot succeeded", "spot preempted, spot running"]
    );
}

#[test]
fn of_two_jobs_that_are_short_of_time_the_one_that_can_leave_does() {
    let mut story = fleet().site("a", 1).site("b", 1).start();
    let movable = story.submit("a", job("9h", "gpus: 8, time: 9h, deadline: 570m"));

    let bound = story.submit("a", job("1h", "gpus: 8, time: 1h, deadline: 2h, residency: a"));
    story.pass("570m");

    assert_eq!(
        [story.attempts(&bound), story.attempts(&movable)],
        ["a succeeded", "a migrated, b succeeded"]
    );
}

#[test]
fn where_jobs_end_often_development_waits_for_a_gap_and_preempts_only_if_none_comes() {
    for (next_gap, expected) in [("3m", "a running"), ("3h", "a preempted")] {
        let mut story = fleet().site("a", 1).start();
        let batch = story.submit("a", job("20h", "gpus: 4, class: batch"));
        for _ in 0..8 {
            story.submit("a", job("2m", "gpus: 4, class: development"));
            story.pass("2m1s");
        }
        story.submit("a", job(next_gap, "gpus: 4, class: development"));

        let id = story.submit("a", job("1h", "gpus: 4, class: development"));
        story.pass("6m");

        assert_eq!([story.attempts(&id), story.attempts(&batch)], ["a running", expected]);
    }
}

#[test]
fn a_job_does_not_preempt_a_team_that_would_take_its_share_back() {
    let mut story =
        fleet().site("a", 1).policy("team = [{ name = 'speech', guarantee = { a = 2 } }]").start();
    let small = story.submit("a", job("20h", "gpus: 2, time: 20h, deadline: 40h").by("speech"));

    story.submit("a", job("4h", "gpus: 8, time: 4h, deadline: 7h"));
    story.pass("2h");

    assert_eq!(story.attempts(&small), "a running");
}

#[test]
fn development_takes_the_gpus_that_a_waiting_job_has_claimed_from_a_gang_that_is_saving() {
    let fleet = fleet().site("a", 2).cluster("dear", "on-demand", 2, 10.0);
    let mut story = fleet.policy("queue.gaps_first = false").start();
    let mut gang = job("20h", "nodes: 2, gpus: 8, time: 20h, deadline: 60h, grace: 5m");
    gang.program.on_signal = OnSignal::Saves(time("3m"));
    story.submit("a", gang);
    let waiting = story.submit("a", job("9h", "gpus: 8, time: 9h, deadline: 60h"));
    story.pass("20m");

    let ids = [(); 2].map(|()| {
        let id = story.submit("a", job("5h", "gpus: 8, class: development, time: 5h"));
        story.pass("1m");
        id
    });
    story.pass("3m");

    assert_eq!(ids.map(|id| story.attempts(&id)), ["a running"; 2]);
    assert_eq!(story.attempts(&waiting), "");
}

#[test]
fn the_job_whose_save_was_measured_to_be_slow_is_not_the_one_preempted() {
    for slow in [0, 1] {
        let mut story = fleet().site("a", 2).policy("queue.gaps_first = false").start();
        let ids = [0, 1].map(|index| {
            let mut job = job("20h", &format!("{CAN_WAIT}, grace: 30m"));
            job.program.on_signal = OnSignal::Saves(time(if index == slow { "20m" } else { "10s" }));
            story.submit("a", job)
        });
        story.submit("a", job("10m", "nodes: 2, gpus: 8, class: development"));
        story.pass("1h");

        story.submit("a", job("1h", "gpus: 8, class: development"));
        story.pass("30m");

        assert_eq!(story.attempts(&ids[slow]), "a preempted, a running");
        assert_eq!(story.attempts(&ids[1 - slow]), "a preempted, a preempted");
    }
}

#[test]
fn two_jobs_that_are_both_due_do_not_take_turns() {
    for can_rent in [0, 1] {
        let mut story = fleet().site("a", 1).cluster("dear", "on-demand", can_rent, 10.0).start();

        let ids = [(); 2].map(|()| story.submit("a", job("2h", "gpus: 8, time: 2h, deadline: 140m")));
        story.pass("5h");

        let attempts = ids.map(|id| story.status(&id).attempts.len());
        assert!(attempts.iter().sum::<usize>() <= 4, "{attempts:?}");
    }
}
