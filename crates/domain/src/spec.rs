//! What a user asks for: the fields of a job file and of a submit request.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::validation::{Document, Invalid, Version, check_latency, ensure};
use crate::{
    Array, Bytes, Class, Command, Cpus, DatasetName, Deadline, Dependency, Duration, FileSet, GpuRequest,
    MountName, NodeRange, ProjectName, RegionName, SecretName, is_default,
};

keywords!(
    /// The signal that tells a job to save and exit.
    #[derive(Default)]
    Signal, "a checkpoint signal", {
        #[default]
        Term => "SIGTERM" | "TERM",
        Int => "SIGINT" | "INT",
        Hup => "SIGHUP" | "HUP",
        Usr1 => "SIGUSR1" | "USR1",
        Usr2 => "SIGUSR2" | "USR2",
    }
);

keywords!(
    /// What commits a resumable job's checkpoints.
    #[derive(Default)]
    Checkpoints, "a way to commit checkpoints", {
        /// Also its own saves, once they have settled.
        #[default]
        Auto => "auto",
        /// Only its requests, and a clean exit after the signal.
        Explicit => "explicit",
    }
);

/// Fields at their default are left out when written, so an older release reads every job that
/// uses only what it knows.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct JobSpec {
    #[serde(skip_serializing_if = "is_default")]
    pub version: Version,
    /// A label for people. It need not be unique.
    #[serde(skip_serializing_if = "is_default")]
    pub name: Option<String>,
    /// The program and its arguments. A single string is run by `sh -c`, or by the interpreter of its `#!` line.
    pub command: Command,
    #[serde(skip_serializing_if = "is_default")]
    pub env: BTreeMap<String, String>,
    /// Variables, each with the secret of the topology that is its value.
    #[serde(skip_serializing_if = "is_default")]
    pub secrets: BTreeMap<String, SecretName>,
    /// A container image to run in.
    #[serde(skip_serializing_if = "is_default")]
    pub image: Option<String>,
    /// Mounts that the cluster offers, each with its place in the container.
    #[serde(skip_serializing_if = "is_default")]
    pub mounts: BTreeMap<MountName, String>,
    /// The size of the container's /dev/shm. Default: half of `memory`, or 8G.
    #[serde(skip_serializing_if = "is_default")]
    pub shared_memory: Option<Bytes>,
    /// GPUs per node. Default: 1.
    #[serde(skip_serializing_if = "is_default")]
    pub gpus: GpuRequest,
    /// Nodes, started together in one cluster. A range makes the job elastic. Default: 1.
    #[serde(skip_serializing_if = "is_default")]
    pub nodes: NodeRange,
    /// The least memory that its share of each GPU must have.
    #[serde(skip_serializing_if = "is_default")]
    pub gpu_memory: Option<Bytes>,
    /// Labels that the cluster must have.
    #[serde(skip_serializing_if = "is_default")]
    pub labels: BTreeMap<String, String>,
    /// CPUs set aside on each node.
    #[serde(skip_serializing_if = "is_default")]
    pub cpus: Cpus,
    /// Memory set aside on each node.
    #[serde(skip_serializing_if = "is_default")]
    pub memory: Bytes,
    #[serde(skip_serializing_if = "is_default")]
    pub class: Class,
    /// One of the team's projects.
    #[serde(skip_serializing_if = "is_default")]
    pub project: Option<ProjectName>,
    /// Orders your own jobs of one class: higher goes first.
    #[serde(skip_serializing_if = "is_default")]
    pub priority: i16,
    #[serde(skip_serializing_if = "is_default")]
    pub array: Option<Box<Array>>,
    /// Jobs that must end first, each in the way that it names.
    #[serde(skip_serializing_if = "is_default")]
    pub after: Vec<Dependency>,
    /// Not before this.
    #[serde(skip_serializing_if = "is_default")]
    pub start_after: Option<Deadline>,
    /// Not until it is released.
    #[serde(skip_serializing_if = "is_default")]
    pub hold: bool,
    /// The limit on kept work, over all attempts. Default: the policy's.
    #[serde(skip_serializing_if = "is_default")]
    pub time: Option<Duration>,
    #[serde(skip_serializing_if = "is_default")]
    pub deadline: Option<Deadline>,
    /// The job resumes from what it has saved, so it may be stopped and moved.
    #[serde(skip_serializing_if = "is_default")]
    pub resumable: bool,
    /// `explicit` says that the job saves when it is signalled, and that nothing else is to be taken for a save.
    #[serde(skip_serializing_if = "is_default")]
    pub checkpoints: Checkpoints,
    /// How long its files must be left alone before a save counts as finished. Default: the policy's.
    #[serde(skip_serializing_if = "is_default")]
    pub settle: Option<Duration>,
    /// It must never run twice at once, so it is killed when its node is cut off from its region.
    #[serde(skip_serializing_if = "is_default")]
    pub exclusive: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub signal: Signal,
    /// How long the job has to save after the signal. Default: the policy's.
    #[serde(skip_serializing_if = "is_default")]
    pub grace: Option<Duration>,
    /// How often the job is run again after failing by itself.
    #[serde(skip_serializing_if = "is_default")]
    pub retries: u16,
    /// The only regions that may run the job. Default: any.
    #[serde(skip_serializing_if = "is_default")]
    pub regions: Vec<RegionName>,
    /// The jurisdiction that the job's command, files and logs must stay in.
    #[serde(skip_serializing_if = "is_default")]
    pub residency: Option<String>,
    /// Datasets of the topology. The job runs only where it can have them all.
    #[serde(skip_serializing_if = "is_default")]
    pub datasets: Vec<DatasetName>,
    /// The longest round trip from its home to a region that runs it.
    #[serde(skip_serializing_if = "is_default")]
    pub max_latency: Option<Duration>,
    /// A folder to upload and run in, relative to the job file. The client replaces it with `inputs`.
    #[serde(skip_serializing_if = "is_default")]
    pub workdir: Option<PathBuf>,
    /// An uploaded working directory.
    #[serde(skip_serializing_if = "is_default")]
    pub inputs: Option<Box<FileSet>>,
}

impl JobSpec {
    pub const MAX_BYTES: usize = 64 << 10;
    const MAX_GRACE: Duration = Duration::hours(1);

    pub fn inputs(&self) -> Option<FileSet> {
        self.inputs.as_deref().copied()
    }

    /// The checks that hold once flags and file have been merged, which a file alone need not pass.
    pub fn check_complete(&self) -> Result<(), Invalid> {
        self.check()?;
        ensure(
            self.nodes.least == self.nodes.most || self.resumable,
            "nodes",
            "is a range, so the job must be `resumable`",
        )?;
        let has_program = self.command.0.first().is_some_and(|program| !program.is_empty());
        ensure(has_program, "command", r#"is missing; give one, such as ["python3", "train.py"]"#)?;
        ensure(
            !self.command.shell_script().is_some_and(|script| script.contains("\r\n")),
            "command",
            "has Windows line ends (CRLF), which a shell takes for part of each line; save it with LF",
        )?;
        for (field, is_given) in
            [("mounts", !self.mounts.is_empty()), ("shared_memory", self.shared_memory.is_some())]
        {
            ensure(
                self.image.is_some() || !is_given,
                field,
                "is for a container; give an `image`, or remove it",
            )?;
        }
        ensure(self.workdir.is_none(), "workdir", "is a folder on your machine; upload it and pass `inputs`")
    }

    /// An upper bound on the written size that is cheap to take.
    pub fn size_bound(&self) -> usize {
        let words = self.command.0.iter().chain(self.env.keys()).chain(self.env.values());
        let words = words.chain(self.secrets.keys()).chain(&self.image).chain(self.mounts.values());
        (6144
            + self.array.as_ref().map_or(0, |array| array.size_bound())
            + 80 * (self.after.len() + self.datasets.len() + self.secrets.len() + self.mounts.len())
            + words.map(|word| 4 + 6 * word.len()).sum::<usize>())
        .min(Self::MAX_BYTES)
    }
}

impl Document for JobSpec {
    fn check(&self) -> Result<(), Invalid> {
        let bytes = serde_json::to_vec(self).map_or(usize::MAX, |json| json.len());
        ensure(bytes <= Self::MAX_BYTES, "command", "and `env` pass 64 KiB; put long text in the workdir")?;
        ensure(self.name.as_ref().is_none_or(|name| name.len() <= 200), "name", "is longer than 200 bytes")?;
        ensure(self.command.0.iter().all(|word| !word.contains('\0')), "command", "holds a NUL character")?;
        ensure(self.after.len() <= 100, "after", "may name at most 100 jobs; depend on an array instead")?;
        let label_bytes: usize = self.labels.iter().map(|(name, value)| name.len() + value.len() + 8).sum();
        ensure(label_bytes <= 400, "labels", "may take at most 400 bytes")?;
        ensure(self.time.is_none_or(|time| time > Duration::ZERO), "time", "must be more than zero")?;
        ensure(self.grace.is_none_or(|grace| grace <= Self::MAX_GRACE), "grace", "must be at most 1h")?;
        ensure(self.settle != Some(Duration::ZERO), "settle", "must be more than zero")?;
        ensure(self.retries <= 100, "retries", "must be at most 100")?;
        ensure(self.regions.len() <= 32, "regions", "may name at most 32 regions")?;
        check_latency(self.max_latency, "max_latency")?;
        ensure(self.datasets.len() <= 8, "datasets", "may name at most 8")?;
        let is_short = |residency: &String| (1..=40).contains(&residency.len());
        ensure(
            self.residency.as_ref().is_none_or(is_short),
            "residency",
            "must be 1 to 40 characters, such as eu",
        )?;
        self.check_container()?;
        ensure(self.secrets.len() <= 16, "secrets", "may name at most 16")?;
        for name in self.secrets.keys() {
            check_variable("secrets", name, "")?;
            ensure(
                !self.env.contains_key(name),
                &format!("secrets.{}", name.escape_debug()),
                "is also in `env`; keep one",
            )?;
        }
        self.env.iter().try_for_each(|(name, value)| check_variable("env", name, value))
    }
}

impl JobSpec {
    /// These end up among a container engine's arguments, where they must not be taken for anything else.
    fn check_container(&self) -> Result<(), Invalid> {
        let is_made_of = |text: &str, marks: &str| {
            text.len() <= 400 && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
        };
        // Podman would take these for files of the node.
        let is_local = |image: &str| {
            [
                "dir",
                "docker-archive",
                "docker-daemon",
                "containers-storage",
                "oci",
                "oci-archive",
                "sif",
                "tarball",
                "ostree",
            ]
            .iter()
            .any(|transport| image.strip_prefix(transport).is_some_and(|rest| rest.starts_with(':')))
        };
        let is_image = |image: &String| {
            image.starts_with(|c: char| c.is_ascii_alphanumeric())
                && is_made_of(image, "._-/:@")
                && !is_local(image)
        };
        ensure(
            self.image.as_ref().is_none_or(is_image),
            "image",
            "must be the name of one, such as pytorch/pytorch:latest",
        )?;
        ensure(self.shared_memory != Some(Bytes(0)), "shared_memory", "must be more than zero")?;
        ensure(self.mounts.len() <= 8, "mounts", "may name at most 8")?;
        self.mounts.iter().try_for_each(|(name, place)| {
            let is_a_place = place.starts_with('/') && place.len() > 1 && is_made_of(place, "._-/");
            ensure(
                is_a_place,
                &format!("mounts.{name}"),
                "must be a path of letters, digits and ._-, such as /data; the cluster says whether it is writable",
            )
        })
    }
}

fn check_variable(table: &str, name: &str, value: &str) -> Result<(), Invalid> {
    let field = format!("{table}.{}", name.escape_debug());
    ensure(!name.is_empty() && !name.contains(['=', '\0']), &field, "needs a name without = or NUL")?;
    ensure(!value.contains('\0'), &field, "holds a NUL character")?;
    let is_ours =
        name.starts_with("SUNWARD_") || ["CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"].contains(&name);
    ensure(!is_ours, &field, "is set by Sunward; remove it")
}
