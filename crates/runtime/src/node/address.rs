//! The address at which the other nodes of a gang reach this node, and the network interface that has it.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};

use nix::ifaddrs::getifaddrs;
use sunward_protocol::api::Login;

/// An address that is reserved for documentation, and so is reached by the default route.
const ELSEWHERE: ([u8; 4], u16) = ([192, 0, 2, 1], 9);

pub(crate) struct NodeAddress {
    /// A host name or an IP address.
    pub host: String,
    /// The address on this machine that `host` stands for, if it resolves.
    pub ip: Option<IpAddr>,
}

impl NodeAddress {
    /// The address that the operator has `given`, or else the one from which this machine reaches NATS.
    pub fn find(given: Option<String>, login: &Login) -> Option<Self> {
        if let Some(host) = given {
            return Some(Self { ip: resolve(&host, |address| Some(address.ip())), host });
        }
        let mut servers = login.urls.iter().filter_map(|url| url.parse::<async_nats::ServerAddr>().ok());
        let ip = servers.find_map(|server| resolve(server.host(), source_towards))?;
        Some(Self { host: ip.to_string(), ip: Some(ip) })
    }

    pub fn interface(&self) -> Option<String> {
        let ip = self.ip?;
        let mut interfaces = getifaddrs().ok()?;
        let own = interfaces.find(|interface| {
            interface.address.is_some_and(|address| match ip {
                IpAddr::V4(ip) => address.as_sockaddr_in().is_some_and(|address| address.ip() == ip),
                IpAddr::V6(ip) => address.as_sockaddr_in6().is_some_and(|address| address.ip() == ip),
            })
        });
        own.map(|interface| interface.interface_name)
    }
}

/// Resolves `host`, preferring IPv4, and maps it to an address of this machine.
///
/// Debian and Ubuntu resolve a machine's own name to loopback, at which no other machine reaches it. The address of
/// the default route, or else of the first other interface, then stands in for it.
fn resolve(host: &str, to_own: impl Fn(SocketAddr) -> Option<IpAddr>) -> Option<IpAddr> {
    let mut addresses: Vec<_> = (host, ELSEWHERE.1).to_socket_addrs().ok()?.collect();
    addresses.sort_by_key(SocketAddr::is_ipv6);
    let own = addresses.into_iter().find_map(to_own)?;
    let means_loopback = host == "localhost" || host.parse::<IpAddr>().is_ok();
    if !own.is_loopback() || means_loopback {
        return Some(own);
    }
    let first_outward = || {
        let addresses =
            getifaddrs().ok()?.filter_map(|interface| Some(interface.address?.as_sockaddr_in()?.ip()));
        addresses.map(IpAddr::V4).find(|ip| !ip.is_loopback())
    };
    source_towards(ELSEWHERE.into()).or_else(first_outward).or(Some(own))
}

/// The local address from which this machine reaches `target`.
///
/// Connecting a UDP socket sends no packet. It only makes the kernel choose a route.
fn source_towards(target: SocketAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind(if target.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
    Some(socket.connect(target).and_then(|()| socket.local_addr()).ok()?.ip())
}
