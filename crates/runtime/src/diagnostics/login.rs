//! Whether a login gets in, may do what it must, and may do no more.

use std::time::Duration;

use async_nats::{ConnectErrorKind, Event, ServerError};
use bytes::Bytes;
use sunward_domain::RegionName;
use sunward_protocol::agent::Address;
use sunward_protocol::api::{self, Login};
use tokio::sync::mpsc;

use super::Findings;
use crate::relay::{Relay, calls};
use crate::{AgentFile, Error, bus, wall_clock};

const PATIENCE: Duration = Duration::from_secs(2);
const NEW_FILES: &str =
    "run `sunward init` again, and install both this file and the NATS server's folder from it";

/// Returns whether it got in.
pub async fn check_login(findings: &mut Findings, login: &Login, hears: &[String]) -> bool {
    let mut connection = None;
    for url in &login.urls {
        connection = connect(findings, login, url).await.or(connection);
    }
    let Some((nats, mut refusals)) = connection else { return false };
    // Nobody has this. Refusals come in order, so its refusal is the last.
    let foreign = format!("{}._doctor.nobody.nobody.job.list", api::PREFIX);
    let mut subscriptions = Vec::new();
    for subject in hears.iter().chain([&foreign]) {
        subscriptions.push(nats.subscribe(subject.clone()).await);
    }
    _ = nats.publish(foreign.clone(), Bytes::new()).await;
    let (mut wrongly, mut rightly) = (Vec::new(), 0);
    while rightly < 2
        && let Ok(Some(refusal)) = tokio::time::timeout(PATIENCE, refusals.recv()).await
    {
        if refusal.contains(&foreign) { rightly += 1 } else { wrongly.push(refusal) }
    }
    let fix = "give it exactly the permissions that `sunward init` writes, and reload the NATS server";
    match (wrongly.first(), rightly) {
        (Some(refusal), _) => {
            findings.fault("permissions", format!("{} lacks one: {refusal}", login.user), fix)
        }
        (None, 2) => findings
            .ok("permissions", format!("{} may use its own subjects, and is refused others", login.user)),
        (None, _) => {
            findings.fault("permissions", format!("{} may speak or listen as anyone", login.user), fix)
        }
    }
    true
}

async fn connect(
    findings: &mut Findings,
    login: &Login,
    url: &str,
) -> Option<(async_nats::Client, mpsc::UnboundedReceiver<String>)> {
    let (refused, refusals) = mpsc::unbounded_channel();
    let options = sunward_connection::connect_options(login)
        .inspect_err(|error| findings.fault("login", error, NEW_FILES))
        .ok()?;
    let options = options.event_callback(move |event| {
        if let Event::ServerError(ServerError::Other(refusal)) = event {
            _ = refused.send(refusal);
        }
        async {}
    });
    match options.connect(url).await {
        Ok(nats) => {
            let is_secure =
                login.ca.is_some() || url.starts_with("tls://") || nats.server_info().tls_required;
            let is_local = url.contains("//127.");
            match is_secure || is_local {
                true => {
                    findings.ok("NATS", format!("{url} answers{}", if is_secure { ", over TLS" } else { "" }))
                }
                false => findings.warn(
                    "NATS",
                    format!("{url} answers, but not over TLS"),
                    "turn TLS on there, and use a tls:// URL",
                ),
            }
            Some((nats, refusals))
        }
        Err(error) => {
            let fix = match error.kind() {
                ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => format!("the login was revoked, or the server has not been given it; {NEW_FILES}"),
                ConnectErrorKind::Dns => "correct the host in the topology, or add it to DNS".into(),
                kind if kind == ConnectErrorKind::Tls || error.to_string().contains("certificate") => {
                    "its certificate has expired or is another fleet's, or a clock is wrong; run `sunward init --renew`, and install the server's folder".into()
                }
                _ => "start its NATS server, and open that port to this machine".into(),
            };
            findings.fault("NATS", format!("{url}: {error}"), fix);
            None
        }
    }
}

/// A way to call regions as `address`, once it is connected.
pub(super) async fn relay_as(agent: &AgentFile, address: Address) -> Result<Relay, Error> {
    Ok(Relay::new(bus::connect(agent, &address).await?, address))
}

pub(super) async fn ping(findings: &mut Findings, relay: &Relay, region: &RegionName, fix: &str) {
    let asked_at = wall_clock();
    match relay.call(region, calls::Ping, ()).await {
        Ok(theirs) => {
            findings.ok("regions", format!("{region} answers"));
            findings.compare_clocks(region, theirs, asked_at);
        }
        Err(error) => findings.fault("regions", error, fix),
    }
}
