//! Handoffs of jobs between regions.

use sunward_domain::JobState::*;
use sunward_domain::{Duration, JobId};
use sunward_protocol::api::ErrorCode;
use sunward_simulator::Faults;

use crate::story::*;

fn three_sites() -> Fleet {
    fleet().site("a", 1).site("b", 1).site("c", 1).no_planner()
}

fn kept_work(story: &Story, id: &JobId) -> Duration {
    story
        .world
        .ledger()
        .attempts
        .iter()
        .filter(|row| row.job == *id)
        .fold(Duration::ZERO, |sum, row| sum + row.kept)
}

#[test]
fn a_job_goes_round_the_regions_and_home_again_and_loses_no_work() {
    let mut story = three_sites().start();
    let id = story.submit("a", job("1h", "").with_data_gb(5));

    for to in ["b", "c", "a"] {
        story.pass("10m");
        story.migrate(&id, to);
    }
    story.pass("1h");

    assert_eq!(story.attempts(&id), "a migrated, b migrated, c migrated, a succeeded");
    assert_eq!(kept_work(&story, &id), time("1h"));
    assert!(["b", "c"].iter().all(|region| story.world.stored(&name(region)).jobs.is_empty()));
}

#[test]
fn the_job_runs_on_while_its_inputs_are_copied() {
    let mut story = three_sites().start();
    let id = story.submit("a", job("1h", "").with_data_gb(75));

    story.migrate(&id, "b");
    story.pass("9m");
    assert_eq!(story.attempts(&id), "a running");
    story.pass("2m");

    assert_eq!(story.attempts(&id), "a migrated, b running");
}

#[test]
fn a_job_is_not_stopped_for_a_target_that_has_no_room() {
    let mut story = three_sites().start();
    story.submit("b", job("2h", "gpus: 8, class: development"));
    let id = story.submit("a", job("1h", ""));

    story.migrate(&id, "b");
    story.pass("1h");

    assert_eq!(story.attempts(&id), "a succeeded");
    assert!(story.explain(&id).1.iter().any(|note| note["kind"] == "move_abandoned"));
}

#[test]
fn a_handoff_cut_off_after_the_job_has_stopped_resumes_it_where_it_was() {
    let mut story = three_sites().start();
    let id = story.submit("a", job("1h", ""));
    story.pass("10m");

    story.migrate(&id, "b");
    story.pass("5s");
    story.cut_hub();
    story.pass("70m");

    assert_eq!(story.attempts(&id), "a migrated, a succeeded");
    assert_eq!(kept_work(&story, &id), time("1h"));
}

#[test]
fn a_job_that_may_not_run_at_home_leaves_without_a_planner() {
    let mut story = three_sites().start();

    let id = story.submit("a", job("1m", "regions: [c]"));
    story.pass("2m");

    assert_eq!(story.attempts(&id), "c succeeded");
}

#[test]
fn a_job_never_leaves_its_jurisdiction_or_crosses_a_hub_outside_it() {
    let mut story = three_sites().start();
    let bound = story.submit("a", job("1h", "residency: a"));
    let roaming = story.submit("a", job("1h", "residency: earth"));
    for (id, why) in [(&bound, "outside the jurisdiction"), (&roaming, "crosses the hub")] {
        let error = story.try_migrate(id, "b").unwrap_err();
        assert_eq!(error.code, ErrorCode::Unsatisfiable, "{error}");
        assert!(error.message.contains(why), "{error}");
    }

    let mut story = three_sites().topology("[hub]\njurisdictions = ['earth']").start();
    let roaming = story.submit("a", job("1h", "residency: earth"));
    story.migrate(&roaming, "b");
    story.pass("1m");
    assert_eq!(story.attempts(&roaming), "a migrated, b running");
}

/// Runs a handoff 70 times, and interrupts it one second later each time. Messages take up to 3 s, so the
/// interruptions fall on different steps of the handoff.
fn at_each_step_of_a_handoff(
    mut interrupt: impl FnMut(&mut Story, &JobId),
    check: impl Fn(&mut Story, &JobId, u64),
) {
    for second in 0..70 {
        let mut story = three_sites().start();
        let id = story.submit("a", job("20m", "").with_data_gb(1));
        story.migrate(&id, "b");
        story.pass("2m");
        story.world.set_faults(Faults { seed: second, max_delay: time("3s"), ..Faults::default() });
        story.migrate(&id, "c");
        story.pass(&format!("{second}s"));
        interrupt(&mut story, &id);
        check(&mut story, &id, second);
    }
}

#[test]
fn a_cancel_takes_effect_at_every_step_of_a_handoff_and_across_a_restart() {
    let cancel_and_restart = |story: &mut Story, id: &JobId| {
        story.cancel(id);
        story.world.restart_region(&id.home);
    };
    at_each_step_of_a_handoff(cancel_and_restart, |story, id, second| {
        story.pass("3m");
        assert_eq!((story.state(id), story.world.live_ranks()), (Cancelled, 0), "after {second} s");
    });
}

#[test]
fn either_end_may_restart_at_every_step_of_a_handoff_and_the_job_finishes_once() {
    for region in ["b", "c"] {
        at_each_step_of_a_handoff(
            |story, _| story.world.restart_region(&name(region)),
            |story, id, second| {
                story.pass("30m");
                assert_eq!(
                    (story.state(id), story.world.completed()),
                    (Succeeded, 1),
                    "{region} after {second} s"
                );
            },
        );
    }
}

#[test]
fn start_and_handoff_messages_that_arrive_again_after_the_end_start_nothing() {
    for restarts_first in [false, true] {
        let mut story = three_sites().start();
        story.world.record_messages();
        let id = story.submit("a", job("5m", ""));
        story.pass("1m");
        story.migrate(&id, "b");
        story.pass("10m");
        if restarts_first {
            for site in ["a", "b"] {
                story.world.restart_region(&name(site));
                story.world.start_node(&name(site), name(&format!("{site}-0")));
            }
        }

        let recording = story.world.take_recording();
        story.world.repeat_messages(recording);
        story.pass("10m");

        assert_eq!(story.attempts(&id), "a migrated, b succeeded");
        assert_eq!(story.world.ledger().attempts.len(), 2);
        assert!(story.world.stored(&name("b")).jobs.is_empty());
    }
}

#[test]
fn a_copy_that_is_far_slower_than_the_topology_says_is_waited_for_while_it_gets_on() {
    let mut story = fleet().site("a", 1).site("b", 1).no_planner().start();
    let mut large = job("9h", "");
    large.program.checkpoint_bytes = 10_000_000_000;
    let id = story.submit("a", large);
    story.pass("10m");
    story.world.set_faults(sunward_simulator::Faults { copy_lag: 200.0, ..Default::default() });

    story.migrate(&id, "b");
    story.pass("20m");
    assert_eq!(story.attempts(&id), "a migrated");
    story.pass("6h");

    assert_eq!(story.attempts(&id), "a migrated, b running");
}

#[test]
fn a_save_that_is_slow_to_upload_is_waited_for() {
    let mut story = fleet().site("a", 1).site("b", 1).no_planner().start();
    let id = story.submit("a", job("9h", ""));
    story.pass("10m");
    let uploads = (node("a", "a-0"), sunward_protocol::agent::Address::Region(name("a")));
    story.world.set_faults(sunward_simulator::Faults { one_way_cuts: vec![uploads], ..Default::default() });

    story.migrate(&id, "b");
    story.pass("30m");
    story.world.heal();
    story.pass("5m");

    assert_eq!(story.attempts(&id), "a migrated, b running");
}
