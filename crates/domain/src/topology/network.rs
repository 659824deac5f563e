//! Where the NATS servers are.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Topology;
use crate::RegionName;
use crate::validation::{Invalid, ensure};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Hub {
    /// Jobs cross the hub when they move, so one with a residency moves only if it is listed here.
    pub jurisdictions: Vec<String>,
    /// The names or addresses of its servers: one, or three that form a cluster. Default: loopback.
    pub hosts: Vec<String>,
}

/// A NATS system that is already running, to use instead of a hub and leaves of Sunward's own.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OwnNats {
    pub urls: Vec<String>,
    /// Regions that connect elsewhere, such as to a leaf of their own.
    #[serde(default)]
    pub regions: BTreeMap<RegionName, Vec<String>>,
    /// Its authority's certificate, relative to this file. Default: the system's authorities.
    pub ca: Option<PathBuf>,
}

pub(super) fn check(topology: &Topology) -> Result<(), Invalid> {
    ensure([0, 1, 3].contains(&topology.hub.hosts.len()), "hub.hosts", "must name one server, or three")?;
    let of_regions = topology
        .regions
        .iter()
        .filter_map(|region| Some((format!("region {}: host", region.name), region.host.as_ref()?)));
    for (field, host) in
        topology.hub.hosts.iter().map(|host| ("hub.hosts".to_owned(), host)).chain(of_regions)
    {
        let is_label = |label: &str| {
            !label.is_empty()
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        let is_host = host.parse::<IpAddr>().is_ok() || (host.len() <= 253 && host.split('.').all(is_label));
        ensure(is_host, &field, "must be a host name or an IP address, with no port")?;
        ensure(
            topology.nats.is_none(),
            &field,
            "is for servers of Sunward's own; remove it, or remove `[nats]`",
        )?;
    }
    let Some(OwnNats { urls, regions, .. }) = &topology.nats else { return Ok(()) };
    regions.keys().try_for_each(|region| topology.check_region_name(region, "nats.regions"))?;
    let is_url =
        |url: &String| (url.starts_with("tls://") || url.starts_with("nats://")) && !url.contains('@');
    ensure(
        regions.values().chain([urls]).all(|urls| !urls.is_empty() && urls.iter().all(is_url)),
        "nats.urls",
        "must list URLs with no login in them, such as tls://nats.example.net:4222",
    )
}
