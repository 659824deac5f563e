//! The network links between regions, and the time and cost of copying data over them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Topology, is_price};
use crate::validation::{Invalid, check_latency, ensure};
use crate::{Duration, RegionName, Usd};

/// One direction of the network path between two regions' stores.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Link {
    pub from: RegionName,
    pub to: RegionName,
    /// The egress price, in US dollars for each gigabyte.
    pub usd_per_gb: f64,
    /// The bandwidth, in gigabits per second.
    pub gbit_per_s: f64,
    /// The round-trip time. If it is absent, no job with a `max_latency` is sent over this link.
    pub latency: Option<Duration>,
    /// If true, region `to` reads the `store` of region `from` directly, instead of through NATS.
    #[serde(default)]
    pub direct_store: bool,
}

/// The time and the egress cost of one copy between regions.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Transfer {
    pub time: Duration,
    pub cost: Usd,
}

impl Topology {
    /// The egress price of a link that the topology does not list. It is not zero, because the planner would
    /// then move jobs for no real gain.
    const DEFAULT_USD_PER_GB: f64 = 0.09;
    const DEFAULT_GBIT_PER_S: f64 = 1.0;

    pub fn link(&self, from: &RegionName, to: &RegionName) -> Option<&Link> {
        self.links.iter().find(|link| link.from == *from && link.to == *to)
    }

    /// The location of the store of `from`, if `to` may read it directly.
    pub fn direct_store(&self, from: &RegionName, to: &RegionName) -> Option<&str> {
        if self.link(from, to)?.direct_store { self.region(from)?.store.as_deref() } else { None }
    }

    pub fn transfer(&self, from: &RegionName, to: &RegionName, bytes: u64) -> Transfer {
        if bytes == 0 || from == to {
            return Transfer::default();
        }
        let link = self.link(from, to);
        let usd_per_gb = link.map_or(Self::DEFAULT_USD_PER_GB, |link| link.usd_per_gb);
        let gbit_per_s = link.map_or(Self::DEFAULT_GBIT_PER_S, |link| link.gbit_per_s);
        let gb = bytes as f64 / 1e9;
        Transfer { time: Duration::seconds(1) * (gb * 8.0 / gbit_per_s), cost: Usd(gb * usd_per_gb) }
    }

    pub(super) fn check_link(&self, link: &Link) -> Result<(), Invalid> {
        let field = |name: &str| format!("link {} to {}: {name}", link.from, link.to);
        for (name, end) in [("from", &link.from), ("to", &link.to)] {
            self.check_region_name(end, &field(name))?;
        }
        let is_first = self.link(&link.from, &link.to).is_some_and(|first| std::ptr::eq(first, link));
        ensure(is_first, &field("to"), "is given twice; keep one")?;
        check_latency(link.latency, &field("latency"))?;
        self.region(&link.from)
            .map_or(Ok(()), |from| from.check_direct(link.direct_store, &field("direct_store")))?;
        ensure(is_price(link.usd_per_gb), &field("usd_per_gb"), "must be zero or more")?;
        ensure((1e-3..=1e6).contains(&link.gbit_per_s), &field("gbit_per_s"), "must be from 0.001 to 1000000")
    }
}
