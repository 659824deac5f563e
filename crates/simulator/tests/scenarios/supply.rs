//! Providers that do not say how many nodes they have, and sell out.

use sunward_domain::JobState::*;
use sunward_domain::reason::Refusal;
use sunward_simulator::MarketView;

use crate::story::*;

fn two_zones() -> Story {
    fleet().region("a").cluster("cheap", "spot", 4, 2.0).cluster("next", "spot", 4, 3.0).start()
}

fn refusals(story: &Story) -> usize {
    story.world.ledger().refusals.len()
}

#[test]
fn supply_that_nobody_has_asked_for_changes_no_decision() {
    let hash_of_effects = |view, unused_nodes: [u32; 3]| {
        let mut story = two_zones();
        story.world.set_market_view(view);
        story.world.start_hashing_effects();
        story.submit("a", job("5h", "gpus: 8"));
        for nodes in unused_nodes {
            story.pass("20m");
            story.offer("cheap", 1 + nodes, 2.0);
            story.offer("next", nodes, 3.0);
        }
        story.pass("1h");
        story.world.effects_hash().unwrap()
    };
    let hashes = |view| [[3, 3, 3], [0, 2, 0]].map(|nodes| hash_of_effects(view, nodes));

    let ([steady, changing], [told_steady, told_changing]) =
        (hashes(MarketView::Observed), hashes(MarketView::Announced));

    assert_eq!(steady, changing);
    assert_ne!(told_steady, told_changing);
}

#[test]
fn a_sold_out_zone_sends_a_job_to_the_next_at_once_and_is_used_again_when_it_recovers() {
    let mut story = two_zones();
    story.offer("cheap", 0, 2.0);

    let id = story.submit("a", job("20h", "gpus: 8, time: 20h, deadline: 40h"));
    story.pass("90s");
    assert_eq!(story.attempts(&id), "next running");
    assert!(story.explain(&id).1.iter().any(|note| note["kind"] == "refused" && note["cluster"] == "cheap"));
    story.pass("2h");
    assert_eq!(story.attempts(&id), "next running");
    story.offer("cheap", 4, 2.0);
    story.pass("15m");

    assert_eq!(story.attempts(&id), "next migrated, cheap running");
}

#[test]
fn a_sold_out_zone_is_asked_less_and_less_often_however_many_jobs_wait() {
    let mut story = fleet().region("a").cluster("spot", "spot", 64, 2.0).start();
    story.offer("spot", 0, 2.0);

    let ids = [(); 40].map(|()| story.submit("a", job("1h", "gpus: 8")));
    story.pass("2h");

    assert!((15..60).contains(&refusals(&story)), "{}", refusals(&story));
    assert_eq!(story.wait(&ids[0], "refused")["why"], "sold_out");
    assert_eq!(story.overview("a").clusters[0].refusal, Some(Refusal::SoldOut));
}

#[test]
fn half_a_gang_is_given_back_at_once() {
    let mut story = fleet().region("a").cluster("spot", "spot", 4, 2.0).start();
    story.offer("spot", 3, 2.0);

    let id = story.submit("a", job("1h", "nodes: 4, gpus: 8"));
    story.pass("3h");

    let leases = &story.world.ledger().leases;
    assert!(!leases.is_empty() && leases.iter().all(|lease| lease.end - lease.start < time("10s")));
    assert_eq!((story.state(&id), story.world.leased_nodes()), (Pending, 0));
}

#[test]
fn a_job_that_is_due_rents_in_another_region_if_its_own_is_sold_out() {
    let fleet = fleet().region("a").cluster("near", "on-demand", 1, 10.0);
    let mut story = fleet.region("b").cluster("far", "on-demand", 1, 12.0).start();
    story.offer("near", 0, 10.0);

    let id = story.submit("a", job("2h", "gpus: 8, time: 2h, deadline: 5h"));
    story.pass("5h");

    assert_eq!(story.attempts(&id), "far succeeded");
}

#[test]
fn once_on_demand_nodes_have_been_sold_out_jobs_ask_for_them_earlier() {
    let mut story = fleet().region("a").cluster("dear", "on-demand", 1, 10.0).start();
    let is_in_time_despite_an_outage = |story: &mut Story| {
        let id = story.submit("a", job("1h", "gpus: 8, time: 1h, deadline: 4h"));
        story.pass("170m");
        story.offer("dear", story.world.leased_nodes() as u32, 10.0);
        story.pass("40m");
        story.offer("dear", 1, 10.0);
        story.pass("30m");
        let is_in_time = story.state(&id) == Succeeded;
        story.pass("2h");
        is_in_time
    };

    assert_eq!([(); 2].map(|()| is_in_time_despite_an_outage(&mut story)), [false, true]);
}
