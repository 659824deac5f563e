//! Drains, maintenance and failing hardware.

use sunward_domain::JobState::*;

use crate::story::*;

#[test]
fn a_gang_on_a_drained_node_is_made_whole_elsewhere_or_released_whole() {
    for (nodes, attempts, ranks) in [(3, "a preempted, a running", 2), (2, "a preempted", 0)] {
        let mut story = fleet().site("a", nodes).start();
        let id = story.submit("a", job("9h", "nodes: 2, gpus: 8"));

        story.drain("a-0", false);
        story.pass("1m");
        story.world.restart_region(&name("a"));
        story.pass("1m");

        assert_eq!((story.attempts(&id).as_str(), story.world.live_ranks()), (attempts, ranks));
        story.undrain("a-0");
        assert_eq!(story.state(&id), Running);
    }
}

#[test]
fn a_drain_lets_a_job_that_cannot_resume_finish_unless_it_is_forced() {
    let mut story = fleet().site("a", 1).start();
    let fragile = story.submit("a", job("9h", "resumable: false"));

    story.drain("a", false);
    let newcomer = story.submit("a", job("9h", ""));
    story.pass("1h");
    assert_eq!([story.state(&fragile), story.state(&newcomer)], [Running, Pending]);
    assert_eq!(story.explain(&newcomer).0[0]["kind"], "closed");
    story.drain("a", true);
    story.pass("1m");

    assert_eq!(story.attempts(&fragile), "a preempted");
}

#[test]
fn a_drained_regions_work_moves_on_and_it_rents_nothing() {
    let mut story = fleet()
        .region("a")
        .cluster("own", "owned", 1, 0.0)
        .cluster("spot", "spot", 2, 0.1)
        .site("b", 1)
        .start();
    let id = story.submit("a", job("9h", ""));
    story.pass("10m");

    story.drain("a", false);
    story.submit("a", job("9h", "nodes: 2"));
    story.pass("10m");

    assert_eq!((story.attempts(&id).as_str(), story.world.leased_nodes()), ("own preempted, b running", 0));
}

#[test]
fn when_a_full_node_drops_to_six_gpus_nothing_new_lands_there_and_its_gang_goes_whole() {
    let mut story = fleet().site("a", 2).start();
    let stays = [(); 2].map(|()| story.submit("a", job("9h", "gpus: 6")));
    let gang = story.submit("a", job("9h", "nodes: 2, gpus: 2"));

    story.world.start_node_with(&name("a"), name("a-0"), |hardware| hardware.gpus = 6);
    story.pass("5m");
    let newcomers = [(); 2].map(|()| story.submit("a", job("9h", "gpus: 2")));

    assert_eq!(stays.map(|id| story.attempts(&id)), ["a running"; 2]);
    assert_eq!(story.attempts(&gang), "a lost");
    assert!(story.world.milli_gpus_in_use() <= 14_000);
    assert_eq!(story.state(&newcomers[1]), Pending);
}

const NIGHTLY: &str = "maintenance = [{ region = 'a', at = '02:30', lasts = '1h' }]";

#[test]
fn jobs_are_planned_around_a_maintenance_window() {
    let mut story = fleet().site("a", 1).policy(NIGHTLY).start();
    let fits = story.submit("a", job("2h", "time: 2h, resumable: false"));
    let too_long = story.submit("a", job("3h", "time: 3h, resumable: false"));
    assert!(story.try_update(&too_long, r#""time": "30h""#).is_err());
    assert_eq!(story.explain(&too_long).0.len(), 1);
    let resumable = story.submit("a", job("3h", ""));
    assert_eq!(story.prospect(&too_long).estimated_start, Some(story.world.now() + time("3h30m")));

    story.pass("2h30m");
    assert_eq!(story.world.live_ranks(), 0);
    story.pass("4h");

    assert_eq!(
        [fits, too_long, resumable].map(|id| story.attempts(&id)),
        ["a succeeded", "a succeeded", "a preempted, a succeeded"]
    );
    assert!(
        story
            .try_submit("a", job("1h", "resumable: false"))
            .unwrap_err()
            .message
            .contains("at most 23h apart")
    );
}

#[test]
fn a_daily_window_comes_once_a_day_in_its_own_zone_across_clock_changes_and_restarts() {
    let cases = [
        ("2026-03-28T00:00:00Z", ["03-28T01:28", "03-29T01:28", "03-30T00:28"]),
        ("2026-10-24T00:00:00Z", ["10-24T00:28", "10-25T00:28", "10-26T01:28"]),
    ];
    for (start, stops) in cases {
        let berlin = fleet()
            .topology("[[region]]\nname = 'a'\ntimezone = 'Europe/Berlin'")
            .cluster("a", "owned", 1, 0.0);
        let mut story = berlin.no_planner().policy(NIGHTLY).start_at(start);
        let id = story.submit("a", job("9d", "time: 9d"));

        for _ in 0..70 {
            story.pass("1h");
            story.world.restart_region(&name("a"));
        }

        let ends = story.status(&id).attempts.into_iter().filter_map(|attempt| attempt.ended_at);
        assert_eq!(ends.map(|end| end.to_string()[5..16].to_owned()).collect::<Vec<_>>(), stops);
    }
}
