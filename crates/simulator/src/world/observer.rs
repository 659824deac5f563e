//! A trace of what happens on every disk, network link and machine. With it, a checker can verify the
//! scheduler without sharing any code with it.

use sunward_domain::policy::Webhook;
use sunward_domain::{AttemptId, Digest, FileSet, NodeName, RegionName, Timestamp};
use sunward_protocol::agent::{Address, Message, RankOrder};
use sunward_protocol::api::Notification;
use sunward_scheduler::region::{Record, Stored};

#[derive(Debug)]
pub enum TraceEvent<'a> {
    /// A record has become durable in the region's state database.
    Synced(&'a RegionName, &'a Record),
    /// The region's state database has been replaced with this backup.
    Restored(&'a RegionName, &'a Stored),
    /// A message has reached its receiver, which is about to handle it.
    Delivered {
        from: &'a Address,
        to: &'a Address,
        message: &'a Message,
    },
    /// The receiver has finished handling the message that was last delivered.
    Handled(&'a Address),
    /// A complete file set has been written to the region's store.
    Stored(&'a RegionName, FileSet),
    /// Garbage collection has deleted the file set with this root from the region's store.
    Deleted(&'a RegionName, Digest),
    /// An attempt has produced a new file set, which its node is about to upload.
    Saved(&'a AttemptId, FileSet),
    /// A node reads the inputs and the checkpoint that a rank starts from.
    Restoring(&'a RegionName, &'a RankOrder),
    Launched(&'a Address, &'a RankOrder),
    /// The node agent has signalled or killed its rank of the attempt.
    Stopped(&'a Address, &'a AttemptId),
    Exited(&'a Address, &'a AttemptId),
    /// The attempt's program has done all its work.
    Completed(&'a AttemptId),
    /// A Sunward process has been killed, or its machine has lost power.
    Crashed(&'a Address),
    /// The region has asked a provider to create the node.
    NodeRequested(&'a RegionName, &'a NodeName),
    /// The provider has created the node, and charges for it.
    Rented(&'a NodeName),
    /// The provider has deleted or reclaimed the node.
    Returned(&'a NodeName),
    Notified(&'a Notification, &'a [Webhook]),
}

/// A callback that receives each trace event with its time.
pub type Observer = Box<dyn FnMut(Timestamp, TraceEvent)>;
