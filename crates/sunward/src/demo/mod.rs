//! `sunward demo`: runs a local fleet on an accelerated clock, with a real training job that the
//! planner moves.

mod people;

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

use self::people::People;
use crate::init::{self, FleetOptions};
use crate::terminal::plain;
use crate::up;

const TOPOLOGY: &str = include_str!("../../../../topology/demo.toml");
const POLICY: &str = include_str!("../../../../policies/demo.toml");
const TRAINER: &str = include_str!("../../../../examples/train/train.py");
/// The number of training steps, which takes most of one demo day.
const STEPS: u32 = 800;
const LOOK_EVERY: std::time::Duration = std::time::Duration::from_millis(100);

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

    let plan = FleetOptions::on_port(options.port).plan_or(folder.path(), TOPOLOGY, POLICY)?;
    let people = People {
        clock: DemandClock { hour: plan.policy.value.planner.hour },
        regions: &plan.topology.value.regions,
    };
    let history = folder.path().join("history.csv");
    init::write_text(&history, &people.history(now()))?;
    say!("Starting three regions, each with its own NATS server and one node of 8 emulated GPUs.");
    say!(
        "An hour here takes {}. From 09:00 to 17:00 local time, a region's local users need all its GPUs.",
        people.clock.hour
    );

    up::serve(&plan, up::Extras { history: Some(&history), metrics: false }, async || {
        let own = read_client_file(&plan.folder.join(init::DEFAULT_CLIENT))?;
        own.dashboard_url.iter().for_each(|url| note!("Watch it in a browser: {url}"));
        let mut clients = Vec::new();
        for region in plan.regions() {
            clients.push(
                Client::connect(&read_client_file(&plan.client_path(region, &plan.default_caller()))?)
                    .await?,
            );
        }
        tokio::select! {
            failure = people.work(&clients) => failure.map(|never| match never {}),
            told = tell_the_story(&people, &clients, &trainer, &undisturbed) => told,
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

async fn tell_the_story(
    people: &People<'_>,
    clients: &[Client],
    trainer: &Path,
    undisturbed: &[u8],
) -> anyhow::Result<()> {
    while clients[0].fleet().await?.regions.iter().any(|region| region.forecast.is_empty()) {
        tokio::time::sleep(LOOK_EVERY).await;
    }
    say!("Each region has trained a forecast on two weeks of its own arrivals.\n");
    let (home, client) = people
        .regions
        .iter()
        .zip(clients)
        .min_by_key(|(region, _)| people.hours_until_morning(region))
        .context("no regions")?;
    let job = JobSpec {
        name: Some("sine".into()),
        command: Command(
            ["bash", "-c", &format!("python3 train.py --steps {STEPS}; exit")].map(str::to_owned).into(),
        ),
        gpus: GpuRequest { amount: Gpus::whole(4), model: None },
        time: Some(Duration::minutes(3)),
        resumable: true,
        inputs: Some(client.upload(trainer, drop).await?.files.into()),
        ..JobSpec::default()
    };
    let id = client.submit(job, None).await?;
    narrate(
        people,
        now(),
        &format!("submitted {id}, a training job on 4 GPUs, in {}, where it is night", home.name),
    );
    let job = follow(people, client, &id).await?;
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
    say_what_next(&id).await
}

/// Prints the scheduler's decisions and the job's output as they arrive, until the job ends.
async fn follow(people: &People<'_>, client: &Client, id: &JobId) -> anyhow::Result<JobStatus> {
    let mut told = Vec::new();
    let mut cursor = None;
    loop {
        let page = client.logs(id, cursor).await?;
        let explanation = client.explain(id).await?;
        for note in explanation.history {
            if !told.contains(&note)
                && ["move_begun", "move_abandoned", "placed", "saved"]
                    .contains(&note.detail["kind"].as_str().unwrap_or_default())
            {
                narrate(people, note.at, &note.text);
                told.push(note);
            }
        }
        let lines = page.parts.iter().flat_map(|part| part.text.lines());
        lines.for_each(|line| narrate(people, now(), &format!("  | {line}")));
        if page.done {
            return Ok(client.status(id).await?);
        }
        cursor = Some(page.cursor);
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

fn narrate(people: &People, at: Timestamp, text: &str) {
    let clock =
        |region: &Region| format!("{} {}", region.name, people.local_time(region, at).format("%H:%M"));
    say!("{}  {}", people.regions.iter().map(clock).collect::<Vec<_>>().join("  "), plain(text));
}

async fn say_what_next(id: &JobId) -> anyhow::Result<()> {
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
