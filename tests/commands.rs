//! Tests of everyday use of the command line.

use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::fleet::*;

#[test]
fn a_job_file_runs_in_its_workdir_and_flags_override_it() {
    let fleet = Fleet::start();
    fleet.write("project/words.txt", "uploaded");
    fleet.write("project/job.yaml", "\u{feff}name: file\r\ncommand: echo $(cat words.txt) $A $B; exit 4\r\nworkdir: .\r\nenv: {A: 1, B: 2}\r\n");

    let output = fleet.command("run -f project/job.yaml -J flag -t 1:30:00 --env B=3").output().unwrap();

    assert_eq!((text(&output.stdout).as_str(), output.status.code()), ("uploaded 1 3\n", Some(4)));
    let status = fleet.status("tokyo-1");
    assert_eq!([&status["name"], &status["time"]], ["flag", "1h30m"]);
}

#[test]
fn a_mistake_is_named_with_its_mend() {
    let fleet = Fleet::start();
    fleet.write("job.yaml", "command: [a]\ndeadlin: 2h\n");
    let id = fleet.submit("--class development", "sleep 600");
    let cases = [
        (
            "submit -f job.yaml",
            "job.yaml: line 2: unknown field `deadlin`; the nearest known one is `deadline`",
        ),
        ("submit --workdir nowhere -- true", "cannot upload the working directory: nowhere: No such file"),
        ("submit --gpus 2", "there is no command"),
        (&format!("migrate {id} --to olso"), "the nearest name is oslo"),
        (&format!("migrate {id} --to oslo"), "stay in their home region"),
        (&format!("fetch {id}"), "it has not ended"),
        ("up --dir fleet", "a fleet is already running"),
    ];
    for (words, error_text) in cases {
        assert!(fleet.refused(words).contains(error_text), "{words}: {}", fleet.refused(words));
    }
    assert_eq!(fleet.command("run --gpus many -- true").output().unwrap().status.code(), Some(125));
}

#[test]
fn explain_and_the_fleet_overview_give_the_figures() {
    let fleet = Fleet::start();
    let running = fleet.submit("--nodes 2 --gpus 7", "echo ready; sleep 600");
    fleet.await_log(&running, "ready");

    let waiting = fleet.submit("--gpus 4", "true");

    assert!(fleet.ok(&format!("explain {waiting}")).contains("tokyo-a is busy: 4 GPUs asked, 2 free"));
    assert!(fleet.ok("fleet").lines().any(|line| line.starts_with("tokyo-a") && line.contains("14/16")));
}

#[test]
fn a_jobs_name_stays_text() {
    let fleet = Fleet::start();

    let id = fleet.submit("--name \u{1b}[2J$(id)", "true");

    assert!(fleet.ok("list --all").contains("\\u{1b}[2J$(id)"));
    assert_eq!(fleet.status(&id)["name"], "\u{1b}[2J$(id)");
}

#[test]
fn interrupting_run_cancels_the_job() {
    let fleet = Fleet::start();
    let mut run = fleet
        .command("run -- bash -c")
        .arg("echo ready; sleep 600")
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    std::io::Read::read_exact(run.stdout.as_mut().unwrap(), &mut [0; 6]).unwrap();

    kill(Pid::from_raw(run.id() as i32), Signal::SIGINT).unwrap();

    assert_eq!(run.wait().unwrap().code(), Some(143));
    assert_eq!(fleet.status("tokyo-1")["state"], "cancelled");
}

#[test]
fn the_job_schema_has_the_fields_of_a_job_file_and_no_others() {
    let schema: Value =
        serde_json::from_str(&succeeded(Command::new(SUNWARD).args(["schema", "job"]).output().unwrap()))
            .unwrap();

    assert!(schema["properties"]["gpus"].is_object());
    assert_eq!(schema["additionalProperties"], false);
}

#[test]
fn the_demo_moves_its_job_before_the_morning() {
    let state = tempfile::tempdir().unwrap();
    let mut demo = Command::new(SUNWARD);
    demo.args(["demo", "--port", &free_ports().to_string()]).env("XDG_STATE_HOME", state.path());

    let story = succeeded(demo.output().unwrap());

    assert!(story.contains("the forecast leaves this region"), "{story}");
    assert!(story.contains("bit for bit"), "{story}");
}

#[test]
fn each_known_failure_names_tests_that_exist() {
    let page = std::fs::read_to_string(repository().join("docs/design/failures.md")).unwrap();
    let sources = bash(&format!(
        "cd {}; grep -rHo --include=*.rs 'fn [a-z_0-9]*' tests crates",
        repository().display()
    ));
    let rows: Vec<_> = page.lines().filter(|line| line.contains("::")).collect();

    for (module, test) in rows.iter().flat_map(|row| row.split('`')).filter_map(|name| name.split_once("::"))
    {
        assert!(sources.contains(&format!("/{module}.rs:fn {test}\n")), "{module}::{test}");
    }
    assert_eq!(rows.len(), 27);
}

#[test]
fn slurms_words_and_a_script_that_would_stay_behind_are_met_with_what_to_do() {
    let fleet = Fleet::start();
    fleet.write("train.sh", "#!/bin/bash\n#SBATCH -N 2\n");

    for (words, mend) in
        [("sbatch x", "sunward submit"), ("submit --gres=gpu:2 x", "use --gpus"), ("run -p gpu x", "--class")]
    {
        assert!(fleet.refused(words).contains(mend), "{words}");
    }
    let printed = text(&fleet.command("submit --hold -J kept bash train.sh").output().unwrap().stderr);
    assert!(printed.contains("add --workdir ."), "{printed}");
    assert!(printed.contains("#SBATCH lines of train.sh are ignored"), "{printed}");
    fleet.run("", "true");
    let ids = |filter: &str| {
        json(&fleet.ok(&format!("list --json {filter}")))
            .as_array()
            .unwrap()
            .iter()
            .map(|job| job["id"].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(ids("-J kept -u user"), ["tokyo-1"]);
    assert_eq!(ids("--state succeeded"), ["tokyo-2"]);
    assert!(ids("-u other").is_empty());
}

#[test]
fn a_second_up_follows_the_policy_file_that_the_first_was_given() {
    let mut fleet = Fleet::start();
    fleet.end_up(nix::sys::signal::Signal::SIGTERM);
    fleet.bring_up();

    fleet.write("policy.toml", "planner.enabled = false\nrenting.cap = 555");

    eventually("the new cap", || fleet.ok("plan").contains("$555").then_some(()));
}
