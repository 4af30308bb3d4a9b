//! TLS as a client of real servers, and as the server that a sandbox sees for a secret's host.

use std::io;
use std::sync::{Arc, LazyLock};

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use shutfast_http::tls::{client_config, cryptography, host_roots};
use shutfast_policy::Host;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

static ROOTS: LazyLock<Vec<CertificateDer<'static>>> = LazyLock::new(host_roots);
static CLIENT: LazyLock<Arc<ClientConfig>> = LazyLock::new(|| client_config(&ROOTS).into());

/// A connector that verifies servers against this host's certificate authorities.
pub(crate) fn connector() -> io::Result<TlsConnector> {
    if ROOTS.is_empty() {
        return Err(io::Error::other("the host trusts no certificate authority"));
    }
    Ok(CLIENT.clone().into())
}

pub(crate) fn server_name(host: &Host) -> io::Result<ServerName<'static>> {
    match host {
        Host::Name(name) => name.clone().try_into().map_err(io::Error::other),
        Host::Address(address) => Ok((*address).into()),
    }
}

/// A certificate authority for one instance. Its key is dropped once the hosts' certificates are signed.
pub(crate) struct InstanceAuthority(CertifiedIssuer<'static, KeyPair>);

impl InstanceAuthority {
    pub fn new() -> io::Result<Self> {
        let mut params = CertificateParams::default();
        params
            .distinguished_name
            .push(DnType::CommonName, "shutfast, for this sandbox only");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        KeyPair::generate()
            .and_then(|key| CertifiedIssuer::self_signed(params, key))
            .map(Self)
            .map_err(io::Error::other)
    }

    pub fn certificate(&self) -> CertificateDer<'static> {
        self.0.der().clone()
    }

    /// Returns a TLS server whose certificate, signed by this authority, names `host`.
    pub fn acceptor_for(&self, host: &Host) -> io::Result<TlsAcceptor> {
        let sign = || {
            let mut params = CertificateParams::new([host.to_string().replace(['[', ']'], "")])?;
            params
                .distinguished_name
                .push(DnType::CommonName, "shutfast's proxy");
            // Python 3.13 and later insist on it.
            params.use_authority_key_identifier_extension = true;
            params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            let key = KeyPair::generate()?;
            Ok::<_, rcgen::Error>((params.signed_by(&key, &self.0)?, key))
        };
        let (certificate, key) = sign().map_err(io::Error::other)?;
        let chain = vec![certificate.der().clone()];
        let key = PrivatePkcs8KeyDer::from(key.serialize_der());
        let config = ServerConfig::builder_with_provider(cryptography().into())
            .with_safe_default_protocol_versions()
            .and_then(|config| {
                config
                    .with_no_client_auth()
                    .with_single_cert(chain, key.into())
            });
        Ok(Arc::new(config.map_err(io::Error::other)?).into())
    }
}

/// Returns `own` and the host's authorities as one PEM file.
pub(crate) fn bundle(own: &CertificateDer) -> String {
    let mut text = String::new();
    for certificate in [own].into_iter().chain(ROOTS.iter()) {
        let lines: String = certificate
            .chunks(48)
            .map(|line| BASE64_STANDARD.encode(line) + "\n")
            .collect();
        text += &format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n");
    }
    text
}
