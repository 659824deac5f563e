//! The hourly outlook that operators see: each region's expected load, and the marginal price of a GPU-hour.

use sunward_domain::demand::{DemandClock, HORIZON};
use sunward_protocol::api::PlannedHour;

use super::fleet::FleetModel;
use super::pool::Pool;
use super::region::RegionModel;

pub(super) fn of_region(fleet: &FleetModel, region: &RegionModel) -> Vec<PlannedHour> {
    let clock = DemandClock { hour: fleet.policy.planner.hour };
    let report = region.report();
    let first_hour = clock.hour_at(report.made_at);
    let planned_hour = |hour: usize| PlannedHour {
        begins_at: clock.calendar(clock.start_of(first_hour + hour as i64)),
        gpus_paid: region.paid_gpus(),
        gpus_running: report.running[hour].max(0.0),
        gpus_waiting: region.booked_gpus(hour),
        gpus_forecast: region.forecast_gpus(hour).p50,
        gpus_headroom: region.headroom(hour),
        marginal_usd_per_gpu_hour: marginal_price(fleet, region, hour),
        grams_per_kwh: report.grams_per_kwh.as_ref().map(|grams| grams.mean(hour, 1.0)),
    };
    (0..HORIZON).map(planned_hour).collect()
}

/// The price of one more GPU in `region` during `hour`, in dollars rounded to the cent. Where the region has
/// several GPU models, it is the mean over its paid-for GPUs.
fn marginal_price(fleet: &FleetModel, region: &RegionModel, hour: usize) -> f64 {
    let weight = |pool: &Pool| f64::from(pool.paid_gpus).max(f64::EPSILON);
    let total: f64 = region.pools.iter().map(weight).sum();
    let price: f64 = region.pools.iter().map(|pool| pool.price_at(hour) * weight(pool) / total).sum();
    // Prices are per real hour, and a forecast hour is shorter than that in a demonstration.
    (price * fleet.policy.planner.hour.as_hours() * 100.0).round() / 100.0 + 0.0
}
