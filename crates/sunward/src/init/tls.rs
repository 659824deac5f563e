//! The fleet's certificate authority, which issues a certificate to each NATS server. The
//! authority's key never leaves the folder that `init` writes.

use std::fs;
use std::path::Path;

use anyhow::Context;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256,
};
use sunward_domain::Duration;
use sunward_runtime::wall_clock;

use super::files::Files;
use super::servers::Server;
use super::spec::Renewal;
use super::state::{InitState, Issued};

// Paths within a server's folder.
pub const AUTHORITY: &str = "tls/ca.pem";
pub const CERTIFICATE: &str = "tls/cert.pem";
pub const KEY: &str = "tls/key.pem";
// Paths within the fleet's folder.
pub(super) const OWN_KEY: &str = "authority/key.pem";
const OWN_CERTIFICATE: &str = "authority/ca.pem";

pub(super) struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pub certificate: String,
    /// The key of a new authority, until `save` writes it.
    unsaved: Option<String>,
}

fn valid_for(time: Duration, name: &str, hosts: Vec<String>) -> anyhow::Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts)?;
    let now = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_millis(wall_clock().millis()).to_std();
    // Backdate the certificate, because another machine's clock may be behind.
    params.not_before = now - Duration::hours(24).to_std();
    params.not_after = now + time.to_std();
    params.distinguished_name.push(DnType::CommonName, name);
    Ok(params)
}

impl Authority {
    pub fn open(root: &Path, fleet: &str) -> anyhow::Result<Self> {
        let mut params = valid_for(Duration::LONGEST, &format!("Sunward fleet {fleet}"), Vec::new())?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let Ok(certificate) = fs::read_to_string(root.join(OWN_CERTIFICATE)) else {
            let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
            let certificate = params.self_signed(&key)?.pem();
            let unsaved = Some(key.serialize_pem());
            return Ok(Self { issuer: Issuer::new(params, key), certificate, unsaved });
        };
        let key = fs::read_to_string(root.join(OWN_KEY))
            .map_err(anyhow::Error::from)
            .and_then(|pem| Ok(KeyPair::from_pem(&pem)?));
        let key = key.with_context(|| format!("cannot read {}; restore it, or delete its folder to give every site and user a new authority", root.join(OWN_KEY).display()))?;
        Ok(Self { issuer: Issuer::new(params, key), certificate, unsaved: None })
    }

    /// Writes a new authority's key and certificate. They are kept out of `Files`, whose stale
    /// entries a later run deletes.
    pub fn save(&self, root: &Path) -> anyhow::Result<()> {
        let Some(key) = &self.unsaved else { return Ok(()) };
        super::write_text(&root.join(OWN_KEY), key)?;
        super::write_text(&root.join(OWN_CERTIFICATE), &self.certificate)
    }

    /// Adds the server's certificate to its `folder`, reusing the existing one unless it needs
    /// renewal.
    pub fn certify(
        &self,
        server: &Server,
        renewal: Renewal,
        root: &Path,
        folder: &Path,
        state: &mut InitState,
        files: &mut Files,
    ) -> anyhow::Result<()> {
        let read = |name| fs::read_to_string(root.join(folder).join(name)).ok();
        let is_good = |issued: &&Issued| {
            !renewal.is_forced
                && issued.host == server.host
                && wall_clock() < issued.renew_at
                && read(AUTHORITY).as_ref() == Some(&self.certificate)
        };
        let earlier = state.previous.certificates.get(&server.site).filter(is_good).cloned();
        let (issued, (certificate, key)) = match earlier.zip(read(CERTIFICATE).zip(read(KEY))) {
            Some(kept) => kept,
            None => (
                Issued { host: server.host.clone(), renew_at: wall_clock() + renewal.valid_for * 0.75 },
                self.issue(server, renewal.valid_for)?,
            ),
        };
        state.current.certificates.insert(server.site.clone(), issued);
        [(AUTHORITY, self.certificate.clone()), (CERTIFICATE, certificate), (KEY, key)]
            .into_iter()
            .for_each(|(name, text)| files.add(folder.join(name), text));
        Ok(())
    }

    fn issue(&self, server: &Server, time: Duration) -> anyhow::Result<(String, String)> {
        let mut params = valid_for(time, &server.site, vec![server.host.clone()])?;
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        // The hub's servers also present their certificates to each other, as clients.
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        Ok((params.signed_by(&key, &self.issuer)?.pem(), key.serialize_pem()))
    }
}
