//! Calculates how many GPUs to reserve. A GPU is worth reserving if it would be busy often enough to cost
//! less than renting on demand.

use serde::Serialize;
use sunward_domain::demand::Quantiles;

use crate::Risk;

const HOURS_PER_MONTH: f64 = 730.0;

/// The prices and the existing capacity on which a recommendation is based.
#[derive(Debug, Clone, Copy)]
pub struct Terms {
    /// The price of a reserved GPU-hour.
    pub reserved_usd: f64,
    /// The price of an on-demand GPU-hour.
    pub on_demand_usd: f64,
    pub gpus_per_node: u32,
    /// The number of nodes that are currently reserved.
    pub nodes_now: u32,
    /// The other paid-for GPUs, which serve demand before any reserved node does.
    pub other_gpus: f32,
}

/// The recommended size of a reservation.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Reservation {
    pub nodes: u32,
    pub gpus: u32,
    /// The saving compared with the current reservation, if all remaining demand is rented on demand.
    pub saving_usd_per_month: f64,
    /// The fraction of the time for which a reserved GPU must be busy to cost no more than renting on demand.
    pub break_even_use: f64,
    /// The probability that some GPUs must still be rented in a randomly chosen hour.
    pub chance_of_shortfall: f32,
}

impl Reservation {
    /// The reservation with the lowest expected cost. `past` and `forecast` are the GPUs in use in each hour,
    /// and every hour has the same weight.
    pub fn best(past: &[f32], forecast: &[Quantiles], terms: Terms) -> Self {
        let hours: Vec<_> =
            past.iter().map(|gpus| Quantiles::certain(*gpus)).chain(forecast.iter().copied()).collect();
        let risk = |nodes: u32| Risk::at(terms.other_gpus + (nodes * terms.gpus_per_node) as f32, &hours);
        let cost = |nodes: u32| {
            f64::from(nodes * terms.gpus_per_node) * terms.reserved_usd
                + f64::from(risk(nodes).expected_shortfall_gpus) * terms.on_demand_usd
        };
        // The cost is convex in the number of nodes, so bisect for the first count at which one more node
        // saves nothing.
        let peak = hours.iter().map(|hour| hour.p90).fold(0.0, f32::max);
        let mut nodes = 0;
        let mut most = (peak / terms.gpus_per_node as f32).ceil() as u32;
        while nodes < most {
            let middle = nodes.midpoint(most);
            if cost(middle + 1) < cost(middle) {
                nodes = middle + 1;
            } else {
                most = middle;
            }
        }
        Self {
            nodes,
            gpus: nodes * terms.gpus_per_node,
            saving_usd_per_month: ((cost(terms.nodes_now) - cost(nodes)) * HOURS_PER_MONTH).round(),
            break_even_use: terms.reserved_usd / terms.on_demand_usd,
            chance_of_shortfall: risk(nodes).chance,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_is_reserved_if_it_is_busy_for_longer_than_the_break_even() {
        // Two nodes are always busy, two more for half of the day, and four more for a quarter.
        let day = [16.0, 16.0, 32.0, 64.0];
        let best = |reserved_usd, other_gpus| {
            Reservation::best(
                &day,
                &[],
                Terms { reserved_usd, on_demand_usd: 10.0, gpus_per_node: 8, nodes_now: 2, other_gpus },
            )
        };

        assert_eq!([2.0, 4.0, 6.0, 11.0].map(|usd| best(usd, 0.0).nodes), [8, 4, 2, 0]);
        assert_eq!(best(4.0, 24.0).nodes, 1);
        assert_eq!(best(4.0, 0.0).saving_usd_per_month, 16.0 * (5.0 - 4.0) * 730.0);
    }
}
