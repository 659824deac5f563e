//! The job specification: the fields of a job file and of a submit request.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::validation::{Document, Invalid, Version, check_latency, check_variable, ensure};
use crate::{
    Array, Bytes, Class, Command, Cpus, DatasetName, Deadline, Dependency, Duration, FileSet, GpuRequest,
    MountName, NodeRange, ProjectName, RegionName, SecretName, is_default,
};

keywords!(
    /// The signal that asks a job to save its state and exit.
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
    /// The events on which Sunward commits a checkpoint of a resumable job.
    #[derive(Default)]
    Checkpoints, "a way to commit checkpoints", {
        /// The `explicit` events, and also each save that Sunward detects by watching the job's files.
        #[default]
        Auto => "auto",
        /// Only a request by the job, or a clean exit after the stop signal.
        Explicit => "explicit",
    }
);

/// A job, as written in a job file or a submit request. Fields that have their default value are left out
/// when a job is written, so an older release can read any job that uses no newer field.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct JobSpec {
    #[serde(skip_serializing_if = "is_default")]
    pub version: Version,
    /// A name to show in job lists. It need not be unique.
    #[serde(skip_serializing_if = "is_default")]
    pub name: Option<String>,
    /// The program and its arguments. A single string is run by `sh -c`, or by the interpreter that its `#!`
    /// line names.
    pub command: Command,
    /// Environment variables to set for the job.
    #[serde(skip_serializing_if = "is_default")]
    pub env: BTreeMap<String, String>,
    /// Environment variables that take their values from secrets. Each key is a variable, and each value is
    /// the name of a secret in the topology.
    #[serde(skip_serializing_if = "is_default")]
    pub secrets: BTreeMap<String, SecretName>,
    /// The container image to run the job in.
    #[serde(skip_serializing_if = "is_default")]
    pub image: Option<String>,
    /// Folders of the node to mount. Each key is a mount that the cluster offers, and each value is the path at
    /// which the job sees it.
    #[serde(skip_serializing_if = "is_default")]
    pub mounts: BTreeMap<MountName, String>,
    /// The size of the container's /dev/shm. Default: half of `memory`, or 8G.
    #[serde(skip_serializing_if = "is_default")]
    pub shared_memory: Option<Bytes>,
    /// The number of GPUs on each node, and the models that the job accepts. Default: 1, of any model.
    #[serde(skip_serializing_if = "is_default")]
    pub gpus: GpuRequest,
    /// The number of nodes, which start together in one cluster. A range makes the job elastic. Default: 1.
    #[serde(skip_serializing_if = "is_default")]
    pub nodes: NodeRange,
    /// The minimum GPU memory that the job needs on each GPU, or in its fraction of a GPU.
    #[serde(skip_serializing_if = "is_default")]
    pub gpu_memory: Option<Bytes>,
    /// Labels that the cluster must have.
    #[serde(skip_serializing_if = "is_default")]
    pub labels: BTreeMap<String, String>,
    /// The number of CPUs to reserve on each node.
    #[serde(skip_serializing_if = "is_default")]
    pub cpus: Cpus,
    /// The amount of memory to reserve on each node, which is also the job's limit. Default: nothing is reserved,
    /// and the limit is the share of the node's memory that goes with the job's GPUs.
    #[serde(skip_serializing_if = "is_default")]
    pub memory: Bytes,
    /// The kind of work, which sets the job's priority and whether it may be preempted or moved. Default:
    /// training.
    #[serde(skip_serializing_if = "is_default")]
    pub class: Class,
    /// The project to charge the job to. It must be one of the team's projects.
    #[serde(skip_serializing_if = "is_default")]
    pub project: Option<ProjectName>,
    /// The job's priority among your own jobs of the same class. A higher value starts first.
    #[serde(skip_serializing_if = "is_default")]
    pub priority: i16,
    /// The task indices of a job array. Each task runs as a job of its own.
    #[serde(skip_serializing_if = "is_default")]
    pub array: Option<Box<Array>>,
    /// Dependencies: jobs that must end, each in the stated way, before this job may start.
    #[serde(skip_serializing_if = "is_default")]
    pub after: Vec<Dependency>,
    /// The earliest time at which the job may start.
    #[serde(skip_serializing_if = "is_default")]
    pub start_after: Option<Deadline>,
    /// If true, the job does not start until it is released.
    #[serde(skip_serializing_if = "is_default")]
    pub hold: bool,
    /// The time limit, summed over all attempts. Work that is lost in a restart does not count. Default: the
    /// policy's `jobs.time`.
    #[serde(skip_serializing_if = "is_default")]
    pub time: Option<Duration>,
    /// The time by which the job should have finished.
    #[serde(skip_serializing_if = "is_default")]
    pub deadline: Option<Deadline>,
    /// If true, the job can continue from the files that it saves, so Sunward may stop it and move it.
    #[serde(skip_serializing_if = "is_default")]
    pub resumable: bool,
    /// When to commit a checkpoint. With `auto`, Sunward also detects saves by watching the job's files.
    /// `explicit` turns that off, and declares that the job saves when it is signalled.
    #[serde(skip_serializing_if = "is_default")]
    pub checkpoints: Checkpoints,
    /// How long the job's files must stay unchanged before a save counts as finished. Default: the policy's
    /// `jobs.settle`.
    #[serde(skip_serializing_if = "is_default")]
    pub settle: Option<Duration>,
    /// If true, two attempts of the job never run at the same time. To ensure that, the job is killed when
    /// its node loses contact with its region.
    #[serde(skip_serializing_if = "is_default")]
    pub exclusive: bool,
    /// The signal that asks the job to save and exit. Default: SIGTERM.
    #[serde(skip_serializing_if = "is_default")]
    pub signal: Signal,
    /// How long the job has to save and exit after the signal. Default: the policy's `jobs.grace`.
    #[serde(skip_serializing_if = "is_default")]
    pub grace: Option<Duration>,
    /// How many times to run the job again after its own program fails.
    #[serde(skip_serializing_if = "is_default")]
    pub retries: u16,
    /// The only regions that may run the job. Default: any.
    #[serde(skip_serializing_if = "is_default")]
    pub regions: Vec<RegionName>,
    /// The jurisdiction in which the job's command, files and logs must stay.
    #[serde(skip_serializing_if = "is_default")]
    pub residency: Option<String>,
    /// The datasets that the job reads, by their names in the topology. The job runs only in a region that
    /// has them all or can fetch them.
    #[serde(skip_serializing_if = "is_default")]
    pub datasets: Vec<DatasetName>,
    /// The longest allowed network round trip between the job's home region and the region that runs it.
    #[serde(skip_serializing_if = "is_default")]
    pub max_latency: Option<Duration>,
    /// A folder to upload and run the job in, relative to the job file. The client uploads it and replaces
    /// this field with `inputs`.
    #[serde(skip_serializing_if = "is_default")]
    pub workdir: Option<PathBuf>,
    /// The working directory, after it has been uploaded.
    #[serde(skip_serializing_if = "is_default")]
    pub inputs: Option<Box<FileSet>>,
}

impl JobSpec {
    pub const MAX_BYTES: usize = 64 << 10;
    const MAX_GRACE: Duration = Duration::hours(1);

    pub fn inputs(&self) -> Option<FileSet> {
        self.inputs.as_deref().copied()
    }

    /// Checks a job that is ready to submit, after command-line flags have been merged into the job file. A
    /// job file alone has to pass only `check`.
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
            "has Windows line ends (CRLF), which the shell would read as part of each line; save it with LF",
        )?;
        if self.image.is_none() {
            self.check_without_container()?;
        }
        ensure(self.workdir.is_none(), "workdir", "is a folder on your machine; upload it and pass `inputs`")
    }

    /// An upper bound on the serialized size in bytes, computed without serializing.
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
        ensure(
            bytes <= Self::MAX_BYTES,
            "command",
            "and `env` together exceed 64 KiB; put long text in a file in the workdir",
        )?;
        ensure(self.name.as_ref().is_none_or(|name| name.len() <= 200), "name", "is longer than 200 bytes")?;
        ensure(
            self.command.0.iter().all(|word| !word.contains('\0')),
            "command",
            "contains a NUL character; remove it",
        )?;
        ensure(self.after.len() <= 100, "after", "may name at most 100 jobs; depend on an array instead")?;
        let label_bytes: usize = self.labels.iter().map(|(name, value)| name.len() + value.len() + 8).sum();
        ensure(label_bytes <= 400, "labels", "may take at most 400 bytes")?;
        ensure(self.time.is_none_or(|time| time > Duration::ZERO), "time", "must be more than zero")?;
        ensure(self.grace.is_none_or(|grace| grace <= Self::MAX_GRACE), "grace", "must be at most 1h")?;
        ensure(self.settle != Some(Duration::ZERO), "settle", "must be more than zero")?;
        ensure(self.retries <= 100, "retries", "must be at most 100")?;
        ensure(self.regions.len() <= 32, "regions", "may name at most 32 regions")?;
        check_latency(self.max_latency, "max_latency")?;
        ensure(self.datasets.len() <= 8, "datasets", "may name at most 8 datasets")?;
        let is_short = |residency: &String| (1..=40).contains(&residency.len());
        ensure(
            self.residency.as_ref().is_none_or(is_short),
            "residency",
            "must be 1 to 40 characters, such as eu",
        )?;
        self.check_container()?;
        ensure(self.secrets.len() <= 16, "secrets", "may name at most 16 secrets")?;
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
    /// Checks the fields that mean something else, or nothing, to a job without an `image`.
    fn check_without_container(&self) -> Result<(), Invalid> {
        let problem = "applies only to a container; give an `image`, or remove it";
        ensure(self.shared_memory.is_none(), "shared_memory", problem)?;
        self.mounts.iter().try_for_each(|(name, place)| {
            let (field, place) = (format!("mounts.{name}"), Path::new(place));
            let is_plain = place.file_name().is_some() && place.iter().all(|part| part != "..");
            ensure(is_plain, &field, "must be a folder below /, written without ..")?;
            ensure(
                place != Path::new(crate::folders::ROOT),
                &field,
                "would hide the job's own folders; choose another path",
            )?;
            ensure(place.as_os_str().len() <= 100, &field, "is longer than 100 bytes")?;
            let encloses =
                self.mounts.values().filter(|other| Path::new(other).starts_with(place)).count() > 1;
            ensure(!encloses, &field, "contains the place of another mount; give each a folder of its own")
        })
    }

    /// Checks the container fields. Their values become arguments of a container engine, which must not be
    /// able to mistake them for anything else.
    fn check_container(&self) -> Result<(), Invalid> {
        let is_made_of = |text: &str, marks: &str| {
            text.len() <= 400 && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
        };
        // Podman would resolve an image name with one of these prefixes to a file on the node.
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
            "must be the name of a container image, such as pytorch/pytorch:latest",
        )?;
        ensure(self.shared_memory != Some(Bytes(0)), "shared_memory", "must be more than zero")?;
        ensure(self.mounts.len() <= 8, "mounts", "may name at most 8 mounts")?;
        self.mounts.iter().try_for_each(|(name, place)| {
            let is_valid_path = place.starts_with('/') && place.len() > 1 && is_made_of(place, "._-/");
            ensure(
                is_valid_path,
                &format!("mounts.{name}"),
                "must be an absolute path of letters, digits and ._-, such as /data; the topology sets whether it is writable",
            )
        })
    }
}
