//! The nodes, clusters and regions that an operator has drained.

use std::collections::BTreeMap;

use sunward_domain::{NodeName, Timestamp};
use sunward_protocol::api::{ApiError, Drain, ErrorCode};

use crate::region::env::Env;
use crate::region::interface::Record;
use crate::region::outbox::Outbox;

pub struct Drains {
    /// Each drained place, and whether it was drained with `--force`. A place is named like a node.
    places: BTreeMap<NodeName, bool>,
    /// When each cluster's cordons must next be worked out from the drains and the maintenance windows.
    review_at: Option<Timestamp>,
}

impl Drains {
    pub fn new(places: BTreeMap<NodeName, bool>, now: Timestamp) -> Self {
        Self { places, review_at: Some(now) }
    }

    pub fn places(&self) -> impl Iterator<Item = &NodeName> {
        self.places.keys()
    }

    pub fn forced_places(&self) -> impl Iterator<Item = &NodeName> {
        self.places.iter().filter(|(_, force)| **force).map(|(place, _)| place)
    }

    pub fn contains(&self, place: &NodeName) -> bool {
        self.places.contains_key(place)
    }

    pub fn add(&mut self, env: &Env, out: &mut Outbox, Drain { place, force }: Drain) {
        self.places.insert(place.clone(), force);
        out.store(Record::Drain(place, force));
        self.review_by(env.now);
    }

    pub fn remove(&mut self, env: &Env, out: &mut Outbox, place: &NodeName) -> Result<(), ApiError> {
        self.places
            .remove(place)
            .ok_or_else(|| ErrorCode::Conflict.because(format!("{place} is not drained")))?;
        out.store(Record::ForgetDrain(place.clone()));
        self.review_by(env.now);
        Ok(())
    }

    pub fn review_at(&self) -> Option<Timestamp> {
        self.review_at
    }

    pub fn review_by(&mut self, time: Timestamp) {
        self.review_at = Some(self.review_at.map_or(time, |earlier| earlier.min(time)));
    }

    /// Returns whether the cordons are due to be worked out again. If so, clears `review_at`, so that the
    /// next call returns false.
    pub fn take_due_review(&mut self, now: Timestamp) -> bool {
        self.review_at.take_if(|due| *due <= now).is_some()
    }
}
