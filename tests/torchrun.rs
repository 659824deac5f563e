//! Real torchrun, on CPUs.

use crate::fleet::*;

fn fleet() -> Fleet {
    Fleet::with_files(&[
        ("topology.toml", &TOPOLOGY.replace("nodes = 1", "nodes = 2")),
        ("policy.toml", "planner.enabled = false"),
    ])
}

fn after<'a>(log: &'a str, words: &str) -> &'a str {
    let rest = log.split_once(words).unwrap_or_else(|| panic!("no {words:?} in {log}")).1;
    rest.split([' ', ',', '\n']).next().unwrap()
}

#[test]
#[ignore = "SKIPPED: needs PyTorch; run `make test-full`"]
fn two_nodes_are_migrated_resume_at_the_step_they_saved_and_end_with_the_same_weights() {
    let (fleet, job) = (fleet(), repository().join("examples/torchrun/job.yaml").display().to_string());
    let undisturbed = fleet.ok(&format!("run -f {job} -- torchrun train.py --steps 150 --pause 0"));
    let id = fleet.ok(&format!("submit -f {job} -- torchrun train.py --steps 150")).trim().to_owned();
    ["worker 0 starts", "worker 1 starts"].iter().for_each(|line| fleet.await_log(&id, line));

    fleet.ok(&format!("migrate {id} --to oslo"));

    assert_eq!((fleet.wait(&id), fleet.attempts(&id).as_str()), (0, "tokyo migrated, oslo succeeded"));
    let log = fleet.logs(&id);
    let step = after(&log, "worker 0 saved step ");
    for worker in 0..2 {
        assert!(log.contains(&format!("worker {worker} saved step {step}, after 1 signals")), "{log}");
        assert!(log.contains(&format!("worker {worker} starts at step {step} in oslo")), "{log}");
    }
    assert_eq!(after(&log, "weights "), after(&undisturbed, "weights "));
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
    // The rendezvous port follows from the id, and the test above has the first two on this host.
    (0..2).for_each(|_| drop(fleet.submit("--gpus 0", "true")));
    let id =
        fleet.submit("--gpus 2 --grace 50s", "[ -z \"${LOCAL_RANK:-}\" ] && torchrun $TEST/worker.py; exit");
    fleet.await_log(&id, "ready\nready\n");

    fleet.ok(&format!("cancel {id}"));

    fleet.wait(&id);
    assert_eq!(fleet.logs(&id).matches("saved after 1 signal").count(), 2, "{}", fleet.logs(&id));
}
