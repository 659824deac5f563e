//! Runs the commands of the runbooks on a deployed fleet, while a job runs through all of them.

use std::fs;
use std::path::Path;

use crate::deployed::*;
use crate::fleet::*;

/// Runs the shell blocks under a heading, and returns their output. The test takes the place of the service
/// manager and of the package manager.
fn follow(fleet: &mut Deployed, heading: &str) -> String {
    let page = fs::read_to_string(repository().join("docs/operating/runbooks.md")).unwrap();
    let section = page.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    let blocks = section.split("```").filter_map(|block| block.strip_prefix("sh\n"));
    let mut printed = String::new();
    let mut script = String::new();
    let mut is_running = true;
    for line in blocks.flat_map(str::lines).chain(["sudo apt-get"]) {
        let line = line.trim_start_matches("sudo -u sunward ").trim_start_matches("sudo ");
        if !["systemctl", "./install.sh", "apt-get"].iter().any(|program| line.starts_with(program)) {
            script += &format!("{line}\n");
            continue;
        }
        printed += &bash(&format!(
            "cd {}; site=fleet/sites/tokyo state=state/tokyo; export PATH={}:$PATH SUNWARD_CLIENT=fleet/clients/operator.json\n{}",
            fleet.path("").display(),
            Path::new(SUNWARD).parent().unwrap().display(),
            std::mem::take(&mut script)
        ));
        if line.starts_with("systemctl") && std::mem::take(&mut is_running) {
            fleet.kill("tokyo");
        }
        if line.starts_with("systemctl restart") || line.starts_with("./install.sh") {
            fleet.start_all();
        }
    }
    printed
}

#[test]
fn every_runbook_works_and_stops_no_job() {
    let mut fleet = Deployed::started(TOPOLOGY, NO_PLANNER);
    fleet.run("", "head -c 1M /dev/urandom > $SUNWARD_OUTPUT_DIR/old");
    let running = fleet.submit("", "echo ready; until [ -e $TEST/finish ]; do sleep 0.05; done");
    fleet.await_log(&running, "ready");

    assert!(follow(&mut fleet, "A full disk").contains("tokyo-1 is purged"));
    assert!(follow(&mut fleet, "An upgrade").contains("oslo keeps one"));
    assert!(follow(&mut fleet, "A rollback").contains("Restored 2 jobs from the backup"));
    std::thread::sleep(std::time::Duration::from_secs(2));
    ["tokyo", "nats-tokyo"].iter().for_each(|process| fleet.kill(process));
    fs::remove_dir_all(fleet.path("state/tokyo")).unwrap();
    assert!(follow(&mut fleet, "A dead machine").contains("no job is held"));

    fleet.write("finish", "");
    assert_eq!((fleet.wait(&running), fleet.attempts(&running).as_str()), (0, "tokyo succeeded"));
}
