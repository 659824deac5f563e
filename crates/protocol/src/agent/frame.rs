//! The replication protocol between two agents. Each agent keeps a table of entries for its peer, and sends
//! the changes in frames so that the peer can mirror the table.

use std::fmt::Debug;
use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A row of a table that one agent writes and another mirrors.
pub trait Entry: Clone + PartialEq + Debug {
    type Key: Clone + Ord + Debug + Serialize + DeserializeOwned;

    fn key(&self) -> Self::Key;

    /// An upper bound on the serialized size in bytes. It is used to keep frames under the NATS payload
    /// limit.
    fn size_bound(&self) -> usize;
}

/// A batch of changes to the sender's table, together with an acknowledgement of the receiver's table. A
/// table's generation is a counter that increases with each change.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Frame<E: Entry> {
    /// The sender's session number, which increases each time the sender starts.
    pub session: u64,
    /// The receiver's session number, as the sender knows it, or 0 if unknown. The receiver ignores changes
    /// that were meant for another session.
    pub peer_session: u64,
    /// The generation up to which the sender has applied the receiver's table.
    pub ack: u64,
    /// The generation that this frame starts from. The frame holds every change later than `after`, up to and
    /// including `upto`.
    pub after: u64,
    /// The generation that this frame brings the mirror up to.
    pub upto: u64,
    /// Whether the sender has no changes later than `upto`.
    pub complete: bool,
    /// Whether the sender wants a reply even if nothing has changed.
    pub ping: bool,
    /// The entries that were added or changed.
    pub put: Vec<E>,
    /// The keys of the entries that were removed.
    pub gone: Vec<E::Key>,
}

impl<E: Entry> Frame<E> {
    /// Whether the frame is a pure acknowledgement: it has no changes, asks for no reply, and its sender
    /// already knows the receiver's session.
    pub fn only_acknowledges(&self) -> bool {
        self.upto == self.after && !self.ping && self.peer_session != 0
    }

    /// Whether the sender knows the receiver by a session other than these.
    pub fn is_for_session_outside(&self, sessions: RangeInclusive<u64>) -> bool {
        self.peer_session != 0 && !sessions.contains(&self.peer_session)
    }
}
