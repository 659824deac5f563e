//! Agents' subjects, and who may use which.
//!
//! A subject is the prefix, three tokens for the receiver and three for the sender. NATS permissions pin
//! the sender's tokens to its login, so they can be believed.

use std::fmt::Display;

use serde::Serialize;
use sunward_domain::RegionName;

use crate::agent::{Address, PREFIX, Role};
use crate::api::{self, Caller, Notification};

const SERVICE_DISCOVERY: &str = "$SRV.>";

pub fn between(to: impl Display, from: impl Display) -> String {
    format!("{PREFIX}.{to}.{from}")
}

/// Where replies to this agent's requests go.
pub fn inbox(address: impl Display) -> String {
    let tokens = address.to_string();
    let (site, actor) = tokens.split_once('.').expect("an address has three tokens");
    format!("{PREFIX}.{site}.inbox.{actor}")
}

/// Where a region takes calls.
pub fn relay(region: &RegionName) -> String {
    format!("{region}.relay.{region}")
}

pub fn sender(subject: &str) -> Option<Address> {
    match subject.strip_prefix(PREFIX)?.split('.').collect::<Vec<_>>()[..] {
        ["", _, _, _, site, kind, name] => Address::from_tokens(site, kind, name),
        _ => None,
    }
}

/// What one login may do, and no more than it needs.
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

    /// A region's NATS server, at the hub. It can speak only as itself, and hear only what is addressed to it.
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
