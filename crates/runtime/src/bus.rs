//! An agent's connection to NATS.

use std::collections::HashMap;
use std::fmt::Display;
use std::pin::pin;
use std::time::Duration;

use async_nats::connection::State;
use async_nats::{Event, Subscriber};
use futures::future::try_join_all;
use futures::stream::{SelectAll, select_all};
use sunward_domain::{RegionName, Topology};
use sunward_protocol::agent::{Address, Message};
use sunward_protocol::subjects;
use sunward_scheduler::Envelope;
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::lease_keys::{Channel, LeaseKeys};
use crate::{AgentFile, Error};

/// The most messages that may wait to be published. Further ones are dropped, and the link protocol resends
/// them.
const OUTBOX_CAPACITY: usize = 16_384;
/// How long a message that only acknowledges is delayed, because the next one on its link would supersede it.
const ACK_DELAY: Duration = Duration::from_millis(10);
const PING_INTERVAL: Duration = Duration::from_secs(2);

/// Returns a client that connects in the background, so that an agent can start while NATS is down.
pub(crate) async fn connect(agent: &AgentFile, address: &Address) -> Result<async_nats::Client, Error> {
    let options = sunward_connection::connect_options(&agent.nats)?
        .name(address)
        .custom_inbox_prefix(subjects::inbox(address))
        .ping_interval(PING_INTERVAL)
        .retry_on_initial_connect()
        .event_callback(|event| async move {
            match event {
                Event::Connected => tracing::info!("connected to NATS"),
                Event::ClientError(error) => tracing::debug!("NATS: {error}"),
                other => tracing::warn!("NATS: {other}"),
            }
        });
    options.connect(&agent.nats.urls).await.map_err(|error| Error::Nats(error.into()))
}

/// Waits until the client is connected.
pub(crate) async fn connected(nats: &async_nats::Client) {
    while nats.connection_state() != State::Connected {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// The transport for the state machines' messages. Sending never blocks, and may lose a message.
#[derive(Clone)]
pub(crate) struct Bus {
    pub nats: async_nats::Client,
    pub keys: LeaseKeys,
    outbox: mpsc::Sender<Outgoing>,
}

/// A message's subject, its encryption, and the message.
type Outgoing = (String, Channel, Message);

impl Bus {
    pub async fn connect(agent: &AgentFile, address: &Address) -> Result<Self, Error> {
        let nats = connect(agent, address).await?;
        let (outbox, queued) = mpsc::channel(OUTBOX_CAPACITY);
        tokio::spawn(publish_queued(nats.clone(), queued));
        Ok(Self { nats, keys: LeaseKeys::None, outbox })
    }

    pub fn with_keys(self, keys: LeaseKeys) -> Self {
        Self { keys, ..self }
    }

    pub fn send(&self, from: &Address, Envelope { to, message }: Envelope) {
        // Messages are dropped while disconnected, because they would be stale by the time they arrived.
        let is_sent = self.nats.connection_state() != State::Disconnected
            && self
                .outbox
                .try_send((subjects::between(&to, from), self.keys.channel_to(&to), message))
                .is_ok();
        metrics::counter!(if is_sent {
            "sunward_messages_sent_total"
        } else {
            "sunward_messages_dropped_total"
        })
        .increment(1);
    }
}

async fn publish_queued(nats: async_nats::Client, mut queued: mpsc::Receiver<Outgoing>) {
    let publish = async |subject: String, channel: Channel, message: Message| {
        let payload = serde_json::to_vec(&message).expect("a message is plain data");
        if let Err(error) = nats.publish(subject.clone(), channel.seal(&[&subject], payload.into())).await {
            tracing::warn!("cannot publish to {subject}: {error}");
        }
    };
    let mut delayed_acks = HashMap::new();
    let mut ack_timer = pin!(tokio::time::sleep(Duration::ZERO));
    loop {
        tokio::select! {
            next = queued.recv() => {
                let Some((subject, channel, message)) = next else { return };
                if !message.only_acknowledges() {
                    delayed_acks.remove(&subject);
                    publish(subject, channel, message).await;
                    continue;
                }
                if delayed_acks.is_empty() {
                    ack_timer.as_mut().reset(Instant::now() + ACK_DELAY);
                }
                delayed_acks.insert(subject, (channel, message));
            }
            () = &mut ack_timer, if !delayed_acks.is_empty() => {
                for (subject, (channel, message)) in std::mem::take(&mut delayed_acks) {
                    publish(subject, channel, message).await;
                }
            }
        }
    }
}

/// Decrypts and parses a state machine's message, and returns it with its sender.
pub(crate) fn read(keys: &LeaseKeys, message: &async_nats::Message) -> Option<(Address, Message)> {
    let sender = subjects::sender(&message.subject)?;
    let payload = keys.channel_to(&sender).open(&[&message.subject], message.payload.clone())?;
    Some((sender, serde_json::from_slice(&payload).ok()?))
}

/// Subscribes to the messages that each of `senders` sends to `receiver`.
///
/// One wildcard subscription would not work: the hub passes a subscription to a site only if that site may
/// publish to every subject that the subscription matches.
pub(crate) async fn subscribe(
    nats: &async_nats::Client,
    receiver: impl Display,
    senders: &[String],
) -> Result<SelectAll<Subscriber>, Error> {
    let subscribing = senders.iter().map(|sender| nats.subscribe(subjects::between(&receiver, sender)));
    Ok(select_all(try_join_all(subscribing).await.map_err(|error| Error::Nats(error.into()))?))
}

/// The sender pattern that matches every actor within one region.
pub(crate) fn own_site(region: &RegionName) -> String {
    format!("{region}.>")
}

/// The sender patterns of all regions other than `except`.
pub(crate) fn regions(topology: &Topology, except: Option<&RegionName>) -> Vec<String> {
    let names = topology.regions.iter().map(|region| &region.name).filter(|name| Some(*name) != except);
    names.map(|name| Address::Region(name.clone()).to_string()).collect()
}
