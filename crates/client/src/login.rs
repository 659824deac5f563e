//! From a login to a connection's options. Agents connect this way too.

use std::sync::Arc;

use async_nats::ConnectOptions;
use async_nats::rustls::crypto::{CryptoProvider, ring};
use async_nats::rustls::pki_types::CertificateDer;
use async_nats::rustls::pki_types::pem::PemObject;
use async_nats::rustls::{ClientConfig, RootCertStore};
use sunward_domain::api::Login;

use crate::Error;

pub fn connect_options(Login { user, password, ca, creds, .. }: &Login) -> Result<ConnectOptions, Error> {
    let options = match creds {
        // The library's complaint may quote them.
        Some(creds) => ConnectOptions::with_credentials(creds)
            .map_err(|_| Error::Login("`creds` is not a NATS credentials file"))?,
        None => ConnectOptions::with_user_and_password(user.clone(), password.clone()),
    };
    // Its own timeout does not run while it is disconnected.
    let options = options.request_timeout(None);
    let Some(ca) = ca else { return Ok(options) };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(ca.as_bytes()).flatten());
    if roots.is_empty() {
        return Err(Error::Login("`ca` holds no certificate in PEM"));
    }
    let config = ClientConfig::builder_with_provider(install_tls()).with_safe_default_protocol_versions();
    let config = config.expect("ring has the default versions").with_root_certificates(roots);
    Ok(options.require_tls(true).tls_client_config(config.with_no_client_auth()))
}

/// HTTPS clients look for the process's provider, and panic without one.
#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but it is the one provider that is linked"
)]
pub fn install_tls() -> Arc<CryptoProvider> {
    _ = ring::default_provider().install_default();
    CryptoProvider::get_default().expect("it is installed").clone()
}
