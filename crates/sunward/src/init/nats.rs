//! Generates the NATS servers' configuration. Its permissions restrict each login to its own
//! subjects, so a message's subject proves who sent it.

use sunward_protocol::subjects::Permissions;

use super::servers::{HubServer, LeafServer, Server, Servers};
use super::tls::{AUTHORITY, CERTIFICATE, KEY};

pub(super) struct User {
    pub name: String,
    pub password: String,
    pub permissions: Permissions,
}

fn tls(servers: &Servers, files: &[(&str, &str)]) -> String {
    let files: String = files.iter().map(|(setting, file)| format!("{setting}: {file:?}, ")).collect();
    if servers.has_tls { format!("tls {{ {files}timeout: 5 }}") } else { String::new() }
}

fn serving(servers: &Servers) -> String {
    tls(servers, &[("cert_file", CERTIFICATE), ("key_file", KEY)])
}

pub(super) fn hub(servers: &Servers, own: &HubServer, route_password: &str, users: &[User]) -> String {
    let listen = own.server.listen(own.leaf_port);
    let mut links =
        format!("leafnodes {{\n  listen: {listen:?}\n  no_advertise: true\n  {}\n}}\n", serving(servers));
    if let Some(port) = own.route_port {
        let others = servers.hubs.iter().filter(|other| other.server.site != own.server.site);
        let others = others.filter_map(|other| Some(other.server.address(other.route_port?)));
        links += &cluster(servers, "hub", &own.server.listen(port), others, route_password);
    }
    // Ping often. With the default interval, a dead link to a leaf goes unnoticed for minutes.
    server(servers, &own.server, "2s", &links, users)
}

/// The settings that join a server to the others of its cluster, which are at the addresses `others`.
fn cluster(
    servers: &Servers,
    name: &str,
    listen: &str,
    others: impl Iterator<Item = String>,
    password: &str,
) -> String {
    let routes: Vec<_> = others.map(|other| format!("nats-route://route:{password}@{other}")).collect();
    let tls = tls(servers, &[("cert_file", CERTIFICATE), ("key_file", KEY), ("ca_file", AUTHORITY)]);
    format!(
        "cluster {{\n  name: {name:?}\n  listen: {listen:?}\n  no_advertise: true\n  {tls}\n  \
         authorization {{ user: \"route\", password: {password:?} }}\n  routes: {routes:?}\n}}\n"
    )
}

pub(super) fn leaf(
    servers: &Servers,
    own: &LeafServer,
    route_password: &str,
    User { name, password, .. }: &User,
    users: &[User],
) -> String {
    let scheme = if servers.has_tls { "tls" } else { "nats-leaf" };
    let urls: Vec<_> = servers
        .hubs
        .iter()
        .map(|hub| format!("{scheme}://{name}:{password}@{}", hub.server.address(hub.leaf_port)))
        .collect();
    let tls = tls(servers, &[("ca_file", AUTHORITY)]);
    let mut links = format!("leafnodes {{\n  remotes: [{{\n    urls: {urls:?}\n    {tls}\n  }}]\n}}\n");
    if let Some(port) = own.route_port {
        let others = servers
            .leaves
            .iter()
            .filter(|other| other.region == own.region && other.server.site != own.server.site);
        let others = others.filter_map(|other| Some(other.server.address(other.route_port?)));
        links += &cluster(servers, own.region.as_str(), &own.server.listen(port), others, route_password);
    }
    // Ping less often than the hub does, because a user's program may be slow to reply.
    server(servers, &own.server, "20s", &links, users)
}

fn server(servers: &Servers, own: &Server, ping_interval: &str, links: &str, users: &[User]) -> String {
    format!(
        "# Written by `sunward init`. It holds passwords. Start nats-server in this folder.\n\
         server_name: {:?}\nlisten: {:?}\nping_interval: {ping_interval:?}\nping_max: 3\n{}\n{links}\
         authorization {{\n  users: {}\n}}\n",
        own.site,
        own.listen(own.port),
        serving(servers),
        list(users)
    )
}

/// Returns the logins as a file that an operator's own NATS configuration can include.
pub(super) fn users_file(users: &[User]) -> String {
    format!("# Written by `sunward init`. It holds passwords.\nSUNWARD_USERS = {}\n", list(users))
}

fn list(users: &[User]) -> String {
    let user = |User { name, password, permissions: Permissions { publish, subscribe } }: &User| {
        format!(
            "    {{\n      user: {name:?}\n      password: {password:?}\n      \
             permissions: {{\n        publish: {publish:?}\n        subscribe: {subscribe:?}\n      }}\n    }}\n"
        )
    };
    format!("[\n{}  ]", users.iter().map(user).collect::<String>())
}
