//! Faults of Sunward's own processes: crashes between two effects, full disks and wrong clocks.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::{Duration, Timestamp};
use sunward_protocol::agent::Address;
use sunward_scheduler::Effects;

/// The time after which a service manager restarts a process that exited because its disk was full.
const RESTART_DELAY: Duration = Duration::seconds(5);

/// A planned crash, which interrupts a process while it carries out the effects of one input.
#[derive(Debug, Clone, Copy)]
pub struct Crash {
    /// The number of inputs that write to disk and complete normally before the one that crashes.
    pub after_writes: u32,
    /// The number of effects that happen before the crash: first the disk sync, then messages, then tasks. A
    /// number above the count of effects wraps around.
    pub effects_done: usize,
    pub down_for: Duration,
}

/// The planned crashes, the processes that are down, and each process's clock error.
#[derive(Default)]
pub(super) struct CrashInjector {
    planned: BTreeMap<Address, Crash>,
    disk_full_until: BTreeMap<Address, Timestamp>,
    down: BTreeSet<Address>,
    skews: BTreeMap<Address, Duration>,
    /// Clock errors that apply from each process's next start, because a process reads the wall clock only then.
    next_skews: BTreeMap<Address, Duration>,
}

/// The process in which an actor runs. Clusters run in their region's process.
pub(super) fn process_of(actor: &Address) -> Address {
    if let Address::Cluster(region, _) = actor { Address::Region(region.clone()) } else { actor.clone() }
}

impl CrashInjector {
    pub fn plan_crash(&mut self, process: Address, crash: Crash) {
        self.planned.insert(process, crash);
    }

    pub fn fill_disk(&mut self, process: Address, until: Timestamp) {
        self.disk_full_until.insert(process, until);
    }

    pub fn set_next_skew(&mut self, process: Address, skew: Duration) {
        self.next_skews.insert(process, skew);
    }

    /// Cancels all planned crashes and full disks, and returns the processes that are down.
    pub fn heal(&mut self) -> BTreeSet<Address> {
        self.planned.clear();
        self.disk_full_until.clear();
        self.down.clone()
    }

    pub fn mark_down(&mut self, process: Address) {
        self.down.insert(process);
    }

    /// Returns whether the process was down.
    pub fn mark_up(&mut self, process: &Address) -> bool {
        self.down.remove(process)
    }

    /// Marks the process as up, and gives it the clock error that was set for this start.
    pub fn on_start(&mut self, process: &Address) {
        self.mark_up(process);
        self.skews.extend(self.next_skews.remove_entry(process));
    }

    pub fn is_down(&self, actor: &Address) -> bool {
        !self.down.is_empty() && self.down.contains(&process_of(actor))
    }

    /// How far the actor's clock is ahead of true time.
    pub fn skew(&self, actor: &Address) -> Duration {
        if self.skews.is_empty() {
            Duration::ZERO
        } else {
            self.skews.get(&process_of(actor)).copied().unwrap_or_default()
        }
    }

    /// Crashes the process if a crash is due, by dropping the effects that it does not live to carry out. Returns
    /// how long the process then stays down.
    pub fn interrupt<R, T>(
        &mut self,
        process: &Address,
        now: Timestamp,
        effects: &mut Effects<R, T>,
    ) -> Option<Duration> {
        if effects.records.is_empty() {
            return None;
        }
        let crash = self.crash_on_write(process, now)?;
        let effect_count = 1 + effects.messages.len() + effects.tasks.len();
        let done = crash.effects_done % (effect_count + 1);
        if done == 0 {
            effects.records.clear();
        }
        effects.tasks.truncate(done.saturating_sub(1 + effects.messages.len()));
        effects.messages.truncate(done.saturating_sub(1));
        Some(crash.down_for)
    }

    /// Counts one write by the process, and returns the crash that this write triggers.
    fn crash_on_write(&mut self, process: &Address, now: Timestamp) -> Option<Crash> {
        if self.disk_full_until.get(process).is_some_and(|until| now < *until) {
            return Some(Crash { after_writes: 0, effects_done: 0, down_for: RESTART_DELAY });
        }
        let crash = self.planned.get_mut(process)?;
        if crash.after_writes > 0 {
            crash.after_writes -= 1;
            return None;
        }
        self.planned.remove(process)
    }
}
