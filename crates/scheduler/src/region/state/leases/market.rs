//! One cluster's price and its limit on leases, from its provider, its tariff and the operators' overrides.

use sunward_domain::{ClusterName, Daily, Purchase, topology};
use sunward_protocol::agent::Market;
use sunward_protocol::api::PriceRequest;

use crate::region::interface::Record;
use crate::region::outbox::Outbox;

pub struct ClusterMarket {
    spec: topology::Cluster,
    /// What the cluster last reported. Until it has reported, no node is on offer.
    reported: Option<Market>,
    /// The price and node limit that an operator has set with `sunward price`.
    operator_override: Option<PriceRequest>,
    /// The hour of the region's local day, which selects the off-peak discount.
    hour: usize,
}

impl ClusterMarket {
    pub(super) fn new(spec: topology::Cluster, stored_override: Option<PriceRequest>) -> Self {
        let operator_override = if spec.purchase.is_rented() { stored_override } else { None };
        Self { spec, reported: None, operator_override, hour: 0 }
    }

    pub(super) fn name(&self) -> &ClusterName {
        &self.spec.name
    }

    pub(super) fn is_rented(&self) -> bool {
        self.spec.purchase.is_rented()
    }

    pub(super) fn is_spot(&self) -> bool {
        self.spec.purchase == Purchase::Spot
    }

    pub(super) fn hour(&self) -> usize {
        self.hour
    }

    pub(super) fn set_hour(&mut self, hour: usize) {
        self.hour = hour;
    }

    pub fn set_reported(&mut self, market: Option<Market>) {
        self.reported = market;
    }

    /// Applies an operator's override. A value that it leaves out stays as it was, unless it asks for a
    /// reset.
    pub fn set_override(&mut self, out: &mut Outbox, mut request: PriceRequest) {
        if let Some(earlier) = &self.operator_override
            && !request.reset
        {
            request.usd_per_gpu_hour = request.usd_per_gpu_hour.or(earlier.usd_per_gpu_hour);
            request.nodes = request.nodes.or(earlier.nodes);
        }
        out.store(Record::Price(request.clone()));
        self.operator_override = Some(request);
    }

    /// The nodes on offer, counting those already leased, and their price before any off-peak discount.
    pub fn offer(&self) -> Market {
        let mut offer = self.reported.unwrap_or(Market { nodes: 0, usd_per_gpu_hour: self.spec.list_rent() });
        offer.nodes = offer.nodes.min(self.spec.nodes);
        if let Some(PriceRequest { nodes, usd_per_gpu_hour, .. }) = self.operator_override {
            offer.nodes = offer.nodes.min(nodes.unwrap_or(u32::MAX));
            offer.usd_per_gpu_hour = usd_per_gpu_hour.unwrap_or(offer.usd_per_gpu_hour);
        }
        offer
    }

    pub fn usd_per_gpu_hour(&self) -> f64 {
        self.offer().usd_per_gpu_hour * self.spec.tariff(self.hour)
    }

    /// The price of a GPU-hour in each of the next 24 hours.
    pub fn coming_prices(&self) -> Daily {
        let base = self.offer().usd_per_gpu_hour;
        Daily::from_fn(|ahead| base * self.spec.tariff((self.hour + ahead) % 24))
    }

    pub fn usd_per_node_hour(&self) -> f64 {
        self.usd_per_gpu_hour() * f64::from(self.spec.gpus_per_node)
    }

    /// The price of a node-hour with no off-peak discount. Caps use it, since a job may outlast the discount.
    pub fn full_usd_per_node_hour(&self) -> f64 {
        self.offer().usd_per_gpu_hour * f64::from(self.spec.gpus_per_node)
    }
}
