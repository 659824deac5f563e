//! Checks a node's GPUs, mounts and container engine, and its ability to isolate jobs.

use std::path::Path;

use sunward_domain::topology::Engine;
use sunward_domain::{ClusterName, NodeName, RegionName};
use sunward_executor::{Cgroups, ContainerEngine, GpuDriver};
use sunward_protocol::agent::{Address, NodeSettings};

use super::Findings;
use super::login::{ping, relay_as};
use crate::node::quarantined;
use crate::relay::calls;
use crate::{AgentFile, Error, NodeFolder};

pub(super) async fn check(
    findings: &mut Findings,
    agent: &AgentFile,
    is_connected: bool,
    (region, cluster, name): (&RegionName, &ClusterName, NodeName),
    state: Option<&Path>,
    is_emulated: bool,
) -> Result<(), Error> {
    let mut settings = None;
    if is_connected {
        let relay = relay_as(agent, Address::Node(region.clone(), name)).await?;
        ping(findings, &relay, region, "start `sunward region` at this site").await;
        match relay
            .call(region, calls::GetSettings { cluster: cluster.clone() }, ())
            .await
            .map_err(sunward_protocol::api::ApiError::from)
        {
            Ok(received) => settings = Some(received),
            Err(error) if error.retryable => {}
            Err(error) => findings.fault("regions", error, "install the region's folder from `sunward init`"),
        }
    }
    if is_emulated {
        findings.ok("GPUs", "the GPUs are emulated");
    } else {
        check_gpus(findings, settings.as_ref(), state);
    }
    for (name, (path, _)) in
        settings.iter().flat_map(|settings| &settings.mounts).filter(|(_, (path, _))| !path.exists())
    {
        findings.fault(
            "mounts",
            format!("{} does not exist", path.display()),
            format!("mount it, or correct `mounts.{name}`"),
        );
    }
    if let Some(store) = settings.as_ref().and_then(|settings| settings.direct_store.as_ref()) {
        super::check_direct_store(findings, region, store).await;
    }
    check_isolation(findings);
    let wanted = settings.map_or(Engine::Auto, |settings| settings.containers);
    match ContainerEngine::find(wanted).and_then(|engine| engine.run(&["info"])) {
        _ if wanted == Engine::None => {}
        Ok(_) => findings.ok("containers", "the container engine answers"),
        Err(error) => findings.warn(
            "containers",
            error,
            "install and start Docker or Podman, or give the cluster `containers = \"none\"`",
        ),
    }
    Ok(())
}

fn check_gpus(findings: &mut Findings, settings: Option<&NodeSettings>, state: Option<&Path>) {
    let gpus =
        match GpuDriver::open()
            .and_then(|driver| driver.list_gpus(settings.is_some_and(|settings| settings.mig)))
        {
            Ok(gpus) => gpus,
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
    for gpu in gpus {
        let reset = format!(
            "stop the agent (its jobs keep running), reset the GPU with `nvidia-smi --gpu-reset -i {}`",
            gpu.card
        );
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
            None => findings.ok("GPUs", format!("{} {}", gpu.uuid, gpu.model)),
        }
    }
}

fn check_isolation(findings: &mut Findings) {
    if nix::unistd::geteuid().is_root() {
        findings.ok("users", "jobs run as unprivileged users");
    } else {
        findings.warn("users", "an agent that is not root runs jobs as itself, so they can read its login and each other's files", "run the node's agent as root");
    }
    let controllers = std::fs::read_to_string(Path::new(Cgroups::USUAL).with_file_name("cgroup.controllers"))
        .unwrap_or_default();
    let has_controller = |needed| controllers.split_whitespace().any(|name| name == needed);
    if has_controller("cpu") && has_controller("memory") {
        findings.ok("limits", "cgroup v2 can limit jobs' CPUs and memory");
    } else {
        findings.warn(
            "limits",
            "without cgroup v2, jobs outside containers have no CPU or memory limits",
            "boot with systemd.unified_cgroup_hierarchy=1",
        );
    }
}
