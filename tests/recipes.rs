//! Tests with real torchrun, Lightning and Transformers, on CPUs.

use std::path::PathBuf;

use crate::clouds::reachable_region;
use crate::containers::{Container, base_image};
use crate::deployed::*;
use crate::fleet::*;
use crate::python::install_for_jobs;

fn fleet() -> Fleet {
    Fleet::with_files(&[
        ("topology.toml", &TOPOLOGY.replace("nodes = 1", "nodes = 2")),
        ("policy.toml", "planner.enabled = false"),
    ])
}

pub fn after<'a>(log: &'a str, words: &str) -> &'a str {
    let rest = log.split_once(words).unwrap_or_else(|| panic!("no {words:?} in {log}")).1;
    rest.split([' ', ',', '\n']).next().unwrap()
}

/// Returns flags that give a job a unique rendezvous port. Tests share a host, so jobs with the
/// same id would otherwise get the same port.
fn own_port() -> String {
    format!("--env MASTER_PORT={0} --env PET_MASTER_PORT={0}", free_ports())
}

/// Runs an example on two nodes, migrates it while it runs, and returns its log.
fn migrated(fleet: &Fleet, example: &str, flags: &str) -> String {
    let job = repository().join("examples").join(example).join("job.yaml");
    let id = fleet.ok(&format!("submit -f {} {} {flags}", job.display(), own_port())).trim().to_owned();
    fleet.await_log(&id, "is at step 20");

    fleet.ok(&format!("migrate {id} --to oslo"));

    eventually("the move", || (fleet.logs(&id).matches("starts at step").count() > 1).then_some(()));
    let code = fleet.wait(&id);
    let log = fleet.logs(&id);
    assert_eq!((code, fleet.attempts(&id).as_str()), (0, "tokyo migrated, oslo succeeded"), "{log}");
    let step = after(&log, "saved step ");
    assert!((20..150).contains(&step.parse::<u32>().unwrap()), "{log}");
    assert!(log.contains(&format!("starts at step {step}")), "{log}");
    log
}

#[test]
#[ignore = "SKIPPED: needs PyTorch; run `make test-full`"]
fn two_nodes_are_migrated_resume_at_the_step_they_saved_and_end_with_the_same_weights() {
    let fleet = fleet();
    let job = repository().join("examples/torchrun/job.yaml").display().to_string();
    let flags = format!("{} -- torchrun train.py --steps 150", install_for_jobs(&fleet));
    let undisturbed = fleet.ok(&format!("run -f {job} {} {flags} --pause 0", own_port()));

    let log = migrated(&fleet, "torchrun", &flags);

    let step = after(&log, "worker 0 saved step ");
    for worker in 0..2 {
        assert!(log.contains(&format!("worker {worker} saved step {step}")), "{log}");
        assert!(log.contains(&format!("worker {worker} starts at step {step} in oslo")), "{log}");
    }
    assert_eq!(after(&log, "weights "), after(&undisturbed, "weights "));
}

#[test]
#[ignore = "SKIPPED: needs Lightning; run `make test-full`"]
fn lightning_is_migrated_and_resumes_at_the_step_it_saved() {
    let fleet = fleet();
    let python = sunward_executor::find_program("torchrun").unwrap().with_file_name("python3");
    let flags = format!("{} -- {} train.py --steps 150", install_for_jobs(&fleet), python.display());

    assert_eq!(after(&migrated(&fleet, "lightning", &flags), "ended at step "), "150");
}

#[test]
#[ignore = "SKIPPED: needs Transformers; run `make test-full`"]
fn the_hugging_face_trainer_is_migrated_and_resumes_at_the_step_it_saved() {
    let fleet = fleet();
    let flags = format!("{} -- torchrun train.py --steps 150 --save-steps 70", install_for_jobs(&fleet));

    assert_eq!(after(&migrated(&fleet, "huggingface", &flags), "ended at step "), "150");
    assert_eq!(fleet.in_fetched("tokyo-1 --checkpoint", "ls -d checkpoint-*"), "checkpoint-150");
}

#[test]
#[ignore = "SKIPPED: needs PyTorch; run `make test-full`"]
fn each_worker_gets_one_signal_and_more_than_torchruns_own_30_seconds() {
    let fleet = fleet();
    let worker = "import os, signal, time\n\
        signals = []\nsignal.signal(signal.SIGTERM, lambda *_: signals.append(1))\nos.write(1, b'ready\\n')\n\
        while not signals: time.sleep(0.05)\n\
        time.sleep(33)\nos.write(1, b'saved after %d signal\\n' % len(signals))";
    fleet.write("worker.py", worker);
    let id = fleet.submit(
        &format!("--gpus 2 --grace 50s {}", own_port()),
        "[ -z \"${LOCAL_RANK:-}\" ] && torchrun $TEST/worker.py; exit",
    );
    fleet.await_log(&id, "ready\nready\n");

    fleet.ok(&format!("cancel {id}"));

    fleet.wait(&id);
    assert_eq!(fleet.logs(&id).matches("saved after 1 signal").count(), 2, "{}", fleet.logs(&id));
}

/// The folder in which PyTorch is installed, with its Python.
fn torch_prefix() -> PathBuf {
    sunward_executor::find_program("torchrun").unwrap().ancestors().nth(2).unwrap().into()
}

/// Runs the example of plain PyTorch for a few steps, with these flags, and asserts that it ends.
fn trains(fleet: &Fleet, flags: &str) {
    bash(&format!(
        "cd {}; cp -r {}/{{examples/torchrun,python/sunward}} .; mv sunward torchrun",
        fleet.path("").display(),
        repository().display()
    ));
    let script = format!("{}/bin/torchrun train.py --steps 20 --pause 0", torch_prefix().display());

    let log = fleet.run(&format!("--workdir torchrun {flags}"), &script);

    assert!(log.contains("weights "), "{log}");
}

#[test]
#[ignore = "SKIPPED: needs PyTorch and Docker; run `make test-full`"]
fn torchrun_runs_in_a_container_on_one_node_whose_address_is_not_loopback() {
    let prefix = torch_prefix().display().to_string();
    let fleet = Deployed::started(
        &format!("{}{ONE_NODE}mounts.torch.path = '{prefix}'", reachable_region()),
        NO_PLANNER,
    );

    trains(&fleet, &format!("--gpus 2 --image {} --mount torch:{prefix}", base_image()));
}

#[test]
#[ignore = "SKIPPED: needs PyTorch and Docker; run `make test-full`"]
fn torchrun_runs_on_two_hosts_whose_names_resolve_to_loopback() {
    let topology = format!("{}{}", reachable_region(), ONE_NODE.replace("nodes = 1", "nodes = 2"));
    let mut fleet = Deployed::init(&topology, NO_PLANNER);
    let prefix = torch_prefix().display().to_string();
    let _hosts = [0, 1].map(|number| {
        let site = fleet.path(&format!("fleet/sites/tokyo/nodes/tokyo-a-{number}"));
        // The harness starts only the nodes that have this file.
        std::fs::remove_file(site.join("install.sh")).unwrap();
        Container::start(&format!(
            "--hostname gpu-{number} -v {prefix}:{prefix}:ro -v {}:/site:ro {} \
             sh -c 'printf \"127.0.0.1 localhost\\n127.0.1.1 gpu-{number}\\n\" > /etc/hosts; exec sunward node --emulate --site /site --dir /state'",
            site.display(),
            base_image()
        ))
    });
    fleet.start_all();

    trains(&fleet, "--nodes 2");
}
