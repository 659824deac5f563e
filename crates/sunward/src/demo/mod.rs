//! `sunward demo`: runs a local fleet on an accelerated clock, with a real training job that the
//! planner moves.

mod users;

use std::io::IsTerminal;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, ensure};
use clap::Args;
use sunward_client::{Client, read_client_file};
use sunward_domain::demand::DemandClock;
use sunward_domain::topology::Region;
use sunward_domain::{Command, Duration, GpuRequest, Gpus, JobId, JobSpec, JobState, Timestamp};
use sunward_protocol::api::JobStatus;

use self::users::Users;
use crate::init::{self, FleetOptions};
use crate::terminal::plain;
use crate::up;

const TOPOLOGY: &str = include_str!("../../../../topology/demo.toml");
const POLICY: &str = include_str!("../../../../policies/demo.toml");
const TRAINER: &str = include_str!("../../../../examples/train/train.py");
/// The number of training steps, which takes most of one demo day.
const STEPS: u32 = 800;
const POLL_INTERVAL: std::time::Duration = std::time::Duration::from_millis(100);

#[derive(Args)]
pub struct Options {
    /// The first of the ports that the fleet uses
    #[arg(long, default_value_t = init::DEFAULT_PORT + 100, value_parser = clap::value_parser!(u16).range(1..=65436))]
    port: u16,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let folder = tempfile::Builder::new().prefix("sunward-demo-").tempdir()?;
    let trainer = folder.path().join("trainer");
    init::write_text(&trainer.join("train.py"), TRAINER)?;
    let undisturbed = train_undisturbed(&trainer)?;

    let spec = FleetOptions::on_port(options.port).load_or(folder.path(), TOPOLOGY, POLICY)?;
    let users = Users {
        clock: DemandClock { hour: spec.policy.value.planner.hour },
        regions: &spec.topology.value.regions,
    };
    let history = folder.path().join("history.csv");
    init::write_text(&history, &users.history(now()))?;
    say!("Starting three regions, each with its own NATS server and one node of 8 emulated GPUs.");
    say!(
        "An hour here takes {}. From 09:00 to 17:00 local time, a region's local users need all its GPUs.",
        users.clock.hour
    );

    up::serve(&spec, up::AgentOptions { history: Some(&history), metrics: false }, async || {
        let own = read_client_file(&spec.folder.join(init::DEFAULT_CLIENT))?;
        own.dashboard_url.iter().for_each(|url| note!("Watch it in a browser: {url}"));
        let mut clients = Vec::new();
        for region in spec.regions() {
            clients.push(
                Client::connect(&read_client_file(&spec.client_path(region, &spec.default_caller()))?)
                    .await?,
            );
        }
        tokio::select! {
            failure = users.work(&clients) => failure.map(|never| match never {}),
            outcome = run_training_job(&users, &clients, &trainer, &undisturbed) => outcome,
        }
    })
    .await
}

fn now() -> Timestamp {
    chrono::DateTime::<chrono::Utc>::from(SystemTime::now()).into()
}

/// Runs the trainer locally without interruption, and returns its weights for comparison.
fn train_undisturbed(trainer: &Path) -> anyhow::Result<Vec<u8>> {
    let mut python = std::process::Command::new("python3");
    python.args(["train.py", "--pause", "0", "--steps", &STEPS.to_string()]).current_dir(trainer);
    let output =
        python.output().context("the demo's training job needs python3; install it and try again")?;
    ensure!(
        output.status.success(),
        "the training program failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    let weights = std::fs::read(trainer.join("weights.json"))?;
    ["weights.json", "checkpoint.json"]
        .iter()
        .try_for_each(|name| std::fs::remove_file(trainer.join(name)))?;
    Ok(weights)
}

async fn run_training_job(
    users: &Users<'_>,
    clients: &[Client],
    trainer: &Path,
    undisturbed: &[u8],
) -> anyhow::Result<()> {
    while clients[0].fleet().await?.regions.iter().any(|region| region.forecast.is_empty()) {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    say!("Each region has trained a forecast on two weeks of its own arrivals.\n");
    let (home, client) = users
        .regions
        .iter()
        .zip(clients)
        .min_by_key(|(region, _)| users.hours_until_morning(region))
        .context("no regions")?;
    let job = JobSpec {
        name: Some("sine".into()),
        command: Command(
            ["bash", "-c", &format!("python3 train.py --steps {STEPS}; exit")].map(str::to_owned).into(),
        ),
        gpus: GpuRequest { amount: Gpus::whole(4), models: None },
        time: Some(Duration::minutes(3)),
        resumable: true,
        inputs: Some(client.upload(trainer, drop).await?.files.into()),
        ..JobSpec::default()
    };
    let id = client.submit(job, None).await?;
    print_with_clocks(
        users,
        now(),
        &format!("submitted {id}, a training job on 4 GPUs, in {}, where it is night", home.name),
    );
    let job = follow(users, client, &id).await?;
    ensure!(job.summary.state == JobState::Succeeded, "{id} {}: {}", job.summary.state, job.summary.reason);

    let fetched = trainer.with_file_name("fetched");
    client
        .download(
            &id,
            job.outputs.context("the job left no weights")?,
            sunward_files::WORKDIR,
            &[],
            &fetched,
            drop,
        )
        .await?;
    ensure!(
        std::fs::read(fetched.join("weights.json"))? == undisturbed,
        "the weights differ from those of an undisturbed run"
    );
    let route: Vec<_> = job.attempts.iter().map(|attempt| attempt.region.as_str()).collect();
    say!("\nThe job ran in {}.", route.join(", then "));
    say!("Its weights are the same, bit for bit, as those of a run that was never stopped.\n");
    print_next_steps(&id).await
}

/// Prints the scheduler's decisions and the job's output as they arrive, until the job ends.
async fn follow(users: &Users<'_>, client: &Client, id: &JobId) -> anyhow::Result<JobStatus> {
    let mut printed = Vec::new();
    let mut cursor = None;
    loop {
        let page = client.logs(id, cursor).await?;
        let explanation = client.explain(id).await?;
        for note in explanation.history {
            if !printed.contains(&note)
                && ["move_begun", "move_abandoned", "placed", "saved"]
                    .contains(&note.detail["kind"].as_str().unwrap_or_default())
            {
                print_with_clocks(users, note.at, &note.text);
                printed.push(note);
            }
        }
        let lines = page.parts.iter().flat_map(|part| part.text.lines());
        lines.for_each(|line| print_with_clocks(users, now(), &format!("  | {line}")));
        if page.done {
            return Ok(client.status(id).await?);
        }
        cursor = Some(page.cursor);
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

fn print_with_clocks(users: &Users, at: Timestamp, text: &str) {
    let clock = |region: &Region| format!("{} {}", region.name, users.local_time(region, at).format("%H:%M"));
    say!("{}  {}", users.regions.iter().map(clock).collect::<Vec<_>>().join("  "), plain(text));
}

async fn print_next_steps(id: &JobId) -> anyhow::Result<()> {
    let sunward = std::env::args().next().unwrap_or_default();
    if !std::io::stdin().is_terminal() {
        say!("Next, start a fleet of your own with `{sunward} up`, and in another terminal try:");
        say!("  {sunward} run -f examples/train/job.yaml\n  {sunward} fleet\n  {sunward} simulate");
        return Ok(());
    }
    say!("The fleet is still running, until Ctrl-C. In another terminal, try:");
    say!(
        "  {sunward} fleet\n  {sunward} explain {id}\n  {sunward} logs {id}\n  {sunward} run -f examples/train/job.yaml"
    );
    say!(
        "Later, `{sunward} up` starts a fleet on real time, and `{sunward} simulate` shows what one would save."
    );
    std::future::pending().await
}
