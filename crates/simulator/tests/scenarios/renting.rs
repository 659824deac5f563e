//! Rented nodes: each is leased when a job needs it, and no lease is forgotten.

use crate::story::*;

fn full_region() -> Story {
    let mut story =
        fleet().site("a", 1).cluster("spot", "spot", 2, 2.0).cluster("dear", "on-demand", 4, 10.0).start();
    story.submit("a", job("20h", "gpus: 8, class: development"));
    story
}

#[test]
fn small_jobs_share_a_rented_node_and_it_is_given_back_when_idle() {
    let mut story = full_region();

    let ids = [(); 4].map(|()| story.submit("a", job("10m", "gpus: 2")));
    story.pass("15m");

    assert_eq!(ids.map(|id| story.attempts(&id)), ["spot succeeded"; 4]);
    assert_eq!((story.world.ledger().leases.len(), story.world.leased_nodes()), (1, 0));
}

#[test]
fn a_cluster_that_can_lease_no_more_gives_its_freed_gpus_to_the_next_jobs_at_once() {
    let mut story = fleet().region("a").cluster("spot", "spot", 1, 2.0).no_planner().start();

    let ids = [(); 40].map(|()| story.submit("a", job("2m", "")));
    story.pass("16m");

    assert_eq!(ids.map(|id| story.attempts(&id)), ["spot succeeded"; 40]);
    assert_eq!(story.world.ledger().leases.len(), 1);
}

#[test]
fn development_gets_on_demand_nodes_just_in_time_and_never_spot() {
    let mut story = full_region();

    let id = story.submit("a", job("1h", "class: development"));
    story.pass("7m");
    assert_eq!(story.world.leased_nodes(), 0);
    story.pass("3m");

    assert_eq!(story.attempts(&id), "dear running");
}

#[test]
fn a_long_job_that_cannot_resume_is_kept_off_spot() {
    let mut story = full_region();

    let id = story.submit("a", job("2h", "resumable: false, time: 2h, deadline: 3h"));
    story.pass("3h");

    assert_eq!(story.attempts(&id), "dear succeeded");
}

#[test]
fn when_spot_dries_up_the_job_falls_back_to_on_demand_in_time() {
    let mut story = full_region();
    let id = story.submit("a", job("2h", "gpus: 8, time: 2h, deadline: 4h").saving_every("30m"));

    story.pass("70m");
    story.offer("spot", 0, 2.0);
    story.pass("170m");

    assert_eq!(story.attempts(&id), "spot reclaimed, dear succeeded");
}

#[test]
fn a_cancel_or_a_restart_while_a_node_boots_leaves_no_lease() {
    for restarts in [false, true] {
        let mut story = full_region();
        let id = story.submit("a", job("1h", ""));
        story.pass("30s");
        assert_eq!(story.world.leased_nodes(), 1);

        story.cancel(&id);
        if restarts {
            story.world.restart_region(&name("a"));
        }
        story.pass("5m");

        assert_eq!(story.world.leased_nodes(), 0);
        assert!(story.world.stored(&name("a")).leases.is_empty());
    }
}

#[test]
fn on_demand_nodes_that_cost_nothing_are_taken_at_once() {
    let mut story = fleet().site("a", 1).cluster("slurm", "on-demand", 1, 0.0).start();
    story.submit("a", job("20h", "gpus: 8, class: development"));

    let id = story.submit("a", job("1h", "gpus: 8, time: 1h, deadline: 20h"));
    story.pass("2m");

    assert_eq!(story.attempts(&id), "slurm running");
}
