//! The demand that a region records, and its use of demand forecasts.

use sunward_domain::demand::PastJob;
use sunward_domain::{Class, Gpus};
use sunward_protocol::api::RegionForecast;
use sunward_scheduler::region::{Request, Response};

use crate::story::*;

fn live(story: &mut Story) -> RegionForecast {
    let Ok(Response::Forecast(forecast)) = story.operate(|| Request::Forecast(None)) else { panic!() };
    *forecast
}

/// A development job of the team `vision`, on eight GPUs.
fn past_job(story: &Story, ago: &str, ran: &str, limit: &str) -> PastJob {
    PastJob {
        submitted_at: story.world.now() - time(ago),
        team: name("vision"),
        class: Class::Development,
        gpus: Gpus::whole(8),
        ran: time(ran),
        limit: time(limit),
        due_in: None,
    }
}

#[test]
fn arrivals_are_recorded_by_class_and_gpu_model_and_survive_a_restart() {
    let mut story = fleet().site("a", 1).start();
    story.submit("a", job("1m", "gpus: 2, class: development"));
    story.pass("1h");
    story.submit("a", job("1m", "gpus: 'h100:4'"));
    story.submit("a", job("1m", "gpus: 1"));
    story.pass("61m");

    story.world.restart_region(&name("a"));

    let live = live(&mut story);
    assert_eq!((live.past.urgent, live.past.flexible), (vec![2.0, 0.0], vec![0.0, 5.0]));
    let totals: Vec<_> =
        live.last_week.iter().map(|total| (total.gpu_model.as_deref(), total.gpus)).collect();
    assert_eq!(totals.len(), 3, "{totals:?}");
    assert!(totals.contains(&(Some("H100"), 4.0)), "{totals:?}");
}

#[test]
fn the_days_between_an_imported_history_and_now_are_not_taken_for_a_lull() {
    let mut story = fleet().site("a", 1).start();
    let jobs: Vec<_> =
        (3 * 24..12 * 24).rev().map(|hours| past_job(&story, &format!("{hours}h"), "1m", "1h")).collect();

    (0..2).for_each(|_| story.world.import_history(&name("a"), jobs.clone()));
    story.pass("1s");

    assert_eq!(live(&mut story).past.urgent, [8.0; 168]);
}

#[test]
fn an_hour_far_from_its_forecast_raises_a_notice() {
    let mut story = fleet().site("a", 8).forecast_rush("a", 27..28, 50.0).start();
    story.pass("25h");
    story.submit("a", job("1m", "gpus: 8, nodes: 4, class: development"));
    story.pass("4h");

    let notices: Vec<_> = live(&mut story).notices.into_iter().map(|notice| notice.text).collect();

    assert_eq!(
        notices,
        [
            "unusual demand: urgent jobs asked for 32 GPUs in an hour, against a forecast of 0",
            "unusual demand: urgent jobs asked for 0 GPUs in an hour, against a forecast of 50"
        ]
    );
}

#[test]
fn nodes_are_warm_for_a_rise_that_the_paid_for_gpus_cannot_take_and_go_back_after() {
    let fleet = fleet().site("a", 1).cluster("dear", "on-demand", 4, 10.0).policy("renting.warm_nodes = 2");
    let mut story = fleet.forecast_rush("a", 2..3, 16.0).start();
    story.submit("a", job("9h", "gpus: 8, class: development, time: 9h"));
    story.pass("110m");
    assert_eq!(story.world.leased_nodes(), 0);
    story.pass("10m");
    assert_eq!(story.world.leased_nodes(), 2);

    let ids = [(); 3].map(|()| story.submit("a", job("10m", "gpus: 8, class: development")));
    story.pass("5s");

    assert_eq!(ids.map(|id| story.attempts(&id)), ["dear running", "dear running", ""]);
    story.pass("70m");
    assert_eq!(story.world.leased_nodes(), 0);
}

#[test]
fn no_node_is_warmed_while_paid_for_gpus_would_do_or_unless_the_policy_allows_it() {
    for (nodes, policy) in [(4, "renting.warm_nodes = 2"), (1, "")] {
        let fleet = fleet().site("a", nodes).cluster("dear", "on-demand", 4, 10.0).policy(policy);
        let mut story = fleet.forecast_rush("a", 2..3, 16.0).start();

        story.pass("4h");

        assert_eq!(story.world.ledger().leases.len() + story.world.leased_nodes(), 0);
    }
}

#[test]
fn run_times_are_predicted_from_the_same_limit_then_from_the_team_and_then_from_the_region() {
    for (team, limit, expected) in
        [("vision", "4h", "3h"), ("vision", "10h", "190m"), ("speech", "10h", "436m")]
    {
        let mut story = fleet().site("a", 1).start();
        let runs = [("3h", "4h"); 5].into_iter().chain([("6m", "1h"); 10]);
        let jobs = runs.map(|(ran, limit)| past_job(&story, "9h", ran, limit)).collect();
        story.world.import_history(&name("a"), jobs);
        let start = story.world.now();

        story.submit("a", job("4h", &format!("gpus: 8, class: development, time: {limit}")).by(team));
        let next = story.submit("a", job("1h", "gpus: 8"));

        let wait = story.prospect(&next).estimated_start.unwrap() - start;
        assert_eq!(wait.per(time("1m")).round(), time(expected).per(time("1m")), "{team} {limit}");
    }
}

#[test]
fn the_forecast_load_is_divided_among_gpu_models_as_the_past_demand_was() {
    let a100 = "[[region.cluster]]\nname = 'old'\npurchase = 'owned'\ngpu_model = 'A100'\ngpus_per_node = 8\nnodes = 4";
    let mut story = fleet().site("a", 4).topology(a100).forecast_rush("a", 3..30, 8.0).start();
    story.submit("a", job("10m", "gpus: 'h100:6', class: development"));
    story.submit("a", job("10m", "gpus: 'a100:2', class: development"));
    story.pass("130m");

    let load = live(&mut story).load_by_model;

    assert!(load["A100"][10] > 0.0, "{load:?}");
    assert_eq!((load["H100"][10] / load["A100"][10]).round(), 3.0);
}
