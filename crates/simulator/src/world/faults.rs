//! The network and the providers. They are instant and perfect unless a test says otherwise.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use sunward_domain::{Duration, RegionName};
use sunward_protocol::agent::Address;
use sunward_scheduler::Envelope;

use super::agenda::Happening;
use super::{Delivery, World};

#[derive(Debug, Clone, Default)]
pub struct Faults {
    pub seed: u64,
    /// The chance that a message is lost.
    pub loss: f64,
    /// The chance that it arrives twice.
    pub repeat: f64,
    pub max_delay: Duration,
    /// Actors that hear nothing and are not heard.
    pub isolated: Vec<Address>,
    /// Nothing passes between sites, though each site works within itself.
    pub hub_is_down: bool,
    /// The first is not heard by the second.
    pub one_way_cuts: Vec<(Address, Address)>,
    /// The first is heard by the second this much later.
    pub slow_link: Option<(Address, Address, Duration)>,
    /// The chance that a call to a provider fails, and that it is slow.
    pub provider_trouble: f64,
    /// A copy between regions takes this many times as long as the topology says, on top.
    pub copy_lag: f64,
    /// How long a process takes to die of a kill.
    pub kill_lag: Duration,
}

impl Faults {
    fn cuts(&self, from: &Address, to: &Address) -> bool {
        let is_a_site = |actor: &Address| matches!(actor, Address::Global | Address::Region(_));
        (self.hub_is_down && is_a_site(from) && is_a_site(to))
            || self.isolated.contains(from)
            || self.isolated.contains(to)
            || self.one_way_cuts.iter().any(|cut| (&cut.0, &cut.1) == (from, to))
    }
}

#[derive(Default)]
pub(super) struct Network {
    faults: Option<(Faults, ChaCha8Rng)>,
    recording: Option<Vec<(Address, Envelope)>>,
}

impl Network {
    pub fn is_hub_down(&self) -> bool {
        self.faults.as_ref().is_some_and(|(faults, _)| faults.hub_is_down)
    }

    pub fn copy_slowdown(&self) -> f64 {
        1.0 + self.faults.as_ref().map_or(0.0, |(faults, _)| faults.copy_lag)
    }

    pub fn kill_lag(&self) -> Duration {
        self.faults.as_ref().map_or(Duration::ZERO, |(faults, _)| faults.kill_lag)
    }

    pub fn troubles_a_provider(&mut self) -> bool {
        self.faults.as_mut().is_some_and(|(faults, random)| {
            faults.provider_trouble > 0.0 && random.random_bool(faults.provider_trouble)
        })
    }

    /// Of a message that several processes listen for.
    pub fn loses_a_copy(&mut self) -> bool {
        self.faults.as_mut().is_some_and(|(faults, random)| random.random_bool(faults.loss))
    }
}

impl World {
    pub fn set_faults(&mut self, faults: Faults) {
        let random = ChaCha8Rng::seed_from_u64(faults.seed);
        self.network.faults = Some((faults, random));
    }

    pub fn heal(&mut self) {
        self.network.faults = None;
        self.heal_processes();
    }

    /// Whether a request would get there, and its reply back.
    pub(super) fn can_call(&self, from: &Address, region: &RegionName) -> bool {
        let to = Address::Region(region.clone());
        let is_cut = self
            .network
            .faults
            .as_ref()
            .is_some_and(|(faults, _)| faults.cuts(from, &to) || faults.cuts(&to, from));
        !is_cut && !self.mishaps.is_down(&to)
    }

    pub fn record_messages(&mut self) {
        self.network.recording = Some(Vec::new());
    }

    /// Delivers every recorded message again, in order.
    pub fn repeat_recorded_messages(&mut self) {
        for (from, envelope) in self.network.recording.take().unwrap_or_default() {
            self.send(&from, envelope);
            self.drain();
        }
    }

    pub(super) fn send(&mut self, from: &Address, envelope: Envelope) {
        if let Some(recording) = &mut self.network.recording {
            recording.push((from.clone(), envelope.clone()));
        }
        let Envelope { to, message } = envelope;
        let Some((faults, random)) = &mut self.network.faults else {
            return self.inbox.push_back(Delivery::Message { from: from.clone(), to, message });
        };
        if faults.cuts(from, &to) || random.random_bool(faults.loss) {
            return;
        }
        let slow_link = faults.slow_link.as_ref().filter(|link| (&link.0, &link.1) == (from, &to));
        let lag = slow_link.map_or(Duration::ZERO, |link| link.2);
        for _ in 0..=usize::from(random.random_bool(faults.repeat)) {
            let delay = lag + Duration::from_millis(random.random_range(0..=faults.max_delay.millis()));
            let delivery = Delivery::Message { from: from.clone(), to: to.clone(), message: message.clone() };
            self.agenda.add(self.now + delay, Happening::Arrival(delivery.into()));
        }
    }
}
