//! The cryptography and the trust roots for TLS.

use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

/// The provider for every TLS client and server in the binary.
#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but builds in seconds with only cc"
)]
pub fn cryptography() -> CryptoProvider {
    ring::default_provider()
}

/// Reads this host's certificate authorities, or those in `SSL_CERT_FILE`.
pub fn host_roots() -> Vec<CertificateDer<'static>> {
    // A certificate that cannot be read is left out, which can only make a client trust fewer servers.
    rustls_native_certs::load_native_certs().certs
}

/// The settings of a client that trusts `roots` and nothing else.
pub fn client_config(roots: &[CertificateDer<'static>]) -> ClientConfig {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots.iter().cloned());
    ClientConfig::builder_with_provider(cryptography().into())
        .with_safe_default_protocol_versions()
        .expect("the provider has the default versions")
        .with_root_certificates(store)
        .with_no_client_auth()
}
