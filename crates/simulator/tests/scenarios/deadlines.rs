//! Jobs with deadlines: who gives way to whom, and when renting is better than either.

use crate::story::*;

const CAN_WAIT: &str = "gpus: 8, class: batch, time: 20h, deadline: 40h";

#[test]
fn a_job_displaces_one_with_more_time_to_spare_only_once_its_own_is_short() {
    let mut story = fleet().site("a", 1).start();
    let patient = story.submit("a", job("20h", CAN_WAIT));

    let hurried = story.submit("a", job("4h", "gpus: 8, time: 4h, deadline: 9h"));
    story.pass("150m");
    assert_eq!(story.attempts(&hurried), "");
    story.pass("5h");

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
fn development_rents_a_node_if_that_wastes_less_than_restarting_a_gang() {
    for (limit, expected) in [("30m", "dear running"), ("20h", "a running")] {
        let fleet = fleet().site("a", 4).cluster("dear", "on-demand", 1, 10.0);
        let mut story = fleet.policy("jobs = { save = '5m', restore = '10m' }").start();
        story.submit("a", job("20h", "nodes: 4, gpus: 8, time: 20h, deadline: 40h"));

        let id = story.submit("a", job("30m", &format!("gpus: 8, class: development, time: {limit}")));
        story.pass("10m");

        assert_eq!(story.attempts(&id), expected);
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
