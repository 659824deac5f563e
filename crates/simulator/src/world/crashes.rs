//! What befalls processes and machines: crashes between two effects, full disks, lost power and wrong clocks.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::{Duration, RegionName, Timestamp};
use sunward_protocol::agent::Address;
use sunward_scheduler::Effects;
use sunward_scheduler::global::Global;
use sunward_scheduler::region::Stored;

use super::agenda::Happening;
use super::{Actor, Delivery, Sighting, World};

/// How soon a service manager starts again a process that cannot write.
const RESTART_PAUSE: Duration = Duration::seconds(5);

#[derive(Debug, Clone, Copy)]
pub struct Crash {
    /// Inputs with something to store that go well first.
    pub after_writes: u32,
    /// How many of the next one's effects happen, counting round. The sync is the first.
    pub effects_done: usize,
    pub down_for: Duration,
}

#[derive(Clone)]
pub struct Backup {
    region: RegionName,
    stored: Stored,
    taken_at: Timestamp,
}

/// All by process: a region's includes its clusters.
#[derive(Default)]
pub(super) struct Mishaps {
    coming: BTreeMap<Address, Crash>,
    full_until: BTreeMap<Address, Timestamp>,
    down: BTreeSet<Address>,
    skews: BTreeMap<Address, Duration>,
    /// A process reads the wall clock only when it starts.
    next_skews: BTreeMap<Address, Duration>,
}

fn process_of(actor: &Address) -> Address {
    if let Address::Cluster(region, _) = actor { Address::Region(region.clone()) } else { actor.clone() }
}

impl Mishaps {
    pub fn is_down(&self, actor: &Address) -> bool {
        !self.down.is_empty() && self.down.contains(&process_of(actor))
    }

    pub fn skew(&self, actor: &Address) -> Duration {
        if self.skews.is_empty() {
            Duration::ZERO
        } else {
            self.skews.get(&process_of(actor)).copied().unwrap_or_default()
        }
    }

    /// Drops the effects that a crash prevents, and returns for how long the process is then down.
    pub fn cut_short<R, T>(
        &mut self,
        process: &Address,
        now: Timestamp,
        effects: &mut Effects<R, T>,
    ) -> Option<Duration> {
        effects.records.first()?;
        let (done, down_for) = match self.coming.get_mut(process) {
            _ if self.full_until.get(process).is_some_and(|until| now < *until) => (0, RESTART_PAUSE),
            Some(crash) if crash.after_writes > 0 => {
                crash.after_writes -= 1;
                return None;
            }
            _ => self.coming.remove(process).map(|crash| (crash.effects_done, crash.down_for))?,
        };
        let done = done % (2 + effects.messages.len() + effects.tasks.len());
        effects.records.retain(|_| done > 0);
        effects.tasks.truncate(done.saturating_sub(1 + effects.messages.len()));
        effects.messages.truncate(done.saturating_sub(1));
        Some(down_for)
    }
}

impl World {
    pub fn crash_soon(&mut self, process: Address, crash: Crash) {
        self.mishaps.coming.insert(process, crash);
    }

    /// A process that cannot write exits, and is started again.
    pub fn fill_disk(&mut self, process: Address, time: Duration) {
        self.mishaps.full_until.insert(process, self.now + time);
    }

    /// It takes effect when the process next starts.
    pub fn set_clock(&mut self, process: Address, skew: Duration) {
        self.mishaps.next_skews.insert(process, skew);
    }

    /// The machine's jobs die, and its disk stays.
    pub fn cut_power(&mut self, node: &Address, down_for: Duration) {
        self.kill_process(node, down_for);
        self.lose_ranks(node);
    }

    pub fn back_up(&self, region: &RegionName) -> Backup {
        let taken_at = self.now + self.mishaps.skew(&Address::Region(region.clone()));
        Backup { region: region.clone(), stored: self.stored(region).clone(), taken_at }
    }

    /// The region's record is wiped, and it starts again from the backup. Its store stays.
    pub fn restore(&mut self, Backup { region, mut stored, taken_at }: Backup) {
        let address = Address::Region(region.clone());
        stored.bump_incarnation(&region, taken_at, self.begin_life(&address));
        self.onlooker.see(self.now, Sighting::Restored(&region, &stored));
        if let Some(Actor::Region(_, disk)) = self.hosts.get_mut(&address).map(|host| &mut host.actor) {
            **disk = stored;
        }
        self.restart_region(&region);
    }

    pub fn add_global(&mut self) {
        if let Some(Actor::Global(globals)) = self.hosts.get_mut(&Address::Global).map(|host| &mut host.actor)
        {
            globals.push(Global::new(self.topology.clone(), self.policy.clone()));
        }
    }

    pub fn kill_process(&mut self, process: &Address, down_for: Duration) {
        self.onlooker.see(self.now, Sighting::Crashed(process));
        self.mishaps.down.insert(process.clone());
        self.agenda.add(self.now + down_for, Happening::Restart(process.clone()));
    }

    pub(super) fn restart_if_down(&mut self, process: &Address) {
        match (self.mishaps.down.remove(process), process, self.hosts.get(process).map(|host| &host.actor)) {
            (true, Address::Region(region), _) => self.restart_region(region),
            (true, Address::Node(_, node), Some(Actor::Node(_, _, cluster))) => {
                self.start_node(&cluster.clone(), node.clone())
            }
            (true, Address::Global, _) => self.restart_global(),
            _ => {}
        }
    }

    /// Returns the time by its clock. What the process before it had under way is lost.
    pub(super) fn begin_life(&mut self, process: &Address) -> Timestamp {
        self.mishaps.down.remove(process);
        self.mishaps.skews.extend(self.mishaps.next_skews.remove_entry(process));
        if self.hosts.contains_key(process) {
            let is_its_own = |delivery: &Delivery| match delivery {
                Delivery::Region(region, _) => *process == Address::Region(region.clone()),
                Delivery::Cluster(to, _) | Delivery::Node(to, ..) => process_of(to) == *process,
                Delivery::Tick(_) | Delivery::Message { .. } => false,
            };
            self.inbox.retain(|delivery| !is_its_own(delivery));
            self.agenda.retain(|happening| match happening {
                Happening::Arrival(delivery) => !is_its_own(delivery),
                Happening::Copy(region, _) => *process != Address::Region(region.clone()),
                Happening::Work(node, ..) => node != process,
                _ => true,
            });
        }
        self.now + self.mishaps.skew(process)
    }

    pub(super) fn heal_processes(&mut self) {
        self.mishaps.coming.clear();
        self.mishaps.full_until.clear();
        self.mishaps.down.clone().iter().for_each(|process| self.restart_if_down(process));
    }
}
