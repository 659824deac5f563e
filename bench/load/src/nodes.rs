//! Emulates thousands of nodes. Each has the real state machine and its own NATS connection, but no disk and
//! no processes.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;

use anyhow::{Context, bail};
use futures::StreamExt;
use sunward_domain::{AttemptId, Duration, Policy, Timestamp};
use sunward_protocol::agent::{Address, Exit, Hardware, PREFIX, Role};
use sunward_runtime::{AgentFile, wall_clock};
use sunward_scheduler::node::{AttemptEvent, Collected, Event, Node, Stored, Work};
use sunward_scheduler::{Input, Machine};
use tokio::task::{JoinSet, LocalSet};

/// The delay between two nodes' first connections. Without it, handshakes would queue up and exceed the
/// server's timeout.
const BETWEEN_CONNECTIONS: std::time::Duration = std::time::Duration::from_millis(4);

pub async fn run(folder: &Path) -> anyhow::Result<()> {
    let all = async {
        let mut nodes = JoinSet::new();
        for entry in std::fs::read_dir(folder)? {
            nodes.spawn_local(emulate(AgentFile::read(&entry?.path())?));
            tokio::time::sleep(BETWEEN_CONNECTIONS).await;
        }
        nodes.join_next().await.context("there are no logins")??
    };
    LocalSet::new().run_until(all).await
}

async fn emulate(agent: AgentFile) -> anyhow::Result<()> {
    let Role::Node { region, cluster, name: Some(name) } = agent.role else { bail!("not a node's login") };
    let hardware = Hardware { gpus: 8, address: name.to_string(), ..Hardware::default() };
    let own = Address::Node(region.clone(), name);
    let parent = Address::Cluster(region, cluster);
    let options = sunward_connection::connect_options(&agent.nats)?.retry_on_initial_connect();
    let nats = options.connect(&agent.nats.urls).await?;
    let mut orders = nats.subscribe(format!("{PREFIX}.{own}.{parent}")).await?;
    let subject = format!("{PREFIX}.{parent}.{own}");
    let mut node = Node::new(
        parent.clone(),
        hardware,
        Default::default(),
        &Policy::default(),
        Stored::default(),
        wall_clock(),
    );
    let mut inputs = VecDeque::from([Input::Tick]);
    let mut processes = Processes::default();
    let mut wake_at = None;
    loop {
        inputs.extend(processes.exits());
        while let Some(input) = inputs.pop_front() {
            let effects = node.handle(wall_clock(), input);
            for envelope in effects.messages {
                nats.publish(subject.clone(), serde_json::to_vec(&envelope.message)?.into()).await?;
            }
            inputs.extend(effects.tasks.into_iter().filter_map(|(id, work)| processes.work(id, work)));
            wake_at = effects.wake_at;
        }
        let next = processes.0.values().copied().chain(wake_at).min().context("a node has heartbeats")?;
        inputs.push_back(match tokio::time::timeout((next - wall_clock()).to_std(), orders.next()).await {
            Ok(order) => Input::Message(
                parent.clone(),
                serde_json::from_slice(&order.context("NATS closed")?.payload)?,
            ),
            Err(_) => Input::Tick,
        });
    }
}

/// The emulated processes of one node, as the time at which each attempt will exit.
#[derive(Default)]
struct Processes(BTreeMap<AttemptId, Timestamp>);

impl Processes {
    fn exits(&mut self) -> impl Iterator<Item = Input<Event>> {
        let now = wall_clock();
        let ended = self.0.extract_if(.., move |_, end| *end <= now);
        ended.map(|(id, _)| Input::Event(Event::Attempt(id, AttemptEvent::Exited(Exit::SUCCESS))))
    }

    fn work(&mut self, id: AttemptId, work: Work) -> Option<Input<Event>> {
        let event = match work {
            Work::Prepare(_) => AttemptEvent::Prepared { image: None },
            Work::Launch(order) => {
                let seconds = order.run.spec.command.0.last()?.parse().ok()?;
                self.0.insert(id, wall_clock() + Duration::seconds(seconds));
                return None;
            }
            Work::Kill | Work::Signal => {
                eprintln!("{id} was stopped by the region");
                self.0.remove(&id);
                AttemptEvent::Exited(Exit::Vanished)
            }
            Work::Collect(_) => AttemptEvent::Collected(Collected { is_whole: true, ..Collected::default() }),
            _ => return None,
        };
        Some(Input::Event(Event::Attempt(id, event)))
    }
}
