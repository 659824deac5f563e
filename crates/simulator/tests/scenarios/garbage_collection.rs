//! Garbage collection of the regions' stores.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use sunward_domain::{Digest, JobId, JobState};
use sunward_protocol::agent::Address;
use sunward_simulator::{Faults, TraceEvent};

use crate::story::*;

/// Two regions that collect garbage every few minutes. The returned function lists the file sets in a region's store.
fn collecting() -> (Story, impl Fn(&str) -> BTreeSet<Digest>) {
    let mut story = fleet().site("a", 1).site("b", 1).no_planner().policy("jobs.keep_unused = '2m'").start();
    story.world.start_collecting_garbage();
    let stored = Rc::new(RefCell::new(BTreeSet::new()));
    let recorder = stored.clone();
    story.world.observe(Box::new(move |_, event| match event {
        TraceEvent::Stored(region, files) => {
            _ = recorder.borrow_mut().insert((region.to_string(), files.root))
        }
        TraceEvent::Deleted(region, root) => _ = recorder.borrow_mut().remove(&(region.to_string(), root)),
        _ => {}
    }));
    let store = move |wanted: &str| {
        stored.borrow().iter().filter(|(region, _)| region == wanted).map(|(_, root)| *root).collect()
    };
    (story, store)
}

fn last_checkpoint(story: &Story, id: &JobId) -> Digest {
    story.world.stored(&id.home).jobs[id].job.progress.checkpoint.unwrap().files.root
}

#[test]
fn a_running_job_keeps_its_last_two_checkpoints_and_the_older_ones_are_deleted() {
    let (mut story, store) = collecting();
    let id = story.submit("a", job("2h", "").saving_every("20m"));

    story.pass("70m");
    let third = last_checkpoint(&story, &id);
    story.pass("25m");

    assert_eq!(store("a"), [third, last_checkpoint(&story, &id)].into());
}

#[test]
fn a_job_that_ended_elsewhere_keeps_its_last_checkpoint_there_although_only_its_home_remembers_it() {
    let (mut story, store) = collecting();
    let id = story.submit("a", job("30m", "").saving_every("5m"));
    story.pass("12m");

    story.migrate(&id, "b");
    story.pass("1h");

    assert_eq!(story.attempts(&id), "a migrated, b succeeded");
    assert!(story.world.stored(&name("b")).jobs.is_empty());
    assert_eq!(store("a"), [].into());
    assert_eq!(store("b"), [last_checkpoint(&story, &id)].into());
}

#[test]
fn nothing_is_deleted_while_a_region_is_unreachable() {
    let (mut story, store) = collecting();
    story.cut_hub();
    story.submit("a", job("2h", "").saving_every("20m"));

    story.pass("85m");
    assert_eq!(store("a").len(), 4);

    story.world.heal();
    story.pass("10m");
    assert_eq!(store("a").len(), 2);
}

#[test]
fn final_files_are_safe_for_keep_unused_and_a_job_whose_region_learns_of_them_much_later_fails() {
    for (outage, expected) in [("2m", JobState::Succeeded), ("10m", JobState::Failed)] {
        let (mut story, _) = collecting();
        let id = story.submit("a", job("5m", ""));
        story.pass("4m55s");

        let one_way_cuts = vec![(Address::Cluster(name("a"), name("a")), Address::Region(name("a")))];
        story.world.set_faults(Faults { one_way_cuts, ..Faults::default() });
        story.pass(outage);
        story.world.heal();
        story.pass("10m");

        assert_eq!(story.state(&id), expected, "after an outage of {outage}");
    }
}
