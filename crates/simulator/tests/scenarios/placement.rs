//! Which nodes a job gets, and how many.

use crate::story::*;

fn sizes(story: &mut Story, id: &sunward_domain::JobId) -> Vec<u16> {
    story.status(id).attempts.iter().map(|attempt| attempt.nodes).collect()
}

#[test]
fn a_job_finds_the_cluster_with_its_memory_its_labels_or_its_slices() {
    let fleet =
        fleet().region("r").cluster("slices", "owned", 1, 0.0).topology("mig = true\ngpu_memory = '10G'");
    let fleet = fleet.cluster("plain", "owned", 1, 0.0).topology("gpu_memory = '40G'");
    let mut story = fleet
        .cluster("fast", "owned", 1, 0.0)
        .topology("gpu_memory = '80G'\nlabels = { fabric = 'ib' }")
        .start();
    let cases = [
        ("", "plain"),
        ("gpu_memory: 8G", "slices"),
        ("gpu_memory: 30G, gpus: 0.5", "fast"),
        ("labels: {fabric: IB}", "fast"),
    ];

    for (asks, cluster) in cases {
        let id = story.submit("r", job("1h", asks));
        assert_eq!(story.attempts(&id), format!("{cluster} running"), "{asks}");
    }
}

#[test]
fn a_refusal_names_the_nearest_job_that_could_run() {
    let mut story = fleet().site("a", 4).topology("cpus_per_node = 64").start();
    let cases = [
        ("gpus: 16", "--gpus 8 --nodes 2"),
        ("gpus: 'a10:2'", "--gpus h100:2"),
        ("nodes: 9, cpus: 99", "--nodes 4 --cpus 64"),
    ];

    for (asks, nearest) in cases {
        let message = story.try_submit("a", job("1h", asks)).unwrap_err().message;
        assert!(message.ends_with(&format!("The nearest that could run: {nearest} in a")), "{message}");
    }
}

#[test]
fn a_gang_stays_in_one_rack() {
    let mut story = fleet().site("a", 4).topology("nodes_per_rack = 2").start();
    story.submit("a", job("1h", "gpus: 1"));

    story.submit("a", job("1m", "nodes: 2, gpus: 4"));
    story.pass("2m");

    assert_eq!(
        story.world.ledger().attempts[0].nodes.iter().map(|node| node.as_str()).collect::<Vec<_>>(),
        ["a-0", "a-1"]
    );
    story.submit("a", job("1h", "gpus: 7"));
    story.submit("a", job("1m", "nodes: 2, gpus: 4"));
    story.pass("2m");
    assert_eq!(
        story.world.ledger().attempts[1].nodes.iter().map(|node| node.as_str()).collect::<Vec<_>>(),
        ["a-2", "a-3"]
    );
}

#[test]
fn an_elastic_job_shrinks_before_anything_is_evicted_and_grows_back() {
    let mut story = fleet().site("a", 5).start();
    let batch = story.submit("a", job("9h", "gpus: 8, class: batch"));
    let elastic = story.submit("a", job("9h", "gpus: 8, nodes: 2-6"));
    story.pass("10m");

    let newcomer = story.submit("a", job("1h", "gpus: 8, nodes: 2"));
    story.pass("1m");
    assert_eq!(story.attempts(&newcomer), "a running");
    story.pass("70m");

    assert_eq!((sizes(&mut story, &elastic), story.attempts(&batch)), (vec![4, 2, 4], "a running".into()));
    assert_eq!(story.attempts(&elastic), "a resized, a resized, a running");
}

#[test]
fn an_elastic_job_keeps_to_its_teams_limit_and_does_not_restart_for_nothing() {
    let mut story = fleet().site("a", 5).policy("team = [{ name = 'vision', limit = 28 }]").start();

    let elastic = story.submit("a", job("9h", "gpus: 8, nodes: 1-5"));
    story.pass("3h");

    assert_eq!(sizes(&mut story, &elastic), [3]);
}

#[test]
fn preemption_spares_unsaved_work_and_spreads_the_pain() {
    let mut story = fleet().site("a", 3).start();
    let unsaved = story.submit("a", job("9h", "gpus: 8, class: batch, resumable: false"));
    let savers = [(); 2].map(|()| story.submit("a", job("9h", "gpus: 8, class: batch")));
    story.pass("1h");

    for _ in 0..4 {
        story.submit("a", job("1m", "class: development"));
        story.pass("5m");
    }

    assert_eq!([&unsaved, &savers[0], &savers[1]].map(|id| story.status(id).attempts.len()), [1, 3, 3]);
}
