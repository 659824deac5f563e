//! Nodes whose disk is full, that cannot start jobs, or that run as many ranks as they can.

use sunward_domain::{AttemptId, Bytes, JobId, JobState};
use sunward_scheduler::node::{DiskResource, DiskUsage, Event, SelfTestResult, Space, SystemLimits};

use crate::story::*;

const MIB: u64 = 1 << 20;

/// A measurement of a disk of 1000 MiB, whose reserve is 50 MiB. `ranks` gives the MiB that each job's
/// latest attempt uses, and `other` the MiB that all other files use.
fn disk(story: &mut Story, other: u64, ranks: &[(&JobId, u64)]) -> Event {
    let used = other + ranks.iter().map(|(_, size)| size).sum::<u64>();
    let ranks = ranks.iter().map(|(job, size)| {
        let attempt = story.status(job).attempts.pop().unwrap();
        (
            AttemptId { job: (*job).clone(), number: attempt.number, placed_at: attempt.started_at },
            Bytes(size * MIB),
        )
    });
    let space = Space { total: Bytes(1000 * MIB), free: Bytes((1000 - used) * MIB) };
    Event::Disk(DiskResource::Blocks, DiskUsage { space, ranks: ranks.collect() })
}

fn measure(story: &mut Story, other: u64, ranks: &[(&JobId, u64)]) {
    let event = disk(story, other, ranks);
    story.world.tell_node(node("a", "a-0"), event);
    story.pass("1s");
}

fn unhealthy(story: &mut Story) -> Vec<String> {
    let nodes = story.overview("a").clusters.remove(0).unhealthy;
    nodes.iter().map(|(node, why)| format!("{node}: {why}")).collect()
}

fn one_node() -> Story {
    fleet().site("a", 1).no_planner().start()
}

#[test]
fn a_full_disk_costs_the_job_that_filled_it_and_not_the_largest() {
    let mut story = one_node();
    let [large, growing] = [(); 2].map(|()| story.submit("a", job("1h", "")));

    measure(&mut story, 300, &[(&large, 400), (&growing, 1)]);
    measure(&mut story, 310, &[(&large, 410), (&growing, 270)]);

    assert_eq!([&large, &growing].map(|id| story.attempts(id)), ["a running", "a failed"]);
    assert!(story.status(&growing).summary.reason.contains("nearly full"));
}

#[test]
fn no_job_is_killed_for_a_disk_that_something_else_has_filled() {
    for has_baseline in [true, false] {
        let mut story = one_node();
        let large = story.submit("a", job("1h", ""));

        if has_baseline {
            measure(&mut story, 0, &[(&large, 700)]);
            measure(&mut story, 280, &[(&large, 720)]);
        } else {
            measure(&mut story, 600, &[(&large, 400)]);
        }
        story.pass("2h");

        assert_eq!(story.attempts(&large), "a succeeded");
    }
}

#[test]
fn a_full_node_takes_no_jobs_and_says_why_until_it_has_ample_space() {
    let mut story = one_node();
    story.pass("1m");

    measure(&mut story, 990, &[]);
    let id = story.submit("a", job("1h", ""));
    measure(&mut story, 930, &[]);

    assert_eq!(story.attempts(&id), "");
    assert!(unhealthy(&mut story)[0].starts_with("a-0: its disk is full"));
    assert!(story.status(&id).summary.reason.contains("node a-0 is out of service: its disk is full"));
    measure(&mut story, 890, &[]);
    assert_eq!((story.attempts(&id).as_str(), unhealthy(&mut story).len()), ("a running", 0));
}

#[test]
fn a_job_that_fails_on_a_full_disk_is_requeued_once_with_no_retry_spent() {
    let mut story = one_node();
    let id = story.submit("a", job("1m", "").failing(0, 1));
    story.pass("55s");

    measure(&mut story, 990, &[(&id, 1)]);
    story.pass("1m");

    assert_eq!((story.state(&id), story.attempts(&id).as_str()), (JobState::Pending, "a lost"));
    measure(&mut story, 0, &[]);
    story.pass("5m");
    assert_eq!((story.state(&id), story.attempts(&id).as_str()), (JobState::Failed, "a lost, a failed"));
}

#[test]
fn a_job_that_finds_the_disk_full_wherever_it_runs_fails_in_the_end() {
    let mut story = one_node();
    let id = story.submit("a", job("5s", "").failing(0, 1));

    for _ in 0..5 {
        assert_eq!(story.state(&id), JobState::Running);
        measure(&mut story, 990, &[]);
        story.pass("1m");
        measure(&mut story, 0, &[]);
    }

    assert_eq!(story.state(&id), JobState::Failed);
    assert!(story.status(&id).summary.reason.contains("5 attempts in a row"));
}

fn failed_self_test(why: &str) -> Event {
    Event::SelfTest(SelfTestResult { node: Some(why.into()), ..SelfTestResult::default() })
}

#[test]
fn a_job_that_is_placed_just_as_its_node_fails_runs_on_another() {
    let mut story = fleet().site("a", 2).no_planner().start();
    story.pass("1m");

    story.isolate(node("a", "a-0"));
    story.world.tell_node(node("a", "a-0"), failed_self_test("it cannot start jobs: read-only file system"));
    let ids = [(); 2].map(|()| story.submit("a", job("1m", "gpus: 8")));
    story.world.heal();
    story.pass("10m");

    let mut attempts = ids.map(|id| story.attempts(&id));
    attempts.sort();
    assert_eq!(attempts, ["a lost, a succeeded", "a succeeded"]);
    assert_eq!(unhealthy(&mut story), ["a-0: it cannot start jobs: read-only file system"]);
    story.world.tell_node(node("a", "a-0"), Event::SelfTest(SelfTestResult::default()));
    story.pass("1s");
    assert_eq!(story.overview("a").clusters[0].nodes_ready, 2);
}

#[test]
fn an_unhealthy_rented_node_is_replaced_and_given_back() {
    let mut story = fleet().region("a").cluster("spot", "spot", 3, 1.0).no_planner().start();
    let first = story.submit("a", job("30m", ""));
    story.pass("20m");
    assert_eq!(story.attempts(&first), "spot running");

    story.world.tell_node(node("a", "spot-1"), failed_self_test("broken"));
    story.pass("1s");
    let second = story.submit("a", job("3h", ""));
    story.pass("1h");

    assert_eq!([&first, &second].map(|id| story.attempts(id)), ["spot succeeded", "spot running"]);
    assert_eq!(story.overview("a").clusters[0].leases, [name("spot-2")]);
    assert_eq!(unhealthy(&mut story).len(), 0);
}

#[test]
fn jobs_beyond_a_nodes_limit_of_ranks_wait_their_turn() {
    let mut story = one_node();
    let max_ranks = SystemLimits { descriptors: 140, processes: 30_000 }.max_ranks();
    story.world.start_node_with(&name("a"), name("a-0"), |hardware| hardware.max_ranks = Some(max_ranks));
    story.pass("1m");

    let ids = [(); 7].map(|()| story.submit("a", job("10m", "gpus: 0")));
    story.pass("1m");

    assert_eq!(story.world.live_ranks(), 3);
    assert_eq!(story.wait(&ids[6], "rank_limit")["nodes"], 1);
    assert!(story.prospect(&ids[3]).estimated_start > Some(story.world.now()));
    story.pass("40m");
    assert_eq!(ids.map(|id| story.attempts(&id)), ["a succeeded"; 7]);
}
