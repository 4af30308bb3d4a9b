//! TLS as a client of real servers, and as the server that a sandbox sees for a secret's host.

use std::io;
use std::sync::{Arc, LazyLock};

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use shutfast_policy::Host;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// The host's, or those in `SSL_CERT_FILE`.
static ROOTS: LazyLock<Vec<CertificateDer<'static>>> =
    LazyLock::new(|| rustls_native_certs::load_native_certs().certs);

static CLIENT: LazyLock<Arc<ClientConfig>> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(ROOTS.iter().cloned());
    let config = ClientConfig::builder_with_provider(cryptography().into());
    let config = config
        .with_safe_default_protocol_versions()
        .expect("the provider has the default versions");
    config
        .with_root_certificates(roots)
        .with_no_client_auth()
        .into()
});

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but builds in seconds with only cc"
)]
pub fn cryptography() -> CryptoProvider {
    ring::default_provider()
}

/// It verifies servers against this host's authorities. `None` if there are none.
pub fn connector() -> Option<TlsConnector> {
    (!ROOTS.is_empty()).then(|| CLIENT.clone().into())
}

pub(crate) fn server_name(host: &Host) -> io::Result<ServerName<'static>> {
    match host {
        Host::Name(name) => name.clone().try_into().map_err(io::Error::other),
        Host::Address(address) => Ok((*address).into()),
    }
}

/// Made for one box. Its key is dropped once the hosts' certificates are signed.
pub(crate) struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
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

    pub fn impersonate(&self, host: &Host) -> io::Result<TlsAcceptor> {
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
        let (chain, key) = (
            vec![certificate.der().clone()],
            PrivatePkcs8KeyDer::from(key.serialize_der()),
        );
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

/// `own` and the host's authorities, as PEM.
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
