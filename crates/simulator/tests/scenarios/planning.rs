//! The planner's advice, and how regions act on it.

use sunward_protocol::agent::Address;
use sunward_simulator::Faults;

use crate::story::*;

#[test]
fn a_waiting_job_takes_paid_for_gpus_elsewhere_before_spot_at_home() {
    let mut story = fleet().site("a", 1).cluster("spot", "spot", 2, 2.0).site("b", 1).start();
    story.submit("a", job("5h", "gpus: 8"));

    let ids = [(); 2].map(|()| story.submit("a", job("2h", "gpus: 8, time: 2h").with_data_gb(10)));
    story.pass("5m");

    assert_eq!(ids.map(|id| story.attempts(&id)), ["b running", "spot running"]);
}

#[test]
fn a_job_bound_to_its_jurisdiction_waits_beside_idle_gpus_elsewhere() {
    let mut story = fleet().site("a", 1).site("b", 1).start();
    story.submit("a", job("1h", "gpus: 8"));

    let id = story.submit("a", job("10m", "residency: a"));
    story.pass("71m");

    assert_eq!(story.attempts(&id), "a succeeded");
}

#[test]
fn a_short_job_with_much_data_is_not_worth_moving() {
    let mut story = fleet().site("a", 1).site("b", 1).start();
    story.submit("a", job("1h", "gpus: 8"));

    let id = story.submit("a", job("10m", "time: 10m").with_data_gb(100));
    story.pass("71m");

    assert_eq!(story.attempts(&id), "a succeeded");
}

#[test]
fn waiting_work_goes_to_the_region_whose_forecast_is_quiet() {
    for (busy, quiet) in [("b", "c"), ("c", "b")] {
        let mut story = fleet().site("a", 1).site("b", 1).site("c", 1).forecast_rush(busy, 3..9, 8.0).start();
        story.submit(busy, job("1m", ""));
        story.submit("a", job("9h", "gpus: 8"));
        story.pass("1h");

        let id = story.submit("a", job("6h", "gpus: 8"));
        story.pass("1m");

        assert_eq!(story.attempts(&id), format!("{quiet} running"));
    }
}

#[test]
fn a_running_job_leaves_just_before_the_morning_if_it_can_resume() {
    let mut story = fleet().site("a", 1).site("b", 2).forecast_rush("a", 4..12, 8.0).start();
    let movable = story.submit("a", job("20h", "gpus: 4"));
    let fragile = story.submit("a", job("20h", "gpus: 4, resumable: false"));

    story.pass("2h");
    assert_eq!(story.attempts(&movable), "a running");
    story.pass("110m");

    assert_eq!([story.attempts(&movable), story.attempts(&fragile)], ["a migrated, b running", "a running"]);
    assert!(story.explain(&movable).1.iter().any(|note| note["why"]["kind"] == "sunrise"));
}

#[test]
fn a_job_on_rented_nodes_moves_to_paid_for_ones_that_come_free() {
    let mut story = fleet().site("a", 1).cluster("spot", "spot", 1, 2.0).start();
    story.submit("a", job("1h", "gpus: 8"));

    let id = story.submit("a", job("5h", "gpus: 8"));
    story.pass("65m");

    assert_eq!(story.attempts(&id), "spot migrated, a running");
    assert_eq!(story.world.leased_nodes(), 0);
}

#[test]
fn a_region_whose_report_is_slow_is_waited_for_before_anything_is_rented() {
    for seed in 0..20 {
        let mut story = fleet().site("a", 1).cluster("spot", "spot", 2, 2.0).site("b", 1).start();
        story.submit("a", job("5h", "gpus: 8"));
        story.isolate(Address::Global);
        story.pass("1m");
        let id = story.submit("a", job("2h", "gpus: 8, time: 2h"));
        story.pass("1m");

        story.world.set_faults(Faults { seed, max_delay: time("2s"), ..Faults::default() });
        story.pass("5m");

        assert_eq!(story.attempts(&id), "b running", "seed {seed}");
    }
}

#[test]
fn a_few_trials_do_not_teach_that_no_job_is_worth_moving() {
    let mut story = fleet().site("a", 1).site("b", 1).start();
    (0..3).for_each(|_| _ = story.submit("a", job("1s", "")));
    story.pass("1m");
    story.submit("a", job("9h", "gpus: 8"));

    let id = story.submit("a", job("5h", "gpus: 8, time: 5h").with_data_gb(10));
    story.pass("5m");

    assert_eq!(story.attempts(&id), "b running");
}

#[test]
fn a_link_is_given_no_more_copies_than_its_budget() {
    let mut story = fleet().site("a", 1).site("b", 4).start();
    story.submit("a", job("20h", "gpus: 8"));

    // Copying each job's data to the other region takes 40 minutes.
    let ids = [(); 3].map(|()| story.submit("a", job("20h", "gpus: 8").with_data_gb(300)));
    story.pass("45m");
    assert_eq!(ids.each_ref().map(|id| story.attempts(id)), ["b running", "b running", ""]);
    story.pass("45m");

    assert_eq!(story.attempts(&ids[2]), "b running");
}

#[test]
fn a_region_that_has_lost_the_planner_rents_spot_nodes_by_the_same_calculation() {
    let mut story =
        fleet().site("a", 1).cluster("spot", "spot", 1, 2.0).cluster("dear", "on-demand", 1, 10.0).start();
    story.submit("a", job("23h", "gpus: 8, class: development"));
    story.isolate(Address::Global);

    let id = story.submit("a", job("4h", "gpus: 8, time: 4h, deadline: 9h"));
    story.pass("4m");
    assert_eq!(story.world.leased_nodes(), 0);
    story.pass("4m");

    assert_eq!(story.attempts(&id), "spot running");
}
