//! Which datasets are here, and the fetching of those that are not.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::reason::{FleetNote, WhyPending};
use sunward_domain::{Command, DatasetName, Duration, Timestamp};

use super::{Record, Region, Task};

/// A fetch is given up after this many times as long as its link should take, and an hour.
const PATIENCE: f64 = 10.0;

/// Run `command`, which copies a dataset into this region.
#[derive(Debug, Clone)]
pub struct Fetch {
    pub dataset: DatasetName,
    pub command: Command,
    pub from: String,
    pub to: String,
    pub until: Timestamp,
}

#[derive(Default)]
pub(super) struct Datasets {
    /// With the place that each was copied to, which the topology may since have changed.
    pub fetched: BTreeMap<DatasetName, String>,
    pub under_way: BTreeSet<DatasetName>,
    /// Why the last try failed, how many have, and when the next may begin.
    failures: BTreeMap<DatasetName, (String, u8, Timestamp)>,
}

impl Datasets {
    pub fn new(fetched: BTreeMap<DatasetName, String>) -> Self {
        Self { fetched, ..Self::default() }
    }
}

impl Region {
    pub(super) fn has_dataset(&self, name: &DatasetName) -> bool {
        self.topology.dataset(name).is_some_and(|dataset| {
            let copy = self.datasets.fetched.get(name);
            dataset.replicas.contains_key(&self.name)
                || copy.is_some() && copy == dataset.place_in(&self.name)
        })
    }

    pub(super) fn has_datasets(&self, names: &[DatasetName]) -> bool {
        names.iter().all(|name| self.has_dataset(name))
    }

    pub(super) fn why_no_data(&self, names: &[DatasetName]) -> Option<WhyPending> {
        let dataset = names.iter().find(|name| !self.has_dataset(name))?.clone();
        let failure = self.datasets.failures.get(&dataset).map(|(message, ..)| message.clone());
        Some(WhyPending::Fetching { dataset, failure })
    }

    /// Begins to fetch those that are missing. Returns when to ask again, if one has lately failed.
    pub(super) fn fetch(&mut self, names: &[DatasetName]) -> Option<Timestamp> {
        names.iter().filter_map(|name| self.fetch_one(name)).min()
    }

    fn fetch_one(&mut self, name: &DatasetName) -> Option<Timestamp> {
        if self.has_dataset(name) || self.datasets.under_way.contains(name) {
            return None;
        }
        if let Some((.., next_try)) = self.datasets.failures.get(name).filter(|(.., time)| *time > self.now) {
            return Some(*next_try);
        }
        let dataset = self.topology.dataset(name)?;
        let (from, transfer) = dataset.source_for(&self.name, &self.topology);
        if self.fleet_budget().is_some_and(|left| left < transfer.cost.0) {
            let why = format!("the fleet's cap has no room for the {} that it costs", transfer.cost);
            let next_try = self.now + self.policy.timing.handoff_timeout;
            self.datasets.failures.insert(name.clone(), (why, 0, next_try));
            return Some(next_try);
        }
        self.out.tasks.push(Task::Fetch(Fetch {
            dataset: name.clone(),
            command: dataset.prefetch.clone()?,
            from: from.clone(),
            to: dataset.prefetch_to.get(&self.name)?.clone(),
            until: self.now + transfer.time.min(Duration::LONGEST) * PATIENCE + Duration::hours(1),
        }));
        self.datasets.under_way.insert(name.clone());
        self.record(FleetNote::Fetching { dataset: name.clone(), cost: transfer.cost, time: transfer.time });
        None
    }

    pub(super) fn hear_fetched(&mut self, name: DatasetName, result: Result<(), String>) {
        let Some(dataset) = self.topology.dataset(&name).filter(|_| self.datasets.under_way.remove(&name))
        else {
            return;
        };
        let failures = self.datasets.failures.remove(&name).map_or(0, |(_, failures, _)| failures);
        let note = match result {
            Ok(()) => {
                let place = dataset.prefetch_to[&self.name].clone();
                self.charge_egress(None, dataset.source_for(&self.name, &self.topology).1.cost);
                self.out.records.push(Record::Fetched(name.clone(), place.clone()));
                self.datasets.fetched.insert(name.clone(), place);
                FleetNote::Fetched { dataset: name.clone() }
            }
            // Each try may cost egress, so the pauses double.
            Err(message) => {
                let next_try =
                    self.now + self.policy.timing.handoff_timeout * 2_f64.powi(failures.min(8).into());
                self.datasets
                    .failures
                    .insert(name.clone(), (message.clone(), failures.saturating_add(1), next_try));
                FleetNote::FetchFailed { dataset: name.clone(), message }
            }
        };
        self.record(note);
        let users = self.jobs.values().map(|record| &record.job);
        let users = users.filter(|job| job.progress.ending.is_none() && job.spec.datasets.contains(&name));
        self.marked.extend(users.map(|job| &job.id).chain(self.guests.keys()).cloned());
    }
}
