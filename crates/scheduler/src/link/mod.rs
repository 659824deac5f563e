//! Two tables, one written at each end and mirrored at the other.
//!
//! This is the only place that knows messages can be lost, repeated or late. A machine sets and
//! removes rows; the link sends what changed until it is acknowledged, and sends everything again
//! when the other end restarts. A mirror never goes back to an older value.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::{Duration, Timestamp};
use sunward_protocol::agent::{Entry, Frame};

const FIRST_RESEND: Duration = Duration::from_millis(250);
const LAST_RESEND: Duration = Duration::seconds(8);
/// Half of the NATS payload limit.
const FRAME_BYTES: usize = 512 << 10;

pub struct Link<Out: Entry, In: Entry> {
    session: u64,
    /// Zero until the other end has been heard.
    peer_session: u64,
    table: Table<Out>,
    mirror: Mirror<In>,
    owes_reply: bool,
    pings: bool,
    /// The other end is heard, and told nothing.
    pub is_withheld: bool,
    resend_at: Option<Timestamp>,
    resend_after: Duration,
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
            mirror: Mirror {
                rows: BTreeMap::new(),
                applied: 0,
                unconfirmed: BTreeSet::new(),
                is_synced: false,
                is_complete: false,
            },
            owes_reply: true,
            pings: false,
            is_withheld: false,
            resend_at: None,
            resend_after: FIRST_RESEND,
        }
    }

    pub fn set(&mut self, entry: Out) {
        self.table.write(entry.key(), Some(entry));
    }

    pub fn remove(&mut self, key: Out::Key) {
        self.table.write(key, None);
    }

    /// Whether the other end has acknowledged this row as it now stands.
    pub fn is_delivered(&self, key: &Out::Key) -> bool {
        self.table.rows.get(key).is_some_and(|(generation, _)| *generation <= self.table.acked)
    }

    pub fn mirrored(&self, key: &In::Key) -> Option<&In> {
        self.mirror.rows.get(key)
    }

    /// Whether the mirror has caught up once with the other end's current session. Until then, a
    /// missing row means nothing.
    pub fn is_synced(&self) -> bool {
        self.mirror.is_synced
    }

    /// Whether the mirror is the other end's table as that stood at one moment, so that rows can be read together.
    pub fn is_whole(&self) -> bool {
        self.mirror.is_synced && self.mirror.is_complete
    }

    pub fn mirrored_rows(&self) -> impl Iterator<Item = &In> {
        self.mirror.rows.values()
    }

    /// Asks the other end for a sign of life.
    pub fn ping(&mut self) {
        self.pings = true;
    }

    pub fn wake_at(&self) -> Option<Timestamp> {
        self.resend_at
    }

    pub fn receive(&mut self, now: Timestamp, frame: Frame<In>) -> Vec<Change<In>> {
        if frame.session < self.peer_session {
            return Vec::new();
        }
        if frame.session > self.peer_session {
            self.peer_session = frame.session;
            self.table.rewind();
            self.mirror.start_over();
        }
        self.resend_after = FIRST_RESEND;
        self.resend_at = self.resend_at.map(|due| due.min(now + FIRST_RESEND));
        if frame.peer_session != self.session {
            self.owes_reply = true;
            return Vec::new();
        }
        if self.table.acknowledge(frame.ack) {
            self.resend_at = None;
        }
        self.owes_reply |= frame.ping || frame.upto > frame.after;
        self.mirror.apply(frame)
    }

    /// The frame to send now, if any. Call it after every change and at `wake_at`.
    pub fn flush(&mut self, now: Timestamp) -> Option<Frame<Out>> {
        if self.resend_at.is_some_and(|due| due <= now) {
            self.resend_at = None;
            self.resend_after = (self.resend_after * 2.0).min(LAST_RESEND);
            self.table.resend();
            self.owes_reply = true;
        }
        if self.table.acked < self.table.head {
            self.resend_at.get_or_insert(now + self.resend_after);
        }
        let has_news = self.peer_session != 0 && !self.is_withheld && self.table.has_news();
        if !(has_news || self.owes_reply || self.pings) {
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
            ping: std::mem::take(&mut self.pings),
            put: Vec::new(),
            gone: Vec::new(),
        };
        if has_news {
            self.table.fill(&mut frame);
        }
        Some(frame)
    }
}

/// This end's rows. Each carries the generation of its last change; a removed row stays, empty,
/// until its removal is acknowledged.
struct Table<E: Entry> {
    rows: BTreeMap<E::Key, (u64, Option<E>)>,
    by_generation: BTreeMap<u64, E::Key>,
    head: u64,
    sent: u64,
    acked: u64,
    /// The last frame was full, so the next waits for its acknowledgement.
    is_paging: bool,
}

impl<E: Entry> Table<E> {
    fn new() -> Self {
        // Generation 1 is the empty table, so that even that is sent and acknowledged.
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
        if current.and_then(|(_, entry)| entry.as_ref()) == entry.as_ref() {
            return;
        }
        if let Some((generation, _)) = current {
            self.by_generation.remove(generation);
        }
        self.head += 1;
        self.by_generation.insert(self.head, key.clone());
        self.rows.insert(key, (self.head, entry));
    }

    fn has_news(&self) -> bool {
        self.sent < self.head && (!self.is_paging || self.acked >= self.sent)
    }

    fn fill(&mut self, frame: &mut Frame<E>) {
        let mut bytes = 0;
        self.is_paging = false;
        for (generation, key) in self.by_generation.range(self.sent + 1..) {
            let entry = &self.rows[key].1;
            let size = entry.as_ref().map_or(256, Entry::size_bound);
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
            (frame.upto, frame.complete) = (self.head, true);
        }
        self.sent = frame.upto;
    }

    /// Returns whether this was news.
    fn acknowledge(&mut self, generation: u64) -> bool {
        if generation <= self.acked || generation > self.head {
            return false;
        }
        let removals =
            self.by_generation.extract_if(self.acked + 1..=generation, |_, key| self.rows[key].1.is_none());
        for (_, key) in removals.collect::<Vec<_>>() {
            self.rows.remove(&key);
        }
        self.acked = generation;
        self.sent = self.sent.max(generation);
        true
    }

    fn resend(&mut self) {
        self.sent = self.acked;
    }

    fn rewind(&mut self) {
        (self.sent, self.acked) = (0, 0);
    }
}

/// The other end's rows.
struct Mirror<E: Entry> {
    rows: BTreeMap<E::Key, E>,
    applied: u64,
    /// Rows from an earlier session that the current one has not repeated yet.
    unconfirmed: BTreeSet<E::Key>,
    is_synced: bool,
    /// The last frame left nothing out.
    is_complete: bool,
}

impl<E: Entry> Mirror<E> {
    fn start_over(&mut self) {
        self.applied = 0;
        self.unconfirmed = self.rows.keys().cloned().collect();
        self.is_synced = false;
    }

    fn apply(&mut self, frame: Frame<E>) -> Vec<Change<E>> {
        let mut changes = Vec::new();
        if frame.after > self.applied || frame.upto <= self.applied {
            return changes;
        }
        (self.applied, self.is_complete) = (frame.upto, frame.complete);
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
        if frame.complete && !std::mem::replace(&mut self.is_synced, true) {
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
