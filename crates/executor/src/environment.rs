//! A job's environment variables.

use std::collections::BTreeMap;
use std::path::Path;

use sunward_domain::RegionName;
use sunward_protocol::agent::{NodeSettings, RankOrder};

use crate::attempt::MARK;
use crate::gpu_grant::GpuView;
use crate::program::own_variables;
use crate::{AttemptFolder, Confinement, GpuGrant, JobPaths, Namespace, namespace};

/// The agent's variables that a job without a container inherits: search paths, user and locale. None is
/// secret.
const INHERITED: [&str; 8] = ["PATH", "HOME", "USER", "LANG", "LC_ALL", "TZ", "TMPDIR", "LD_LIBRARY_PATH"];
/// The beginnings of the names that no job inherits: those of the agent's settings, and of a store's credentials.
const NEVER_INHERITED: [&str; 5] = ["SUNWARD_", "AWS_", "AZURE_", "GOOGLE_", "SERVICE_ACCOUNT"];

/// What a rank's environment takes from its node.
pub struct Site<'a> {
    pub region: &'a RegionName,
    pub settings: &'a NodeSettings,
    /// The network interface through which the other nodes of a gang reach this one, if it is known.
    pub interface: Option<&'a str>,
}

/// The variables of the agent that a job without a container inherits.
pub(crate) fn inherited_variables(settings: &NodeSettings) -> impl Iterator<Item = (String, String)> {
    let is_inherited = |name: &String| match &settings.inherit_all_but {
        None => INHERITED.contains(&name.as_str()),
        Some(withheld) => {
            !withheld.contains(name) && !NEVER_INHERITED.iter().any(|start| name.starts_with(start))
        }
    };
    own_variables().filter(move |(name, _)| is_inherited(name))
}

/// The variables that select a rank's GPUs. By default CUDA numbers GPUs by their speed, and NVML by their bus.
pub(crate) fn gpu_variables(gpus: &GpuGrant, view: GpuView) -> [(&'static str, String); 2] {
    [("CUDA_VISIBLE_DEVICES", gpus.visible_devices(view)), ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into())]
}

/// Builds a rank's environment. `paths` are its folders as it sees them.
pub fn environment(
    order: &RankOrder,
    site: &Site,
    gpus: &GpuGrant,
    confinement: &Confinement,
    folder: &AttemptFolder,
    paths: &JobPaths,
) -> BTreeMap<String, String> {
    let run = &order.run;
    let user = confinement.user.as_ref();
    let is_in_container = run.spec.image.is_some();
    let is_gang = run.shape.nodes > 1;
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let mut env = BTreeMap::new();
    if !is_in_container {
        env.extend(inherited_variables(site.settings));
    }
    if user.is_some() || is_in_container {
        let name = user.map_or(run.owner.user.as_str(), |user| &user.name);
        let home = if is_in_container { None } else { user.and_then(|user| user.home.clone()) };
        env.remove("TMPDIR");
        env.extend(["USER", "LOGNAME"].map(|variable| (variable.to_owned(), name.to_owned())));
        env.insert("HOME".into(), text(&home.unwrap_or_else(|| paths.home())));
    }
    if confinement.namespace.is_some() {
        env.retain(|name, value| name != "TMPDIR" || !namespace::is_hidden(Path::new(value)));
    } else if !is_in_container {
        // The job shares the machine's /tmp, so `TMPDIR` directs it to a private folder.
        env.entry("TMPDIR".into()).or_insert_with(|| text(&paths.tmp()));
    }
    // Gloo would announce the address of the host's name, which Debian and Ubuntu put on the loopback interface.
    if let Some(interface) = site.interface.filter(|_| is_gang) {
        env.entry("GLOO_SOCKET_IFNAME".into()).or_insert_with(|| interface.into());
    }
    // A container on one node has a network of its own, in which the node's address does not lead back to it.
    let master_addr = if is_gang { &run.master_addr } else { "127.0.0.1" };
    // `LOCAL_RANK` and `RANK` are left to the launcher: Lightning stops spawning workers when it sees them.
    let defaults = [
        ("PYTHONUNBUFFERED", "1".to_owned()),
        ("MASTER_ADDR", master_addr.to_owned()),
        ("MASTER_PORT", run.master_port.to_string()),
        ("NODE_RANK", order.rank.to_string()),
        ("PET_MASTER_ADDR", master_addr.to_owned()),
        ("PET_MASTER_PORT", run.master_port.to_string()),
        ("PET_NNODES", run.shape.nodes.to_string()),
        ("PET_NODE_RANK", order.rank.to_string()),
        ("PET_NPROC_PER_NODE", order.gpus.len().max(1).to_string()),
        // Without this, torchrun kills its workers 30 s after the signal, whatever the grace period.
        ("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", run.grace.to_std().as_secs().max(1).to_string()),
    ];
    env.extend(defaults.map(|(name, value)| (name.to_owned(), value)));
    env.extend(site.settings.env.clone());
    env.extend(run.spec.env.clone());
    let fixed = [
        ("SUNWARD_JOB_ID", run.attempt.job.to_string()),
        ("SUNWARD_ATTEMPT", run.attempt.number.to_string()),
        ("SUNWARD_REGION", site.region.to_string()),
        ("SUNWARD_NODES", run.shape.nodes.to_string()),
        ("SUNWARD_ARRAY_INDEX", run.attempt.job.task.unwrap_or(0).to_string()),
        ("SUNWARD_CHECKPOINT_DIR", text(&paths.checkpoint())),
        ("SUNWARD_CHECKPOINT_READY", text(&paths.ready())),
        ("SUNWARD_CHECKPOINT_WANTED", text(&paths.wanted())),
        ("SUNWARD_OUTPUT_DIR", text(&paths.output())),
        (MARK, folder.mark()),
    ];
    let view = match &confinement.namespace {
        _ if is_in_container => GpuView::OwnDevices,
        namespace if namespace.as_ref().is_some_and(Namespace::hides_other_gpus) => GpuView::OwnCards,
        _ => GpuView::Machine,
    };
    env.extend(
        fixed.into_iter().chain(gpu_variables(gpus, view)).map(|(name, value)| (name.to_owned(), value)),
    );
    env.extend(run.datasets.iter().map(|(name, place)| (name.variable(), place.clone())));
    env
}
