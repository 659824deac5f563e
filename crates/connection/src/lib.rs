//! What clients and agents share in order to reach NATS: connection options, TLS set-up and retry delays.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use async_nats::rustls::crypto::ring;
use async_nats::rustls::pki_types::CertificateDer;
use async_nats::rustls::pki_types::pem::PemObject;
use async_nats::rustls::{NamedGroup, RootCertStore};
use async_nats::{Client, ConnectError, ConnectErrorKind, ConnectOptions};
use backon::{BackoffBuilder, ConstantBuilder, ExponentialBuilder};
use rustix::fs::{MemfdFlags, memfd_create};
use sunward_protocol::api::Login;

/// Delays between tries of a request that may start to succeed at any moment.
///
/// Jitter multiplies each delay by a random factor from 1 to 2, so the delays grow from 3-6 ms to 150-300 ms.
/// The number of tries is unlimited: the caller decides when to stop.
pub const QUICK_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(3))
    .with_factor(1.5)
    .with_max_delay(Duration::from_millis(150))
    .with_jitter()
    .without_max_times();
/// The delay between tries to reconnect. With jitter it is 135-270 ms.
const RECONNECT_BACKOFF: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(135)).with_jitter();

/// With several servers to choose from, the interval of pings and the timeout of a connection. They find out a
/// server whose machine has hung.
const FAILOVER_TIME: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
#[error("the login cannot be used: {0}")]
pub struct LoginError(&'static str);

/// Builds the NATS options for a login: its credentials, its certificate authority and the reconnect delay.
pub fn connect_options(
    Login { urls, user, password, ca, creds }: &Login,
) -> Result<ConnectOptions, LoginError> {
    let options = match creds {
        // The library's error is dropped, because it may quote the credentials.
        Some(creds) => ConnectOptions::with_credentials(creds)
            .map_err(|_| LoginError("`creds` is not a NATS credentials file"))?,
        None => ConnectOptions::with_user_and_password(user.clone(), password.clone()),
    };
    // Callers set their own request timeouts, because the library's does not run while it is disconnected.
    let options = options.request_timeout(None).reconnect_delay_callback(reconnect_delay);
    let options = if urls.len() > 1 {
        options.ping_interval(FAILOVER_TIME).connection_timeout(FAILOVER_TIME)
    } else {
        options
    };
    let Some(ca) = ca else { return Ok(options) };

    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(ca.as_bytes()).flatten());
    if roots.is_empty() {
        return Err(LoginError("`ca` holds no certificate in PEM"));
    }
    install_tls();
    let file = as_file(ca).map_err(|_| LoginError("`ca` cannot be put in a file in memory"))?;
    Ok(options.require_tls(true).add_root_certificates(file))
}

/// Connects, and tries a second time if the login is refused.
///
/// When a NATS server reloads its configuration, it refuses every client that has not finished logging in,
/// even one whose login is valid.
pub async fn connect(options: ConnectOptions, urls: &[String]) -> Result<Client, ConnectError> {
    match options.clone().connect(urls).await {
        Err(error) if error.kind() == ConnectErrorKind::AuthorizationViolation => options.connect(urls).await,
        result => result,
    }
}

/// The delay before try number `tries` to connect. The first try is immediate.
fn reconnect_delay(tries: usize) -> Duration {
    if tries > 1 { RECONNECT_BACKOFF.build().next().unwrap_or_default() } else { Duration::ZERO }
}

/// Puts the certificate `ca` in an in-memory file, and returns the file's path.
///
/// Without a file, async-nats reads all of the system's certificates for each connection, which takes longer
/// than the rest of a command. The file stays open until the process exits, because reconnecting reads it
/// again.
fn as_file(ca: &str) -> io::Result<PathBuf> {
    static FILES: Mutex<BTreeMap<String, File>> = Mutex::new(BTreeMap::new());
    let mut files = FILES.lock().unwrap_or_else(PoisonError::into_inner);
    let descriptor = match files.entry(ca.into()) {
        Entry::Occupied(known) => known.get().as_raw_fd(),
        Entry::Vacant(place) => {
            let mut file = File::from(memfd_create("ca", MemfdFlags::CLOEXEC)?);
            file.write_all(ca.as_bytes())?;
            place.insert(file).as_raw_fd()
        }
    };
    Ok(format!("/proc/self/fd/{descriptor}").into())
}

/// Installs ring as the process's TLS provider. Call it before building a TLS client, which panics without
/// one.
#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but it is the one provider that is linked"
)]
pub fn install_tls() {
    let mut provider = ring::default_provider();
    // The client computes a key share for the first group, and P-384 would take milliseconds.
    provider.kx_groups.sort_by_key(|group| group.name() != NamedGroup::X25519);
    _ = provider.install_default();
}
