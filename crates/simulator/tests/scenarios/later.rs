//! Planning ahead: waiting out a peak, renting off-peak, and the marginal price of a GPU.

use crate::story::*;

const CAN_WAIT: &str = "gpus: 8, time: 4h, deadline: 16h";

/// Starts the fleet with a job that occupies one node of region `a` for three hours.
fn busy(fleet: Fleet) -> Story {
    let mut story = fleet.start();
    story.submit("a", job("3h", "gpus: 8, time: 3h, class: development"));
    story
}

fn with_spot() -> Fleet {
    fleet().site("a", 1).cluster("spot", "spot", 4, 2.0)
}

#[test]
fn a_job_waits_out_a_peak_rather_than_rent_and_says_what_that_saves() {
    let mut story = busy(with_spot());

    let id = story.submit("a", job("4h", CAN_WAIT));
    story.pass("1m");
    let why = story.wait(&id, "booked");
    story.pass("8h");

    assert_eq!([&why["cluster"], &why["starts_in"], &why["instead_of"]], ["a", "3h", "spot"]);
    assert_eq!((why["cost"].as_f64(), why["cost_now"].as_f64().map(f64::round)), (Some(0.0), Some(64.0)));
    assert_eq!((story.attempts(&id).as_str(), story.world.ledger().leases.len()), ("a succeeded", 0));
}

#[test]
fn the_same_hours_are_not_promised_twice() {
    let mut story = busy(with_spot());

    let ids = [(); 2].map(|()| story.submit("a", job("4h", CAN_WAIT)));
    story.pass("5m");

    assert_eq!(ids.map(|id| story.attempts(&id)), ["", "spot running"]);
}

#[test]
fn a_job_does_not_wait_for_hours_that_the_forecast_needs_or_its_deadline_lacks() {
    for (fleet, fields) in [
        (with_spot().forecast_rush("a", 2..20, 8.0), CAN_WAIT),
        (with_spot(), "gpus: 8, time: 4h, deadline: 7h"),
        (with_spot(), "gpus: 8, time: 4h"),
    ] {
        let mut story = busy(fleet);
        story.pass("1h");

        let id = story.submit("a", job("4h", fields));
        story.pass("5m");

        assert_eq!(story.attempts(&id), "spot running", "{fields}");
    }
}

#[test]
fn a_job_that_will_have_to_rent_does_so_in_the_last_off_peak_hours_before_it_must() {
    let night = "off_peak = { from = 22, until = 6, discount = 0.5 }";
    let mut story = fleet().region("a").cluster("dear", "on-demand", 1, 10.0).topology(night).start();

    let id = story.submit("a", job("2h", "gpus: 8, time: 2h, deadline: 40h"));
    story.pass("40h");

    let started = story.status(&id).attempts[0].started_at;
    assert!(started.to_string().starts_with("2026-06-02T04:0"), "{started}");
    assert!(story.explain(&id).1.iter().any(|note| note["why"]["kind"] == "off_peak"));
}

#[test]
fn a_job_waits_for_the_off_peak_price_of_spot() {
    let night = "off_peak = { from = 5, until = 12, discount = 0.5 }";
    let mut story = fleet().region("a").cluster("spot", "spot", 1, 2.0).topology(night).start();

    let id = story.submit("a", job("2h", "gpus: 8, time: 2h, deadline: 20h"));
    story.pass("299m");
    assert_eq!(story.attempts(&id), "");
    story.pass("5m");

    assert_eq!(story.attempts(&id), "spot running");
}

#[test]
fn one_more_gpu_costs_nothing_then_the_toll_and_then_the_rent() {
    let fleet = fleet()
        .site("a", 1)
        .cluster("spot", "spot", 1, 2.0)
        .cluster("dear", "on-demand", 9, 10.0)
        .site("b", 1);
    let mut story = fleet.start();
    story.submit("a", job("6h", "gpus: 8, time: 6h, class: development"));
    story.submit("b", job("3h", "gpus: 8, time: 3h, class: development"));
    story.pass("1m");

    let prices = |story: &mut Story, region| {
        let hours = story.plan(region).hours;
        [1, 4, 71].map(|hour| hours[hour].marginal_usd_per_gpu_hour)
    };

    assert_eq!([prices(&mut story, "a"), prices(&mut story, "b")], [[2.0, 2.5, 0.0], [2.0, 0.0, 0.0]]);
}
