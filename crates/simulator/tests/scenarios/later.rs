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
    assert_eq!(["cost", "cost_now"].map(|field| why[field].as_f64().unwrap().round()), [11.0, 65.0]);
    assert_eq!((story.attempts(&id).as_str(), story.world.ledger().leases.len()), ("a succeeded", 0));
}

#[test]
fn jobs_rent_only_for_the_work_that_the_paid_for_gpus_cannot_do_in_time() {
    for (jobs, rents) in [(2, false), (6, true)] {
        let mut story = busy(with_spot());

        (0..jobs).for_each(|_| _ = story.submit("a", job("4h", CAN_WAIT)));
        story.pass("5m");
        assert_eq!(story.world.leased_nodes() > 0, rents);
        story.pass("955m");

        assert_eq!(story.world.completed(), jobs + 1);
    }
}

#[test]
fn a_job_does_not_wait_for_hours_that_the_forecast_needs_or_its_deadline_lacks() {
    for (fleet, fields) in [
        (with_spot().forecast_rush("a", 2..20, 8.0), CAN_WAIT),
        (with_spot(), "gpus: 8, time: 4h, deadline: 5h"),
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
fn one_more_gpu_costs_less_where_it_is_idle_and_nears_the_rent_as_the_backlog_grows() {
    let prices_with = |backlog: usize| {
        let mut story = fleet().site("a", 1).cluster("dear", "on-demand", 9, 10.0).site("b", 1).start();
        story.submit("a", job("6h", "gpus: 8, time: 6h, class: development"));
        for _ in 0..backlog {
            story.submit("a", job("4h", CAN_WAIT));
        }
        story.pass("1m");
        ["a", "b"].map(|region| story.plan(region).hours[1].marginal_usd_per_gpu_hour)
    };

    let ([busy, idle], [short, _]) = (prices_with(0), prices_with(20));

    assert!(0.0 < idle && idle < busy / 2.0 && busy < 1.0, "{idle} {busy}");
    assert!((9.0..=10.0).contains(&short), "{short}");
}
