//! The NATS servers' configuration. Its permissions are what make a subject proof of who sent it.

use sunward_domain::wire::{Address, PREFIX};
use sunward_domain::{RegionName, api};
use sunward_runtime::subjects::between;

use super::Plan;
use super::logins::{Login, Logins};

const SERVICE_DISCOVERY: &str = "$SRV.>";

pub fn hub(plan: &Plan, logins: &mut Logins) -> String {
    let to_regions = between("*.region.*", Address::Global);
    let mut users = vec![user(&logins.global(), &[to_regions], &[between(Address::Global, ">")])];
    for region in plan.regions() {
        // A site can speak only as itself, and hear only what is addressed to it.
        let speaks =
            [between("*.*.*", Address::Region(region.clone())), format!("{PREFIX}.*.inbox.region.>")];
        users.push(user(&logins.leaf(region), &speaks, &[format!("{PREFIX}.{region}.>")]));
    }
    let leafnodes = format!("listen: \"{}:{}\", no_advertise: true", plan.listen, plan.port + 1);
    // By default, a dead link to a leaf goes unnoticed for minutes.
    server("hub", plan, plan.port, "2s", &leafnodes, &users)
}

pub fn leaf(plan: &Plan, region: &RegionName, logins: &mut Logins) -> String {
    let any_node = format!("{region}.node.*");
    let region_speaks = [
        between("*.*.*", Address::Region(region.clone())),
        between(format_args!("{region}.*.*"), format_args!("{region}.cluster.*")),
        format!("{PREFIX}.*.inbox.>"),
        "_INBOX.>".into(),
    ];
    let region_hears =
        [format!("{PREFIX}.{region}.>"), format!("{}.{region}.>", api::PREFIX), SERVICE_DISCOVERY.into()];
    let nodes_speak = ["cluster", "relay"].map(|kind| between(format_args!("{region}.{kind}.*"), &any_node));
    let own_inbox = format!("{PREFIX}.{region}.inbox.node.>");
    let mut users = vec![
        user(&logins.region(region), &region_speaks, &region_hears),
        user(&logins.nodes(region), &nodes_speak, &[between(&any_node, ">"), own_inbox]),
    ];
    for caller in plan.callers() {
        let speaks = [format!("{}.>", caller.subject_prefix(region)), SERVICE_DISCOVERY.into()];
        users.push(user(
            &logins.caller(region, &caller),
            &speaks,
            &[format!("{}.>", caller.inbox_prefix(region))],
        ));
    }
    let Login { user, password } = logins.leaf(region);
    let hub = plan.address("hub", plan.port + 1);
    let leafnodes = format!("reconnect: 1, remotes: [{{ url: \"nats-leaf://{user}:{password}@{hub}\" }}]");
    // Longer than the hub's, since a user's program may be slow to answer a ping.
    server(region.as_str(), plan, plan.port_of(region), "20s", &leafnodes, &users)
}

fn server(
    name: &str,
    plan: &Plan,
    port: u16,
    ping_interval: &str,
    leafnodes: &str,
    users: &[String],
) -> String {
    format!(
        "# Written by `sunward init`. It holds passwords.\n\
         server_name: \"{name}\"\n\
         listen: \"{}:{port}\"\n\
         ping_interval: \"{ping_interval}\"\n\
         ping_max: 3\n\
         leafnodes {{ {leafnodes} }}\n\
         authorization {{\n  users: [\n{}  ]\n}}\n",
        plan.listen,
        users.concat()
    )
}

fn user(Login { user, password }: &Login, speaks: &[String], hears: &[String]) -> String {
    format!(
        "    {{\n      user: {user:?}\n      password: {password:?}\n      \
         permissions: {{\n        publish: {speaks:?}\n        subscribe: {hears:?}\n      }}\n    }}\n"
    )
}
