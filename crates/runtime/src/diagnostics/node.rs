//! Checks a node's mounts, address, health check and container engine, and its ability to isolate jobs.

use std::path::Path;
use std::process::Command;

use sunward_domain::topology::Engine;
use sunward_domain::{Bytes, ClusterName, NodeName, RegionName};
use sunward_executor::{Cgroups, ContainerEngine, locked_memory_limit, raise_limits};
use sunward_protocol::agent::{Address, NodeSettings};

use super::login::{ping, relay_as};
use super::{Findings, gpus};
use crate::node::{NodeAddress, run_health_check};
use crate::relay::calls;
use crate::{AgentFile, Error};

/// `name` is the name under which to ask the region for the settings, or `None` if it cannot be asked.
pub(super) async fn check(
    findings: &mut Findings,
    agent: &AgentFile,
    (region, cluster, name): (&RegionName, &ClusterName, Option<&NodeName>),
    state: Option<&Path>,
    is_emulated: bool,
) -> Result<(), Error> {
    let mut settings = None;
    if let Some(name) = name {
        let relay = relay_as(agent, Address::Node(region.clone(), name.clone())).await?;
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
        gpus::check(findings, settings.as_ref(), state).await;
        if settings.as_ref().is_some_and(|settings| settings.nodes > 1) {
            check_network(findings, agent);
        }
    }
    if let Some(check) = settings.as_ref().and_then(|settings| settings.health_check.as_ref()) {
        match run_health_check(Some(check)).await {
            Ok(()) => findings.ok("health", "the cluster's health check passes"),
            Err(why) => findings.fault("health", why, "mend the node, or correct `health_check`"),
        }
    }
    if settings.as_ref().is_some_and(|settings| !settings.accounts.is_empty()) {
        check_logind(findings);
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
    check_isolation(findings, settings.as_ref());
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

fn check_isolation(findings: &mut Findings, settings: Option<&NodeSettings>) {
    if nix::unistd::geteuid().is_root() {
        findings.ok("users", "jobs run as unprivileged users");
    } else {
        findings.warn("users", "an agent that is not root runs jobs as itself, so they can read its login and each other's files, and open each other's GPUs", "run the node's agent as root");
    }
    if settings.is_some_and(|settings| settings.mig) {
        findings.warn(
            "limits",
            "a job outside a container can open the other MIG slices of its GPU",
            "give such jobs an `image`",
        );
    }
    let fix = "run the agent as root on a host with cgroup v2 (systemd.unified_cgroup_hierarchy=1), without --no-cgroup";
    match Cgroups::open(&Cgroups::usual_root()) {
        Ok(cgroups) if cgroups.unenforced.is_empty() => {
            findings.ok("limits", "cgroup v2 can limit jobs' CPUs and memory")
        }
        Ok(cgroups) => cgroups.unenforced.iter().for_each(|limit| {
            findings.warn("limits", format!("jobs outside containers have no limit on {limit}"), fix)
        }),
        Err(error) => findings.warn(
            "limits",
            format!("jobs outside containers have no CPU or memory limits: {error}"),
            fix,
        ),
    }
}

/// Checks what the ranks of a gang need in order to reach each other.
fn check_network(findings: &mut Findings, agent: &AgentFile) {
    let address = NodeAddress::find(std::env::var("SUNWARD_ADDRESS").ok(), &agent.nats);
    if let Some(NodeAddress { host, .. }) =
        address.filter(|address| address.ip.is_some_and(|ip| ip.is_loopback()))
    {
        findings.warn(
            "address",
            format!(
                "the other nodes of a gang would look for this one at {host}, which is a loopback address"
            ),
            "set SUNWARD_ADDRESS in the file `environment` of this folder",
        );
    }
    _ = raise_limits();
    if let Some(bytes) = locked_memory_limit().filter(|_| Path::new("/dev/infiniband").exists()) {
        findings.warn(
            "limits",
            format!("jobs may lock only {} of memory, and RDMA needs no limit", Bytes(bytes).rounded()),
            "set LimitMEMLOCK=infinity for the service that starts the agent, such as slurmd or containerd",
        );
    }
}

/// Checks that a user's logout does not delete the shared memory of that user's jobs.
fn check_logind(findings: &mut Findings) {
    let logind = ["org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager"];
    let answer = Command::new("busctl").arg("get-property").args(logind).arg("RemoveIPC").output();
    if answer.is_ok_and(|answer| answer.stdout.trim_ascii() == b"b true") {
        findings.warn(
            "users",
            "when a user logs out of this node, logind deletes the shared memory of that user's jobs",
            "set RemoveIPC=no in /etc/systemd/logind.conf, and restart systemd-logind",
        );
    }
}
