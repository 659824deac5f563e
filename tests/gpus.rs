//! Tests of GPU detection and faults, with `nvml.c` as a fake of NVIDIA's management library.

use std::path::Path;

use crate::deployed::*;
use crate::doctor::problems;
use crate::fleet::*;

const SHOW: &str = "echo $CUDA_VISIBLE_DEVICES; sleep 600";

pub fn build_stand_in(folder: &Path) {
    let source = repository().join("tests/nvml.c");
    bash(&format!(
        "mkdir -p {0}; cc -shared -fPIC -o {0}/libnvidia-ml.so.1 {1}",
        folder.display(),
        source.display()
    ));
}

fn with_stand_in(clusters: &str, files: &[(&str, &str)]) -> Deployed {
    let mut fleet = Deployed::init(&format!("{TOKYO}{clusters}"), NO_PLANNER);
    let folder = fleet.path("nvml");
    build_stand_in(&folder);
    files.iter().for_each(|(name, text)| fleet.write(name, text));
    fleet.env.remove("SUNWARD_EMULATE");
    fleet.env.extend(["LD_LIBRARY_PATH", "NVML_STAND_IN"].map(|name| (name, folder.display().to_string())));
    fleet.start_all();
    fleet
}

fn await_faults(fleet: &Fleet, wanted: &str) {
    let faults = || {
        fleet.cluster(0)["faults"]
            .as_array()
            .unwrap()
            .iter()
            .map(|fault| format!("{}: {}", fault["gpu"], fault["why"].as_str().unwrap()))
            .collect::<Vec<_>>()
    };
    eventually(wanted, || (faults().join(", ") == wanted).then_some(()));
}

#[test]
fn gpus_and_slices_are_found_and_handed_out_by_uuid() {
    let slices = "[[region.cluster]]\nname = 'slices'\npurchase = 'owned'\ngpu_model = 'h100-3g'\nmig = true\ngpus_per_node = 7\nnodes = 1\n";
    let fleet = with_stand_in(&format!("{ONE_NODE}{slices}"), &[("nvml/1.mig", "")]);

    let ids = ["h100:3", "h100-3g:1", "h100-3g:1"].map(|gpus| fleet.submit(&format!("--gpus {gpus}"), SHOW));

    ids.iter()
        .zip(["GPU-0,GPU-2,GPU-3\n", "MIG-1-1\n", "MIG-1-3\n"])
        .for_each(|(id, devices)| fleet.await_log(id, devices));
    eventually("the utilisation", || (fleet.cluster(0)["gpus_busy"] == 1.3).then_some(()));
    assert!(
        problems(&fleet, "--site fleet/sites/tokyo/nodes/tokyo-a-0")
            .contains("the driver has 3 whole GPUs, and the cluster's nodes should have 4")
    );
}

#[test]
fn a_node_hands_out_only_the_devices_that_it_is_told_of() {
    let fleet = with_stand_in(
        ONE_NODE,
        &[("fleet/sites/tokyo/nodes/tokyo-a-0/environment", "SUNWARD_DEVICES=GPU-3,1")],
    );

    assert_eq!(fleet.run("--gpus 2", "echo $CUDA_VISIBLE_DEVICES"), "GPU-1,GPU-3\n");
    assert_eq!(fleet.cluster(0)["gpus_ready"], 2);
}

#[test]
fn a_gpu_with_an_xid_is_in_quarantine_across_a_restart_until_it_is_let_out() {
    let mut fleet = with_stand_in(ONE_NODE, &[]);
    let [struck, careless] = [(); 2].map(|()| fleet.submit("", SHOW));
    fleet.await_log(&careless, "GPU-1");

    fleet.write("nvml/1.xid", "31");
    eventually("the event to be taken", || (!fleet.path("nvml/1.xid").exists()).then_some(()));
    fleet.write("nvml/0.xid", "48");

    fleet.await_log(&struck, "GPU-0\nGPU-2\n");
    assert_eq!(
        [&struck, &careless].map(|id| fleet.attempts(id)),
        ["tokyo lost, tokyo running", "tokyo running"]
    );
    fleet.kill("tokyo-a-0");
    fleet.start_all();
    let waiting = fleet.submit("--gpus 2", SHOW);
    let printed = problems(&fleet, "--site fleet/sites/tokyo/nodes/tokyo-a-0 --dir state/tokyo-a-0");
    assert!(printed.contains("GPU-0 is in quarantine after Xid 48"), "{printed}");
    assert!(printed.contains("quarantine/GPU-0"), "{printed}");
    await_faults(&fleet, "0: Xid 48");
    assert_eq!(fleet.attempts(&waiting), "");
    std::fs::remove_file(fleet.path("state/tokyo-a-0/quarantine/GPU-0")).unwrap();
    fleet.await_log(&waiting, "GPU-0,GPU-3");
}

#[test]
fn when_a_gpu_has_gone_the_others_keep_their_places() {
    let mut fleet = with_stand_in(ONE_NODE, &[]);
    let [struck, neighbour] = [(); 2].map(|()| fleet.submit("", SHOW));
    fleet.await_log(&neighbour, "GPU-1");

    fleet.kill("tokyo-a-0");
    ["0.lost", "2.ecc"].iter().for_each(|fact| fleet.write(&format!("nvml/{fact}"), ""));
    fleet.start_all();

    await_faults(&fleet, "0: it has gone, 2: it has had an uncorrected ECC error");
    fleet.await_log(&struck, "GPU-0\nGPU-3\n");
    assert_eq!(fleet.attempts(&neighbour), "tokyo running");
}
