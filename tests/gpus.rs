//! Tests of GPU detection, faults and isolation, with the stand-ins for NVIDIA's libraries in `nvidia/`.

use std::path::Path;
use std::process::Command;

use crate::deployed::*;
use crate::doctor::problems;
use crate::fleet::*;

const SHOW: &str = "echo $CUDA_VISIBLE_DEVICES; sleep 600";
const NODE: &str = "--site fleet/sites/tokyo/nodes/tokyo-a-0 --dir state/tokyo-a-0";
/// A script that runs its arguments on a machine that has NVIDIA's device files, except those of `nvidia-uvm`.
const WITH_DEVICE_FILES: &str = r#"set -e; copy=$(mktemp -d -p "$NVML_STAND_IN"); mount -t tmpfs -o mode=755 none $copy
    cp -a /dev/null /dev/zero /dev/urandom /dev/random /dev/ptmx /dev/fd /dev/std* $copy
    for folder in pts shm; do mkdir $copy/$folder; mount --rbind /dev/$folder $copy/$folder; done
    for name in ctl 0 1 2 3; do mknod -m 666 $copy/nvidia$name c 1 3; done
    mount --move $copy /dev; exec "$@""#;
const MODPROBE: &str = "#!/bin/sh\n[ \"$*\" = '-u -c 0' ] && mknod -m 666 /dev/nvidia-uvm c 1 3\n";

pub fn build_stand_ins(folder: &Path) {
    let sources = repository().join("tests/nvidia");
    bash(&format!(
        "mkdir -p {0}; cd {0}; cc -shared -fPIC -o libnvidia-ml.so.1 {1}/nvml.c; cc -shared -fPIC -o libcuda.so.1 {1}/cuda.c
        touch xids; chmod 666 xids",
        folder.display(),
        sources.display()
    ));
}

fn unstarted(clusters: &str, files: &[(&str, &str)]) -> Deployed {
    let mut fleet = Deployed::init(&format!("{TOKYO}{clusters}"), NO_PLANNER);
    let folder = fleet.path("nvml").display().to_string();
    build_stand_ins(folder.as_ref());
    files.iter().for_each(|(name, text)| fleet.write_program(name, text));
    fleet.env.remove("SUNWARD_EMULATE");
    fleet.env.insert("PATH", format!("{folder}:{}", std::env::var("PATH").unwrap()));
    fleet.env.extend(["LD_LIBRARY_PATH", "NVML_STAND_IN"].map(|name| (name, folder.clone())));
    fleet
}

fn started(clusters: &str, files: &[(&str, &str)]) -> Deployed {
    let mut fleet = unstarted(clusters, files);
    fleet.start_all();
    fleet
}

fn with_device_files(fleet: &Deployed, script: &str) -> Command {
    let mut command = Command::new("unshare");
    command.args(["--mount", "bash", "-c", WITH_DEVICE_FILES, "-", "bash", "-c", script]);
    command.current_dir(fleet.path("")).envs(&fleet.env);
    command
}

/// Adds lines of the form `GPU XID` to the stand-in's log, all at once.
fn raise(fleet: &Fleet, lines: &str) {
    bash(&format!("echo '{lines}' >> {}", fleet.path("nvml/xids").display()));
}

fn faults(fleet: &Fleet) -> String {
    let faults = fleet.cluster(0)["faults"].as_array().unwrap().clone();
    let faults = faults.iter().map(|fault| format!("{}: {}", fault["gpu"], fault["why"].as_str().unwrap()));
    faults.collect::<Vec<_>>().join(", ")
}

fn await_faults(fleet: &Fleet, wanted: &str) {
    eventually(wanted, || (faults(fleet) == wanted).then_some(()));
}

/// Starts two jobs, which are on the GPUs 0 and 1.
fn two_jobs(fleet: &Fleet) -> [String; 2] {
    ["0\n", "1\n"].map(|gpu| {
        let id = fleet.submit("", SHOW);
        fleet.await_log(&id, gpu);
        id
    })
}

#[test]
fn whole_gpus_are_named_by_number_as_under_up() {
    let real =
        started(ONE_NODE, &[("fleet/sites/tokyo/nodes/tokyo-a-0/environment", "SUNWARD_DEVICES=GPU-1,0")]);
    let emulated = Fleet::start();

    for fleet in [&*real, &emulated] {
        assert_eq!(
            fleet.run("--gpus 2", "echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER"),
            "0,1 PCI_BUS_ID\n"
        );
    }
    assert_eq!(real.cluster(0)["gpus_ready"], 2);
}

#[test]
fn on_a_machine_with_slices_every_device_is_named_by_uuid() {
    let slices = "[[region.cluster]]\nname = 'slices'\npurchase = 'owned'\ngpu_model = 'h100-3g'\nmig = true\ngpus_per_node = 7\nnodes = 1\n";
    let fleet = started(&format!("{ONE_NODE}{slices}"), &[("nvml/1.mig", "")]);

    let ids = ["h100:3", "h100-3g:1", "h100-3g:1"].map(|gpus| fleet.submit(&format!("--gpus {gpus}"), SHOW));

    ids.iter()
        .zip(["GPU-0,GPU-2,GPU-3\n", "MIG-1-1\n", "MIG-1-3\n"])
        .for_each(|(id, devices)| fleet.await_log(id, devices));
    eventually("the utilisation", || (fleet.cluster(0)["gpus_busy"] == 1.3).then_some(()));
    assert!(
        problems(&fleet, NODE).contains("the driver has 3 whole GPUs, and the cluster's nodes should have 4")
    );
}

#[test]
fn a_gpu_with_an_xid_is_in_quarantine_across_a_restart_until_it_is_let_out() {
    let mut fleet = started(ONE_NODE, &[]);
    let [struck, careless] = two_jobs(&fleet);

    raise(&fleet, "1 31\n1 32\n1 63\n1 94\n0 64");

    fleet.await_log(&struck, "0\n2\n");
    assert_eq!(
        [&struck, &careless].map(|id| fleet.attempts(id)),
        ["tokyo lost, tokyo running", "tokyo running"]
    );
    fleet.kill("tokyo-a-0");
    fleet.start_all();
    let waiting = fleet.submit("--gpus 2", SHOW);
    let printed = problems(&fleet, NODE);
    assert!(printed.contains("GPU-0 is in quarantine after Xid 64"), "{printed}");
    assert!(printed.contains("quarantine/GPU-0"), "{printed}");
    await_faults(&fleet, "0: Xid 64");
    assert_eq!(fleet.attempts(&waiting), "");
    std::fs::remove_file(fleet.path("state/tokyo-a-0/quarantine/GPU-0")).unwrap();
    fleet.await_log(&waiting, "0,3");
}

#[test]
fn xids_that_come_together_are_all_heard_and_the_cluster_may_choose_which_count() {
    let fleet = started(&format!("{ONE_NODE}xids = {{ ignore = [62], quarantine = [92] }}"), &[]);
    two_jobs(&fleet);

    raise(&fleet, "0 62\n0 74\n1 109\n2 92");

    await_faults(&fleet, "0: Xid 74, 1: Xid 109, 2: Xid 92");
}

#[test]
fn a_job_that_dies_of_an_xid_runs_again_but_takes_only_two_gpus() {
    let fleet = started(ONE_NODE, &[]);

    let id = fleet.submit("", "echo $CUDA_VISIBLE_DEVICES 109 >> $TEST/nvml/xids; exit 1");

    assert_ne!(fleet.wait(&id), 0);
    assert_eq!(
        (fleet.attempts(&id), faults(&fleet)),
        ("tokyo lost, tokyo lost".into(), "0: Xid 109, 1: Xid 109".into())
    );
    assert!(fleet.ok(&format!("status {id}")).contains("quarantined before"));
}

#[test]
fn a_card_that_needs_a_reset_or_does_not_answer_takes_out_only_itself() {
    let fleet = started(&format!("{ONE_NODE}xids.ignore = [119]"), &[]);
    let [struck, unwatched] = two_jobs(&fleet);

    fleet.write("nvml/1.error", "999");
    raise(&fleet, "0 119");

    fleet.await_log(&struck, "0\nGPU-2\n");
    assert!(faults(&fleet).starts_with("0: it needs a reset, 1: NVIDIA's driver does not answer"));
    assert_eq!(
        (fleet.attempts(&unwatched).as_str(), fleet.run("", "echo $CUDA_VISIBLE_DEVICES").as_str()),
        ("tokyo running", "GPU-3\n")
    );
    assert!(problems(&fleet, NODE).contains("GPU 0 gets no work: it needs a reset"));
    std::fs::remove_file(fleet.path("nvml/1.error")).unwrap();
    raise(&fleet, "0 0");
    await_faults(&fleet, "");
}

#[test]
fn when_a_gpu_has_gone_the_others_keep_their_places() {
    let mut fleet = started(ONE_NODE, &[]);
    let [struck, neighbour] = two_jobs(&fleet);

    fleet.kill("tokyo-a-0");
    raise(&fleet, "0 79\n2 48");
    fleet.start_all();

    await_faults(&fleet, "0: it has gone, 2: it has had an uncorrected ECC error");
    fleet.await_log(&struck, "0\nGPU-3\n");
    assert_eq!(fleet.attempts(&neighbour), "tokyo running");
}

#[test]
fn no_job_starts_or_fails_while_fabric_manager_is_down() {
    let fleet = started(ONE_NODE, &[("nvml/no-fabric", "")]);
    let stops_fabric = "[ $SUNWARD_ATTEMPT = 2 ] || { echo ready; until [ -e $TEST/nvml/no-fabric ]; do sleep 0.02; done; exit 1; }";
    let id = fleet.submit("--gpus 4", stops_fabric);
    let await_no_gpus = || {
        eventually("no GPUs", || {
            (faults(&fleet).matches("start nvidia-fabricmanager").count() == 4).then_some(())
        })
    };
    let start_fabric = || std::fs::remove_file(fleet.path("nvml/no-fabric")).unwrap();

    await_no_gpus();
    assert!(problems(&fleet, NODE).contains("GPU-0: CUDA does not start (error 802)"));
    assert_eq!(fleet.attempts(&id), "");
    start_fabric();
    fleet.await_log(&id, "ready");
    fleet.write("nvml/no-fabric", "");
    await_no_gpus();
    start_fabric();

    assert_eq!((fleet.wait(&id), fleet.attempts(&id).as_str()), (0, "tokyo lost, tokyo succeeded"));
}

#[test]
fn a_node_that_has_lost_its_jobs_in_a_crash_tests_itself_before_it_takes_them_again() {
    let mut fleet = started(ONE_NODE, &[]);
    let id = fleet.submit("", SHOW);
    fleet.await_log(&id, "0\n");

    fleet.kill("tokyo-a-0");
    sunward_runtime::NodeFolder::at(fleet.path("state/tokyo-a-0")).power_off();
    fleet.write("nvml/no-fabric", "");
    fleet.start_all();

    eventually("no GPUs", || (fleet.cluster(0)["gpus_ready"] == 0).then_some(()));
    eventually("the loss", || fleet.attempts(&id).contains("lost").then_some(()));
    assert_eq!(fleet.attempts(&id), "tokyo lost");
}

#[test]
fn a_root_agent_loads_uvm_and_a_plain_job_can_open_only_its_own_gpus() {
    if !can_mount() {
        return;
    }
    let mut fleet = unstarted(ONE_NODE, &[("nvml/nvidia-modprobe", MODPROBE)]);
    let agent = format!("chmod 660 /dev/nvidia1; exec {SUNWARD} node {NODE}");
    fleet.spawn("tokyo-a-0", &mut with_device_files(&fleet, &agent));
    fleet.start_all();
    let show =
        "cd /dev; python3 -c 'import os; os.openpty()'; echo $CUDA_VISIBLE_DEVICES: nvidia*; sleep 600";

    let ids = ["1", "2", "0"].map(|gpus| fleet.submit(&format!("--gpus {gpus}"), show));

    let own = ["0: nvidia-uvm nvidia2", "0,1: nvidia-uvm nvidia0 nvidia3", ": nvidia-uvm"];
    for (id, own) in ids.iter().zip(own) {
        fleet.await_log(id, "nvidiactl");
        assert_eq!(fleet.logs(id), format!("{own} nvidiactl\n"));
    }
    assert!(!fleet.ok(&format!("exec {} -- ls /dev", ids[0])).contains("nvidia3"));
    assert!(faults(&fleet).starts_with("3: a job's user cannot open /dev/nvidia1: Permission denied"));
    assert_eq!(fleet.cluster(0)["unenforced"], json(r#"{"memory": 1, "cpus": 1}"#));
    assert!(fleet.ok("fleet").contains("tokyo-a cannot limit plain jobs' memory on 1 of its nodes"));
}

#[test]
fn the_gpu_check_passes_on_sound_gpus_and_says_what_is_wrong_with_others() {
    if !can_mount() {
        return;
    }
    let smi = "#!/bin/sh\nfor gpu in 0 1 2 3; do\n[ ! -e /dev/nvidia$(((gpu + 2) % 4)) ] || \
        echo GPU-00000000-0000-0000-0000-00000000000$gpu, NVIDIA H100 80GB HBM3, 580.82.07\ndone\n";
    let fleet = unstarted(ONE_NODE, &[("nvml/nvidia-modprobe", MODPROBE), ("nvml/nvidia-smi", smi)]);
    let script = format!(
        "TMPDIR=$PWD PATH=$PATH:/usr/sbin python3 {}/scripts/gpu_check/check.py --sunward {SUNWARD} --port {} --forecaster 'echo There is no nvcc'",
        repository().display(),
        fleet.port
    );
    let results =
        |printed: &str| printed.lines().skip(3).map(|row| row[13..22].trim()).collect::<Vec<_>>().join(" ");

    let sound = succeeded(with_device_files(&fleet, &script).output().unwrap());
    fleet.write("nvml/no-fabric", "");
    let broken = with_device_files(&fleet, &script).output().unwrap();

    assert_eq!(results(&sound), "ok ok ok ok ok ok SKIPPED", "{sound}");
    assert!(!broken.status.success());
    assert!(text(&broken.stdout).contains("FAILED   CUDA does not start (error 802)"), "{broken:?}");
}
