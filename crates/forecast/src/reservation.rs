//! How many GPUs are worth reserving: each is, while demand would use it often enough to repay its price.

use serde::Serialize;
use sunward_domain::demand::Quantiles;

use crate::Risk;

const HOURS_PER_MONTH: f64 = 730.0;

#[derive(Debug, Clone, Copy)]
pub struct Terms {
    /// Both for a GPU-hour.
    pub reserved_usd: f64,
    pub on_demand_usd: f64,
    pub gpus_per_node: u32,
    pub nodes_now: u32,
    /// Paid for in any case.
    pub other_gpus: f32,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Reservation {
    pub nodes: u32,
    pub gpus: u32,
    /// Against the nodes that are reserved now, with the rest on demand.
    pub saving_usd_per_month: f64,
    /// The share of the time that a reserved GPU must be busy to cost no more than on demand.
    pub break_even_use: f64,
    /// That some GPUs must still be rented, in an hour picked at random.
    pub chance_of_shortfall: f32,
}

impl Reservation {
    /// Every hour of GPUs in use counts alike, whether it is past or forecast.
    pub fn best(past: &[f32], forecast: &[Quantiles], terms: Terms) -> Self {
        let hours: Vec<_> =
            past.iter().map(|gpus| Quantiles::certain(*gpus)).chain(forecast.iter().copied()).collect();
        let risk = |nodes: u32| Risk::at(terms.other_gpus + (nodes * terms.gpus_per_node) as f32, &hours);
        let cost = |nodes: u32| {
            f64::from(nodes * terms.gpus_per_node) * terms.reserved_usd
                + f64::from(risk(nodes).expected_shortfall_gpus) * terms.on_demand_usd
        };
        // The cost falls and then rises, so the best is the first that one more does not improve on.
        let peak = hours.iter().map(|hour| hour.p90).fold(0.0, f32::max);
        let (mut nodes, mut most) = (0, (peak / terms.gpus_per_node as f32).ceil() as u32);
        while nodes < most {
            let middle = nodes.midpoint(most);
            (nodes, most) =
                if cost(middle + 1) < cost(middle) { (middle + 1, most) } else { (nodes, middle) };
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
