//! A running hash of everything that the machines do, to show that a refactoring changes no behaviour.

use std::fmt::Debug;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde::Serialize;
use sunward_domain::Timestamp;
use sunward_protocol::agent::Address;
use sunward_scheduler::Effects;

/// A hash of every record, message, task and wake-up time, in order. Rust's names for types, variants and fields
/// are left out, so renaming one does not change the hash.
#[derive(Default)]
pub(super) struct EffectsHash(DefaultHasher);

impl EffectsHash {
    pub fn value(&self) -> u64 {
        self.0.finish()
    }

    /// Adds the messages, tasks and wake-up time that `from` produced at `now`.
    pub fn add_effects<R, T: Debug>(&mut self, now: Timestamp, from: &Address, effects: &Effects<R, T>) {
        (now.millis(), from, effects.wake_at.map(Timestamp::millis)).hash(&mut self.0);
        for envelope in &effects.messages {
            envelope.to.hash(&mut self.0);
            self.add_json(&envelope.message);
        }
        effects.tasks.iter().for_each(|task| self.add_values(task));
    }

    /// Adds a value as it is stored or sent.
    pub fn add_json(&mut self, value: &impl Serialize) {
        serde_json::to_vec(value).expect("records and messages are JSON").hash(&mut self.0);
    }

    /// Adds a value that has no stored form: its debug text, without the names of types, variants and fields.
    pub fn add_values(&mut self, value: &impl Debug) {
        let text = format!("{value:?}");
        let is_name = |word: &&str| word.starts_with(char::is_uppercase) || word.ends_with(':');
        let words = text.split([' ', ',', '(', ')', '{', '}', '[', ']']).filter(|word| !word.is_empty());
        words.filter(|word| !is_name(word)).for_each(|word| word.hash(&mut self.0));
    }
}
