//! The addresses and ports of the NATS servers that Sunward runs for a fleet.

use std::net::IpAddr;

use sunward_domain::RegionName;

use super::FleetSpec;
use super::state::InitState;

const LOOPBACK: &str = "127.0.0.1";

pub(super) struct Server {
    pub site: String,
    pub host: String,
    pub port: u16,
}

pub(super) struct HubServer {
    pub server: Server,
    pub leaf_port: u16,
    /// The port for connections between the hub's servers, if the hub has three.
    pub route_port: Option<u16>,
}

pub(super) struct LeafServer {
    pub region: RegionName,
    pub server: Server,
    /// The port for the connection between the region's two servers, if it has a standby.
    pub route_port: Option<u16>,
}

pub(super) struct Servers {
    pub hubs: Vec<HubServer>,
    pub leaves: Vec<LeafServer>,
    pub has_tls: bool,
}

impl Servers {
    pub fn of(spec: &FleetSpec, state: &mut InitState) -> anyhow::Result<Self> {
        let topology = &spec.topology.value;
        let is_deployed = spec.deployment.is_some();
        let host = |named: Option<&String>| match named {
            Some(host) if is_deployed => host.clone(),
            _ => LOOPBACK.into(),
        };
        let sites = if is_deployed && topology.hub.hosts.len() == 3 {
            &["hub", "hub-2", "hub-3"][..]
        } else {
            &["hub"]
        };
        let mut servers = Self { hubs: Vec::new(), leaves: Vec::new(), has_tls: is_deployed };
        for (index, site) in sites.iter().enumerate() {
            servers.hubs.push(HubServer {
                server: Server {
                    site: site.to_string(),
                    host: host(topology.hub.hosts.get(index)),
                    port: state.port(site)?,
                },
                leaf_port: state.port(&format!("{site}.leaves"))?,
                route_port: (sites.len() > 1).then(|| state.port(&format!("{site}.routes"))).transpose()?,
            });
        }
        for region in &topology.regions {
            let mut machines = vec![(region.name.to_string(), host(region.host.as_ref()))];
            machines.extend(
                region.standby.clone().filter(|_| is_deployed).map(|host| (region.standby_site(), host)),
            );
            let has_standby = machines.len() > 1;
            for (site, host) in machines {
                servers.leaves.push(LeafServer {
                    region: region.name.clone(),
                    route_port: has_standby.then(|| state.port(&format!("{site}.routes"))).transpose()?,
                    server: Server { port: state.port(&site)?, site, host },
                });
            }
        }
        Ok(servers)
    }

    pub fn url(&self, server: &Server) -> String {
        format!("{}://{}", if self.has_tls { "tls" } else { "nats" }, server.address(server.port))
    }
}

impl Server {
    pub fn address(&self, port: u16) -> String {
        if self.host.contains(':') {
            format!("[{}]:{port}", self.host)
        } else {
            format!("{}:{port}", self.host)
        }
    }

    /// Returns the address to listen on. That is every interface unless the host is loopback,
    /// because the host may be a DNS name or behind NAT.
    pub fn listen(&self, port: u16) -> String {
        match self.host.parse::<IpAddr>() {
            Ok(address) if address.is_loopback() => self.address(port),
            _ if self.host == "localhost" => format!("{LOOPBACK}:{port}"),
            _ => format!("0.0.0.0:{port}"),
        }
    }
}
