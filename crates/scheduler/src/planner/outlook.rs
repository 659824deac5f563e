//! The hourly outlook that operators see: each region's expected load, and the marginal price of a GPU-hour.

use sunward_domain::demand::{DemandClock, HORIZON, Quantiles};
use sunward_protocol::api::PlannedHour;

use super::fleet::FleetModel;
use super::region::RegionModel;

/// The extra demand, in GPUs, whose cost is the marginal price. A spare fraction of a GPU does not cover it.
const ONE_MORE_GPU: f32 = 1.0;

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

/// The expected cost of using one more GPU in `region` during `hour`, in dollars rounded to the cent.
fn marginal_price(fleet: &FleetModel, region: &RegionModel, hour: usize) -> f64 {
    let price_at = |quantile| marginal_price_at(fleet, region, hour, quantile) as f32;
    let prices = Quantiles {
        p10: price_at(|forecast| forecast.p10),
        p50: price_at(|forecast| forecast.p50),
        p90: price_at(|forecast| forecast.p90),
    };
    // Prices are per real hour, and a forecast hour is shorter than that in a demonstration.
    let usd = f64::from(prices.expect(|price| price)) * fleet.policy.planner.hour.as_hours();
    (usd * 100.0).round() / 100.0
}

/// The price of one more GPU-hour if every region's demand is at the given `quantile` of its forecast.
///
/// If the whole fleet is short of GPUs, one more has to be rented. If only this region is short, work has to
/// move, which is priced like congestion. Otherwise the GPU is free.
fn marginal_price_at(
    fleet: &FleetModel,
    region: &RegionModel,
    hour: usize,
    quantile: fn(Quantiles) -> f32,
) -> f64 {
    let deficit = |region: &RegionModel| {
        quantile(region.forecast_gpus(hour)) - region.spare_gpus(hour) + region.booked_gpus(hour)
    };
    let fleet_deficit = fleet.regions().iter().map(deficit).sum::<f32>() + ONE_MORE_GPU;
    if fleet_deficit > 0.0 {
        price_of_last_rented(fleet, fleet_deficit.into(), hour)
    } else if deficit(region) + ONE_MORE_GPU > 0.0 {
        fleet.reference_price() * fleet.policy.planner.toll
    } else {
        0.0
    }
}

/// The price of the last GPU when `gpus` more are rented, cheapest first. If the providers do not offer that
/// many, it is the highest of their prices and the reference price.
fn price_of_last_rented(fleet: &FleetModel, mut gpus: f64, hour: usize) -> f64 {
    let mut supply: Vec<_> = fleet
        .clusters()
        .filter(|cluster| cluster.is_rented())
        .map(|cluster| {
            let nodes = cluster.report.nodes_offered.saturating_sub(cluster.report.nodes_leased);
            let gpus_available = f64::from(nodes) * f64::from(cluster.spec.gpus_per_node);
            (cluster.report.usd_per_gpu_hour.mean(hour, 1.0), gpus_available)
        })
        .collect();
    supply.sort_by(|(a, _), (b, _)| a.total_cmp(b));
    for (price, gpus_available) in &supply {
        gpus -= gpus_available;
        if gpus <= 0.0 {
            return *price;
        }
    }
    supply.last().map_or(fleet.reference_price(), |(price, _)| price.max(fleet.reference_price()))
}
