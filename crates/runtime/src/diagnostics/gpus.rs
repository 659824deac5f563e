//! Checks a node's GPUs: that the driver has those of the topology, that they are sound, and that a job could use them.

use std::path::Path;

use sunward_executor::{AttemptFolder, FailedCard, Gpu, GpuDriver, GpuGrant, Namespace, Survey};
use sunward_protocol::agent::NodeSettings;

use super::Findings;
use crate::NodeFolder;
use crate::node::{quarantined, try_cuda};

pub(super) async fn check(findings: &mut Findings, settings: Option<&NodeSettings>, state: Option<&Path>) {
    let Survey { gpus, failed, .. } =
        match GpuDriver::open()
            .and_then(|driver| driver.survey(settings.is_some_and(|settings| settings.mig)))
        {
            Ok(survey) => survey,
            Err(_) if settings.is_some_and(|settings| settings.gpus == 0) => return,
            Err(problem) => return findings.fault(
                "GPUs",
                problem,
                "install NVIDIA's driver and reboot; to try Sunward without GPUs, set SUNWARD_EMULATE=true",
            ),
        };
    if let Some(NodeSettings { gpus: wanted, mig, gpu_model, .. }) = settings {
        let kind = if *mig { "MIG slices" } else { "whole GPUs" };
        if gpus.len() < usize::from(*wanted) {
            findings.fault(
                "GPUs",
                format!("the driver has {} {kind}, and the cluster's nodes should have {wanted}", gpus.len()),
                "see `nvidia-smi -L`, or correct `gpus_per_node` and `mig`",
            );
        }
        let normalize = |text: &str| text.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
        if let Some(other) =
            gpus.iter().find(|gpu| !mig && !normalize(&gpu.model).contains(&normalize(gpu_model)))
        {
            findings.warn(
                "GPUs",
                format!("{} is {}, and the cluster's model is {gpu_model}", other.uuid, other.model),
                "correct `gpu_model`, or put the node in another cluster",
            );
        }
    }
    check_hiding(findings, &gpus);
    for FailedCard { index, why, .. } in failed {
        findings.fault(
            "GPUs",
            format!("GPU {index} gets no work: {why}"),
            format!("{}, or reboot", how_to_reset(&index.to_string())),
        );
    }
    for gpu in gpus {
        let reset = how_to_reset(&gpu.card);
        match state.and_then(|state| quarantined(&NodeFolder::at(state.into()), &gpu.card)) {
            _ if gpu.ecc_errors > 0 => findings.fault(
                "GPUs",
                format!("{} has {} uncorrected ECC errors", gpu.uuid, gpu.ecc_errors),
                reset,
            ),
            Some((file, why)) => findings.fault(
                "GPUs",
                format!("{} is in quarantine after {why}", gpu.uuid),
                format!("{reset} and delete {}, or reboot", file.display()),
            ),
            None => {
                findings.ok("GPUs", format!("{} {}", gpu.uuid, gpu.model));
                if let Some(settings) = settings {
                    check_cuda(findings, settings, gpu).await;
                }
            }
        }
    }
}

/// Checks that the agent can hide the other GPUs from a job without a container.
fn check_hiding(findings: &mut Findings, gpus: &[Gpu]) {
    let scratch =
        AttemptFolder::at(std::env::temp_dir().join(format!("sunward-doctor-{}", uuid::Uuid::new_v4())));
    let why = match std::env::current_exe().and_then(|sunward| Namespace::probe(&sunward, &scratch)) {
        Err(error) => format!("the agent cannot mount: {error}"),
        Ok(()) if gpus.iter().any(|gpu| gpu.card_file.is_none()) => "they have no files /dev/nvidiaN".into(),
        Ok(()) => return,
    };
    let fix = "run the agent as root on the host itself, or give jobs an `image`";
    findings.warn(
        "limits",
        format!("a job outside a container can open all of the GPUs, because {why}"),
        fix,
    );
}

fn how_to_reset(card: &str) -> String {
    format!("stop the agent (its jobs keep running), reset the GPU with `nvidia-smi --gpu-reset -i {card}`")
}

async fn check_cuda(findings: &mut Findings, settings: &NodeSettings, Gpu { uuid, card_file, .. }: Gpu) {
    let Ok(sunward) = std::env::current_exe() else { return };
    let grant =
        GpuGrant { names: vec![uuid.clone()], indices: None, card_files: card_file.map(|file| vec![file]) };
    match try_cuda(&sunward, settings, grant, false).await {
        Ok(()) => findings.ok("CUDA", format!("a job can initialise CUDA on {uuid}")),
        Err(why) => findings.fault(
            "CUDA",
            format!("{uuid}: {why}"),
            "mend that; every user must be able to open /dev/nvidia* and load libcuda.so.1",
        ),
    }
}
