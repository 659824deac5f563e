//! What someone who could see every disk, wire and machine would see. It is for a checker that shares
//! nothing with the scheduler.

use sunward_domain::policy::Webhook;
use sunward_domain::{AttemptId, FileSet, NodeName, RegionName, Timestamp};
use sunward_protocol::agent::{Address, Message, RankOrder};
use sunward_protocol::api::Notification;
use sunward_scheduler::region::{Record, Stored};

use super::World;

#[derive(Debug)]
pub enum Sighting<'a> {
    /// It is on the region's disk.
    Synced(&'a RegionName, &'a Record),
    /// The region's disk has been replaced with this.
    Restored(&'a RegionName, &'a Stored),
    Delivered {
        from: &'a Address,
        to: &'a Address,
        message: &'a Message,
    },
    /// The receiver is done with what was last delivered.
    Handled(&'a Address),
    /// Whole, in the region's store.
    Stored(&'a RegionName, FileSet),
    Saved(&'a AttemptId, FileSet),
    /// A node reads the files that a rank starts from.
    Restoring(&'a RegionName, &'a RankOrder),
    Launched(&'a Address, &'a RankOrder),
    /// Signalled or killed by its node's agent.
    Stopped(&'a Address, &'a AttemptId),
    Exited(&'a Address, &'a AttemptId),
    /// Its program has done all its work.
    Completed(&'a AttemptId),
    /// A process has been killed, or its machine has lost power.
    Crashed(&'a Address),
    AskedFor(&'a RegionName, &'a NodeName),
    Rented(&'a NodeName),
    Returned(&'a NodeName),
    Notified(&'a Notification, &'a [Webhook]),
}

pub type Watcher = Box<dyn FnMut(Timestamp, Sighting)>;

#[derive(Default)]
pub(super) struct Onlooker(Option<Watcher>);

impl Onlooker {
    pub fn see(&mut self, now: Timestamp, sighting: Sighting) {
        if let Some(watcher) = &mut self.0 {
            watcher(now, sighting);
        }
    }
}

impl World {
    pub fn watch(&mut self, watcher: Watcher) {
        self.onlooker.0 = Some(watcher);
    }
}
