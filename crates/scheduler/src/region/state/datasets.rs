//! Which datasets are in this region, and the fetches of those that are not.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::reason::{FleetNote, WhyPending};
use sunward_domain::{DatasetName, Duration, Timestamp};

use crate::region::env::Env;
use crate::region::interface::{Fetch, Record, Task};
use crate::region::outbox::Outbox;

/// The time allowed for a fetch, as a multiple of what its link should need. An hour is added to that.
const TIMEOUT_FACTOR: f64 = 10.0;
/// The pause after a failed fetch doubles at most this many times.
const MAX_DOUBLINGS: u8 = 8;

struct FetchFailure {
    message: String,
    /// The number of fetches in a row that have failed.
    count: u8,
    retry_at: Timestamp,
}

pub struct Datasets {
    /// The location that each fetched dataset was copied to. The topology may since have named another.
    fetched: BTreeMap<DatasetName, String>,
    under_way: BTreeSet<DatasetName>,
    failures: BTreeMap<DatasetName, FetchFailure>,
}

impl Datasets {
    pub fn new(fetched: BTreeMap<DatasetName, String>) -> Self {
        Self { fetched, under_way: BTreeSet::new(), failures: BTreeMap::new() }
    }

    fn has(&self, env: &Env, name: &DatasetName) -> bool {
        let Some(dataset) = env.topology.dataset(name) else { return false };
        dataset.replicas.contains_key(&env.name)
            || self.fetched.get(name).is_some_and(|copy| dataset.place_in(&env.name) == Some(copy))
    }

    pub fn has_all(&self, env: &Env, names: &[DatasetName]) -> bool {
        names.iter().all(|name| self.has(env, name))
    }

    pub fn fetched(&self, env: &Env) -> Vec<DatasetName> {
        self.fetched.keys().filter(|name| self.has(env, name)).cloned().collect()
    }

    pub fn under_way(&self) -> Vec<DatasetName> {
        self.under_way.iter().cloned().collect()
    }

    pub fn why_missing(&self, env: &Env, names: &[DatasetName]) -> Option<WhyPending> {
        let dataset = names.iter().find(|name| !self.has(env, name))?.clone();
        let failure = self.failures.get(&dataset).map(|failure| failure.message.clone());
        Some(WhyPending::Fetching { dataset, failure })
    }

    /// Starts to fetch a dataset if it is missing. `budget` gives the dollars left under the fleet's cap, if
    /// it has one. Returns when to try again if the fetch cannot start yet, and otherwise `None`.
    pub fn fetch(
        &mut self,
        env: &Env,
        out: &mut Outbox,
        name: &DatasetName,
        budget: impl Fn() -> Option<f64>,
    ) -> Option<Timestamp> {
        if self.has(env, name) || self.under_way.contains(name) {
            return None;
        }
        if let Some(failure) = self.failures.get(name).filter(|failure| failure.retry_at > env.now) {
            return Some(failure.retry_at);
        }
        let dataset = env.topology.dataset(name)?;
        let (from, transfer) = dataset.source_for(&env.name, &env.topology);
        if budget().is_some_and(|left| left < transfer.cost.0) {
            let message = format!("the copy costs {}, which would exceed the fleet's cap", transfer.cost);
            let retry_at = env.now + env.policy.timing.handoff_timeout;
            self.failures.insert(name.clone(), FetchFailure { message, count: 0, retry_at });
            return Some(retry_at);
        }
        out.start(Task::Fetch(Fetch {
            dataset: name.clone(),
            command: dataset.prefetch.clone()?,
            from: from.clone(),
            to: dataset.prefetch_to.get(&env.name)?.clone(),
            until: env.now + transfer.time.min(Duration::LONGEST) * TIMEOUT_FACTOR + Duration::hours(1),
        }));
        self.under_way.insert(name.clone());
        out.emit(
            env,
            FleetNote::Fetching { dataset: name.clone(), cost: transfer.cost, time: transfer.time },
        );
        None
    }

    pub fn is_under_way(&self, name: &DatasetName) -> bool {
        self.under_way.contains(name)
    }

    pub fn on_fetched(&mut self, env: &Env, out: &mut Outbox, name: &DatasetName, location: String) {
        self.under_way.remove(name);
        self.failures.remove(name);
        out.store(Record::Fetched(name.clone(), location.clone()));
        self.fetched.insert(name.clone(), location);
        out.emit(env, FleetNote::Fetched { dataset: name.clone() });
    }

    /// Records a failed fetch. The pause before the next doubles each time, since every try may cost egress.
    pub fn on_failed(&mut self, env: &Env, out: &mut Outbox, name: &DatasetName, message: String) {
        self.under_way.remove(name);
        let earlier = self.failures.get(name).map_or(0, |failure| failure.count);
        let pause = env.policy.timing.handoff_timeout * 2_f64.powi(earlier.min(MAX_DOUBLINGS).into());
        let failure = FetchFailure {
            message: message.clone(),
            count: earlier.saturating_add(1),
            retry_at: env.now + pause,
        };
        self.failures.insert(name.clone(), failure);
        out.emit(env, FleetNote::FetchFailed { dataset: name.clone(), message });
    }
}
