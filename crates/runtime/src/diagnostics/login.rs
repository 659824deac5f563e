//! Checks that a NATS login is accepted, and that it has exactly the permissions that it needs.

use std::time::Duration;

use async_nats::{ConnectErrorKind, Event, ServerError};
use bytes::Bytes;
use sunward_domain::RegionName;
use sunward_protocol::agent::Address;
use sunward_protocol::api::{self, Login};
use tokio::sync::mpsc;

use super::Findings;
use crate::lease_keys::LeaseKeys;
use crate::relay::{Relay, calls};
use crate::{AgentFile, Error, bus, wall_clock};

/// How long to wait for the server to report a permission violation.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);
const REINSTALL_LOGIN: &str =
    "run `sunward init` again, and install both this file and the NATS server's folder from it";

/// Checks `login`, which must be allowed the subjects `subscribes_to`. Returns whether any server accepted
/// it.
pub async fn check_login(findings: &mut Findings, login: &Login, subscribes_to: &[String]) -> bool {
    let mut connection = None;
    for url in &login.urls {
        connection = connect(findings, login, url).await.or(connection);
    }
    let Some((nats, mut refusals)) = connection else { return false };
    // No login may use this subject, so a subscription and a publish to it must both be refused. Refusals
    // arrive in order, so those two come last.
    let foreign = format!("{}._doctor.nobody.nobody.job.list", api::PREFIX);
    let mut subscriptions = Vec::new();
    for subject in subscribes_to.iter().chain([&foreign]) {
        subscriptions.push(nats.subscribe(subject.clone()).await);
    }
    _ = nats.publish(foreign.clone(), Bytes::new()).await;
    let mut unexpected = Vec::new();
    let mut expected = 0;
    while expected < 2
        && let Ok(Some(refusal)) = tokio::time::timeout(REFUSAL_TIMEOUT, refusals.recv()).await
    {
        if refusal.contains(&foreign) { expected += 1 } else { unexpected.push(refusal) }
    }
    let fix = "give the login exactly the permissions that `sunward init` writes, and reload the NATS server";
    match (unexpected.first(), expected) {
        (Some(refusal), _) => findings.fault(
            "permissions",
            format!("{} lacks one of its permissions: {refusal}", login.user),
            fix,
        ),
        (None, 2) => findings
            .ok("permissions", format!("{} may use its own subjects, and is refused others", login.user)),
        (None, _) => {
            findings.fault("permissions", format!("{} may speak or listen as anyone", login.user), fix)
        }
    }
    true
}

/// Connects to one server. Returns the client, and a channel of the permission violations that the server
/// reports.
async fn connect(
    findings: &mut Findings,
    login: &Login,
    url: &str,
) -> Option<(async_nats::Client, mpsc::UnboundedReceiver<String>)> {
    let (refused, refusals) = mpsc::unbounded_channel();
    let options = sunward_connection::connect_options(login)
        .inspect_err(|error| findings.fault("login", error, REINSTALL_LOGIN))
        .ok()?;
    let options = options.event_callback(move |event| {
        if let Event::ServerError(ServerError::Other(refusal)) = event {
            _ = refused.send(refusal);
        }
        async {}
    });
    match sunward_connection::connect(options, &[url.into()]).await {
        Ok(nats) => {
            let is_secure =
                login.ca.is_some() || url.starts_with("tls://") || nats.server_info().tls_required;
            let is_local = url.contains("//127.");
            if is_secure {
                findings.ok("NATS", format!("{url} answers, over TLS"));
            } else if is_local {
                findings.ok("NATS", format!("{url} answers"));
            } else {
                findings.warn(
                    "NATS",
                    format!("{url} answers, but not over TLS"),
                    "enable TLS on that server, and use a tls:// URL",
                );
            }
            Some((nats, refusals))
        }
        Err(error) => {
            let fix = match error.kind() {
                ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => format!("the login was revoked, or the server has not been given it; {REINSTALL_LOGIN}"),
                ConnectErrorKind::Dns => "correct the host in the topology, or add it to DNS".into(),
                kind if kind == ConnectErrorKind::Tls || error.to_string().contains("certificate") => {
                    "the server's certificate has expired or belongs to another fleet, or a clock is wrong; run `sunward init --renew`, and install the server's folder".into()
                }
                _ => "start its NATS server, and open that port to this machine".into(),
            };
            findings.fault("NATS", format!("{url}: {error}"), fix);
            None
        }
    }
}

/// Opens a relay that makes calls as `address`. It connects in the background.
pub(super) async fn relay_as(agent: &AgentFile, address: Address) -> Result<Relay, Error> {
    Ok(Relay::new(bus::connect(agent, &address).await?, address).with_keys(LeaseKeys::of_node(agent)))
}

/// Checks that `region` answers, and that its clock agrees with this machine's.
pub(super) async fn ping(findings: &mut Findings, relay: &Relay, region: &RegionName, fix: &str) {
    let asked_at = wall_clock();
    match relay.call(region, calls::Ping, ()).await {
        Ok(their_time) => {
            findings.ok("regions", format!("{region} answers"));
            findings.compare_clocks(region, their_time, asked_at);
        }
        Err(error) => findings.fault("regions", error, fix),
    }
}
