//! Drains and maintenance windows: where nothing may start, and who must leave.

use sunward_domain::reason::Stop;
use sunward_domain::{Duration, JobId, NodeName, RegionName};
use sunward_protocol::agent::{ClusterOrder, Cordon};
use sunward_protocol::api::{ApiError, Drain, ErrorCode};

use super::pool::{Pool, PoolId};
use super::{Record, Region};
use crate::allocation::AllocationId;

impl Region {
    /// The region that has this region, cluster or node, going by its name.
    pub(super) fn region_of(&self, place: &NodeName) -> Option<&RegionName> {
        if self.drains.contains_key(place) || self.pools.iter().any(|pool| pool.knows(place)) {
            return Some(&self.name);
        }
        let named = |name: &str| {
            self.topology
                .clusters()
                .find(|(_, cluster)| cluster.name.as_str() == name)
                .map(|(region, _)| &region.name)
        };
        let of_a_node = || named(place.as_str().rsplit_once('-')?.0).filter(|region| **region != self.name);
        let mut regions = self.topology.regions.iter().map(|region| &region.name);
        regions
            .find(|region| region.as_str() == place.as_str())
            .or_else(|| named(place.as_str()))
            .or_else(of_a_node)
    }

    pub(super) fn set_drain(
        &mut self,
        Drain { place, force }: Drain,
        is_drained: bool,
    ) -> Result<(), ApiError> {
        if is_drained {
            self.drains.insert(place.clone(), force);
            self.out.records.push(Record::Drain(place, force));
        } else {
            self.drains
                .remove(&place)
                .ok_or_else(|| ErrorCode::Conflict.because(format!("{place} is not drained")))?;
            self.out.records.push(Record::ForgetDrain(place));
        }
        self.closures_due = Some(self.now);
        Ok(())
    }

    fn covers_whole(&self, place: &NodeName, pool: &Pool) -> bool {
        [self.name.as_str(), pool.spec.name.as_str()].contains(&place.as_str())
    }

    /// Works the closures out afresh, when a window opens or ends, or a drain or the policy changes.
    pub(super) fn review_closures(&mut self) {
        if self.closures_due.take_if(|due| *due <= self.now).is_none() {
            return;
        }
        for index in 0..self.pools.len() {
            let pool = &self.pools[index];
            let drains = self.drains.keys().map(|place| Cordon {
                node: (!self.covers_whole(place, pool)).then(|| place.clone()),
                from: Default::default(),
                until: None,
            });
            let windows =
                self.policy.maintenance.iter().filter(|window| window.covers(&self.name, &pool.spec.name));
            let windows = windows.filter_map(|window| {
                let (from, until) = window.upcoming(self.spec().timezone, self.now).next()?;
                Some(Cordon { node: window.node.clone(), from, until: Some(until) })
            });
            let mut cordons: Vec<_> = drains.chain(windows).collect();
            cordons.sort_by_key(|cordon| cordon.from);
            self.closures_due =
                cordons.iter().filter_map(|cordon| cordon.until).chain(self.closures_due).min();
            self.close(index, cordons);
        }
    }

    fn close(&mut self, index: PoolId, cordons: Vec<Cordon>) {
        let pool = &mut self.pools[index];
        pool.link.set(ClusterOrder::Cordons(cordons.clone()));
        pool.table.cordons = cordons;
        pool.review(self.now);
        self.marked
            .extend(pool.table.allocations().map(|(id, _)| id.job().clone()).chain(self.queue.unsupplied()));
        let claims = pool.table.allocations().filter(|(id, _)| matches!(id, AllocationId::Claim(_)));
        let shut_out = claims.filter(|(_, claim)| {
            claim.slots.iter().any(|slot| !pool.table.is_open(&slot.node, self.now, Duration::ZERO))
        });
        for job in shut_out.map(|(id, _)| id.job().clone()).collect::<Vec<_>>() {
            self.drop_claim(&job);
        }
        self.count_capacity(index);
    }

    /// A job leaves a window its grace period early. It leaves a drain at once, unless it would have to
    /// start over, which takes `force`.
    pub(super) fn reason_to_leave(&mut self, id: &JobId, pool: PoolId) -> Option<Stop> {
        let (job, pool) = (self.job(id), &self.pools[pool]);
        let slots = &job.progress.live()?.placement.as_ref()?.slots;
        let must_leave = |cordon: &Cordon, node: &NodeName| {
            let is_forced = || {
                self.drains
                    .iter()
                    .any(|(place, force)| *force && (place == node || self.covers_whole(place, pool)))
            };
            cordon.node.as_ref().is_none_or(|only| only == node)
                && (cordon.until.is_some() || self.outlives_a_stop(job) || is_forced())
        };
        let mut cordons = pool.table.cordons.iter();
        let (cordon, slot) = cordons
            .find_map(|cordon| Some((cordon, slots.iter().find(|slot| must_leave(cordon, &slot.node))?)))?;
        let (leaves_at, why) = (
            cordon.from - job.terms.grace,
            Stop::Closed { node: slot.node.clone(), is_drain: cordon.until.is_none() },
        );
        self.is_time(id, leaves_at).then_some(why)
    }
}
