//! Placement constraints: datasets, latency and carbon.

use sunward_domain::Duration;
use sunward_protocol::agent::Address;
use sunward_protocol::api::ErrorCode;

use crate::story::*;

/// Three regions and a dataset of 100 GiB. A copy between regions takes a quarter of an hour, and costs about
/// $10.
fn with_dataset(places: &str) -> Story {
    let dataset = format!("[[dataset]]\nname = 'web'\nsize = '100G'\nprefetch = 'copy'\n{places}");
    fleet().site("a", 1).site("b", 1).site("c", 1).topology(&dataset).start()
}

#[test]
fn a_job_goes_to_its_data_and_then_waits_there_beside_idle_gpus_elsewhere() {
    let mut story = with_dataset("replicas = { c = '/web' }");

    let ids = [(); 2].map(|()| story.submit("a", job("2h", "gpus: 8, datasets: [web]")));
    story.pass("1h");

    assert_eq!(ids.map(|id| story.attempts(&id)), ["c running", ""]);
    assert_eq!(
        story.try_submit("a", job("1h", "datasets: [wbe]")).unwrap_err().code,
        ErrorCode::InvalidRequest
    );
}

#[test]
fn a_dataset_is_fetched_once_enough_work_waits_for_it_and_only_once() {
    let mut story = with_dataset("replicas = { a = '/web' }\nprefetch_to = { b = '/copy' }");
    story.submit("a", job("20h", "gpus: 8"));
    let brief = story.submit("a", job("10m", "time: 10m, datasets: [web]"));
    story.pass("1h");
    assert_eq!(story.world.ledger().egress.0, 0.0);

    let long = story.submit("a", job("5h", "gpus: 4, time: 5h, datasets: [web]"));
    story.pass("10m");
    assert_eq!(story.attempts(&long), "");
    story.pass("20m");
    story.world.restart_region(&name("b"));
    let next = story.submit("b", job("1h", "datasets: [web]"));
    story.pass("1m");

    assert_eq!(
        [&brief, &long, &next].map(|id| story.attempts(id)),
        ["b succeeded", "b running", "b running"]
    );
    assert_eq!(story.world.ledger().egress.0.round(), 10.0);
}

#[test]
fn a_running_job_goes_on_while_its_dataset_crosses() {
    let mut story = with_dataset("replicas = { a = '/web' }\nprefetch_to = { b = '/copy' }");
    let id = story.submit("a", job("5h", "datasets: [web]"));

    story.migrate(&id, "b");
    story.pass("10m");
    assert_eq!(story.attempts(&id), "a running");
    story.pass("10m");

    assert_eq!(story.attempts(&id), "a migrated, b running");
    assert_eq!(story.try_migrate(&id, "c").unwrap_err().code, ErrorCode::Unsatisfiable);
}

#[test]
fn a_job_that_must_stay_at_home_has_its_data_fetched_and_a_failed_fetch_is_tried_again() {
    let mut story = with_dataset("replicas = { a = '/web' }\nprefetch_to = { b = '/copy' }");
    story.cut_hub();
    let id = story.submit("b", job("5h", "datasets: [web], class: development"));
    story.pass("15m");
    assert_eq!(story.wait(&id, "fetching")["failure"], "the network is down");

    story.world.set_faults(Default::default());
    story.pass("20m");

    assert_eq!(story.attempts(&id), "b running");
}

#[test]
fn a_job_with_a_latency_bound_goes_only_where_the_link_is_known_to_be_near_enough() {
    let link =
        |to, more| format!("[[link]]\nfrom = 'a'\nto = '{to}'\nusd_per_gb = 0\ngbit_per_s = 1\n{more}\n");
    let links = link("b", "") + &link("c", "latency = '150ms'") + &link("d", "latency = '40ms'");
    let mut story = fleet().site("a", 1).site("b", 1).site("c", 1).site("d", 1).topology(&links).start();

    let ids = [(); 3].map(|()| story.submit("a", job("2h", "gpus: 8, max_latency: 80ms")));
    story.pass("1h");

    assert_eq!(ids.map(|id| story.attempts(&id)), ["a running", "d running", ""]);
}

#[test]
fn a_job_moves_to_a_cleaner_grid_once_carbon_has_a_price_that_repays_the_move() {
    for (usd_per_tonne, expected) in [(0, "a running"), (5, "a running"), (200, "a migrated, c running")] {
        let fleet = fleet().site("a", 1).site("b", 1).site("c", 1);
        let mut story = fleet.policy(&format!("planner.carbon_usd_per_tonne = {usd_per_tonne}")).start();
        let yesterday = story.world.now() - Duration::hours(24);
        // Region `b` has no carbon data, and the planner must not treat it as clean.
        for (region, grams) in [("a", 600.0), ("c", 50.0)] {
            story.world.set_carbon(&name(region), [(yesterday, grams)].into_iter().collect());
        }

        let id = story.submit("a", job("20h", "gpus: 8"));
        story.pass("2h");

        assert_eq!(story.attempts(&id), expected, "at ${usd_per_tonne}");
    }
}

#[test]
fn a_job_whose_replica_is_out_of_reach_has_a_copy_made_at_home() {
    let mut story = with_dataset("replicas = { a = '/web' }\nprefetch_to = { b = '/copy' }");
    story.isolate(Address::Region(name("a")));

    let id = story.submit("b", job("5h", "datasets: [web]"));
    story.pass("1h");

    assert_eq!(story.attempts(&id), "b running");
}

#[test]
fn one_job_has_one_copy_made_though_several_regions_could_take_it() {
    let mut story = with_dataset("replicas = { a = '/web' }\nprefetch_to = { b = '/copy', c = '/copy' }");
    story.submit("a", job("20h", "gpus: 8"));
    story.submit("a", job("5h", "gpus: 8, time: 5h, datasets: [web]"));
    story.pass("1m");

    story.submit("b", job("10m", "gpus: 8"));
    story.pass("1h");

    assert_eq!(story.world.ledger().egress.0.round(), 10.0);
}

#[test]
fn a_carbon_price_in_a_changed_policy_reaches_the_running_planner() {
    let mut story = fleet().site("a", 1).site("c", 1).start();
    let yesterday = story.world.now() - Duration::hours(24);
    for (region, grams) in [("a", 600.0), ("c", 50.0)] {
        story.world.set_carbon(&name(region), [(yesterday, grams)].into_iter().collect());
    }
    let id = story.submit("a", job("20h", "gpus: 8"));
    story.pass("1h");

    let policy = "timing.heartbeat = '5s'\ntiming.plan_every = '10s'\nplanner.carbon_usd_per_tonne = 200";
    story.world.set_policy(sunward_formats::document::from_toml(policy).unwrap());
    story.pass("1h");

    assert_eq!(story.attempts(&id), "a migrated, c running");
}
