//! A region that an operator declares lost.

use sunward_domain::JobState::*;
use sunward_protocol::agent::Address;
use sunward_protocol::api::Caller;
use sunward_scheduler::region::{Request, Response};
use sunward_simulator::Faults;

use crate::story::*;

fn three_sites() -> Story {
    fleet().site("a", 1).site("b", 1).site("c", 1).no_planner().start()
}

fn lose_b(story: &mut Story) {
    story.isolate(Address::Region(name("b")));
    story.pass("1m");
    ["a", "c"].into_iter().for_each(|at| story.try_declare_lost(at, "b").unwrap());
    story.pass("1m");
}

#[test]
fn a_silent_region_keeps_its_jobs_until_it_is_declared_lost_and_then_they_go_on_from_what_can_be_reached() {
    let mut story = three_sites();
    let id = story.submit("a", job("5h", "").saving_every("5m"));
    for to in ["c", "b"] {
        story.pass("1h");
        story.migrate(&id, to);
    }
    story.pass("1h");
    story.isolate(Address::Region(name("b")));
    story.pass("1h");
    assert_eq!(story.attempts(&id), "a migrated, c migrated, b running");

    lose_b(&mut story);

    assert_eq!(story.attempts(&id), "a migrated, c migrated, b superseded, a running");
    assert!((time("118m")..time("121m")).contains(&story.status(&id).kept));
    assert_eq!(story.overview("a").lost, [name("b")]);
}

#[test]
fn a_job_that_had_moved_on_unheard_is_left_running() {
    let mut story = three_sites();
    let id = story.submit("a", job("5h", "regions: [b, c]"));
    story.pass("1m");
    let unheard = ["b", "c"].map(|from| (Address::Region(name(from)), Address::Region(name("a"))));
    story.world.set_faults(Faults { one_way_cuts: unheard.into(), ..Faults::default() });
    story.migrate(&id, "c");
    story.pass("5m");

    story.try_declare_lost("a", "b").unwrap();
    story.pass("5m");
    assert_eq!(story.overview("a").awaits, ["c"]);
    lose_b(&mut story);

    assert_eq!(story.attempts(&id), "b migrated, c running");
}

#[test]
fn a_lost_region_that_returns_gives_up_its_guests_and_takes_work_again() {
    let mut story = three_sites();
    let [finished, running] = ["30m", "9h"].map(|work| story.submit("a", job(work, "regions: [b]")));
    let own = story.submit("b", job("9h", ""));
    story.pass("1m");
    story.cut_hub();
    story.pass("1h");

    lose_b(&mut story);
    assert_eq!([story.state(&finished), story.state(&running)], [Pending; 2]);
    story.world.heal();
    story.pass("5m");

    assert_eq!([&finished, &running].map(|id| story.attempts(id)), ["b superseded, b running"; 2]);
    assert_eq!((story.attempts(&own).as_str(), story.world.live_ranks()), ("b running", 3));
    let events = story.events("b", "vision", None).events;
    let results = events.iter().filter(|event| event.reason.detail["kind"] == "superseded");
    assert_eq!(
        results.map(|event| &event.reason.detail["state"]).collect::<Vec<_>>(),
        ["succeeded", "running"]
    );
    assert!(story.overview("a").lost.is_empty());
}

#[test]
fn an_exclusive_job_that_is_taken_back_waits_for_a_person() {
    let mut story = three_sites();
    let id = story.submit("a", job("5h", "exclusive: true"));
    story.migrate(&id, "b");
    story.pass("5m");

    lose_b(&mut story);
    story.wait(&id, "held");
    story.hold(&id, false);

    assert_eq!(story.state(&id), Running);
}

#[test]
fn a_job_whose_home_is_lost_runs_on_and_its_holder_answers_for_it() {
    let mut story = three_sites();
    let id = story.submit("b", job("5h", "regions: [c]"));
    story.pass("1m");

    lose_b(&mut story);

    let mut ask =
        |at| story.world.request(&name(at), &Caller::Operator(name("o")), || Request::Status(id.clone()));
    assert!(matches!(ask("a"), Ok(Response::AskAround(regions)) if regions == [name("c")]));
    assert!(matches!(ask("c"), Ok(Response::Status(status)) if status.summary.state == Running));
}

#[test]
fn a_job_that_is_taken_back_says_why_its_newest_checkpoint_was_given_up() {
    let mut story = three_sites();
    let id = story.submit("a", job("9h", "").saving_every("5m"));
    for to in ["c", "b"] {
        story.pass("1h");
        story.migrate(&id, to);
    }
    story.pass("1h");
    story.world.kill_process(&Address::Region(name("b")), time("9h"));
    story.try_declare_lost("a", "b").unwrap();
    story.pass("1s");
    assert_eq!(story.wait(&id, "salvaging")["from"], "c");

    story.isolate(Address::Region(name("c")));
    story.pass("70m");

    let (_, history) = story.explain(&id);
    let recovered = history.iter().find(|note| note["kind"] == "salvaged").unwrap();
    assert_eq!(recovered["from"], "a");
    assert_eq!(recovered["failure"], "the copy from c failed: they did not arrive in time");
}

fn moves_begun(story: &mut Story, id: &sunward_domain::JobId) -> Vec<serde_json::Value> {
    let (_, history) = story.explain(id);
    history
        .into_iter()
        .filter(|note| note.get("why").is_some())
        .filter_map(|note| note.get("to").cloned())
        .collect()
}

#[test]
fn a_job_that_must_leave_its_home_goes_straight_to_a_region_that_is_not_lost() {
    let mut story = three_sites();
    lose_b(&mut story);

    let id = story.submit("a", job("5h", "regions: [b, c]"));
    story.pass("5s");

    assert_eq!(moves_begun(&mut story, &id), ["c"]);
    assert_eq!(story.attempts(&id), "c running");
    assert!(story.try_migrate(&id, "b").unwrap_err().message.contains("b has been declared lost"));
}

#[test]
fn a_job_that_only_a_lost_region_can_run_says_so_once_and_goes_when_it_returns() {
    let mut story = three_sites();
    lose_b(&mut story);

    let id = story.submit("a", job("5h", "regions: [b]"));
    story.pass("1h");

    assert!(moves_begun(&mut story, &id).is_empty());
    let (_, history) = story.explain(&id);
    assert_eq!(history.iter().filter(|note| note.to_string().contains("waits until b returns")).count(), 1);
    story.world.heal();
    story.pass("1m");
    assert_eq!(story.attempts(&id), "b running");
}

#[test]
fn advice_to_go_to_a_lost_region_is_not_followed() {
    let mut story = fleet().site("a", 1).site("b", 1).start();
    story.submit("a", job("9h", "regions: [a], gpus: 8"));
    let cuts =
        [("a", "b"), ("b", "a")].map(|(from, to)| (Address::Region(name(from)), Address::Region(name(to))));
    story.world.set_faults(Faults { one_way_cuts: cuts.into(), ..Faults::default() });
    story.try_declare_lost("a", "b").unwrap();

    let id = story.submit("a", job("5h", "gpus: 8"));
    story.pass("1h");

    assert!(moves_begun(&mut story, &id).is_empty());
    story.world.heal();
    story.pass("1h");
    assert_eq!(story.attempts(&id), "b running");
}
