//! Spot markets that change their prices, and take their nodes back.

use sunward_domain::Timestamp;
use sunward_protocol::agent::Market;

use crate::story::*;

/// Two regions that have only a spot market each, and a job that runs in the cheaper market.
fn running_on_spot(dear_usd: f64) -> (Story, sunward_domain::JobId) {
    let fleet = fleet().region("a").cluster("cheap", "spot", 1, 2.0);
    let mut story = fleet.region("b").cluster("dear", "spot", 1, dear_usd).start();
    let id = story.submit("a", job("20h", "gpus: 8, time: 20h, deadline: 40h").saving_every("30m"));
    story.pass("5m");
    assert_eq!(story.attempts(&id), "cheap running");
    (story, id)
}

#[test]
fn prices_that_cross_back_and_forth_by_a_few_percent_move_nothing() {
    let (mut story, id) = running_on_spot(2.1);

    for (here, there) in [(2.1, 1.95), (1.95, 2.1)].repeat(5) {
        story.offer("cheap", 1, here);
        story.offer("dear", 1, there);
        story.pass("45m");
    }

    assert_eq!(story.attempts(&id), "cheap running");
}

#[test]
fn a_price_that_doubles_moves_the_job() {
    let (mut story, id) = running_on_spot(2.1);
    story.pass("1h");

    story.offer("cheap", 1, 4.0);
    story.pass("5m");

    assert_eq!(story.attempts(&id), "cheap migrated, dear running");
}

#[test]
fn a_job_that_one_zone_reclaims_again_and_again_goes_elsewhere() {
    let (mut story, id) = running_on_spot(2.2);
    let reclaim = |story: &mut Story| {
        story.offer("cheap", 0, 2.0);
        story.offer("cheap", 1, 2.0);
        story.pass("50m");
    };
    story.offer("dear", 0, 2.2);
    (0..3).for_each(|_| reclaim(&mut story));
    story.offer("dear", 1, 2.2);

    (0..6).for_each(|_| reclaim(&mut story));

    let attempts = story.attempts(&id);
    assert!(attempts.ends_with("cheap reclaimed, dear running"), "{attempts}");
    assert_eq!(attempts.matches("dear").count(), 1, "{attempts}");
}

#[test]
fn a_job_whose_spot_node_vanishes_without_notice_is_requeued_after_the_timeout() {
    let (mut story, id) = running_on_spot(20.0);

    story.isolate(node("a", "cheap-1"));
    story.pass("55s");
    assert_eq!(story.attempts(&id), "cheap running");
    story.pass("5m");

    assert_eq!((story.attempts(&id).as_str(), story.world.leased_nodes()), ("cheap lost, cheap running", 1));
}

#[test]
fn a_small_job_that_can_wait_for_a_gap_does_not_open_a_node_alone() {
    let fleet = fleet().site("a", 1).cluster("spot", "spot", 1, 2.0).cluster("dear", "on-demand", 1, 10.0);
    let mut story = fleet.start();
    story.submit("a", job("2h", "gpus: 8, class: development"));

    let id = story.submit("a", job("3h", "time: 3h, deadline: 20h"));
    story.pass("6h");

    assert_eq!(story.attempts(&id), "a succeeded");
}

#[test]
fn work_is_spread_over_zones_that_cost_the_same() {
    let mut story = fleet().site("a", 0).cluster("x", "spot", 4, 2.0).cluster("y", "spot", 4, 2.0).start();

    let ids = [(); 4].map(|()| story.submit("a", job("5h", "gpus: 8, time: 5h, deadline: 20h")));
    story.pass("5m");

    assert_eq!(ids.map(|id| story.attempts(&id)), ["x running", "y running", "x running", "y running"]);
}

#[test]
fn a_job_in_a_zone_that_has_reclaimed_is_asked_for_checkpoints_more_often() {
    let (mut story, _) = running_on_spot(20.0);
    let asked_in_an_hour = |story: &mut Story| {
        let before = story.world.checkpoints_wanted();
        story.pass("1h");
        story.world.checkpoints_wanted() - before
    };
    let calm = asked_in_an_hour(&mut story);

    for _ in 0..3 {
        story.offer("cheap", 0, 2.0);
        story.offer("cheap", 1, 2.0);
        story.pass("35m");
    }

    assert_eq!((calm, asked_in_an_hour(&mut story)), (2, 4));
}

#[test]
fn a_price_that_doubles_moves_the_job_within_its_region_too() {
    let mut story = fleet().region("a").cluster("x", "spot", 1, 2.0).cluster("y", "spot", 1, 2.1).start();
    let id = story.submit("a", job("20h", "gpus: 8"));
    story.pass("1h");

    story.offer("x", 1, 4.0);
    story.pass("5m");

    assert_eq!((story.attempts(&id).as_str(), story.world.leased_nodes()), ("x migrated, y running", 1));
}

#[test]
fn markets_that_change_at_one_instant_do_so_before_any_lease_is_given_back() {
    let play = |drop_at: Option<Timestamp>| {
        let mut story = fleet().region("a").cluster("x", "spot", 2, 2.0).cluster("y", "spot", 0, 9.0).start();
        for (time, cluster) in drop_at.iter().flat_map(|time| [(*time, "y"), (*time, "x")]) {
            story.world.schedule_market(time, name(cluster), Market { nodes: 1, usd_per_gpu_hour: 2.0 });
        }
        story.submit("a", job("10m", "gpus: 8"));
        story.pass("5m");
        let newest = story.submit("a", job("5h", "gpus: 8"));
        story.pass("10m");
        (story.attempts(&newest), story.world.ledger().leases[0].end)
    };

    let (_, given_back_at) = play(None);

    assert!(play(Some(given_back_at)).0.starts_with("x reclaimed"));
}

#[test]
fn a_small_job_alone_on_a_node_does_not_move_for_jobs_that_cannot_join_it() {
    let fleet = fleet().site("a", 1).cluster("x", "spot", 1, 4.0).cluster("y", "spot", 1, 4.0);
    let mut story = fleet.cluster("dear", "on-demand", 1, 10.0).start();
    story.submit("a", job("20h", "gpus: 8, class: development"));
    let id = story.submit("a", job("9h", "time: 9h"));

    (0..8).for_each(|_| _ = story.submit("a", job("9h", "time: 9h, deadline: 90h, resumable: false")));
    story.pass("2h");

    assert_eq!(story.attempts(&id), "x running");
}
