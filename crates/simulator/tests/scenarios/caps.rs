//! Spending caps. No node is rented beyond a cap, and no running job is stopped because of one.

use crate::story::*;

/// Two regions with only on-demand nodes, each of which costs $80 an hour.
fn renting(policy: &str) -> Story {
    let fleet =
        fleet().region("a").cluster("a", "on-demand", 4, 10.0).region("b").cluster("b", "on-demand", 4, 10.0);
    fleet.policy(&format!("renting.cap_period = 'day'\n{policy}")).start()
}

fn two_hours() -> Job {
    job("2h", "gpus: 8, time: 2h, class: development")
}

const TEAMS: &str = "team = [{ name = 'vision', cap = 400 }, { name = 'speech' }]";

#[test]
fn a_team_rents_up_to_its_cap_in_all_regions_together_and_again_the_next_day() {
    let mut story = renting(TEAMS);
    story.submit("a", two_hours());
    story.submit("b", two_hours());
    story.pass("15m");

    let over = story.submit("a", two_hours());
    let other = story.submit("a", two_hours().by("speech"));
    story.pass("23h");
    let why = story.wait(&over, "over_cap");
    assert_eq!([story.attempts(&over), story.attempts(&other)], ["", "a succeeded"]);
    story.pass("4h");

    // The team pays for two boots and two runs. The minutes in which the nodes were idle are charged to the
    // fleet.
    assert_eq!(
        (why["holder"].as_str(), why["spent"].as_f64().map(f64::round)),
        (Some("team vision"), Some(323.0))
    );
    assert_eq!(story.attempts(&over), "a succeeded");
}

#[test]
fn jobs_that_arrive_together_do_not_all_count_on_the_same_money() {
    let mut story = renting("renting.cap = 400");

    let ids = [(); 4].map(|()| story.submit("a", two_hours()));
    story.pass("20h");

    assert_eq!(ids.map(|id| story.attempts(&id)), ["a succeeded", "a succeeded", "", ""]);
}

#[test]
fn what_a_job_did_not_use_of_its_limit_is_free_for_the_next() {
    let mut story = renting("renting.cap = 400");

    let ids = [(); 3].map(|()| story.submit("a", job("10m", "gpus: 8, time: 4h, class: development")));
    story.pass("1h");

    assert_eq!(ids.map(|id| story.attempts(&id)), ["a succeeded"; 3]);
}

#[test]
fn the_spend_outlasts_a_restart_and_matches_the_leases() {
    let mut story = renting(TEAMS);
    story.submit("a", two_hours());
    story.pass("1h");

    story.world.restart_region(&name("a"));
    story.pass("2h");
    story.world.restart_region(&name("a"));

    let billed: f64 =
        story.world.ledger().leases.iter().map(|row| (row.end - row.start).as_hours() * 80.0).sum();
    let spent = story.plan("a").spend[0].spent_usd;
    assert!((spent - billed).abs() < 0.5, "{spent} {billed}");
}

#[test]
fn a_job_that_may_not_rent_is_still_sent_to_paid_for_gpus() {
    let fleet = fleet().site("a", 1).cluster("spot", "spot", 1, 0.01).site("b", 1);
    let mut story = fleet.policy("renting.cap = 0").start();
    story.submit("a", job("5h", "gpus: 8"));

    let id = story.submit("a", job("5h", "gpus: 8").with_data_gb(100));
    story.pass("20m");

    assert_eq!((story.attempts(&id).as_str(), story.world.leased_nodes()), ("b running", 0));
}

#[test]
fn a_longer_time_limit_must_fit_under_the_cap_too() {
    let mut story = renting(TEAMS);
    let id = story.submit("a", two_hours());
    story.pass("15m");

    let refusal = story.try_update(&id, r#""time": "9h""#).unwrap_err();

    assert!(refusal.message.contains("team vision has a cap of $400.00"), "{refusal}");
    story.update(&id, r#""time": "4h""#);
}

#[test]
fn what_another_region_has_committed_still_counts_after_midnight_and_a_restart_without_the_hub() {
    let mut story = renting("renting.cap = 2000");
    story.pass("23h");
    story.submit("b", job("20h", "gpus: 8, time: 20h, class: development"));
    story.pass("15m");

    story.cut_hub();
    story.world.restart_region(&name("a"));
    let id = story.submit("a", job("9h", "gpus: 8, time: 9h, class: development"));
    story.pass("2h");

    assert_eq!(story.wait(&id, "over_cap")["holder"], "the fleet");
}

#[test]
fn a_job_that_may_not_rent_preempts_at_once() {
    let fleet = fleet().site("a", 4).cluster("dear", "on-demand", 1, 10.0);
    let mut story = fleet.policy("renting.cap = 0\njobs = { save = '5m', restore = '10m' }").start();
    story.submit("a", job("20h", "nodes: 4, gpus: 8, time: 20h, deadline: 40h"));

    let id = story.submit("a", job("30m", "gpus: 8, class: development, time: 30m"));
    story.pass("1m");

    assert_eq!(story.attempts(&id), "a running");
}

#[test]
fn the_minute_before_a_restart_is_still_billed_to_the_team() {
    let mut story = renting(TEAMS);
    story.submit("a", two_hours());

    for _ in 0..100 {
        story.pass("50s");
        story.world.restart_region(&name("a"));
    }

    let spend = story.plan("a").spend;
    assert!(spend[0].spent_usd > 90.0, "{spend:?}");
    assert!(spend[1].spent_usd > 0.98 * spend[0].spent_usd, "{spend:?}");
}
