//! The variables that a job sees. Nothing else of the agent's environment reaches it.

use std::collections::BTreeMap;
use std::path::Path;

use sunward_domain::RegionName;
use sunward_protocol::agent::RankOrder;

use crate::attempt::MARK;
use crate::{AttemptFolder, Confinement, JobPaths, namespace};

/// Enough to find programs and libraries and to speak the machine's language; none holds a secret.
const INHERITED: [&str; 8] = ["PATH", "HOME", "USER", "LANG", "LC_ALL", "TZ", "TMPDIR", "LD_LIBRARY_PATH"];

/// `gpus` are the job's own, as CUDA is to know them, and `paths` its folders as it sees them.
pub fn environment(
    order: &RankOrder,
    region: &RegionName,
    gpus: &[String],
    confinement: &Confinement,
    folder: &AttemptFolder,
    paths: &JobPaths,
) -> BTreeMap<String, String> {
    let (run, user) = (&order.run, confinement.user.as_ref());
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let inherited = INHERITED.iter().filter(|_| run.spec.image.is_none());
    let mut env: BTreeMap<_, _> =
        inherited.filter_map(|name| Some((name.to_string(), std::env::var(name).ok()?))).collect();
    if user.is_some() || run.spec.image.is_some() {
        let name = user.map_or(run.owner.user.as_str(), |user| &user.name);
        let home = user.and_then(|user| user.home.clone()).filter(|_| run.spec.image.is_none());
        env.remove("TMPDIR");
        env.extend(["USER", "LOGNAME"].map(|variable| (variable.to_owned(), name.to_owned())));
        env.insert("HOME".into(), text(&home.unwrap_or_else(|| paths.home())));
    }
    if confinement.namespace.is_some() {
        env.retain(|name, value| name != "TMPDIR" || !namespace::is_hidden(Path::new(value)));
    } else if run.spec.image.is_none() {
        // It shares the machine's /tmp, so it is at least pointed elsewhere.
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
        // Or torchrun kills its workers 30 s after the signal, whatever the grace period.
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
