//! The NATS subjects that agents use, and the permissions of each login.
//!
//! A subject consists of the prefix, three tokens for the receiver's address and three for the sender's. NATS
//! permissions tie the sender's tokens to its login, so a receiver can trust them.

use std::fmt::Display;

use serde::Serialize;
use sunward_domain::RegionName;

use crate::agent::{Address, PREFIX, Role};
use crate::api::{self, Caller, Notification};

const SERVICE_DISCOVERY: &str = "$SRV.>";

/// The subject of messages from one agent to another.
pub fn between(to: impl Display, from: impl Display) -> String {
    format!("{PREFIX}.{to}.{from}")
}

/// The subject prefix on which this agent receives replies to its requests.
pub fn inbox(address: impl Display) -> String {
    let tokens = address.to_string();
    let (site, actor) = tokens.split_once('.').expect("an address has three tokens");
    format!("{PREFIX}.{site}.inbox.{actor}")
}

/// The address tokens at which a region receives remote calls from its nodes and from other regions.
pub fn relay(region: &RegionName) -> String {
    format!("{region}.relay.{region}")
}

/// The sender's address in an agent's subject.
pub fn sender(subject: &str) -> Option<Address> {
    match subject.strip_prefix(PREFIX)?.split('.').collect::<Vec<_>>()[..] {
        ["", _, _, _, site, kind, name] => Address::from_tokens(site, kind, name),
        _ => None,
    }
}

/// The subjects that one login may publish and subscribe to. Each login gets only those that it needs.
#[derive(Serialize)]
pub struct Permissions {
    pub publish: Vec<String>,
    pub subscribe: Vec<String>,
}

impl Permissions {
    pub fn of_agent(role: &Role) -> Self {
        match role {
            Role::Global => Self {
                publish: vec![between("*.region.*", Address::Global)],
                subscribe: vec![between(Address::Global, ">")],
            },
            Role::Region { region } => {
                let Self { mut publish, mut subscribe } = Self::of_site(region);
                publish.extend([
                    between(format_args!("{region}.*.*"), format_args!("{region}.cluster.*")),
                    format!("{PREFIX}.{region}.inbox.>"),
                    format!("_INBOX.{region}.>"),
                    Notification::subjects(region, None),
                ]);
                subscribe.extend([format!("{}.{region}.>", api::PREFIX), SERVICE_DISCOVERY.into()]);
                Self { publish, subscribe }
            }
            Role::Node { region, cluster, name } => {
                let own = match name {
                    Some(name) => Address::Node(region.clone(), name.clone()).to_string(),
                    None => format!("{region}.node-{cluster}.*"),
                };
                let to_its_cluster = between(Address::Cluster(region.clone(), cluster.clone()), &own);
                let answers = format!("{}.>", inbox(Address::Region(region.clone())));
                Self {
                    publish: vec![to_its_cluster, between(relay(region), &own), answers],
                    subscribe: vec![between(&own, ">"), format!("{}.>", inbox(&own))],
                }
            }
        }
    }

    /// The permissions of a region's NATS server at the hub. The server can publish only as its own region,
    /// and receives only what is addressed to that region.
    pub fn of_site(region: &RegionName) -> Self {
        Self {
            publish: vec![
                between("*.*.*", Address::Region(region.clone())),
                format!("{PREFIX}.*.inbox.region.>"),
            ],
            subscribe: vec![format!("{PREFIX}.{region}.>")],
        }
    }

    pub fn of_caller(region: &RegionName, caller: &Caller) -> Self {
        let mut subscribe = vec![format!("{}.>", caller.inbox_prefix(region))];
        if let Caller::Member(member) = caller {
            subscribe.push(Notification::subjects(region, Some(&member.team)));
        }
        Self {
            publish: vec![format!("{}.>", caller.subject_prefix(region)), SERVICE_DISCOVERY.into()],
            subscribe,
        }
    }
}
