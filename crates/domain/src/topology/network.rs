//! The parts of the topology that locate the NATS servers.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Topology;
use crate::RegionName;
use crate::validation::{Invalid, ensure};

/// The central NATS server that connects the regions' own servers.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Hub {
    /// The jurisdictions that the hub is in. A job passes through the hub when it moves, so a job with a
    /// `residency` can move only if that residency is listed here.
    pub jurisdictions: Vec<String>,
    /// The host names or IP addresses of the hub's servers: one, or three that form a NATS cluster. Default:
    /// loopback.
    pub hosts: Vec<String>,
}

/// An existing NATS system to use, instead of the hub and leaf servers that Sunward would run.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OwnNats {
    pub urls: Vec<String>,
    /// Other URLs for particular regions, such as that of a region's own leaf server.
    #[serde(default)]
    pub regions: BTreeMap<RegionName, Vec<String>>,
    /// The certificate of the authority that signed the servers' certificates. The path is relative to this
    /// file. Default: the system's certificate authorities.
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
        check_host(host, &field)?;
        ensure(
            topology.nats.is_none(),
            &field,
            "applies only to NATS servers that Sunward runs; remove it, or remove `[nats]`",
        )?;
    }
    for region in &topology.regions {
        let Some(host) = &region.standby else { continue };
        let field = format!("region {}: standby", region.name);
        check_host(host, &field)?;
        ensure(region.store.is_some(), &field, "needs a `store` that both machines reach; add one")?;
        let site = region.standby_site();
        let is_free = topology.regions.iter().all(|other| other.name.as_str() != site);
        ensure(is_free, &field, format!("needs the name {site}, which a region has; rename that region"))?;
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

fn check_host(host: &str, field: &str) -> Result<(), Invalid> {
    let is_label = |label: &str| {
        !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let is_host = host.parse::<IpAddr>().is_ok() || (host.len() <= 253 && host.split('.').all(is_label));
    ensure(is_host, field, "must be a host name or an IP address, with no port")
}
