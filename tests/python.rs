//! Tests of the Python package against live fleets.

use std::process::{Command, Stdio};

use crate::deployed::*;
use crate::fleet::*;

/// Returns a Python command that can import nats-py and the package. If there is none, this reports
/// a skipped test.
pub fn python() -> Option<Command> {
    let python = repository().join(".tools/python/bin/python");
    if !Command::new(&python).args(["-c", "import nats"]).output().is_ok_and(|output| output.status.success())
    {
        skip("the nats-py test needs `make python-tools`");
        return None;
    }
    let mut command = Command::new(python);
    command.env("PYTHONPATH", repository().join("python")).env_remove("SUNWARD_CLIENT");
    Some(command)
}

/// Copies the package to where jobs can read it, and returns the flag that puts it on their path. A
/// job's user may not be able to read the checkout.
pub fn install_for_jobs(fleet: &Fleet) -> String {
    let package = repository().join("python/sunward");
    let folder = fleet.path("packages");
    bash(&format!("mkdir {0}; cp -r {1} {0}; chmod -R a+rX {0}", folder.display(), package.display()));
    format!("--env PYTHONPATH={}", folder.display())
}

#[test]
fn the_client_finds_a_running_fleet_and_passes_its_own_tests() {
    let Some(mut python) = python() else { return };
    let fleet = Fleet::start();

    python.args(["-m", "unittest", "discover", "-s"]).arg(repository().join("python/tests"));
    python.env("SUNWARD", SUNWARD).env("XDG_STATE_HOME", fleet.path("")).current_dir(fleet.path(""));

    let output = python.output().unwrap();

    assert!(output.status.success(), "{}", text(&output.stderr));
    assert!(!text(&output.stderr).contains("Ran 0"), "{}", text(&output.stderr));
}

#[test]
fn the_client_follows_a_job_over_tls_through_an_outage_longer_than_its_patience() {
    let Some(mut python) = python() else { return };
    let mut fleet = Deployed::started(&format!("{TOKYO}{ONE_NODE}"), NO_PLANNER);
    let id = fleet.submit("", "echo before; until [ -e $TEST/go ]; do sleep 0.05; done; echo after");
    let script = "import sys, pathlib\nfrom sunward.client import Client\n\
        with Client('fleet/client.json', patience=0) as client:\n\
        \tfor part in client.logs(sys.argv[1], follow=True): print(part['text'], end=''); pathlib.Path('heard').write_text('.')\n\
        \tprint(client.wait(sys.argv[1])['state'])";
    python.args(["-c", script, &id]).current_dir(fleet.path("")).stdout(Stdio::piped());
    let mut follower = python.spawn().unwrap();
    fleet.await_file("heard");

    ["nats-tokyo", "tokyo"].iter().for_each(|process| fleet.kill(process));
    fleet.write("go", "");
    fleet.start_all();

    eventually("the client to end", || follower.try_wait().unwrap());
    assert_eq!(succeeded(follower.wait_with_output().unwrap()), "before\nafter\nsucceeded\n");
}

#[test]
fn the_checkpoint_helper_saves_when_that_is_wanted_and_stops_when_it_is_signalled() {
    let fleet = Fleet::with_policy("planner.enabled = false\njobs.checkpoint_every = '1s'");
    fleet.write(
        "count.py",
        "import sys, time\nfrom sunward import checkpoint\n\
        watch, file = checkpoint.Watch(), checkpoint.folder() / 'wishes'\n\
        if file.exists(): sys.exit(print('resumed after', file.read_text()))\n\
        while True:\n\
        \ttime.sleep(0.02)\n\
        \tif wish := watch.wish(): file.write_text(wish.name); checkpoint.commit()\n\
        \tif wish == checkpoint.Wish.SAVE_AND_STOP: sys.exit(1)",
    );
    let id = fleet.submit(&install_for_jobs(&fleet), "python3 -S $TEST/count.py");
    eventually("a checkpoint", || (fleet.status(&id)["checkpoint"]["bytes"] == "SAVE".len()).then_some(()));

    fleet.ok(&format!("migrate {id} --to oslo"));

    assert_eq!((fleet.wait(&id), fleet.logs(&id).as_str()), (0, "resumed after SAVE_AND_STOP\n"));
}

#[test]
fn the_examples_of_the_manual_run() {
    let Some(mut python) = python() else { return };
    let fleet = Fleet::start();
    let page = std::fs::read_to_string(repository().join("docs/guides/python.md")).unwrap();
    let examples = page.split("```python").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    python.args(["-c", &(examples.collect::<String>() + "print(step)")]);

    let output = python.env("XDG_STATE_HOME", fleet.path("")).current_dir(fleet.path("")).output().unwrap();

    assert_eq!(succeeded(output), bash("hostname") + "\nsucceeded\n1000\n");
}
