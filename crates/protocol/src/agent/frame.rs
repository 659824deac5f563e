//! One step in keeping a copy of another actor's table.

use std::fmt::Debug;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A row of a table that one actor writes and another mirrors.
pub trait Entry: Clone + PartialEq + Debug {
    type Key: Clone + Ord + Debug + Serialize + DeserializeOwned;

    fn key(&self) -> Self::Key;

    /// An upper bound on the written size, which keeps frames under the NATS payload limit.
    fn size_bound(&self) -> usize;
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Frame<E: Entry> {
    /// Rises each time the sender starts.
    pub session: u64,
    /// The receiver's session as the sender knows it. Changes meant for another session are ignored.
    pub peer_session: u64,
    /// The sender has applied the receiver's table up to this generation.
    pub ack: u64,
    /// This frame holds every change after this generation…
    pub after: u64,
    /// …up to this one.
    pub upto: u64,
    /// The sender has no later changes.
    pub complete: bool,
    /// The sender wants an answer even though nothing has changed.
    pub ping: bool,
    pub put: Vec<E>,
    pub gone: Vec<E::Key>,
}

impl<E: Entry> Frame<E> {
    /// It changes nothing and asks for nothing, and both ends know each other.
    pub fn only_acknowledges(&self) -> bool {
        self.upto == self.after && !self.ping && self.peer_session != 0
    }
}
