//! The table as operators see it, with the marginal price that comes out of it.

use sunward_domain::demand::{DemandClock, HORIZON, Quantiles};
use sunward_protocol::api::PlannedHour;

use super::table::{Site, Table};

/// A GPU counts as there to be had only if all of it is.
const ONE_MORE_GPU: f32 = 1.0;

impl Table<'_> {
    pub fn outlook(&self, site: &Site, toll: f64) -> Vec<PlannedHour> {
        let clock = DemandClock { hour: self.hour };
        let first = clock.hour_at(site.report.made_at);
        let hours = (0..HORIZON).map(|hour| PlannedHour {
            begins_at: clock.calendar(clock.start_of(first + hour as i64)),
            gpus_paid: site.paid_gpus,
            gpus_running: site.report.running[hour].max(0.0),
            gpus_waiting: site.booked[hour],
            gpus_forecast: site.arrivals(hour).p50,
            gpus_headroom: site.headroom(hour),
            marginal_usd_per_gpu_hour: self.marginal_price(site, hour, toll),
            grams_per_kwh: site.report.grams_per_kwh.as_ref().map(|grams| grams.mean(hour, 1.0)),
        });
        hours.collect()
    }

    /// Where the whole fleet is short, one more GPU means one more rented. Where only this region is,
    /// work must move, and it costs the toll.
    fn marginal_price(&self, site: &Site, hour: usize, toll: f64) -> f64 {
        let [p10, p50, p90] = [0, 1, 2].map(|level| {
            let short =
                |site: &Site| site.arrivals(hour).levels()[level] - site.spare(hour) + site.booked[hour];
            let fleet_short = self.sites.iter().map(short).sum::<f32>() + ONE_MORE_GPU;
            let moving = if short(site) + ONE_MORE_GPU > 0.0 { self.worth * toll } else { 0.0 };
            (if fleet_short > 0.0 { self.rent_of_last(fleet_short.into(), hour) } else { moving }) as f32
        });
        // Prices are for real hours, and a demonstration's are shorter.
        let usd = f64::from(Quantiles { p10, p50, p90 }.expect(|price| price)) * self.hour.as_hours();
        (usd * 100.0).round() / 100.0
    }

    /// What the last of `gpus` would cost, were the cheapest that are not leased yet taken first.
    fn rent_of_last(&self, mut gpus: f64, hour: usize) -> f64 {
        let clusters = self.sites.iter().flat_map(|site| site.clusters.iter().zip(&site.report.clusters));
        let mut markets: Vec<_> = (clusters.filter(|(spec, _)| spec.purchase.is_rented()))
            .map(|(spec, market)| {
                let nodes = market.nodes_offered.saturating_sub(market.nodes_leased);
                (market.usd_per_gpu_hour.mean(hour, 1.0), f64::from(nodes) * f64::from(spec.gpus_per_node))
            })
            .collect();
        markets.sort_by(|a, b| a.0.total_cmp(&b.0));
        let dearest = markets.last().map_or(self.worth, |(price, _)| price.max(self.worth));
        let covers = |(_, offered): &(f64, f64)| {
            gpus -= offered;
            gpus <= 0.0
        };
        markets.into_iter().find(covers).map_or(dearest, |(price, _)| price)
    }
}
