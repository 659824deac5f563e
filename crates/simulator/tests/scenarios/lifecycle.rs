//! How attempts end, and what that means for the job.

use sunward_domain::JobState::*;

use sunward_scheduler::region::Record;
use sunward_simulator::TraceEvent;

use crate::story::*;

#[test]
fn a_failing_job_is_retried_as_often_as_it_asked() {
    let mut story = fleet().site("a", 1).start();

    let id = story.submit("a", job("1m", "retries: 2").failing(0, 7));
    story.pass("10m");

    assert_eq!(story.attempts(&id), "a failed, a failed, a failed");
    assert_eq!(story.status(&id).summary.exit_code, Some(7));
}

#[test]
fn one_failing_rank_stops_the_gang_and_gives_the_job_its_code() {
    let mut story = fleet().site("a", 3).start();

    let id = story.submit("a", job("1m", "nodes: 3").failing(1, 3));
    story.pass("10m");

    assert_eq!((story.state(&id), story.status(&id).summary.exit_code), (Failed, Some(3)));
    assert_eq!(story.world.live_ranks(), 0);
}

#[test]
fn a_gang_that_crashes_because_a_node_was_reclaimed_spends_no_retry() {
    let mut story = fleet().region("a").cluster("spot", "spot", 2, 1.0).start();
    let id = story.submit("a", job("1h", "nodes: 2, gpus: 8").saving_every("10m"));
    story.pass("15m");

    story.offer("spot", 1, 1.0);
    story.pass("1m");
    story.offer("spot", 2, 1.0);
    story.pass("55m");

    assert_eq!(story.attempts(&id), "spot reclaimed, spot succeeded");
}

#[test]
fn a_job_that_ignores_the_signal_is_killed_and_resumes_from_the_checkpoint_before() {
    let mut story = fleet().site("a", 1).start();
    let id = story.submit("a", job("1h", "gpus: 8, grace: 30s").saving_every("10m").ignoring_the_signal());
    story.pass("25m");

    let urgent = story.submit("a", job("1m", "class: development"));
    story.pass("29s");
    assert_eq!(story.state(&urgent), Pending);
    story.pass("1s");

    assert_eq!(story.state(&urgent), Running);
    assert_eq!(story.status(&id).kept, time("20m"));
}

#[test]
fn the_time_limit_counts_kept_work_over_all_attempts() {
    let mut story = fleet().site("a", 1).start();
    let exact = story.submit("a", job("1h", "gpus: 4, time: 1h"));
    let over = story.submit("a", job("70m", "gpus: 4, time: 1h"));

    for _ in 0..3 {
        story.pass("15m");
        story.submit("a", job("5m", "class: development, gpus: 8"));
    }
    story.pass("1h");

    assert_eq!(story.attempts(&exact), "a preempted, a preempted, a preempted, a succeeded");
    assert_eq!(story.attempts(&over), "a preempted, a preempted, a preempted, a timed-out");
}

#[test]
fn a_cancel_ends_a_job_that_waits_runs_or_is_being_preempted() {
    let mut story = fleet().site("a", 1).start();
    let running = story.submit("a", job("1h", "gpus: 4, class: development"));
    let victim = story.submit("a", job("1h", "gpus: 4"));
    let waiting = story.submit("a", job("1h", "gpus: 8"));
    let displacing = story.submit("a", job("1h", "gpus: 4, class: development"));

    for id in [&waiting, &displacing, &victim, &running] {
        story.cancel(id);
    }
    story.pass("1m");

    assert_eq!([running, victim, waiting, displacing].map(|id| story.state(&id)), [Cancelled; 4]);
    assert_eq!(story.world.ledger().attempts.len(), 2);
}

#[test]
fn a_finished_job_is_archived_after_its_time_and_its_id_is_not_reused() {
    let policy = "jobs.keep_finished = '7d'";
    let mut story = fleet().region("a").cluster("a", "on-demand", 1, 1.0).no_planner().policy(policy).start();
    let first = story.submit("a", job("1m", ""));

    let (archive, archived) = std::sync::mpsc::channel();
    story.world.observe(Box::new(move |_, event| {
        if let TraceEvent::Synced(_, Record::Archived(job)) = event {
            archive.send(job.summary.clone()).unwrap()
        }
    }));

    story.pass("7d");
    assert_eq!(story.state(&first), Succeeded);
    story.pass("1h");
    story.world.restart_region(&name("a"));

    assert!(story.world.stored(&name("a")).jobs.is_empty());
    assert_eq!(
        archived.try_iter().map(|job| (job.id, job.state)).collect::<Vec<_>>(),
        [(first.clone(), Succeeded)]
    );
    assert_ne!(story.submit("a", job("1m", "")), first);
}
