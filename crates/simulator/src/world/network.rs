//! The network and its faults. It is instant and reliable until a test sets [`Faults`].

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use sunward_domain::Duration;
use sunward_protocol::agent::Address;
use sunward_scheduler::Envelope;

use super::events::{Delivery, EventQueue};

/// Faults of the network, and of the providers and processes that are reached through it.
#[derive(Debug, Clone, Default)]
pub struct Faults {
    pub seed: u64,
    /// The probability that a message is lost.
    pub loss: f64,
    /// The probability that a message arrives twice.
    pub repeat: f64,
    /// The upper bound of each message's random delay.
    pub max_delay: Duration,
    /// Actors that can neither send nor receive.
    pub isolated: Vec<Address>,
    /// Whether all traffic between regions, and to and from the planner, is cut. Each region still works internally.
    pub hub_is_down: bool,
    /// Pairs of sender and receiver between which every message is lost, in that direction only.
    pub one_way_cuts: Vec<(Address, Address)>,
    /// A sender, a receiver, and the extra delay of every message in that direction.
    pub slow_link: Option<(Address, Address, Duration)>,
    /// The probability that a call to a provider fails and, independently, the probability that it is slow.
    pub provider_trouble: f64,
    /// The extra time that a copy between regions takes, as a multiple of the time that the topology predicts.
    pub copy_lag: f64,
    /// The time that a job's process takes to die after it is killed.
    pub kill_lag: Duration,
}

impl Faults {
    fn cuts(&self, from: &Address, to: &Address) -> bool {
        let uses_hub = |actor: &Address| matches!(actor, Address::Global | Address::Region(_));
        (self.hub_is_down && uses_hub(from) && uses_hub(to))
            || self.isolated.contains(from)
            || self.isolated.contains(to)
            || self.one_way_cuts.iter().any(|(sender, receiver)| sender == from && receiver == to)
    }

    /// Draws the delay of one message.
    fn delay(&self, from: &Address, to: &Address, random: &mut ChaCha8Rng) -> Duration {
        let lag = match &self.slow_link {
            Some((sender, receiver, lag)) if sender == from && receiver == to => *lag,
            _ => Duration::ZERO,
        };
        lag + Duration::from_millis(random.random_range(0..=self.max_delay.millis()))
    }
}

#[derive(Default)]
pub(super) struct Network {
    faults: Option<(Faults, ChaCha8Rng)>,
    /// Every message sent since the recording began, with its sender.
    recording: Option<Vec<(Address, Envelope)>>,
}

impl Network {
    pub fn set_faults(&mut self, faults: Faults) {
        let random = ChaCha8Rng::seed_from_u64(faults.seed);
        self.faults = Some((faults, random));
    }

    pub fn heal(&mut self) {
        self.faults = None;
    }

    pub fn start_recording(&mut self) {
        self.recording = Some(Vec::new());
    }

    pub fn take_recording(&mut self) -> Vec<(Address, Envelope)> {
        self.recording.take().unwrap_or_default()
    }

    pub fn send(&mut self, from: &Address, envelope: Envelope, events: &mut EventQueue) {
        if let Some(recording) = &mut self.recording {
            recording.push((from.clone(), envelope.clone()));
        }
        let Envelope { to, message } = envelope;
        let Some((faults, random)) = &mut self.faults else {
            return events.deliver_now(Delivery::Message { from: from.clone(), to, message });
        };
        if faults.cuts(from, &to) || random.random_bool(faults.loss) {
            return;
        }
        let copies = if random.random_bool(faults.repeat) { 2 } else { 1 };
        for _ in 0..copies {
            let arrival = events.now() + faults.delay(from, &to, random);
            let delivery = Delivery::Message { from: from.clone(), to: to.clone(), message: message.clone() };
            events.deliver_at(arrival, delivery);
        }
    }

    /// Whether traffic passes in both directions between two actors.
    pub fn connects(&self, one: &Address, other: &Address) -> bool {
        self.faults.as_ref().is_none_or(|(faults, _)| !faults.cuts(one, other) && !faults.cuts(other, one))
    }

    pub fn is_hub_down(&self) -> bool {
        self.faults.as_ref().is_some_and(|(faults, _)| faults.hub_is_down)
    }

    /// The factor by which a copy between regions is slower than the topology predicts.
    pub fn copy_slowdown(&self) -> f64 {
        1.0 + self.faults.as_ref().map_or(0.0, |(faults, _)| faults.copy_lag)
    }

    pub fn kill_lag(&self) -> Duration {
        self.faults.as_ref().map_or(Duration::ZERO, |(faults, _)| faults.kill_lag)
    }

    /// Returns true with the probability [`Faults::provider_trouble`].
    pub fn draw_provider_trouble(&mut self) -> bool {
        self.faults.as_mut().is_some_and(|(faults, random)| {
            faults.provider_trouble > 0.0 && random.random_bool(faults.provider_trouble)
        })
    }

    /// Draws the delay of one leg of a call. A call within one process has none.
    pub fn draw_delay(&mut self, from: &Address, to: &Address) -> Duration {
        match &mut self.faults {
            Some((faults, random)) if from != to => faults.delay(from, to, random),
            _ => Duration::ZERO,
        }
    }

    /// Returns true with the probability [`Faults::loss`].
    pub fn draw_loss(&mut self) -> bool {
        self.faults.as_mut().is_some_and(|(faults, random)| random.random_bool(faults.loss))
    }
}
