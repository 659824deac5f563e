//! What keeps working while parts of the fleet are down.

use sunward_domain::JobState::*;
use sunward_protocol::agent::Address;
use sunward_simulator::Faults;

use crate::story::*;

#[test]
fn with_the_hub_down_for_an_hour_nothing_stops_and_regions_take_new_work() {
    let mut story = fleet().site("a", 1).site("b", 1).start();
    let away = story.submit("a", job("30m", "regions: [b]"));
    let at_home = story.submit("a", job("2h", ""));
    story.pass("1m");

    story.cut_hub();
    let fresh = ["a", "b"].map(|home| story.submit(home, job("10m", "")));
    story.pass("1h");
    assert_eq!(fresh.map(|id| story.state(&id)), [Succeeded; 2]);
    assert_eq!(story.state(&away), Running, "its home has not heard");
    story.world.heal();
    story.pass("1m");

    assert_eq!([story.attempts(&away), story.attempts(&at_home)], ["b succeeded", "a running"]);
}

#[test]
fn with_the_planner_down_a_region_still_rents_in_time_for_a_deadline() {
    let mut story = fleet().site("a", 1).cluster("dear", "on-demand", 1, 10.0).site("b", 1).start();
    story.isolate(Address::Global);
    story.submit("a", job("9h", "gpus: 8, class: development"));

    let id = story.submit("a", job("1h", "time: 1h, deadline: 2h"));
    story.pass("2h");

    assert_eq!(story.attempts(&id), "dear succeeded");
}

#[test]
fn a_region_that_is_away_for_an_hour_finds_its_jobs_as_they_were() {
    let mut story = fleet().site("a", 2).start();
    let long = story.submit("a", job("2h", "nodes: 2").saving_every("10m"));
    let short = story.submit("a", job("10m", ""));

    story.isolate(Address::Cluster(name("a"), name("a")));
    story.pass("1h");
    story.world.heal();
    story.world.restart_region(&name("a"));
    story.pass("1m");

    assert_eq!([story.attempts(&long), story.attempts(&short)], ["a running", "a succeeded"]);
}

#[test]
fn a_cut_off_nodes_job_restarts_and_the_old_attempt_is_killed_and_its_checkpoint_refused() {
    let mut story = fleet().site("a", 2).start();
    let id = story.submit("a", job("2h", "").saving_every("10m"));
    story.pass("15m");

    story.isolate(node("a", "a-0"));
    story.pass("8m");
    assert_eq!((story.attempts(&id).as_str(), story.world.live_ranks()), ("a lost, a running", 2));
    story.world.heal();
    story.pass("30s");

    assert_eq!(story.world.live_ranks(), 1);
    assert_eq!(story.status(&id).kept, time("10m"));
}

#[test]
fn a_restarted_agent_adopts_its_job() {
    let mut story = fleet().site("a", 1).start();
    let id = story.submit("a", job("10m", ""));

    story.pass("5m");
    story.world.start_node(&name("a"), name("a-0"));
    story.pass("6m");

    assert_eq!(story.attempts(&id), "a succeeded");
}

#[test]
fn a_node_that_comes_back_with_an_empty_disk_does_not_run_an_attempt_again() {
    let mut story = fleet().site("a", 1).start();
    let id = story.submit("a", job("10m", ""));
    story.pass("5m");

    story.world.destroy_node(&node("a", "a-0"));
    story.world.start_node(&name("a"), name("a-0"));
    story.pass("11m");

    assert_eq!(story.attempts(&id), "a lost, a succeeded");
}

#[test]
fn a_time_limit_and_a_node_timeout_still_fire_after_the_region_restarts() {
    let mut story = fleet().site("a", 3).start();
    let limited = story.submit("a", job("1h", "gpus: 8, time: 10m"));
    let orphan = story.submit("a", job("1h", "gpus: 8"));
    story.pass("9m");
    story.world.destroy_node(&node("a", "a-1"));
    story.pass("30s");

    story.world.restart_region(&name("a"));
    story.pass("90s");

    assert_eq!([story.attempts(&limited), story.attempts(&orphan)], ["a timed-out", "a lost, a running"]);
}

#[test]
fn an_exclusive_job_on_a_node_that_is_cut_off_is_dead_before_it_starts_again() {
    let mut story = fleet().site("a", 2).no_planner().start();
    let [plain, exclusive] =
        ["gpus: 4", "gpus: 4, exclusive: true"].map(|yaml| story.submit("a", job("1h", yaml)));
    story.pass("10m");

    story.isolate(node("a", "a-0"));
    story.pass("90s");

    assert_eq!([&plain, &exclusive].map(|id| story.attempts(id)), ["a lost, a running", "a running"]);
    assert_eq!(story.world.live_ranks(), 2, "both of the plain job's, and none of the exclusive one's");
    story.pass("1m");
    assert_eq!(story.attempts(&exclusive), "a lost, a running");
}

#[test]
fn an_exclusive_job_outlasts_short_restarts_of_its_region_and_its_agent() {
    let mut story = fleet().site("a", 2).no_planner().start();
    let id = story.submit("a", job("1h", "nodes: 2, exclusive: true"));

    for process in [Address::Region(name("a")), node("a", "a-1")] {
        story.pass("5m");
        story.world.kill_process(&process, time("30s"));
    }
    story.pass("1h");

    assert_eq!(story.attempts(&id), "a succeeded");
}

#[test]
fn when_most_nodes_fall_silent_together_few_of_their_jobs_are_restarted() {
    let mut story = fleet().site("a", 20).no_planner().start();
    let ids = [(); 20].map(|()| story.submit("a", job("1h", "gpus: 8")));

    let isolated = (0..16).map(|index| node("a", &format!("a-{index}"))).collect();
    story.world.set_faults(Faults { isolated, ..Faults::default() });
    story.pass("100s");
    story.world.heal();
    story.pass("1m");

    assert_eq!(ids.iter().filter(|id| story.attempts(id) != "a running").count(), 3);
}
