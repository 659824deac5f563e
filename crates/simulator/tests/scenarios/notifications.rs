//! The notifications that teams receive about their jobs.

use std::cell::RefCell;
use std::rc::Rc;

use sunward_simulator::TraceEvent;

use crate::story::*;

/// Starts to record notifications. The returned function takes those since its last call, each as its text
/// followed by its webhooks.
fn listen(story: &mut Story) -> impl Fn() -> Vec<String> + use<> {
    let received = Rc::new(RefCell::new(Vec::new()));
    let recorder = received.clone();
    story.world.observe(Box::new(move |_, event| {
        if let TraceEvent::Notified(notification, webhooks) = event {
            let names: String = webhooks.iter().map(|webhook| format!(" >{}", webhook.name)).collect();
            recorder.borrow_mut().push(notification.text.clone() + &names);
        }
    }));
    move || received.take()
}

#[test]
fn the_home_tells_once_of_an_end_wherever_it_came() {
    let mut story = fleet().site("a", 1).site("b", 1).no_planner().start();
    let received = listen(&mut story);
    let id = story.submit("a", job("1h", "name: '<!channel>'"));
    story.pass("10m");
    story.migrate(&id, "b");

    story.pass("2h");
    story.world.restart_region(&name("a"));
    story.pass("1h");

    assert_eq!(received(), ["Job a-1 of vision.user succeeded"]);
}

#[test]
fn an_array_is_told_of_as_one() {
    let mut story = fleet().site("a", 1).no_planner().start();
    let received = listen(&mut story);

    story.submit("a", job("1h", "gpus: 8, array: 0-3, time: 1h, deadline: 90m, resumable: false"));
    story.pass("5h");

    assert_eq!(
        received(),
        [
            "Job a-1.1 of vision.user may miss its deadline, and is pending in a",
            "Job a-1 of vision.user succeeded"
        ]
    );
}

#[test]
fn a_job_is_at_risk_once_it_waits_past_its_last_start_and_again_for_a_new_deadline() {
    let mut story = fleet().site("a", 1).no_planner().start();
    let received = listen(&mut story);
    let id = story.submit("a", job("1h", "time: 1h, deadline: 3h, hold: true"));

    story.pass("119m");
    assert!(received().is_empty());
    story.pass("2m");
    assert_eq!(received(), ["Job a-1 of vision.user may miss its deadline, and is pending in a"]);
    story.pass("10m");
    story.update(&id, r#""deadline": "2h""#);
    assert!(received().is_empty());
    story.pass("61m");
    assert_eq!(received().len(), 1);
}

#[test]
fn a_running_job_is_at_risk_only_if_it_nears_a_deadline_that_its_limit_would_pass() {
    let mut story = fleet().site("a", 1).no_planner().start();
    let received = listen(&mut story);
    story.submit("a", job("3h", "time: 4h, deadline: 2h"));
    story.submit("a", job("117m", "time: 118m, deadline: 2h"));

    story.pass("114m");
    assert!(received().is_empty());
    story.pass("90s");

    assert_eq!(received(), ["Job a-1 of vision.user may miss its deadline, and is running in a"]);
}

#[test]
fn a_webhook_gets_the_teams_and_kinds_that_it_names() {
    let webhooks = "team = [{ name = 'vision' }, { name = 'speech' }]\n\
        webhook = [{ name = 'all' }, { name = 'bad', on = ['failed'] }, { name = 'own', teams = ['speech'] }]";
    let mut story = fleet().site("a", 1).policy(webhooks).start();
    let received = listen(&mut story);
    story.submit("a", job("1m", "").failing(0, 3));
    let id = story.submit("a", job("1h", "").by("speech"));
    story.pass("10m");

    story.cancel(&id);
    story.pass("5m");

    assert_eq!(
        received(),
        [
            "Job a-1 of vision.user failed with code 3 >all >bad",
            "Job a-2 of speech.user was cancelled >all >own"
        ]
    );
}

#[test]
fn tasks_with_deadlines_of_their_own_are_each_told_of_once() {
    let mut story = fleet().site("a", 1).no_planner().start();
    let received = listen(&mut story);
    let array = story.submit("a", job("1h", "array: 0-2"));
    story.pass("1m");

    (0..3).for_each(|task| {
        story.update(&array.with_task(Some(task)), &format!(r#""deadline": "{}m""#, 5 + task))
    });
    story.update(&array, r#""priority": 1"#);
    story.pass("30m");

    assert_eq!(received().len(), 3);
}

#[test]
fn a_time_limit_is_named_and_an_array_whose_tasks_were_cancelled_has_not_failed() {
    let mut story = fleet().site("a", 1).no_planner().start();
    let received = listen(&mut story);
    story.submit("a", job("1h", "time: 1m"));
    let array = story.submit("a", job("1h", "array: 0-1"));
    story.pass("5m");

    (0..2).for_each(|task| story.cancel(&array.with_task(Some(task))));
    story.pass("5m");

    assert_eq!(
        received(),
        ["Job a-1 of vision.user reached its time limit", "Job a-2 of vision.user was cancelled"]
    );
}

#[test]
fn a_restored_home_tells_of_an_end_that_came_while_it_was_away() {
    let mut story = fleet().site("a", 1).site("b", 1).no_planner().start();
    let received = listen(&mut story);
    story.submit("a", job("10m", "regions: [b]"));
    story.pass("5m");
    let backup = story.world.back_up(&name("a"));
    story.cut_hub();
    story.pass("10m");

    story.world.restore(backup);
    story.world.heal();
    story.pass("5m");

    assert_eq!(received(), ["Job a-1 of vision.user succeeded"]);
}
