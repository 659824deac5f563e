//! What each rented cluster costs: by the hour of the region's day, and by what operators have said.

use sunward_domain::reason::FleetNote;
use sunward_domain::validation::nearest;
use sunward_domain::{ClusterName, Purchase, RegionName, Timestamp, Usd};
use sunward_protocol::api::{ApiError, Caller, ErrorCode, PriceRequest};

use super::pool::PoolId;
use super::{Record, Region};

/// Every time zone's hours begin on a quarter of UTC's.
const QUARTERS: i64 = 4;
const MAX_USD_PER_GPU_HOUR: f64 = 1e6;

impl Region {
    pub(super) fn keep_local_hour(&mut self) {
        let clock = self.demand.clock;
        if self.now >= self.next_quarter {
            let quarter = clock.hour.millis() / QUARTERS;
            self.next_quarter = Timestamp::from_millis((self.now.millis() / quarter + 1) * quarter);
            let hour = self.spec().hour_at(clock.calendar(self.now));
            self.grams_per_kwh = self.carbon.coming_day(clock.calendar(self.now));
            self.chargeback.grams_per_kwh = self.carbon.at(clock.calendar(self.now));
            (0..self.pools.len()).for_each(|pool| self.turn_hour(pool, hour));
        }
    }

    fn turn_hour(&mut self, index: PoolId, hour: usize) {
        let pool = &mut self.pools[index];
        pool.pass(self.now);
        if std::mem::replace(&mut pool.hour, hour) != hour && pool.spec.purchase == Purchase::Spot {
            self.out.records.push(Record::Reclaims(pool.spec.name.clone(), pool.reclaims.clone().into()));
            self.reconsider_checkpoints(index);
        }
    }

    pub(super) fn count_reclaim(&mut self, pool: PoolId) {
        let hour = self.pools[pool].hour;
        self.pools[pool].reclaims.count_loss(hour);
        self.reconsider_checkpoints(pool);
    }

    fn reconsider_checkpoints(&mut self, pool: PoolId) {
        self.marked.extend(self.pools[pool].table.allocations().map(|(id, _)| id.job().clone()));
    }

    pub(super) fn region_that_rents(&self, name: &ClusterName) -> Result<&RegionName, ApiError> {
        let rented = || self.topology.clusters().filter(|(_, cluster)| cluster.purchase.is_rented());
        rented().find(|(_, cluster)| cluster.name == *name).map(|(region, _)| &region.name).ok_or_else(|| {
            let near = nearest(name.as_str(), rented().map(|(_, cluster)| cluster.name.as_str()));
            let hint = near.map(|near| format!("; the nearest name is {near}")).unwrap_or_default();
            ErrorCode::NotFound.because(format!("there is no rented cluster {name}{hint}"))
        })
    }

    pub(super) fn set_price(&mut self, caller: &Caller, quote: PriceRequest) -> Result<PoolId, ApiError> {
        let index = self.pool_named(&quote.cluster).expect("the request was brought to its region");
        if !quote.usd_per_gpu_hour.is_none_or(|usd| (0.0..=MAX_USD_PER_GPU_HOUR).contains(&usd)) {
            let message = format!("`usd_per_gpu_hour` must be from 0 to {MAX_USD_PER_GPU_HOUR}");
            return Err(ErrorCode::InvalidRequest.because(message));
        }
        let earlier = self.pools[index].quote.take().filter(|_| !quote.reset);
        let (usd, nodes) = earlier.map_or((None, None), |earlier| (earlier.usd_per_gpu_hour, earlier.nodes));
        let quote = PriceRequest {
            usd_per_gpu_hour: quote.usd_per_gpu_hour.or(usd),
            nodes: quote.nodes.or(nodes),
            ..quote
        };
        self.out.records.push(Record::Price(quote.clone()));
        let cluster = quote.cluster.clone();
        self.pools[index].quote = Some(quote);
        self.hear_market(index);
        let (by, offer) = (caller.user().clone(), self.pools[index].offer());
        self.record(FleetNote::Priced {
            by,
            cluster,
            usd_per_gpu_hour: Usd(offer.usd_per_gpu_hour),
            nodes: offer.nodes,
        });
        Ok(index)
    }
}
