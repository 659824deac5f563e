//! A job's environment variables. No other variable of the agent's environment reaches the job.

use std::collections::BTreeMap;
use std::path::Path;

use sunward_domain::RegionName;
use sunward_protocol::agent::RankOrder;

use crate::attempt::MARK;
use crate::{AttemptFolder, Confinement, JobPaths, namespace};

/// The agent's variables that a job without a container inherits: search paths, user and locale. None is
/// secret.
const INHERITED: [&str; 8] = ["PATH", "HOME", "USER", "LANG", "LC_ALL", "TZ", "TMPDIR", "LD_LIBRARY_PATH"];

/// Builds a rank's environment. `gpus` are its devices' CUDA names, and `paths` are its folders as it sees
/// them.
pub fn environment(
    order: &RankOrder,
    region: &RegionName,
    gpus: &[String],
    confinement: &Confinement,
    folder: &AttemptFolder,
    paths: &JobPaths,
) -> BTreeMap<String, String> {
    let run = &order.run;
    let user = confinement.user.as_ref();
    let is_in_container = run.spec.image.is_some();
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let mut env = BTreeMap::new();
    if !is_in_container {
        env.extend(INHERITED.iter().filter_map(|name| Some((name.to_string(), std::env::var(name).ok()?))));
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
    // `LOCAL_RANK` and `RANK` are left to the launcher: Lightning stops spawning workers when it sees them.
    let defaults = [
        ("PYTHONUNBUFFERED", "1".to_owned()),
        ("MASTER_ADDR", run.master_addr.clone()),
        ("MASTER_PORT", run.master_port.to_string()),
        ("NODE_RANK", order.rank.to_string()),
        ("PET_MASTER_ADDR", run.master_addr.clone()),
        ("PET_MASTER_PORT", run.master_port.to_string()),
        ("PET_NNODES", run.shape.nodes.to_string()),
        ("PET_NODE_RANK", order.rank.to_string()),
        ("PET_NPROC_PER_NODE", order.gpus.len().max(1).to_string()),
        // Without this, torchrun kills its workers 30 s after the signal, whatever the grace period.
        ("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", run.grace.to_std().as_secs().max(1).to_string()),
    ];
    env.extend(defaults.map(|(name, value)| (name.to_owned(), value)));
    env.extend(run.spec.env.clone());
    let fixed = [
        ("SUNWARD_JOB_ID", run.attempt.job.to_string()),
        ("SUNWARD_ATTEMPT", run.attempt.number.to_string()),
        ("SUNWARD_REGION", region.to_string()),
        ("SUNWARD_NODES", run.shape.nodes.to_string()),
        ("SUNWARD_ARRAY_INDEX", run.attempt.job.task.unwrap_or(0).to_string()),
        ("SUNWARD_CHECKPOINT_DIR", text(&paths.checkpoint())),
        ("SUNWARD_CHECKPOINT_READY", text(&paths.ready())),
        ("SUNWARD_CHECKPOINT_WANTED", text(&paths.wanted())),
        ("SUNWARD_OUTPUT_DIR", text(&paths.output())),
        (MARK, folder.mark()),
        ("CUDA_VISIBLE_DEVICES", gpus.join(",")),
    ];
    env.extend(fixed.map(|(name, value)| (name.to_owned(), value)));
    env.extend(run.datasets.iter().map(|(name, place)| (name.variable(), place.clone())));
    env
}
