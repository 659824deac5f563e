//! Full stores, prompt deletion, and the copies of jobs' files in a second region.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use sunward_domain::JobState::*;
use sunward_domain::{Digest, RegionName};
use sunward_protocol::agent::Address;
use sunward_protocol::api::ErrorCode;
use sunward_scheduler::region::Request;
use sunward_simulator::{STORE_FULL, TraceEvent};

use crate::story::*;

type Contents = Rc<RefCell<BTreeSet<(RegionName, Digest)>>>;

fn watch_stores(story: &mut Story) -> Contents {
    let contents = Contents::default();
    let shared = contents.clone();
    story.world.observe(Box::new(move |_, event| match event {
        TraceEvent::Stored(region, files) => _ = shared.borrow_mut().insert((region.clone(), files.root)),
        TraceEvent::Deleted(region, root) => _ = shared.borrow_mut().remove(&(region.clone(), root)),
        _ => {}
    }));
    story.world.start_collecting_garbage();
    contents
}

#[test]
fn a_job_that_waits_for_a_full_store_frees_its_gpus_and_succeeds_once_there_is_room() {
    let mut story = fleet().site("a", 1).start();
    let first = story.submit("a", job("5m", "gpus: 8"));
    let next = story.submit("a", job("9h", "gpus: 8"));

    story.world.fill_store(&name("a"), time("1h"));
    story.pass("10m");

    assert!(story.status(&first).summary.reason.ends_with(STORE_FULL));
    assert_eq!((story.state(&next), story.world.live_ranks()), (Running, 1));
    story.pass("1h");
    assert_eq!(story.attempts(&first), "a succeeded");
    assert!(story.status(&first).checkpoint.is_some());
}

#[test]
fn a_cancel_or_a_day_ends_the_wait_for_a_full_store_and_the_node_keeps_the_files() {
    let mut story = fleet().site("a", 1).start();
    let [cancelled, patient] = [(); 2].map(|()| story.submit("a", job("5m", "")));
    story.world.fill_store(&name("a"), time("2d"));
    story.pass("10m");

    story.cancel(&cancelled);
    story.pass("10s");
    assert_eq!((story.state(&cancelled), story.state(&patient)), (Cancelled, Running));
    story.pass("24h");

    assert_eq!(story.state(&patient), Failed);
    for id in [cancelled, patient] {
        let reason = story.status(&id).summary.reason;
        assert!(reason.contains("the store is full; node a-0 keeps them"), "{reason}");
    }
}

#[test]
fn superseded_checkpoints_go_within_minutes_and_a_purge_takes_the_rest_from_every_region() {
    let mut story = fleet().site("a", 1).site("b", 1).no_planner().start();
    let contents = watch_stores(&mut story);
    story.world.set_output_bytes(1000);
    let id = story.submit("a", job("3h", "").saving_every("10m").with_data_gb(1));
    story.pass("2h");
    assert!(contents.borrow().len() <= 5, "the inputs, two checkpoints, and two that a backup may name");
    assert_eq!(story.ask(&id, || Request::Purge(id.clone())).unwrap_err().code, ErrorCode::Conflict);
    story.migrate(&id, "b");
    story.pass("2h");

    story.ask(&id, || Request::Purge(id.clone())).unwrap();
    story.pass("1m");

    assert!(story.status(&id).files_expired);
    assert_eq!(*contents.borrow(), BTreeSet::new());
}

#[test]
fn outputs_go_home_and_are_charged() {
    let mut story = fleet().site("a", 1).site("b", 1).no_planner().start();
    let contents = watch_stores(&mut story);
    story.world.set_output_bytes(2_000_000_000);
    let id = story.submit("a", job("5m", "regions: [b]"));
    story.pass("4m");
    story.cut_hub();
    story.pass("1h");
    story.world.heal();
    story.pass("2d");

    let status = story.status(&id);
    assert!(status.results_at_home);
    assert!(contents.borrow().contains(&(name("a"), status.outputs.unwrap().root)));
    assert!((story.world.ledger().egress.0 - 0.18).abs() < 1e-9);
    let charged: f64 = story.world.stored(&name("a")).charges.values().map(|totals| totals.egress_usd).sum();
    assert!((charged - 0.18).abs() < 1e-9);
}

#[test]
fn a_long_job_whose_region_is_lost_loses_at_most_a_day() {
    let mut story = fleet().site("a", 1).site("b", 1).no_planner().start();
    let id = story.submit("a", job("9d", "time: 10d").saving_every("1h"));
    story.pass("1m");
    story.migrate(&id, "b");
    story.pass("60h");

    story.world.kill_process(&Address::Region(name("b")), time("9d"));
    story.try_declare_lost("a", "b").unwrap();
    story.pass("1m");

    assert!(story.status(&id).kept > time("36h"));
    assert!((story.world.ledger().egress.0 - 3.0 * 0.09).abs() < 1e-9, "the move, and one copy a day");
}

#[test]
fn no_checkpoint_is_copied_outside_its_residency() {
    let mut story =
        fleet().topology("hub.jurisdictions = ['earth']").site("a", 1).site("b", 1).no_planner().start();
    let contents = watch_stores(&mut story);

    story.submit("a", job("2d", "time: 3d, residency: a").saving_every("1h"));
    story.pass("30h");
    assert!(contents.borrow().iter().all(|(region, _)| region.as_str() == "a"));

    story.submit("a", job("2d", "time: 3d, residency: earth").saving_every("1h"));
    story.pass("30h");
    assert_eq!(contents.borrow().iter().filter(|(region, _)| region.as_str() == "b").count(), 1);
}

#[test]
fn a_checkpoint_goes_to_the_second_keeper_while_the_first_is_down() {
    let mut story = fleet().site("a", 1).site("b", 1).site("c", 1).no_planner().start();
    let contents = watch_stores(&mut story);
    story.world.kill_process(&Address::Region(name("b")), time("9d"));

    story.submit("a", job("2d", "time: 3d").saving_every("1h"));
    story.pass("25h");

    assert!(contents.borrow().iter().any(|(region, _)| region.as_str() == "c"));
}
