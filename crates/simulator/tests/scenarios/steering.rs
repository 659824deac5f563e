//! Operators' controls of the planner, and how its decisions are shown to users.

use crate::story::*;

fn overflowing(mode: &str) -> (Story, sunward_domain::JobId) {
    let mut story = fleet().site("a", 1).cluster("dear", "on-demand", 1, 10.0).site("b", 1).start();
    story.set_planner("a", mode);
    story.submit("a", job("20h", "gpus: 8, class: development"));
    let id = story.submit("a", job("1h", "gpus: 8, time: 1h, deadline: 5h"));
    (story, id)
}

fn kinds(story: &mut Story, team: &str) -> Vec<String> {
    let events = story.events("a", team, None).events;
    events.iter().map(|event| event.reason.detail["kind"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_paused_planner_stays_paused_across_a_restart_and_deadlines_still_hold() {
    let (mut story, id) = overflowing("paused");

    story.world.restart_region(&name("a"));
    story.pass("5h");

    assert_eq!(story.attempts(&id), "dear succeeded");
}

#[test]
fn an_advising_planner_says_once_what_it_would_do_and_does_it_when_resumed() {
    let (mut story, id) = overflowing("advising");
    story.pass("1h");
    assert_eq!(
        (story.attempts(&id).as_str(), kinds(&mut story, "vision").join(" ").as_str()),
        ("", "planner_set advised")
    );

    story.set_planner("a", "active");
    story.pass("1m");

    assert_eq!(story.attempts(&id), "b running");
}

#[test]
fn events_say_what_a_move_saves_to_the_jobs_own_team_and_each_comes_once() {
    let (mut story, _) = overflowing("active");
    story.pass("1m");

    let page = story.events("a", "vision", None);
    let cursor = page.cursor.parse().ok();

    assert!(
        page.events[0]
            .reason
            .text
            .ends_with("estimated cost $2.24, against $5.84 if the job waits, which saves $3.60"),
        "{page:?}"
    );
    assert!(kinds(&mut story, "speech").is_empty());
    assert!(story.events("a", "vision", cursor).events.is_empty());
    story.world.restart_region(&name("a"));
    assert_eq!(story.events("a", "vision", cursor).gaps, [name("a")]);
}

#[test]
fn an_operators_price_moves_a_job_outlasts_a_restart_and_can_be_taken_back() {
    let fleet =
        fleet().region("a").cluster("spot", "spot", 1, 2.0).region("b").cluster("dear", "on-demand", 1, 10.0);
    let mut story = fleet.start();
    let id = story.submit("a", job("20h", "gpus: 8"));
    story.pass("1h");

    story.set_price("spot", Some(30.0), None);
    story.set_price("spot", None, Some(1));
    story.world.restart_region(&name("a"));
    story.pass("1h");
    story.set_price("spot", None, None);
    story.pass("1h");

    assert_eq!(story.attempts(&id), "spot migrated, dear migrated, spot running");
}
