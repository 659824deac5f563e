//! The order in which a region's waiting jobs get GPUs.

use serde_json::json;
use sunward_domain::JobState::*;
use sunward_domain::Owner;
use sunward_protocol::api::{Caller, ErrorCode, Outlook};
use sunward_scheduler::region::{Request, Response};

use crate::story::*;

#[test]
fn a_job_waits_when_free_gpus_are_split_across_nodes_and_the_next_one_starts() {
    let mut story = fleet().site("a", 2).start();
    story.submit("a", job("1h", "gpus: 5"));
    story.submit("a", job("1h", "gpus: 6"));

    let large = story.submit("a", job("1h", "gpus: 4"));
    let why =
        json!({"kind": "fragmented", "cluster": "a", "per_node": 4, "nodes_asked": 1, "nodes_with_room": 0});
    assert_eq!(story.explain(&large).0, [why]);

    let small = story.submit("a", job("1h", "gpus: 3"));
    assert_eq!(story.state(&small), Running);
}

#[test]
fn fractions_share_a_gpu_and_leave_the_rest_whole() {
    let mut story = fleet().site("a", 1).start();

    let quarters: Vec<_> = (0..4).map(|_| story.submit("a", job("1h", "gpus: 0.25"))).collect();
    let rest = story.submit("a", job("1h", "gpus: 7"));
    let one_more = story.submit("a", job("1h", "gpus: 0.25"));

    assert!(quarters.iter().chain([&rest]).all(|id| story.state(id) == Running));
    assert_eq!(story.state(&one_more), Pending);
}

#[test]
fn of_two_gangs_that_each_need_the_cluster_one_runs_and_then_the_other() {
    let mut story = fleet().site("a", 4).start();

    let ids = [(); 2].map(|()| story.submit("a", job("10m", "nodes: 4, gpus: 8")));
    assert_eq!(story.world.live_ranks(), 4);
    story.pass("20m");

    assert_eq!(ids.map(|id| story.attempts(&id)), ["a succeeded"; 2]);
}

#[test]
fn preemption_takes_the_lowest_class_and_no_more_than_it_needs() {
    let mut story = fleet().site("a", 1).start();
    let training = story.submit("a", job("1h", "gpus: 4"));
    let small = story.submit("a", job("1h", "gpus: 1, class: batch"));
    let large = story.submit("a", job("1h", "gpus: 3, class: batch"));

    let urgent = story.submit("a", job("1h", "gpus: 2, class: development"));
    story.pass("1m");

    assert_eq!([&training, &small, &urgent].map(|id| story.attempts(id)), ["a running"; 3]);
    assert_eq!(story.attempts(&large), "a preempted");
    assert!(story.explain(&large).1.iter().any(|note| note["why"]["by"] == json!(urgent)));
}

#[test]
fn training_that_cannot_resume_is_not_preempted() {
    let mut story = fleet().site("a", 1).start();
    let fragile = story.submit("a", job("1h", "gpus: 8, resumable: false"));

    story.submit("a", job("1m", "class: development"));
    story.pass("1h");

    assert_eq!(story.attempts(&fragile), "a succeeded");
}

#[test]
fn free_room_in_another_cluster_is_used_before_anyone_is_preempted() {
    let mut story = fleet().site("a", 1).cluster("b", "reserved", 1, 0.0).start();
    let batch = story.submit("a", job("1h", "gpus: 8, class: batch"));

    let first = story.submit("a", job("1h", "gpus: 8, class: development"));
    assert_eq!([story.state(&first), story.state(&batch)], [Running; 2]);

    let second = story.submit("a", job("1h", "gpus: 8, class: development"));
    story.pass("1m");
    assert_eq!([story.state(&second), story.state(&batch)], [Running, Pending]);
}

#[test]
fn a_job_that_is_due_displaces_one_that_can_wait() {
    let mut story = fleet().site("a", 1).start();
    story.submit("a", job("10h", "gpus: 8"));

    let due = story.submit("a", job("1h", "gpus: 8, class: batch, time: 1h, deadline: 2h"));
    story.pass("30m");
    assert_eq!(story.state(&due), Pending);
    story.pass("90m");

    assert_eq!(story.state(&due), Succeeded);
}

#[test]
fn a_job_that_can_never_run_is_refused_with_the_reason() {
    let mut story = fleet().site("a", 2).start();
    let cases = [
        ("gpus: 16", "asks for 16 GPUs per node, and each node has 8"),
        ("nodes: 3", "asks for 3 nodes, and the cluster has 2"),
        ("gpus: a10", "asks for a10, and the cluster has H100"),
        ("residency: mars", "outside the jurisdiction \"mars\""),
    ];
    for (asks, reason) in cases {
        let error = story.try_submit("a", job("1h", asks)).unwrap_err();
        assert_eq!(error.code, ErrorCode::Unsatisfiable, "{error}");
        assert!(error.message.contains(reason), "{error}");
    }
    assert!(story.try_submit("a", job("1h", "gpus: 'h100:8'")).is_ok());
}

#[test]
fn a_queue_longer_than_its_head_drains_in_order() {
    let mut story = fleet().site("a", 1).start();

    let ids: Vec<_> = (0..700).map(|_| story.submit("a", job("1s", "gpus: 8"))).collect();
    story.pass("12m");

    assert_eq!(story.world.ledger().attempts.iter().map(|row| row.job.clone()).collect::<Vec<_>>(), ids);
}

#[test]
fn a_gpu_model_is_the_same_in_any_case() {
    let mut story = fleet().site("a", 1).start();

    let ids = ["H100", "h100"].map(|model| story.submit("a", job("1h", &format!("gpus: {model}:1"))));

    assert_eq!(ids.map(|id| story.attempts(&id)), ["a running"; 2]);
}

#[test]
fn a_preview_is_not_mistaken_for_the_job_that_is_submitted_right_after_it() {
    let mut story = fleet().site("a", 1).start();
    let caller = Caller::Member(Owner { team: name("vision"), user: name("user") });
    let preview = || Request::Preview(job("1h", "").spec.into());
    let Response::Admissible(id, request) = story.world.request(&name("a"), &caller, preview).unwrap() else {
        panic!()
    };

    story.submit("a", job("1h", "hold: true"));
    let answer = story.ask(&id, || Request::Prospect(id.clone(), request.clone())).unwrap();

    let Response::Prospect(prospect) = answer else { panic!() };
    assert_eq!(prospect.outlook, Outlook::Now);
}
