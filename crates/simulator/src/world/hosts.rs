//! The state machines, with their disks and their timers.

use std::collections::HashMap;

use sunward_domain::{ClusterName, Timestamp};
use sunward_protocol::agent::Address;
use sunward_scheduler::global::Global;
use sunward_scheduler::{cluster, node, region};

use super::database::Database;
use super::events::{Delivery, Event, EventQueue, round_up_to_second};

/// A state machine, and its disk if it has one.
pub(super) enum Actor {
    /// Every running planner. They share one address, so each receives the same messages.
    Global(Vec<Global>),
    Region(Box<region::Region>, Box<Database>),
    Cluster(Box<cluster::Cluster>),
    Node(Box<node::Node>, node::Stored, ClusterName),
}

struct Host {
    actor: Actor,
    /// The machine's latest `wake_at`, in true time.
    requested_wake: Option<Timestamp>,
    /// The time of the [`Event::Wake`] that is valid for this host. Any other one in the queue is ignored.
    scheduled_wake: Option<Timestamp>,
}

#[derive(Default)]
pub(super) struct Hosts {
    hosts: HashMap<Address, Host>,
    /// Hosts that may need a new [`Event::Wake`].
    dirty: Vec<Address>,
}

impl Hosts {
    pub fn insert(&mut self, address: Address, actor: Actor) {
        self.hosts.insert(address, Host { actor, requested_wake: None, scheduled_wake: None });
    }

    pub fn remove(&mut self, address: &Address) -> Option<Actor> {
        self.hosts.remove(address).map(|host| host.actor)
    }

    pub fn get(&self, address: &Address) -> Option<&Actor> {
        self.hosts.get(address).map(|host| &host.actor)
    }

    pub fn get_mut(&mut self, address: &Address) -> Option<&mut Actor> {
        self.hosts.get_mut(address).map(|host| &mut host.actor)
    }

    pub fn request_wake(&mut self, address: &Address, wake_at: Option<Timestamp>) {
        let host = self.hosts.get_mut(address).expect("the host has just handled an input");
        if host.requested_wake != wake_at || host.scheduled_wake.is_none() {
            self.dirty.push(address.clone());
        }
        host.requested_wake = wake_at;
    }

    /// Schedules a wake-up for each dirty host that needs one sooner than it has.
    pub fn schedule_wakes(&mut self, events: &mut EventQueue) {
        for address in self.dirty.drain(..) {
            let Some(host) = self.hosts.get_mut(&address) else { continue };
            let Some(requested) = host.requested_wake else { continue };
            let time = round_up_to_second(requested.max(events.now()));
            if host.scheduled_wake.is_none_or(|scheduled| time < scheduled) {
                host.scheduled_wake = Some(time);
                events.schedule(time, Event::Wake(address));
            }
        }
    }

    /// Handles an [`Event::Wake`]. The machine gets a tick, unless it has postponed its timer in the meantime.
    pub fn wake(&mut self, address: Address, events: &mut EventQueue) {
        let now = events.now();
        let Some(host) = self.hosts.get_mut(&address) else { return };
        if host.scheduled_wake != Some(now) {
            return;
        }
        host.scheduled_wake = None;
        if host.requested_wake.is_some_and(|time| time <= now) {
            events.deliver_now(Delivery::Tick(address));
        } else {
            self.dirty.push(address);
        }
    }
}
