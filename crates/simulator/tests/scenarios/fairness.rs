//! Shares, guarantees and limits.

use sunward_domain::JobState::*;
use sunward_domain::{JobId, Outcome};
use sunward_protocol::api::ErrorCode;

use crate::story::*;

fn two_teams(nodes: u32, a: &str, b: &str) -> Fleet {
    let team = |name: &str, rest: &str| {
        format!("{{ name = '{name}'{}{rest} }}", if rest.is_empty() { "" } else { ", " })
    };
    fleet().site("r", nodes).no_planner().policy(&format!("team = [{}, {}]", team("a", a), team("b", b)))
}

fn many(story: &mut Story, who: &str, count: usize, work: &str, yaml: &str) -> Vec<JobId> {
    (0..count).map(|_| story.submit("r", job(work, yaml).by(who))).collect()
}

fn running(story: &mut Story, ids: &[JobId]) -> usize {
    ids.iter().filter(|id| story.state(id) == Running).count()
}

fn hours_run(story: &Story, ids: &[JobId]) -> f64 {
    story
        .world
        .ledger()
        .attempts
        .iter()
        .filter(|row| ids.contains(&row.job))
        .map(|row| row.kept.as_hours())
        .sum()
}

fn preemptions(story: &mut Story, ids: &[JobId]) -> usize {
    ids.iter()
        .flat_map(|id| story.status(id).attempts)
        .filter(|attempt| attempt.outcome == Some(Outcome::Preempted))
        .count()
}

#[test]
fn saturating_teams_weighted_two_to_one_get_gpu_hours_within_five_percent_of_that() {
    for (nodes, asks, jobs) in
        [(1, "gpus: 1", 300), (1, "gpus: 4", 100), (2, "gpus: 2, resumable: false", 300)]
    {
        let mut story = two_teams(nodes, "weight = 2", "weight = 1").start();
        let a = many(&mut story, "a", jobs, "5m", asks);
        let b = many(&mut story, "b", jobs, "7m", asks);

        story.pass("4h");

        let ratio = hours_run(&story, &a) / hours_run(&story, &b);
        assert!((1.9..=2.1).contains(&ratio), "{asks}: {ratio}");
    }
}

#[test]
fn an_idle_teams_share_is_lent_and_comes_back_within_one_grace_period() {
    let mut story = two_teams(3, "weight = 2", "weight = 1").start();
    let a: Vec<_> =
        (0..30).map(|_| story.submit("r", job("9h", "grace: 1m").ignoring_the_signal().by("a"))).collect();
    story.pass("1h");
    assert_eq!(running(&mut story, &a), 24);

    let b = many(&mut story, "b", 12, "9h", "");
    story.pass("1m");

    assert_eq!([running(&mut story, &a), running(&mut story, &b)], [16, 8]);
    assert!(a.iter().any(|id| story.explain(id).1.iter().any(|note| note["why"]["rule"]["kind"] == "share")));
}

#[test]
fn of_two_equal_teams_that_each_want_two_of_three_gpus_one_runs() {
    let mut story = two_teams(1, "", "").start();
    story.world.start_node_with(&name("r"), name("r-0"), |hardware| hardware.gpus = 3);
    story.pass("1s");

    let ids = ["a", "b"].map(|team| story.submit("r", job("3h", "gpus: 2").by(team)));
    story.pass("2h");

    assert_eq!(ids.map(|id| story.attempts(&id)), ["r running", ""]);
}

#[test]
fn with_fixed_demand_freed_gpus_go_to_who_asked_and_preemptions_stop() {
    for (a_weight, b_weight, a_keeps) in
        [("1", "1", 4), ("0", "1", 0), ("10000000", "1", 8), ("1", "10000000", 1), ("0", "0", 8)]
    {
        let mut story =
            two_teams(2, &format!("weight = {a_weight}"), &format!("weight = {b_weight}")).start();
        let a = many(&mut story, "a", 10, "20h", "gpus: 2");
        let b = many(&mut story, "b", 10, "20h", "gpus: 2");

        story.pass("3h");

        assert_eq!(
            [running(&mut story, &a), running(&mut story, &b)],
            [a_keeps, 8 - a_keeps],
            "{a_weight}:{b_weight}"
        );
        assert_eq!([preemptions(&mut story, &a), preemptions(&mut story, &b)], [8 - a_keeps, 0]);
    }
}

#[test]
fn projects_and_users_share_their_teams_part_by_their_own_weights() {
    let team = "users = ['x', 'y'], user_weights = { x = 3 }, projects = { big = 3 }";
    for (first, second) in [(("a.x", ""), ("a.y", "")), (("a.y", "project: big"), ("a.y", ""))] {
        let mut story = two_teams(1, team, "").start();
        let [heavy, light] = [first, second].map(|(who, asks)| many(&mut story, who, 60, "10m", asks));

        story.pass("25m");

        assert_eq!([running(&mut story, &heavy), running(&mut story, &light)], [6, 2]);
    }
}

#[test]
fn a_share_is_of_whichever_resource_a_team_uses_most() {
    let mut story = two_teams(2, "", "").topology("cpus_per_node = 64").start();
    let hungry = many(&mut story, "a", 20, "10m", "cpus: 16");
    let lean = many(&mut story, "b", 20, "10m", "cpus: 4");

    story.pass("1m");

    // Four jobs of 16 CPUs use half of the CPUs, although they use only a quarter of the GPUs.
    assert_eq!(running(&mut story, &hungry), 4);
    assert!(running(&mut story, &lean) >= 8);
}

#[test]
fn past_usage_counts_survives_a_restart_and_fades() {
    for (pause, next) in [("1m", "b"), ("20h", "a")] {
        let mut story = two_teams(1, "", "").policy("queue.half_life = '2h'").start();
        story.submit("r", job("4h", "gpus: 8").by("a"));
        story.pass("4h");
        story.pass(pause);
        story.world.restart_region(&name("r"));
        story.submit("r", job("20m", "gpus: 8, resumable: false").by("b"));
        story.pass("1m");

        let ids = ["a", "b"].map(|team| story.submit("r", job("1h", "gpus: 8").by(team)));
        story.pass("30m");

        assert_eq!(story.state(&ids[usize::from(next == "b")]), Running, "after {pause}");
    }
}

#[test]
fn usage_in_another_region_counts_against_a_share_and_a_limit() {
    let mut story = two_teams(1, "limit = 20", "").site("far", 2).start();
    story.submit("far", job("9h", "nodes: 2, gpus: 8").by("a"));
    story.submit("r", job("10m", "gpus: 8, resumable: false"));
    story.pass("1m");
    let a = many(&mut story, "a", 8, "9h", "");
    let b = many(&mut story, "b", 8, "1h", "");

    story.pass("20m");
    assert_eq!([running(&mut story, &a), running(&mut story, &b)], [0, 8]);
    story.pass("1h");

    assert_eq!(running(&mut story, &a), 4);
    let why =
        serde_json::json!({"kind": "over_limit", "holder": "team a", "asked": 1, "used": 20, "limit": 20});
    assert_eq!(story.explain(&a[7]).0[0], why);
}

#[test]
fn only_preemptible_work_borrows_a_guarantee() {
    let mut story = two_teams(1, "", "guarantee = { r = 6 }").policy("queue.reclaim_shares = false").start();
    assert!(
        story
            .try_submit("r", job("1h", "gpus: 3, resumable: false").by("a"))
            .unwrap_err()
            .message
            .contains("borrowed")
    );
    let firm = many(&mut story, "a", 4, "9h", "resumable: false");
    let borrowers = many(&mut story, "a", 8, "9h", "class: training");
    assert_eq!(story.explain(&firm[3]).0[0]["kind"], "cannot_borrow");
    assert_eq!([running(&mut story, &firm), running(&mut story, &borrowers)], [2, 6]);

    let owners = many(&mut story, "b", 8, "9h", "");
    story.pass("1m");

    assert_eq!([running(&mut story, &firm), running(&mut story, &owners)], [2, 6]);
}

#[test]
fn inference_keeps_its_guarantee_and_development_bursts_only_to_its_limit() {
    let policy = "class.inference.guarantee.r = 8\nclass.development = { guarantee = { r = 2 }, limit = 6 }";
    let mut story = fleet().site("r", 2).policy(policy).start();
    let notebooks = many(&mut story, "a", 9, "9h", "class: development");
    let fragile = many(&mut story, "a", 9, "9h", "resumable: false");
    many(&mut story, "a", 9, "9h", "class: batch");

    let service = story.submit("r", job("9h", "class: inference, gpus: 8"));
    story.pass("1m");

    assert_eq!(
        [running(&mut story, &notebooks), running(&mut story, &fragile), running(&mut story, &[service])],
        [6, 2, 1]
    );
}

#[test]
fn a_full_queue_and_a_job_above_its_teams_limit_are_refused() {
    let mut story = two_teams(1, "max_queued = 3, limit = 4", "").start();
    let refusal = |story: &mut Story, asks| {
        story.try_submit("r", job("1m", asks).by("a")).err().map(|error| error.code)
    };

    assert_eq!(refusal(&mut story, "gpus: 8"), Some(ErrorCode::Unsatisfiable));
    assert_eq!(refusal(&mut story, "array: 0-3"), Some(ErrorCode::QueueFull));
    assert_eq!(
        [refusal(&mut story, "array: 0-2"), refusal(&mut story, "")],
        [None, Some(ErrorCode::QueueFull)]
    );
    story.pass("2m");
    assert_eq!(refusal(&mut story, ""), None);
}

#[test]
fn a_new_policy_takes_effect_on_jobs_that_wait() {
    let mut story = two_teams(1, "limit = 2", "").start();
    let ids = many(&mut story, "a", 8, "9h", "");
    assert_eq!(running(&mut story, &ids), 2);

    story
        .world
        .set_policy(sunward_formats::document::from_toml("team = [{ name = 'a', limit = 5 }]").unwrap());
    story.pass("0s");

    assert_eq!(running(&mut story, &ids), 5);
}

#[test]
fn two_teams_whose_cpus_pass_their_guarantees_do_not_evict_each_other() {
    let mut story =
        two_teams(1, "guarantee = { r = 4 }", "guarantee = { r = 4 }").topology("cpus_per_node = 64").start();

    let ids = ["a", "b"].map(|team| story.submit("r", job("9h", "cpus: 48").by(team)));
    story.pass("1h");

    assert_eq!(preemptions(&mut story, &ids), 0);
}

#[test]
fn a_job_too_large_for_its_teams_share_or_limit_does_not_hold_up_the_next() {
    for quota in ["guarantee = { r = 8 }", "limit = 16"] {
        let mut story = two_teams(2, quota, "").start();
        story.submit("r", job("9h", "").by("a"));
        many(&mut story, "b", 15, "9h", "");

        let [large, small] = ["nodes: 2, gpus: 8", ""].map(|asks| story.submit("r", job("9h", asks).by("a")));
        story.pass("1m");

        assert_eq!([story.state(&large), story.state(&small)], [Pending, Running], "{quota}");
    }
}

#[test]
fn a_queue_full_of_jobs_that_may_not_borrow_does_not_hide_those_that_may() {
    let mut story = two_teams(1, "", "guarantee = { r = 6 }").start();
    story.submit("r", job("9h", "array: 0-599, resumable: false").by("a"));

    let scavengers = many(&mut story, "a", 6, "9h", "class: batch");

    assert_eq!(running(&mut story, &scavengers), 6);
}

#[test]
fn mig_slices_do_not_stand_in_for_guaranteed_gpus() {
    let fleet = two_teams(1, "", "guarantee = { r = 4 }").cluster("slices", "owned", 1, 0.0);
    let mut story = fleet.topology("mig = true\ngpu_memory = '10G'").start();

    let whole = many(&mut story, "a", 8, "9h", "resumable: false");
    let sliced = many(&mut story, "a", 8, "9h", "resumable: false, gpu_memory: 5G");

    assert_eq!([running(&mut story, &whole), running(&mut story, &sliced)], [4, 8]);
}

#[test]
fn a_guarantee_and_a_deadline_do_not_take_the_same_gpus_from_each_other_for_ever() {
    let mut story = two_teams(1, "guarantee = { r = 8 }", "").site("elsewhere", 1).start();
    let [owner, hurried] = [("a", ""), ("b", "regions: [r]")].map(|(team, more)| {
        story.submit("r", job("1h", &format!("gpus: 8, time: 1h, deadline: 65m, {more}")).by(team))
    });

    story.pass("3h");

    assert_eq!([story.state(&owner), story.state(&hurried)], [Succeeded; 2]);
    assert!(preemptions(&mut story, &[owner, hurried]) <= 1);
}

#[test]
fn a_job_that_must_borrow_still_runs_once_it_has_had_all_its_restarts() {
    let mut story = two_teams(1, "guarantee = { r = 4 }", "").policy("jobs.max_restarts = 1").start();
    let borrower = story.submit("r", job("1h", "gpus: 8").by("b"));
    story.pass("10m");

    story.submit("r", job("5m", "gpus: 4").by("a"));
    story.pass("2h");

    assert_eq!(story.attempts(&borrower), "r preempted, r succeeded");
}
