//! An agent's connection to NATS.

use std::fmt::Display;
use std::time::Duration;

use async_nats::connection::State;
use async_nats::{Event, Subscriber};
use futures::future::try_join_all;
use futures::stream::{SelectAll, select_all};
use sunward_domain::wire::Address;
use sunward_domain::{RegionName, Topology};
use sunward_scheduler::Envelope;
use tokio::sync::mpsc;

use crate::{AgentFile, Error, subjects};

/// Messages waiting to be published. Beyond this they are dropped; the machines repeat what matters.
const OUTBOX: usize = 16_384;
const RECONNECT_PAUSE: Duration = Duration::from_millis(200);
const PING_INTERVAL: Duration = Duration::from_secs(2);

/// Does not wait for the server: an agent does what it can while NATS is down.
pub(crate) async fn connect(agent: &AgentFile, address: &Address) -> Result<async_nats::Client, Error> {
    let options = sunward_client::connect_options(&agent.nats)?
        .name(address)
        .custom_inbox_prefix(subjects::inbox(address))
        .ping_interval(PING_INTERVAL)
        .retry_on_initial_connect()
        .reconnect_delay_callback(|tries| if tries > 1 { RECONNECT_PAUSE } else { Duration::ZERO })
        .event_callback(|event| async move {
            match event {
                Event::Connected => tracing::info!("connected to NATS"),
                Event::ClientError(error) => tracing::debug!("NATS: {error}"),
                other => tracing::warn!("NATS: {other}"),
            }
        });
    options.connect(&agent.nats.urls).await.map_err(|error| Error::Nats(error.into()))
}

/// Carries the machines' messages. Sending never blocks, and may lose a message.
#[derive(Clone)]
pub(crate) struct Bus {
    pub nats: async_nats::Client,
    outbox: mpsc::Sender<(String, Vec<u8>)>,
}

impl Bus {
    pub async fn connect(agent: &AgentFile, address: &Address) -> Result<Self, Error> {
        let nats = connect(agent, address).await?;
        let (outbox, mut queued) = mpsc::channel::<(String, Vec<u8>)>(OUTBOX);
        let publisher = nats.clone();
        tokio::spawn(async move {
            while let Some((subject, payload)) = queued.recv().await {
                if let Err(error) = publisher.publish(subject.clone(), payload.into()).await {
                    tracing::warn!("cannot publish to {subject}: {error}");
                }
            }
        });
        Ok(Self { nats, outbox })
    }

    pub fn send(&self, from: &Address, Envelope { to, message }: Envelope) {
        // What piles up during an outage would be stale by the time it arrived.
        let is_sent = self.nats.connection_state() != State::Disconnected && {
            let payload = serde_json::to_vec(&message).expect("a message is plain data");
            self.outbox.try_send((subjects::between(to, from), payload)).is_ok()
        };
        metrics::counter!(if is_sent {
            "sunward_messages_sent_total"
        } else {
            "sunward_messages_dropped_total"
        })
        .increment(1);
    }
}

/// Hears what is sent to `receiver` by each of `senders`. One wide subscription would not do: the hub
/// passes a subscription to a site only if that site may publish to all of it.
pub(crate) async fn subscribe(
    nats: &async_nats::Client,
    receiver: impl Display,
    senders: &[String],
) -> Result<SelectAll<Subscriber>, Error> {
    let subscribing = senders.iter().map(|sender| nats.subscribe(subjects::between(&receiver, sender)));
    Ok(select_all(try_join_all(subscribing).await.map_err(|error| Error::Nats(error.into()))?))
}

/// The actors of one site, as a sender.
pub(crate) fn own_site(region: &RegionName) -> String {
    format!("{region}.>")
}

/// Every region but `except`, as senders.
pub(crate) fn regions(topology: &Topology, except: Option<&RegionName>) -> Vec<String> {
    let names = topology.regions.iter().map(|region| &region.name).filter(|name| Some(*name) != except);
    names.map(|name| Address::Region(name.clone()).to_string()).collect()
}
