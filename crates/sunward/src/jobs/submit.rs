//! From flags and a job file to a submitted job.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Args;
use sunward_client::Client;
use sunward_domain::validation::Document;
use sunward_domain::{
    Array, Bytes, Checkpoints, Class, Command, Cpus, DatasetName, Deadline, Dependency, Duration, GpuRequest,
    JobId, JobSpec, NodeRange, ProjectName, RegionName, Signal,
};
use sunward_formats::document;
use sunward_protocol::api::Preview;

use super::workdir;
use crate::connect::connect;

/// A flag overrides the job file.
#[derive(Args)]
pub struct Options {
    /// A job file, in YAML
    #[arg(long, short)]
    file: Option<PathBuf>,
    #[arg(long, short = 'J', alias = "job-name")]
    name: Option<String>,
    /// GPUs per node: 8, 0.25 or h100:8 [default: 1]
    #[arg(long)]
    gpus: Option<GpuRequest>,
    /// Nodes, started together; 2-8 makes the job elastic [default: 1]
    #[arg(long, short = 'N')]
    nodes: Option<NodeRange>,
    /// The least memory that its share of each GPU must have, such as 40G
    #[arg(long)]
    gpu_memory: Option<Bytes>,
    /// A label that the cluster must have. May be repeated
    #[arg(long, value_name = "NAME=VALUE")]
    label: Vec<String>,
    /// CPUs per node
    #[arg(long, short, alias = "cpus-per-task")]
    cpus: Option<Cpus>,
    /// Memory per node, such as 16G
    #[arg(long, visible_alias = "mem")]
    memory: Option<Bytes>,
    /// inference, development, training, tuning or batch [default: training]
    #[arg(long)]
    class: Option<Class>,
    /// One of your team's projects
    #[arg(long)]
    project: Option<ProjectName>,
    /// Among your own jobs of one class, higher goes first [default: 0]
    #[arg(long, allow_negative_numbers = true)]
    priority: Option<i16>,
    /// Run it once for each index: 0-99, or 0-99%8 for eight at a time
    #[arg(long, short)]
    array: Option<Array>,
    /// Start after this job succeeds; or failure:ID, or any:ID. May be repeated
    #[arg(long, short = 'd', alias = "dependency", value_delimiter = ',', value_name = "ID")]
    after: Vec<Dependency>,
    /// Not before this: 8h (from now) or 2027-01-31T09:00:00Z
    #[arg(long, alias = "begin", value_name = "TIME")]
    start_after: Option<Deadline>,
    /// Not until `sunward release`
    #[arg(long)]
    hold: bool,
    /// The limit on kept work: 2h, 90 (minutes) or 1-12:00:00
    #[arg(long, short)]
    time: Option<Duration>,
    /// When it should be done: 8h (from now) or 2027-01-31T09:00:00Z
    #[arg(long)]
    deadline: Option<Deadline>,
    /// Set a variable; a name alone passes on its value here. May be repeated
    #[arg(long, short, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// Set a variable to a secret of the topology; hf-token alone sets HF_TOKEN. May be repeated
    #[arg(long, value_name = "[VARIABLE=]NAME")]
    secret: Vec<String>,
    /// A container image to run in
    #[arg(long)]
    image: Option<String>,
    /// Put a mount that the cluster offers in the container; a name alone goes to /mnt/NAME. May be repeated
    #[arg(long, value_name = "NAME[:PATH]")]
    mount: Vec<String>,
    /// The size of the container's /dev/shm [default: half of --memory, or 8G]
    #[arg(long, alias = "shm-size")]
    shared_memory: Option<Bytes>,
    /// The job resumes from what it has saved, so it may be stopped and moved
    #[arg(long)]
    resumable: bool,
    /// auto also commits the job's own saves; explicit only its requests and its save on the signal [default: auto]
    #[arg(long, value_name = "WAY")]
    checkpoints: Option<Checkpoints>,
    /// How long its files must be left alone before a save counts as finished [default: 5s]
    #[arg(long, value_name = "TIME")]
    settle: Option<Duration>,
    /// It must never run twice at once, so it is killed when its node is cut off. This is not a whole node
    #[arg(long)]
    exclusive: bool,
    /// The signal that tells it to save [default: SIGTERM]
    #[arg(long)]
    signal: Option<Signal>,
    /// How long it has to save
    #[arg(long)]
    grace: Option<Duration>,
    /// How often to run it again after it fails [default: 0]
    #[arg(long)]
    retries: Option<u16>,
    /// The only regions that may run it
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    regions: Vec<RegionName>,
    /// The jurisdiction that it must stay in
    #[arg(long)]
    residency: Option<String>,
    /// A dataset of the topology that it reads. May be repeated
    #[arg(long = "dataset", value_delimiter = ',', value_name = "NAME")]
    datasets: Vec<DatasetName>,
    /// The longest round trip from its home to where it runs, such as 80ms
    #[arg(long, value_name = "TIME")]
    max_latency: Option<Duration>,
    /// A folder to upload and run in
    #[arg(long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// Submitting again with the same key gives the same job
    #[arg(long)]
    key: Option<String>,
    /// The program and its arguments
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
                "This is how the fleet looks now. The job would first wait for its release, start time or dependencies."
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
                    std::env::var(setting)
                        .with_context(|| format!("--env {setting}: give {setting}=VALUE"))?,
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
            // The complaint must not quote it: it may be the value itself.
            let name = name
                .parse()
                .ok()
                .context("--secret takes the name of a secret in the topology, not its value")?;
            file.secrets.insert(variable.into(), name);
        }
        for mount in &self.mount {
            let usual = format!("/mnt/{mount}");
            let (name, place) = mount.split_once(':').unwrap_or((mount, &usual));
            let name = name.parse().context(
                "--mount takes the name of a mount that the cluster offers, not a path of the node",
            )?;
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
        crate::slurm_habits::warn_of_script(&spec.command, spec.workdir.is_some());
        Ok(spec)
    }
}
