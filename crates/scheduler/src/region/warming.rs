//! Leases on-demand nodes just before urgent jobs are forecast to outgrow the paid-for GPUs.

use sunward_domain::demand::{Forecast, Part, Step};
use sunward_domain::{Gpus, JobId, Needs, Purchase, Timestamp};

use super::Region;
use super::pool::{Pool, PoolId};

/// Without a newer forecast, nodes stay warm for this many five-minute steps.
const STEPS_WARM: i64 = 2;
const HOURS_OF_HABIT: i64 = 24;

/// Nodes to have ready beyond those that run urgent jobs.
#[derive(Clone, Copy)]
pub(super) struct Warmth {
    pub pool: PoolId,
    pub nodes: usize,
    pub until: Timestamp,
}

fn serves(pool: &Pool, gpu_model: Option<&str>) -> bool {
    gpu_model.map_or(!pool.spec.mig, |model| model.eq_ignore_ascii_case(&pool.spec.gpu_model))
}

impl Region {
    pub(super) fn warm_for(&mut self, forecast: &Forecast) {
        let (old, gpu_model) = (self.warmth.take(), self.favourite_gpu_model());
        let has_money = self.fleet_budget().is_none_or(|left| left > 0.0);
        self.warmth = self.cheapest_on_demand(gpu_model.as_deref()).filter(|_| has_money).map(|pool| {
            let (spec, clock) = (&self.pools[pool].spec, self.demand.clock);
            // A node leased at the next forecast would come too late for these steps.
            let steps =
                1 + (spec.boot().per(clock.hour) * Step::FiveMinutes.per_hour() as f64).ceil() as usize;
            let coming: f32 =
                forecast.arrivals.urgent.iter().take(steps).map(|step| step.expect(|gpus| gpus)).sum();
            let short = (f64::from(coming) - self.room_for_urgent_jobs(gpu_model.as_deref())).max(0.0);
            let nodes = (short / f64::from(spec.gpus_per_node.max(1))).round() as usize;
            let until = clock.start_of_step(Step::FiveMinutes, forecast.first + STEPS_WARM);
            Warmth { pool, nodes: nodes.min(self.policy.renting.warm_nodes as usize), until }
        });
        old.into_iter().chain(self.warmth).for_each(|warmth| self.pools[warmth.pool].review(self.now));
    }

    /// The one that urgent jobs have lately asked for most, or `None` if most would take any.
    fn favourite_gpu_model(&self) -> Option<String> {
        let mut asked =
            self.demand.arrivals.totals_since(self.demand.clock.hour_at(self.now) - HOURS_OF_HABIT);
        asked.retain(|total| self.policy.part_of(total.class) == Part::Urgent);
        asked.into_iter().max_by(|a, b| a.gpus.total_cmp(&b.gpus))?.gpu_model
    }

    fn cheapest_on_demand(&self, gpu_model: Option<&str>) -> Option<PoolId> {
        let pools = self.pools.iter().enumerate();
        let pools =
            pools.filter(|(_, pool)| pool.spec.purchase == Purchase::OnDemand && serves(pool, gpu_model));
        let price = |pool: &Pool| pool.usd_per_gpu_hour();
        pools.min_by(|(_, a), (_, b)| price(a).total_cmp(&price(b))).map(|(index, _)| index)
    }

    /// Paid-for GPUs of this model that are free, or whose jobs would make way.
    fn room_for_urgent_jobs(&self, gpu_model: Option<&str>) -> f64 {
        let counts = |pool: &Pool| !pool.is_rented() && serves(pool, gpu_model);
        let staying = self.running.keys().map(|id| self.job(id)).filter(|job| {
            let pool = job.progress.live().and_then(|attempt| self.pool_named(&attempt.cluster));
            !self.is_preemptible(job) && pool.is_some_and(|pool| counts(&self.pools[pool]))
        });
        let paid: Gpus = self.pools.iter().filter(|pool| counts(pool)).map(|pool| pool.paid_gpus).sum();
        (paid.as_f64() - staying.map(|job| job.shape().total_gpus()).sum::<Gpus>().as_f64()).max(0.0)
    }

    pub(super) fn warmth(&self) -> Option<Warmth> {
        self.warmth.filter(|warmth| warmth.nodes > 0 && self.now < warmth.until)
    }

    /// An urgent job takes a warm node at once, rather than wait beside it until it is due.
    pub(super) fn warm_pool_for(&self, id: &JobId, needs: &Needs) -> Option<PoolId> {
        let warm = self.warmth().filter(|_| needs.stays_home)?.pool;
        let Pool { spec, table, renters, .. } = &self.pools[warm];
        let ready = table.ready_nodes().filter(|(_, node)| node.soon.fits(needs.shape)).count();
        let ahead = renters.iter().filter(|renter| *renter != id).count();
        (needs.check_cluster(spec).is_ok() && ready >= ahead + usize::from(needs.shape.nodes)).then_some(warm)
    }
}
