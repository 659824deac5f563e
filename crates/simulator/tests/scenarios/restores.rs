//! A region whose state database is wiped and then restored from a backup.

use sunward_domain::JobId;
use sunward_domain::JobState::*;
use sunward_protocol::agent::Address;
use sunward_protocol::api::ErrorCode;

use crate::story::*;

fn two_sites() -> Story {
    fleet()
        .site("a", 3)
        .cluster("spot", "spot", 2, 1.0)
        .topology("labels.kind = 'spot'")
        .site("b", 1)
        .no_planner()
        .start()
}

#[test]
fn whatever_runs_is_adopted_whether_or_not_the_backup_knows_it() {
    let mut story = two_sites();
    let known = story.submit("a", job("2h", ""));
    story.pass("1m");
    let backup = story.world.back_up(&name("a"));
    let gang = story.submit("a", job("2h", "nodes: 2, gpus: 8").saving_every("10m"));
    let rented = story.submit("a", job("2h", "labels: {kind: spot}"));
    let away = story.submit("a", job("2h", "regions: [b]"));
    let guest = story.submit("b", job("2h", "regions: [a], gpus: 2"));
    let array = story.submit("a", job("1h", "array: 0-1%1"));
    let dependent = story.submit("b", job("1m", &format!("after: [{gang}]")));
    story.pass("30m");
    let ids = [known, gang, rented, away, guest, array.with_task(Some(0))];
    let before = ids.clone().map(|id| story.attempts(&id));

    story.world.restore(backup);
    story.pass("1m");

    assert_eq!(ids.clone().map(|id| story.attempts(&id)), before);
    assert_eq!(story.overview("a").clusters[1].leases, [name("spot-1")]);
    assert!(story.status(&ids[1]).kept >= time("20m"));
    story.wait(&array.with_task(Some(1)), "fate_unknown");
    story.hold(&array.with_task(Some(1)), false);
    story.pass("2h");
    assert!(ids.iter().chain([&array, &dependent]).all(|id| story.state(id) == Succeeded));
    assert_eq!((story.world.ledger().attempts.len(), story.world.leased_nodes()), (8, 0));
}

/// Runs one job of `a`, and replaces `a`'s machine while nothing can reach it.
fn replaced_unawares(yaml: &str, meanwhile: impl FnOnce(&mut Story)) -> (Story, JobId) {
    let mut story = two_sites();
    let running = story.submit("a", job("2h", yaml));
    story.pass("10m");
    story.isolate(Address::Region(name("a")));
    story.world.replace_unawares(&name("a"));
    meanwhile(&mut story);
    story.world.heal();
    story.pass("3m");
    (story, running)
}

#[test]
fn a_replacement_that_hears_of_its_past_late_kills_nothing() {
    for yaml in ["", "labels: {kind: spot}", "regions: [b]"] {
        let (mut story, running) = replaced_unawares(yaml, |story| story.pass("20s"));

        assert_eq!(story.state(&running), Running, "{yaml}");
        story.pass("2h");
        assert_eq!((story.state(&running), story.world.ledger().attempts.len()), (Succeeded, 1), "{yaml}");
    }
}

#[test]
fn a_node_whose_agent_has_restarted_too_shows_the_earlier_region_by_its_rank() {
    let mut story = fleet().site("a", 1).no_planner().start();
    let running = story.submit("a", job("2h", ""));
    story.pass("10m");
    story.world.kill_process(&node("a", "a-0"), time("20s"));

    story.world.replace_unawares(&name("a"));
    story.pass("1s");
    story.submit("a", job("2h", "gpus: 8"));
    story.pass("10m");

    let early = story.world.stored(&name("a")).jobs.keys().next_back().unwrap().clone();
    assert_eq!([&running, &early].map(|id| story.attempts(id)), ["a running", ""]);
}

#[test]
fn a_replacement_hears_of_a_region_that_had_itself_just_been_restored() {
    let mut story = fleet().site("a", 1).no_planner().start();
    story.world.restore(story.world.back_up(&name("a")));
    story.pass("1m");
    let running = story.submit("a", job("2h", ""));
    story.pass("1m");

    story.world.replace_unawares(&name("a"));
    story.pass("2h");

    assert_eq!((story.state(&running), story.world.ledger().attempts.len()), (Succeeded, 1));
}

#[test]
fn jobs_that_a_replacement_took_before_it_heard_of_its_past_get_new_ids() {
    let (mut story, running) = replaced_unawares("", |story| {
        let first = story.submit("a", job("2h", "name: first, hold: true"));
        story.submit("a", job("1m", &format!("after: [{first}]")));
        assert_eq!(first.serial, 1);
    });

    let stored = story.world.stored(&name("a"));
    let [old, first, second] = &stored.jobs.values().map(|record| record.job.clone()).collect::<Vec<_>>()[..]
    else {
        panic!("{:?}", stored.jobs.keys())
    };
    assert_eq!((&old.id, story.state(&running)), (&running, Running));
    assert!(first.progress.notes.iter().any(|(_, note)| note.to_string().starts_with("submitted as a-1,")));
    assert_eq!(second.progress.awaits[0].job, first.id);
    assert!(story.submit("a", job("1m", "")).serial > second.id.serial);
}

#[test]
fn no_id_is_given_twice_even_if_one_backup_is_restored_twice() {
    let mut story = two_sites();
    let backup = story.world.back_up(&name("a"));
    let mut serials = Vec::new();

    for _ in 0..3 {
        serials.extend([(); 2].map(|()| story.submit("a", job("1m", "labels: {kind: spot}")).serial));
        story.pass("20s");
        story.world.restore(story.world.back_up(&name("a")));
        story.pass("1s");
        story.world.restore(backup.clone());
        story.pass("3m");
    }

    assert!(serials.is_sorted_by(|a, b| a < b), "{serials:?}");
    assert!(
        story
            .world
            .ledger()
            .leases
            .iter()
            .map(|lease| lease.node.stem_and_number().unwrap().1.parse::<u64>().unwrap())
            .is_sorted_by(|a, b| a < b)
    );
}

#[test]
fn nothing_is_started_or_stopped_until_every_peer_has_spoken_or_is_declared_lost() {
    let mut story = two_sites();
    let moved = story.submit("a", job("9h", "hold: true"));
    story.hold(&moved, false);
    let backup = story.world.back_up(&name("a"));
    story.migrate(&moved, "b");
    story.submit("a", job("9h", "labels: {kind: spot}"));
    story.pass("5m");

    story.isolate(Address::Region(name("b")));
    story.world.restore(backup);
    story.pass("1h");

    assert_eq!((story.world.live_ranks(), story.world.leased_nodes()), (2, 1));
    let refusal = story.try_submit("a", job("1m", "")).unwrap_err();
    assert_eq!(refusal.code, ErrorCode::Unavailable, "{refusal}");
    assert!(refusal.message.ends_with("is waiting for b"), "{refusal}");
    story.try_declare_lost("a", "b").unwrap();
    story.pass("1m");
    story.wait(&moved, "fate_unknown");
    story.hold(&moved, false);
    assert_eq!(story.attempts(&moved), "a lost, a running");
    story.world.heal();
    story.pass("1m");
    assert_eq!(story.world.live_ranks(), 2);
}

#[test]
fn a_dead_node_holds_a_recovery_up_for_no_longer_than_its_timeout() {
    let mut story = two_sites();
    let id = story.submit("a", job("9h", "").saving_every("5m"));
    story.pass("1h");
    let backup = story.world.back_up(&name("a"));

    story.world.destroy_node(&node("a", "a-0"));
    story.world.restore(backup);
    story.pass("30s");
    assert_eq!(story.overview("a").awaits, ["a"]);
    story.pass("1m");

    assert_eq!(story.attempts(&id), "a lost, a running");
    assert!(story.status(&id).kept >= time("55m"));
}

#[test]
fn an_exclusive_job_that_may_be_running_in_a_lost_region_is_held() {
    let mut story = two_sites();
    let id = story.submit("a", job("9h", "exclusive: true"));
    let backup = story.world.back_up(&name("a"));
    story.migrate(&id, "b");
    story.pass("5m");

    story.cut_hub();
    story.world.restore(backup);
    story.try_declare_lost("a", "b").unwrap();
    story.pass("10m");

    story.wait(&id, "fate_unknown");
    assert_eq!(story.world.live_ranks(), 1);
}

#[test]
fn an_old_backup_neither_repeats_a_job_that_succeeded_nor_revives_one_that_was_cancelled() {
    let mut story = two_sites();
    let [succeeded, cancelled] = ["", "start_after: 20m"].map(|more| story.submit("a", job("5m", more)));
    story.pass("1m");
    let backup = story.world.back_up(&name("a"));
    story.cancel(&cancelled);
    story.pass("10m");

    story.world.restore(backup);
    story.pass("1h");

    [succeeded, cancelled].iter().for_each(|id| _ = story.wait(id, "fate_unknown"));
    assert_eq!(story.world.ledger().attempts.len(), 1);
}

#[test]
fn a_current_copy_holds_only_the_jobs_that_ran_in_the_seconds_that_it_lacks() {
    let mut story = two_sites();
    let quick = story.submit("a", job("1s", "start_after: 62s"));
    let later = story.submit("a", job("1s", "start_after: 20m"));
    story.pass("1m");
    let copy = story.world.back_up(&name("a"));
    story.pass("5s");
    assert_eq!(story.state(&quick), Succeeded);

    story.world.kill_process(&Address::Region(name("a")), time("1h"));
    story.pass("10m");
    story.world.restore(copy);
    story.pass("20m");

    story.wait(&quick, "fate_unknown");
    assert_eq!(story.state(&later), Succeeded);
    assert_eq!(story.world.completed(), 2);
}
