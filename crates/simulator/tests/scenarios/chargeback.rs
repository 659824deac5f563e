//! The usage and cost that are reported for each team.

use sunward_domain::{Owner, Purchase};
use sunward_protocol::api::{Caller, Grouping, UsageRequest, UsageRow, UsageTotals};
use sunward_scheduler::region::{Request, Response};

use crate::story::*;

fn rows(story: &mut Story, region: &str, caller: &Caller, by: &[Grouping]) -> Vec<UsageRow> {
    let request = UsageRequest { from: Some(name("2020-01-01")), by: by.into(), ..UsageRequest::default() };
    match story.world.request(&name(region), caller, || Request::Usage(request.clone())) {
        Ok(Response::Usage(page)) => page.rows,
        other => panic!("{other:?}"),
    }
}

/// A region's usage totals for one team. `None` selects the usage that is charged to no team.
fn totals_of(story: &mut Story, region: &str, team: Option<&str>) -> UsageTotals {
    let rows = rows(story, region, &operator(), &[Grouping::Team]);
    rows.iter().find(|row| row.group.team == team.map(name)).map(|row| row.totals).unwrap_or_default()
}

#[track_caller]
fn assert_near(value: f64, wanted: f64) {
    assert!((value - wanted).abs() <= 0.01 * wanted.max(1.0), "{value} is not {wanted}");
}

fn reserved() -> Fleet {
    fleet().region("a").cluster("a", "reserved", 1, 2.0).no_planner()
}

#[test]
fn each_team_pays_for_the_gpus_that_it_held_and_the_idle_rest_is_nobodys() {
    let mut story = reserved().start();
    story.submit("a", job("2h", "gpus: 4"));
    story.submit("a", job("1h", "gpus: 0.5").by("speech"));

    story.pass("3h");

    let [vision, speech, nobody] =
        [Some("vision"), Some("speech"), None].map(|team| totals_of(&mut story, "a", team));
    assert_near(vision.gpu_hours, 8.0);
    assert_near(vision.usd(), 16.0);
    assert_near(speech.gpu_hours, 0.5);
    assert_near(nobody.idle_gpu_hours, 15.5);
    assert!((vision.usd() + speech.usd() + nobody.usd() - 3.0 * 8.0 * 2.0).abs() < 1e-6);
    assert_eq!((vision.jobs_started, vision.lost_gpu_hours, vision.carbon_kg), (1, 0.0, None));
}

#[test]
fn a_member_sees_their_own_team_alone() {
    let mut story = reserved().start();
    ["vision.one", "vision.two", "speech"]
        .into_iter()
        .for_each(|who| _ = story.submit("a", job("1h", "").by(who)));
    story.pass("2h");

    let member = Caller::Member(Owner { team: name("vision"), user: name("one") });
    let users: Vec<_> =
        rows(&mut story, "a", &member, &[Grouping::User]).into_iter().map(|row| row.group.user).collect();

    assert_eq!(users, [Some(name("one")), Some(name("two"))]);
    assert_near(rows(&mut story, "a", &member, &[])[0].totals.usd(), 4.0);
}

#[test]
fn a_run_is_split_at_midnight_and_outlasts_a_restart() {
    let mut story = reserved().start_at("2026-06-01T23:00:00Z");
    story.submit("a", job("3h", "gpus: 8"));
    story.pass("134m");

    story.world.restart_region(&name("a"));
    story.pass("50m");

    let days = rows(&mut story, "a", &operator(), &[Grouping::Day]);
    assert_eq!(
        days.iter().map(|row| row.group.day.unwrap().to_string()).collect::<Vec<_>>(),
        ["2026-06-01", "2026-06-02"]
    );
    assert_near(days[0].totals.gpu_hours, 8.0);
    assert_near(days[1].totals.gpu_hours, 16.0);
}

#[test]
fn rent_follows_the_price_and_comes_to_what_the_cap_counts() {
    let mut story = fleet().region("a").cluster("spot", "spot", 1, 1.0).no_planner().start();
    story.submit("a", job("2h", "gpus: 2"));
    story.pass("61m");

    story.set_price("spot", Some(3.0), None);
    story.pass("2h");

    let vision = totals_of(&mut story, "a", Some("vision"));
    assert_near(vision.gpu_usd, 2.0 * (1.0 + 3.0));
    assert!(vision.idle_gpu_hours > 6.0 * 2.0, "{vision:?}");
    let all = rows(&mut story, "a", &operator(), &[Grouping::Purchase]);
    assert_eq!(all.iter().map(|row| row.group.purchase).collect::<Vec<_>>(), [Some(Purchase::Spot)]);
    assert!((all[0].totals.usd() - story.plan("a").spend[0].spent_usd).abs() < 1e-6);
}

#[test]
fn what_a_stop_leaves_in_no_checkpoint_is_lost() {
    let mut story = reserved().start();
    story.submit("a", job("9h", "gpus: 2, grace: 1s").ignoring_the_signal());
    story.submit("a", job("9h", "gpus: 2").by("speech"));
    story.pass("25m");

    story.drain("a", true);
    story.pass("5m");

    assert_near(totals_of(&mut story, "a", Some("vision")).lost_gpu_hours, 2.0 * 25.0 / 60.0);
    assert!(totals_of(&mut story, "a", Some("speech")).lost_gpu_hours < 0.02);
}

#[test]
fn a_move_is_charged_where_it_arrives() {
    let mut story = fleet().site("a", 1).site("b", 1).no_planner().start();
    let id = story.submit("a", job("2h", ""));
    story.pass("1h");

    story.migrate(&id, "b");
    story.pass("2h");

    let [there, here] = ["b", "a"].map(|region| totals_of(&mut story, region, Some("vision")));
    assert_near(there.egress_usd * 100.0, 9.0);
    assert_near(there.gpu_hours + here.gpu_hours, 2.0);
    assert_eq!((here.jobs_started, there.jobs_started), (1, 0));
}

#[test]
fn waits_and_deadlines_are_counted() {
    let mut story = reserved().start();
    story.submit("a", job("1h", "gpus: 8, time: 1h, deadline: 90m, resumable: false"));
    story.pass("1s");
    story.submit("a", job("1h", "gpus: 8, time: 1h, deadline: 100m, resumable: false"));

    story.pass("3h");

    let vision = totals_of(&mut story, "a", Some("vision"));
    assert_eq!((vision.jobs_started, vision.deadlines, vision.deadlines_met), (2, 2, 1));
    assert_near(vision.wait_hours, 1.0);
}

#[test]
fn carbon_is_that_of_the_grid_while_the_gpus_were_held() {
    let mut story = reserved().start();
    let grid = [("00", 100.0), ("01", 200.0), ("02", 900.0)]
        .map(|(hour, grams)| (name(&format!("2026-06-01T{hour}:00Z")), grams));
    story.world.set_carbon(&name("a"), grid.into_iter().collect());

    story.submit("a", job("2h", "gpus: 8"));
    story.pass("3h");

    assert_near(totals_of(&mut story, "a", Some("vision")).carbon_kg.unwrap(), 8.0 * (0.1 + 0.2));
}

#[test]
fn days_are_forgotten_after_four_hundred() {
    let mut story = reserved().start();
    story.submit("a", job("1h", ""));
    story.pass("2h");
    assert!(story.world.stored(&name("a")).charges.keys().any(|group| group.team.is_some()));

    story.world.set_clock(sunward_protocol::agent::Address::Region(name("a")), time("402d"));
    story.world.restart_region(&name("a"));
    story.pass("20m");

    assert!(story.world.stored(&name("a")).charges.keys().all(|group| group.team.is_none()));
}

#[test]
fn work_from_before_a_restart_can_be_lost_but_not_the_time_that_was_never_counted() {
    let mut story = reserved().start();
    story.submit("a", job("9h", "gpus: 2, grace: 1s").ignoring_the_signal());
    story.pass("20m");
    story.world.kill_process(&sunward_protocol::agent::Address::Region(name("a")), time("1h"));
    story.pass("65m");

    story.drain("a", true);
    story.pass("5m");

    let vision = totals_of(&mut story, "a", Some("vision"));
    assert!(vision.gpu_hours > 2.0 * 23.0 / 60.0, "{vision:?}");
    assert_near(vision.lost_gpu_hours, vision.gpu_hours);
}

#[test]
fn a_job_without_a_gpu_pays_for_the_node_that_it_keeps_and_a_restart_does_not_shift_that() {
    let fleet =
        fleet().region("a").cluster("dear", "on-demand", 1, 9.0).policy("team = [{ name = 'vision' }]");
    let mut story = fleet.no_planner().start();
    story.submit("a", job("630s", "gpus: 0"));
    story.pass("710s");
    let spent = |story: &mut Story| story.plan("a").spend.get(1).map_or(0.0, |team| team.spent_usd);
    let before = (totals_of(&mut story, "a", Some("vision")).usd(), spent(&mut story));

    story.world.restart_region(&name("a"));
    story.pass("5m");

    assert_near(before.0, before.1);
    assert!(before.1 > 72.0 * 0.18);
    assert_eq!(spent(&mut story), before.1);
}
