//! Replication of state between two machines. Each end writes one table of rows, and keeps a read-only copy
//! (the *mirror*) of its peer's table.
//!
//! A link hides lost, repeated and late messages from the machines that use it. A machine only sets and
//! removes rows. The link resends each change until the peer acknowledges it, and sends the whole table again
//! when the peer restarts. A row in a mirror never returns to an older value.
//!
//! A *generation* numbers the changes to one table. A *session* numbers the starts of one machine.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::{Duration, Timestamp};
use sunward_protocol::agent::{Entry, Frame};

/// The delay before unacknowledged changes are sent again. It doubles with each resend, up to
/// `MAX_RESEND_DELAY`.
const MIN_RESEND_DELAY: Duration = Duration::from_millis(250);
const MAX_RESEND_DELAY: Duration = Duration::seconds(8);
/// The most bytes of rows in one frame, which is half of the NATS payload limit.
const FRAME_BYTES: usize = 512 << 10;
/// The size that is assumed for the key of a removed row.
const REMOVAL_BYTES: usize = 256;

/// One end of a link. It writes rows of type `Out`, and mirrors the peer's rows of type `In`.
pub struct Link<Out: Entry, In: Entry> {
    session: u64,
    /// The peer's latest session, or 0 until its first frame arrives.
    peer_session: u64,
    table: Table<Out>,
    mirror: Mirror<In>,
    /// Whether the next flush must send a frame even if no row has changed.
    owes_reply: bool,
    /// Whether the next frame asks the peer for a reply.
    wants_ping: bool,
    /// While this is set, the link receives and acknowledges the peer's rows, but sends none of its own.
    pub is_withheld: bool,
    resend_at: Option<Timestamp>,
    resend_delay: Duration,
}

/// A row of the mirror that was added, replaced or removed.
#[derive(Debug)]
pub struct Change<In> {
    pub old: Option<In>,
    pub new: Option<In>,
}

impl<Out: Entry, In: Entry> Link<Out, In> {
    pub fn new(session: u64) -> Self {
        Self {
            session,
            peer_session: 0,
            table: Table::new(),
            mirror: Mirror::new(),
            owes_reply: true,
            wants_ping: false,
            is_withheld: false,
            resend_at: None,
            resend_delay: MIN_RESEND_DELAY,
        }
    }

    pub fn set(&mut self, entry: Out) {
        self.table.write(entry.key(), Some(entry));
    }

    pub fn remove(&mut self, key: Out::Key) {
        self.table.write(key, None);
    }

    pub fn session(&self) -> u64 {
        self.session
    }

    /// The peer's latest session, or 0 until its first frame arrives.
    pub fn peer_session(&self) -> u64 {
        self.peer_session
    }

    /// Whether the peer has acknowledged the current value of this row.
    pub fn is_delivered(&self, key: &Out::Key) -> bool {
        self.table.rows.get(key).is_some_and(|row| row.generation <= self.table.acked)
    }

    pub fn mirrored(&self, key: &In::Key) -> Option<&In> {
        self.mirror.rows.get(key)
    }

    /// Whether the mirror has caught up with the peer's current session at least once. Until it has, a row
    /// that is missing from the mirror may still exist at the peer.
    pub fn is_synced(&self) -> bool {
        self.mirror.is_synced
    }

    /// Whether the mirror is a consistent copy of the peer's table, so that several rows can be read
    /// together. This is false while a large change is arriving in several frames.
    pub fn is_whole(&self) -> bool {
        self.mirror.is_synced && self.mirror.is_complete
    }

    pub fn mirrored_rows(&self) -> impl Iterator<Item = &In> {
        self.mirror.rows.values()
    }

    /// Makes the next flush send a frame that the peer must answer.
    pub fn ping(&mut self) {
        self.wants_ping = true;
    }

    /// When unacknowledged changes are due to be sent again.
    pub fn wake_at(&self) -> Option<Timestamp> {
        self.resend_at
    }

    /// Handles a frame from the peer, and returns the changes that it makes to the mirror.
    pub fn receive(&mut self, now: Timestamp, frame: Frame<In>) -> Vec<Change<In>> {
        if frame.session < self.peer_session {
            return Vec::new();
        }
        if frame.session > self.peer_session {
            self.peer_session = frame.session;
            self.table.resend_all();
            self.mirror.on_peer_restart();
        }
        // The peer is reachable, so the back-off starts again.
        self.resend_delay = MIN_RESEND_DELAY;
        self.resend_at = self.resend_at.map(|due| due.min(now + MIN_RESEND_DELAY));
        if frame.peer_session != self.session {
            // The peer does not know this end's current session yet. The reply carries it.
            self.owes_reply = true;
            return Vec::new();
        }
        if self.table.acknowledge(frame.ack) {
            self.resend_at = None;
        }
        self.owes_reply |= frame.ping || frame.upto > frame.after;
        self.mirror.apply(frame)
    }

    /// Returns the frame to send now, if any. The machine must call this after every input, and at `wake_at`.
    pub fn flush(&mut self, now: Timestamp) -> Option<Frame<Out>> {
        if self.resend_at.is_some_and(|due| due <= now) {
            self.resend_at = None;
            self.resend_delay = (self.resend_delay * 2.0).min(MAX_RESEND_DELAY);
            self.table.resend_unacknowledged();
            self.owes_reply = true;
        }
        if self.table.acked < self.table.head {
            self.resend_at.get_or_insert(now + self.resend_delay);
        }
        let sends_changes = self.peer_session != 0 && !self.is_withheld && self.table.can_send_changes();
        if !(sends_changes || self.owes_reply || self.wants_ping) {
            return None;
        }
        self.owes_reply = false;
        let mut frame = Frame {
            session: self.session,
            peer_session: self.peer_session,
            ack: self.mirror.applied,
            after: self.table.sent,
            upto: self.table.sent,
            complete: false,
            ping: std::mem::take(&mut self.wants_ping),
            put: Vec::new(),
            gone: Vec::new(),
        };
        if sends_changes {
            self.table.fill(&mut frame);
        }
        Some(frame)
    }
}

/// The rows that this end writes.
struct Table<E: Entry> {
    rows: BTreeMap<E::Key, VersionedRow<E>>,
    /// The key of each row, by the generation of the row's last change.
    by_generation: BTreeMap<u64, E::Key>,
    /// The generation of the latest change.
    head: u64,
    /// The generation up to which changes have been sent.
    sent: u64,
    /// The generation up to which the peer has acknowledged changes.
    acked: u64,
    /// Whether the last frame was too small for all changes. If so, the next one waits for its
    /// acknowledgement.
    is_paging: bool,
}

struct VersionedRow<E> {
    /// The generation of the row's last change.
    generation: u64,
    /// `None` for a tombstone: a removed row, which is kept until the peer acknowledges the removal.
    entry: Option<E>,
}

impl<E: Entry> Table<E> {
    fn new() -> Self {
        // Generation 1 is the empty table, so that a table with no rows is also sent and acknowledged.
        Self {
            rows: BTreeMap::new(),
            by_generation: BTreeMap::new(),
            head: 1,
            sent: 0,
            acked: 0,
            is_paging: false,
        }
    }

    fn write(&mut self, key: E::Key, entry: Option<E>) {
        let current = self.rows.get(&key);
        if current.and_then(|row| row.entry.as_ref()) == entry.as_ref() {
            return;
        }
        if let Some(row) = current {
            self.by_generation.remove(&row.generation);
        }
        self.head += 1;
        self.by_generation.insert(self.head, key.clone());
        self.rows.insert(key, VersionedRow { generation: self.head, entry });
    }

    fn can_send_changes(&self) -> bool {
        self.sent < self.head && (!self.is_paging || self.acked >= self.sent)
    }

    /// Adds the unsent changes to `frame`, oldest first, as far as they fit.
    fn fill(&mut self, frame: &mut Frame<E>) {
        let mut bytes = 0;
        self.is_paging = false;
        for (generation, key) in self.by_generation.range(self.sent + 1..) {
            let entry = &self.rows[key].entry;
            let size = entry.as_ref().map_or(REMOVAL_BYTES, Entry::size_bound);
            if bytes > 0 && bytes + size > FRAME_BYTES {
                self.is_paging = true;
                break;
            }
            bytes += size;
            frame.upto = *generation;
            match entry {
                Some(entry) => frame.put.push(entry.clone()),
                None => frame.gone.push(key.clone()),
            }
        }
        if !self.is_paging {
            frame.upto = self.head;
            frame.complete = true;
        }
        self.sent = frame.upto;
    }

    /// Records the peer's acknowledgement, and drops the tombstones that it covers. Returns whether it was
    /// new.
    fn acknowledge(&mut self, generation: u64) -> bool {
        if generation <= self.acked || generation > self.head {
            return false;
        }
        let removals = self
            .by_generation
            .extract_if(self.acked + 1..=generation, |_, key| self.rows[key].entry.is_none());
        for (_, key) in removals.collect::<Vec<_>>() {
            self.rows.remove(&key);
        }
        self.acked = generation;
        self.sent = self.sent.max(generation);
        true
    }

    /// Marks the unacknowledged changes as unsent.
    fn resend_unacknowledged(&mut self) {
        self.sent = self.acked;
    }

    /// Marks every row as unsent, for a peer that has restarted.
    fn resend_all(&mut self) {
        self.sent = 0;
        self.acked = 0;
    }
}

/// This end's copy of the peer's rows.
struct Mirror<E: Entry> {
    rows: BTreeMap<E::Key, E>,
    /// The generation up to which the peer's changes have been applied.
    applied: u64,
    /// The rows from the peer's earlier session that its current session has not sent yet. Those that are
    /// still unconfirmed when the mirror has caught up are removed.
    unconfirmed: BTreeSet<E::Key>,
    is_synced: bool,
    /// Whether the last frame contained all the changes that the peer had made.
    is_complete: bool,
}

impl<E: Entry> Mirror<E> {
    fn new() -> Self {
        Self {
            rows: BTreeMap::new(),
            applied: 0,
            unconfirmed: BTreeSet::new(),
            is_synced: false,
            is_complete: false,
        }
    }

    fn on_peer_restart(&mut self) {
        self.applied = 0;
        self.unconfirmed = self.rows.keys().cloned().collect();
        self.is_synced = false;
    }

    fn apply(&mut self, frame: Frame<E>) -> Vec<Change<E>> {
        let mut changes = Vec::new();
        let follows_a_gap = frame.after > self.applied;
        let is_duplicate = frame.upto <= self.applied;
        if follows_a_gap || is_duplicate {
            return changes;
        }
        self.applied = frame.upto;
        self.is_complete = frame.complete;
        for key in frame.gone {
            changes.extend(self.drop_row(&key));
        }
        for entry in frame.put {
            let key = entry.key();
            self.unconfirmed.remove(&key);
            let old = self.rows.insert(key, entry.clone());
            if old.as_ref() != Some(&entry) {
                changes.push(Change { old, new: Some(entry) });
            }
        }
        if frame.complete && !self.is_synced {
            self.is_synced = true;
            for key in std::mem::take(&mut self.unconfirmed) {
                changes.extend(self.drop_row(&key));
            }
        }
        changes
    }

    fn drop_row(&mut self, key: &E::Key) -> Option<Change<E>> {
        self.rows.remove(key).map(|old| Change { old: Some(old), new: None })
    }
}

#[cfg(test)]
mod tests;
