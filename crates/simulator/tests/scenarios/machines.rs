//! Faults that node agents detect on their machines, and the capabilities that the topology gives nodes.

use sunward_domain::JobState;
use sunward_protocol::agent::GpuFault;
use sunward_scheduler::node::Event;

use crate::story::*;

fn tell(story: &mut Story, name: &str, event: Event) {
    story.world.tell_node(node("a", name), event);
    story.pass("1m");
}

fn fault(gpu: u16, is_fatal: bool) -> Event {
    Event::Devices {
        gpus: 8,
        faults: vec![GpuFault { gpu, why: "Xid 48".into(), is_fatal, is_quarantine: is_fatal }],
    }
}

#[test]
fn a_faulty_gpu_loses_its_job_and_gets_no_other_until_it_is_mended() {
    let mut story = fleet().site("a", 1).no_planner().start();
    let [struck, neighbour] = ["gpus: 2", "gpus: 4"].map(|yaml| story.submit("a", job("1h", yaml)));

    tell(&mut story, "a-0", fault(1, true));
    let waiting = story.submit("a", job("1h", "gpus: 2"));
    story.pass("1m");

    assert_eq!(
        [&struck, &neighbour, &waiting].map(|id| story.attempts(id)),
        ["a lost, a running", "a running", ""]
    );
    let cluster = story.overview("a").clusters.remove(0);
    assert_eq!(
        format!("{} of {}, {}", cluster.gpus_used, cluster.gpus_ready, cluster.faults[0].why),
        "6 of 7, Xid 48"
    );
    tell(&mut story, "a-0", Event::Devices { gpus: 8, faults: Vec::new() });
    assert_eq!(story.attempts(&waiting), "a running");
}

#[test]
fn a_second_quarantine_spends_a_retry_unless_the_job_has_run_long_enough_to_meet_one_by_chance() {
    for (retries, between, expected) in [
        (0, "1m", "a lost, a lost"),
        (1, "1m", "a lost, a lost, a running"),
        (0, "130h", "a lost, a lost, a running"),
    ] {
        let mut story = fleet().site("a", 3).no_planner().start();
        let id = story.submit("a", job("200h", &format!("gpus: 8, time: 300h, retries: {retries}")));

        tell(&mut story, "a-0", fault(0, true));
        story.pass(between);
        tell(&mut story, "a-1", fault(0, true));

        assert_eq!(story.attempts(&id), expected);
        let is_blamed = story.status(&id).summary.reason.contains("has had a GPU quarantined before");
        assert_eq!(is_blamed, story.state(&id) == JobState::Failed);
    }
}

#[test]
fn a_job_with_several_models_runs_on_any_of_them_and_moves_to_no_other() {
    let cluster = |name: &str, model: &str| {
        format!(
            "[[region.cluster]]\nname = '{name}'\npurchase = 'owned'\ngpu_model = '{model}'\ngpus_per_node = 8\nnodes = 1"
        )
    };
    let fleet = fleet().site("a", 1).region("b").topology(&cluster("b", "L4"));
    let mut story = fleet.region("c").topology(&cluster("c", "A100")).no_planner().start();
    let ids = [(); 3].map(|()| story.submit("a", job("10h", "gpus: 'h100,a100:8'")));
    story.pass("10m");
    assert_eq!(story.attempts(&ids[0]), "a running");

    let refusal = story.try_migrate(&ids[0], "b").unwrap_err().message;
    story.migrate(&ids[0], "c");
    story.pass("30m");

    assert!(refusal.contains("asks for h100 or a100, and the cluster has L4"), "{refusal}");
    assert_eq!(ids.map(|id| story.attempts(&id)), ["a migrated, c running", "a running", ""]);
}

#[test]
fn a_gpu_that_only_cannot_be_watched_keeps_its_job() {
    let mut story = fleet().site("a", 1).no_planner().start();
    let [running, waiting] = [(); 2].map(|()| story.submit("a", job("10m", "gpus: 8")));

    tell(&mut story, "a-0", fault(0, false));
    story.pass("1h");

    assert_eq!([&running, &waiting].map(|id| story.attempts(id)), ["a succeeded", ""]);
}

#[test]
fn a_process_that_cannot_be_killed_keeps_its_gpus_but_not_its_job() {
    let mut story = fleet().site("a", 1).no_planner().start();
    let mut doomed = job("1h", "gpus: 2");
    doomed.program.on_signal = sunward_simulator::OnSignal::Hangs;
    let id = story.submit("a", doomed);

    tell(&mut story, "a-0", fault(0, true));
    story.pass("5m");

    assert_eq!(story.attempts(&id), "a lost, a running");
    let faults = story.overview("a").clusters.remove(0).faults;
    assert_eq!(
        faults.iter().map(|fault| fault.why.as_str()).collect::<Vec<_>>(),
        ["Xid 48", "a process that cannot be killed has it"]
    );
}

#[test]
fn a_notice_has_a_gang_save_and_the_node_given_back() {
    let mut story = fleet().region("a").cluster("spot", "spot", 3, 1.0).no_planner().start();
    let gang = story.submit("a", job("2h", "gpus: 8, nodes: 2"));
    story.pass("20m");

    tell(&mut story, "spot-1", Event::Notice);
    story.pass("3m");

    assert_eq!(story.attempts(&gang), "spot reclaimed, spot running");
    assert!(story.status(&gang).kept > time("15m"));
    assert!(!story.overview("a").clusters[0].leases.contains(&name("spot-1")));
}

#[test]
fn a_job_goes_to_where_its_secret_and_its_mount_are() {
    let fleet = fleet().site("a", 1).topology("containers = 'none'").site("b", 1).site("c", 1);
    let fleet = fleet.topology(
        "mounts.data.path = '/data'\n[[secret]]\nname = 'token'\nteams = ['vision']\nregions = ['b']",
    );
    let mut story = fleet.no_planner().start();

    let ids = ["secrets: {KEY: token}", "image: x, mounts: {data: /in}"]
        .map(|yaml| story.submit("a", job("1h", yaml)));
    story.pass("1m");

    assert_eq!(ids.map(|id| story.attempts(&id)), ["b running", "c running"]);
    let mut refusal = |job| story.try_submit("a", job).unwrap_err().message;
    assert!(
        refusal(job("1h", "secrets: {KEY: token}").by("speech")).contains("team speech has no secret token")
    );
    assert!(
        refusal(job("1h", "image: x, mounts: {etc: /etc}"))
            .contains("has no mount named etc; it has [\"data\"]")
    );
    assert!(refusal(job("1h", "image: x, regions: [a]")).contains("does not run containers"));
}

#[test]
fn a_plain_job_goes_to_pods_only_if_it_wants_its_mount_where_they_have_it() {
    let pods = "provider = { kind = 'kubernetes', image = 'x' }\nmounts.data.path = '/mnt/data'";
    let mut story =
        fleet().region("a").cluster("pods", "on-demand", 1, 1.0).topology(pods).no_planner().start();

    let id = story.submit("a", job("1h", "mounts: {data: /mnt/data}"));
    let refusal = story.try_submit("a", job("1h", "mounts: {data: /in}")).unwrap_err().message;
    story.pass("30m");

    assert_eq!(story.attempts(&id), "pods running");
    assert!(refusal.contains("can give the mount data only at /mnt/data"), "{refusal}");
}
