//! From a login to a connection's options. Agents connect this way too.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use async_nats::ConnectOptions;
use async_nats::rustls::crypto::ring;
use async_nats::rustls::pki_types::CertificateDer;
use async_nats::rustls::pki_types::pem::PemObject;
use async_nats::rustls::{NamedGroup, RootCertStore};
use rustix::fs::{MemfdFlags, memfd_create};
use sunward_formats::document::{self, FileError};
use sunward_protocol::api::{ClientFile, Login};

use crate::Error;

/// Reads a client file, and the certificate and credentials files that it names.
pub fn read_client_file(path: &Path) -> Result<ClientFile, FileError> {
    let mut file: ClientFile = document::load(path, |text| document::from_json(text.as_bytes()))?;
    for text in file.ca.iter_mut().chain(&mut file.creds).filter(|text| !text.contains("-----BEGIN")) {
        *text = document::load(&path.with_file_name("").join(&text), |text| Ok(text.to_owned()))?;
    }
    Ok(file)
}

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
    install_tls();
    let file = as_file(ca).map_err(|_| Error::Login("`ca` cannot be put in a file in memory"))?;
    Ok(options.require_tls(true).add_root_certificates(file))
}

/// Unless it is given a file, the library reads all of the system's certificates for each connection, which
/// takes longer than the rest of a command. The file stays for as long as the process, for reconnecting.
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

/// TLS clients look for the process's provider, and panic without one.
#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but it is the one provider that is linked"
)]
pub fn install_tls() {
    let mut provider = ring::default_provider();
    // The first is the one that is offered, and P-384 takes milliseconds.
    provider.kx_groups.sort_by_key(|group| group.name() != NamedGroup::X25519);
    _ = provider.install_default();
}
