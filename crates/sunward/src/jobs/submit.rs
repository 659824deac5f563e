//! `sunward submit`: builds a job spec from flags and a job file, and submits it.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Args;
use sunward_client::Client;
use sunward_domain::validation::Document;
use sunward_domain::{
    Array, Bytes, Checkpoints, Class, Command, Cpus, DatasetName, Deadline, Dependency, Duration, GpuRequest,
    JobId, JobSpec, MountName, NodeRange, ProjectName, RegionName, Signal,
};
use sunward_formats::document;
use sunward_protocol::api::Preview;

use super::workdir;
use crate::connect::connect;

/// Flags override the job file.
#[derive(Args)]
pub struct Options {
    /// A job file, in YAML
    #[arg(long, short)]
    file: Option<PathBuf>,
    /// A name for the job
    #[arg(long, short = 'J', alias = "job-name")]
    name: Option<String>,
    /// GPUs per node: 8, 0.25, h100:8, or with any of several models, h100,a100:8 [default: 1]
    #[arg(long)]
    gpus: Option<GpuRequest>,
    /// The number of nodes, all started together. A range such as 2-8 makes the job elastic
    /// [default: 1]
    #[arg(long, short = 'N')]
    nodes: Option<NodeRange>,
    /// The minimum memory of the job's share of each GPU, such as 40G
    #[arg(long)]
    gpu_memory: Option<Bytes>,
    /// Run only on clusters that have this label. May be repeated
    #[arg(long, value_name = "NAME=VALUE")]
    label: Vec<String>,
    /// CPUs per node
    #[arg(long, short, alias = "cpus-per-task")]
    cpus: Option<Cpus>,
    /// Memory per node, such as 16G
    #[arg(long, visible_alias = "mem")]
    memory: Option<Bytes>,
    /// The job's class: inference, development, training, tuning or batch [default: training]
    #[arg(long)]
    class: Option<Class>,
    /// Charge the job to this project of your team
    #[arg(long)]
    project: Option<ProjectName>,
    /// The priority among your own jobs of the same class. Higher runs first [default: 0]
    #[arg(long, allow_negative_numbers = true)]
    priority: Option<i16>,
    /// Submit a job array with these indexes: 0-99, or 0-99%8 to run eight at a time
    #[arg(long, short)]
    array: Option<Array>,
    /// Start after job ID succeeds. Use failure:ID to start after it fails, or any:ID after it
    /// ends. May be repeated
    #[arg(long, short = 'd', alias = "dependency", value_delimiter = ',', value_name = "ID")]
    after: Vec<Dependency>,
    /// The earliest start: 8h (from now) or 2027-01-31T09:00:00Z
    #[arg(long, alias = "begin", value_name = "TIME")]
    start_after: Option<Deadline>,
    /// Hold the job until `sunward release`
    #[arg(long)]
    hold: bool,
    /// The time limit: 2h, 90 (minutes) or 1-12:00:00. Work that is lost to a restart does not
    /// count [default: 24h, or the policy's]
    #[arg(long, short)]
    time: Option<Duration>,
    /// When the job should be finished: 8h (from now) or 2027-01-31T09:00:00Z
    #[arg(long)]
    deadline: Option<Deadline>,
    /// Set an environment variable. NAME alone copies its value from your shell. May be repeated
    #[arg(long, short, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// Set an environment variable to a secret that the topology lists. hf-token alone sets
    /// HF_TOKEN. May be repeated
    #[arg(long, value_name = "[VARIABLE=]NAME")]
    secret: Vec<String>,
    /// Run the job in this container image
    #[arg(long)]
    image: Option<String>,
    /// Give the job one of the cluster's named mounts, at PATH or /mnt/NAME. May be
    /// repeated
    #[arg(long, value_name = "NAME[:PATH]")]
    mount: Vec<String>,
    /// The size of the container's /dev/shm [default: half of --memory, or 8G]
    #[arg(long, alias = "shm-size")]
    shared_memory: Option<Bytes>,
    /// Declare that the job resumes from its saved files, so that Sunward may stop and move it
    #[arg(long)]
    resumable: bool,
    /// Which saves become checkpoints: auto (every save that Sunward detects) or explicit (only
    /// those that the job requests or makes when signalled) [default: auto]
    #[arg(long, value_name = "WAY")]
    checkpoints: Option<Checkpoints>,
    /// How long the job's files must stay unchanged before a save counts as complete [default: 5s]
    #[arg(long, value_name = "TIME")]
    settle: Option<Duration>,
    /// Never run two attempts at the same time: kill the job if its node is cut off. Unlike in
    /// Slurm, this does not reserve a whole node
    #[arg(long)]
    exclusive: bool,
    /// The signal that asks the job to save and exit [default: SIGTERM]
    #[arg(long)]
    signal: Option<Signal>,
    /// How long the job has to save and exit after the signal [default: 2m, or the policy's]
    #[arg(long)]
    grace: Option<Duration>,
    /// How many times to retry the job if it fails [default: 0]
    #[arg(long)]
    retries: Option<u16>,
    /// Run only in these regions
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    regions: Vec<RegionName>,
    /// Keep the job and its data within this jurisdiction
    #[arg(long)]
    residency: Option<String>,
    /// A dataset that the job reads, as named in the topology. May be repeated
    #[arg(long = "dataset", value_delimiter = ',', value_name = "NAME")]
    datasets: Vec<DatasetName>,
    /// The maximum round-trip time from the job's home to the region that runs it, such as 80ms
    #[arg(long, value_name = "TIME")]
    max_latency: Option<Duration>,
    /// Upload this folder, and use it as the job's working directory
    #[arg(long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// An idempotency key: repeating the command with the same key returns the same job
    #[arg(long)]
    key: Option<String>,
    /// The program and its arguments. Every word after the program goes to it, even a flag
    #[arg(trailing_var_arg = true)]
    command: Vec<String>,
}

impl Options {
    pub async fn submit(mut self) -> anyhow::Result<(Client, JobId)> {
        let key = self.key.take();
        let mut spec = self.into_spec()?;
        let client = connect().await?;
        if let Some(folder) = spec.workdir.take() {
            if let Some(complaint) = sunward_executor::crlf_complaint(&spec.command.0, &folder) {
                note!("warning: {complaint}");
            }
            spec.inputs = Some(workdir::upload(&client, &folder).await?.into());
        }
        let id = client.submit(spec, key).await?;
        Ok((client, id))
    }

    pub async fn preview(self) -> anyhow::Result<Preview> {
        let spec = JobSpec { workdir: None, ..self.into_spec()? };
        if spec.hold || spec.start_after.is_some() || !spec.after.is_empty() {
            note!(
                "This preview shows the fleet's current state. The job would first wait for its release, start time or dependencies."
            );
        }
        Ok(connect().await?.preview(spec).await?)
    }

    fn into_spec(self) -> anyhow::Result<JobSpec> {
        let mut file = JobSpec::default();
        if let Some(path) = &self.file {
            file = document::load(path, document::from_yaml)?;
            file.workdir = file
                .workdir
                .map(workdir::with_home)
                .transpose()?
                .map(|folder| path.with_file_name("").join(folder));
        }
        for setting in &self.env {
            let (name, value) = match setting.split_once('=') {
                Some((name, value)) => (name, value.to_owned()),
                None => (
                    setting.as_str(),
                    std::env::var(setting).with_context(|| {
                        format!("--env {setting}: your shell has no such variable; give {setting}=VALUE")
                    })?,
                ),
            };
            file.env.insert(name.into(), value);
        }
        for label in &self.label {
            let (name, value) =
                label.split_once('=').with_context(|| format!("--label {label}: give {label}=VALUE"))?;
            file.labels.insert(name.into(), value.into());
        }
        for secret in &self.secret {
            let usual = secret.to_uppercase().replace('-', "_");
            let (variable, name) = secret.split_once('=').unwrap_or((&usual, secret));
            // The error must not quote the argument, which may be the secret's value.
            let name = name
                .parse()
                .ok()
                .context("--secret takes the name of a secret in the topology, not its value")?;
            file.secrets.insert(variable.into(), name);
        }
        let mut mounted = BTreeSet::new();
        for mount in &self.mount {
            let usual = format!("/mnt/{mount}");
            let (name, place) = mount.split_once(':').unwrap_or((mount, &usual));
            let name: MountName = name.parse().context(
                "--mount takes the name of a mount that the cluster offers, not a path of the node",
            )?;
            ensure!(mounted.insert(name.clone()), "--mount names {name} twice; a mount has one path");
            file.mounts.insert(name, place.into());
        }
        let spec = JobSpec {
            image: self.image.or(file.image),
            shared_memory: self.shared_memory.or(file.shared_memory),
            name: self.name.or(file.name),
            command: if self.command.is_empty() { file.command } else { Command(self.command) },
            gpus: self.gpus.unwrap_or(file.gpus),
            nodes: self.nodes.unwrap_or(file.nodes),
            gpu_memory: self.gpu_memory.or(file.gpu_memory),
            project: self.project.or(file.project),
            priority: self.priority.unwrap_or(file.priority),
            array: self.array.map(Box::new).or(file.array),
            after: if self.after.is_empty() { file.after } else { self.after },
            start_after: self.start_after.or(file.start_after),
            hold: self.hold || file.hold,
            cpus: self.cpus.unwrap_or(file.cpus),
            memory: self.memory.unwrap_or(file.memory),
            class: self.class.unwrap_or(file.class),
            time: self.time.or(file.time),
            deadline: self.deadline.or(file.deadline),
            resumable: self.resumable || file.resumable,
            checkpoints: self.checkpoints.unwrap_or(file.checkpoints),
            settle: self.settle.or(file.settle),
            exclusive: self.exclusive || file.exclusive,
            signal: self.signal.unwrap_or(file.signal),
            grace: self.grace.or(file.grace),
            retries: self.retries.unwrap_or(file.retries),
            regions: if self.regions.is_empty() { file.regions } else { self.regions },
            residency: self.residency.or(file.residency),
            datasets: if self.datasets.is_empty() { file.datasets } else { self.datasets },
            max_latency: self.max_latency.or(file.max_latency),
            workdir: self.workdir.map(workdir::with_home).transpose()?.or(file.workdir),
            ..file
        };
        ensure!(
            !spec.command.0.is_empty(),
            "there is no command; give one after --, or as `command` in a job file"
        );
        spec.check()?;
        crate::slurm_hints::warn_of_script(&spec.command, spec.workdir.is_some());
        Ok(spec)
    }
}
