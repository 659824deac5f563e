//! Tests of the dashboard and the report: sign-in, what each user may see, and rendering in a
//! browser.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use nix::sys::signal::Signal;

use crate::fleet::*;
use crate::http::{self, Reply};

const PAGES: [&str; 6] = ["", "queue", "jobs", "forecast", "plan", "teams"];

fn link_of(fleet: &Fleet, client: &str) -> String {
    succeeded(fleet.command_as(client, "dashboard").output().unwrap()).trim().into()
}

fn visit(link: &str, page: &str) -> Reply {
    http::get(&link.replace("/?", &format!("/{page}?")))
}

#[test]
fn nothing_is_shown_without_a_token_and_a_removed_user_loses_theirs() {
    let team = "planner.enabled = false\n[[team]]\nname = 'research'\n";
    let fleet = Fleet::with_policy(&format!("{team}users = ['user', 'intern']"));
    let link = json(&fleet.read("fleet/client.json"))["dashboard_url"].as_str().unwrap().to_owned();
    let (base, token) = link.split_once("?token=").unwrap();

    assert!(base.starts_with("http://127.0.0.1:"));
    assert_eq!(link, link_of(&fleet, "research"));
    for page in PAGES.iter().chain(&["jobs/tokyo-1", "?token=", &format!("?token={}", "0".repeat(64))]) {
        let refusal = http::get(&format!("{base}{page}"));
        assert_eq!(refusal.status, 401, "{page}");
        assert!(!refusal.body.contains("tokyo"), "{page}");
    }
    let first = http::get(&link);
    let cookie = first.head.lines().find_map(|line| line.strip_prefix("set-cookie: ")).unwrap();
    assert_eq!(first.status, 200);
    assert!(cookie.contains("HttpOnly"));
    assert!(!first.body.contains(token));
    let cookie = format!("Cookie: other=1; {}\r\n", cookie.split(';').next().unwrap());
    assert_eq!(["GET", "POST"].map(|method| http::ask(method, base, &cookie).unwrap().status), [200, 405]);

    let intern = link_of(&fleet, "tokyo/research.intern");
    assert!(http::get(&intern).body.contains("intern of research"));
    fleet.write("policy.toml", team);
    eventually("the link to lapse", || (http::get(&intern).status == 401).then_some(()));
    assert!(!bash(&format!("cat {0}/up.log {0}/fleet/logs/*", fleet.path("").display())).contains(token));
}

#[test]
fn another_teams_job_is_on_no_page_and_an_operator_sees_it() {
    let fleet = Fleet::start();
    let id = fleet.submit("--name moonshot --resumable --grace 10m", "trap '' TERM; echo hush; sleep 600");
    fleet.await_log(&id, "hush");
    fleet.submit("--name moonshot --hold", "true");
    fleet.ok(&format!("migrate {id} --to oslo"));
    let [stranger, operator] = ["product", "operator"].map(|client| link_of(&fleet, client));

    for page in PAGES {
        let Reply { status, body, .. } = visit(&stranger, page);
        assert_eq!(status, 200, "{page}: {body}");
        assert!(!["moonshot", "tokyo-1", "tokyo-2"].iter().any(|word| body.contains(word)), "{page}: {body}");
    }

    assert!(visit(&stranger, "").body.contains("another team's job"));
    assert_eq!([&stranger, &operator].map(|link| visit(link, "jobs/tokyo-1").status), [404, 200]);
    assert!(visit(&operator, "jobs/tokyo-1").body.contains("hush"));
    assert!(visit(&operator, "queue").body.contains("tokyo-2"));
}

#[test]
fn a_region_that_is_cut_off_shows_its_own_and_says_what_is_missing() {
    let fleet = Fleet::start();
    fleet.run("", "echo local");
    succeeded(fleet.command_as("oslo/research.user", "run -- true").output().unwrap());
    let mut command = fleet.command("dashboard --listen 127.0.0.1:0");
    let mut own = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut link = String::new();
    BufReader::new(own.stdout.take().unwrap()).read_line(&mut link).unwrap();
    let whole = visit(link.trim(), "");

    fleet.signal("nats/hub", Signal::SIGSTOP);
    let cut_off = visit(link.trim(), "");
    let job = visit(link.trim(), "jobs/tokyo-1");
    fleet.signal("region/tokyo", Signal::SIGSTOP);
    let down = visit(link.trim(), "");
    own.kill().and_then(|()| own.wait()).unwrap();

    assert!(whole.body.contains("oslo-1"));
    assert!(!whole.body.contains("No answer"));
    assert!(cut_off.body.contains("No answer from oslo, lima"), "{}", cut_off.body);
    assert!(cut_off.body.contains("tokyo-1"), "{}", cut_off.body);
    assert_eq!(job.status, 200);
    assert!(job.body.contains("local\n"));
    assert_eq!(down.status, 503);
    assert!(down.body.contains("Waiting for the region"));
}

#[test]
fn every_page_and_the_report_pass_their_tests_in_chromium() {
    let Some(mut python) = crate::python::python() else { return };
    if !has_program("chromium") {
        return;
    }
    // Shorten the planner's hour, so that there is soon an hour of history to forecast from.
    let fleet = Fleet::with_policy("planner = { hour = '2s', min_stay = '1h' }\ntiming.plan_every = '500ms'");

    python.args(["-m", "unittest", "discover", "-s"]).arg(repository().join("tests/browser"));
    python.env("SUNWARD", SUNWARD).env("XDG_STATE_HOME", fleet.path("")).current_dir(fleet.path(""));
    let output = python.output().unwrap();

    assert!(output.status.success(), "{}", text(&output.stderr));
    assert!(!text(&output.stderr).contains("Ran 0"), "{}", text(&output.stderr));
}

#[test]
fn an_arrays_page_has_its_tasks_with_the_failed_ones_first_from_any_region() {
    let fleet = Fleet::start();
    fleet.run("", "true");
    let id = fleet.submit("--array 0-2", "[ $SUNWARD_ARRAY_INDEX != 2 ]");
    fleet.run("", "true");
    fleet.wait(&id);

    let page = visit(&link_of(&fleet, "oslo/research.user"), &format!("jobs/{id}")).body;

    let links: Vec<_> =
        page.split("href=\"/jobs/").skip(1).map(|rest| rest.split('"').next().unwrap()).collect();
    assert_eq!(links, ["tokyo-2.2", "tokyo-2.0", "tokyo-2.1"]);
}
