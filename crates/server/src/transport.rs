//! Where the server listens, its TLS certificate, and its webhook.

use std::fmt::Display;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use shutfast_api::Error;
use shutfast_api::decoding::read_text;
use shutfast_api::text::quoted;
use shutfast_policy::ServerSettings;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::webhook::Webhook;

const MAX_PEM_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(crate) struct Transport {
    pub address: SocketAddr,
    pub tls: Option<TlsAcceptor>,
    pub webhook: Option<Arc<Webhook>>,
}

impl Transport {
    pub fn new(settings: &ServerSettings, listen_flag: Option<SocketAddr>) -> Result<Self, Error> {
        let address = listen_flag.unwrap_or(settings.listen);
        let tls = match (&settings.tls_certificate, &settings.tls_key) {
            (Some(chain), Some(key)) => Some(acceptor(chain, key)?),
            (None, None)
                if address.ip().to_canonical().is_loopback() || settings.allow_plain_http =>
            {
                None
            }
            (None, None) => {
                return Err(Error::invalid(
                    format!(
                        "{address} is not loopback, and without TLS tokens would cross the network in the clear"
                    ),
                    "set tls_certificate and tls_key under [server], or allow_plain_http = true behind a proxy that does TLS",
                ));
            }
            _ => {
                return Err(Error::invalid(
                    "only one of server.tls_certificate and server.tls_key is set",
                    "set both",
                ));
            }
        };
        Ok(Self {
            address,
            tls,
            webhook: Webhook::new(settings)?,
        })
    }

    /// The transport after a reload, which can change all but the address and whether there is TLS.
    pub fn reloaded(
        &self,
        settings: &ServerSettings,
        listen_flag: Option<SocketAddr>,
    ) -> Result<Self, Error> {
        let next = Self::new(settings, listen_flag)?;
        if next.address != self.address || next.tls.is_some() != self.tls.is_some() {
            return Err(Error::invalid(
                "a reload cannot change server.listen, or turn TLS on or off",
                "restart the server",
            ));
        }
        Ok(next)
    }
}

fn acceptor(chain_file: &Path, key_file: &Path) -> Result<TlsAcceptor, Error> {
    fn unusable(setting: &str, file: &Path, cause: impl Display) -> Error {
        let message = format!(
            "server.{setting}: {} cannot be used: {cause}",
            quoted(&file.to_string_lossy())
        );
        Error::invalid(
            message,
            "give a PEM certificate chain, and its PEM key with no passphrase",
        )
    }
    let read = |setting, file| {
        let text =
            read_text(file, MAX_PEM_BYTES).map_err(|error| unusable(setting, file, error))?;
        Ok(text.into_bytes())
    };
    let chain = CertificateDer::pem_slice_iter(&read("tls_certificate", chain_file)?)
        .collect::<Result<Vec<_>, _>>();
    let chain = chain.map_err(|error| unusable("tls_certificate", chain_file, error))?;
    // The parser's error is left out, because it may quote the key.
    let key = PrivateKeyDer::from_pem_slice(&read("tls_key", key_file)?);
    let key = key.map_err(|_| unusable("tls_key", key_file, "it holds no private key"))?;
    ServerConfig::builder_with_provider(shutfast_http::tls::cryptography().into())
        .with_safe_default_protocol_versions()
        .and_then(|config| config.with_no_client_auth().with_single_cert(chain, key))
        .map(|config| Arc::new(config).into())
        .map_err(|error| unusable("tls_certificate", chain_file, error))
}
