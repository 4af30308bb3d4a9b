//! The server's TLS certificate, which is read again when its files change.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use shutfast_api::Error;
use shutfast_api::decoding::read_text;
use shutfast_api::text::quoted;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

const MAX_PEM_BYTES: usize = 1 << 20;

pub(crate) struct ServerCertificate {
    files: PemFiles,
    acceptor: RwLock<TlsAcceptor>,
    /// What the files held when they were last read, whether or not it could be used.
    last_read: Mutex<Result<PemTexts, Error>>,
}

struct PemFiles {
    chain: PathBuf,
    key: PathBuf,
}

#[derive(Clone, PartialEq)]
struct PemTexts {
    chain: String,
    key: String,
}

impl ServerCertificate {
    pub fn load(chain: &Path, key: &Path) -> Result<Self, Error> {
        let files = PemFiles {
            chain: chain.into(),
            key: key.into(),
        };
        let texts = files.read()?;
        Ok(Self {
            acceptor: RwLock::new(files.acceptor(&texts)?),
            last_read: Mutex::new(Ok(texts)),
            files,
        })
    }

    pub fn acceptor(&self) -> TlsAcceptor {
        self.acceptor.read().clone()
    }

    /// Takes up a renewed certificate. The old one stays while the files are missing or do not match, as they
    /// may be in the middle of a renewal. This blocks.
    pub fn refresh(&self) {
        let mut last_read = self.last_read.lock();
        let texts = self.files.read();
        if texts == *last_read {
            return;
        }
        last_read.clone_from(&texts);
        match texts.and_then(|texts| self.files.acceptor(&texts)) {
            Ok(acceptor) => {
                *self.acceptor.write() = acceptor;
                tracing::info!("a new certificate is in use");
            }
            Err(error) => tracing::warn!("the old certificate stays: {}", error.message),
        }
    }
}

impl PemFiles {
    fn read(&self) -> Result<PemTexts, Error> {
        Ok(PemTexts {
            chain: read_text(&self.chain, MAX_PEM_BYTES).map_err(|error| self.bad_chain(error))?,
            key: read_text(&self.key, MAX_PEM_BYTES).map_err(|error| self.bad_key(error))?,
        })
    }

    fn acceptor(&self, texts: &PemTexts) -> Result<TlsAcceptor, Error> {
        let chain = CertificateDer::pem_slice_iter(texts.chain.as_bytes())
            .collect::<Result<Vec<_>, _>>()
            .map_err(|error| self.bad_chain(error))?;
        // The parser's error is left out, because it may quote the key.
        let key = PrivateKeyDer::from_pem_slice(texts.key.as_bytes())
            .map_err(|_| self.bad_key("it holds no private key"))?;
        ServerConfig::builder_with_provider(shutfast_http::tls::cryptography().into())
            .with_safe_default_protocol_versions()
            .and_then(|config| config.with_no_client_auth().with_single_cert(chain, key))
            .map(|config| Arc::new(config).into())
            .map_err(|error| self.bad_chain(error))
    }

    fn bad_chain(&self, cause: impl Display) -> Error {
        unusable("tls_certificate", &self.chain, cause)
    }

    fn bad_key(&self, cause: impl Display) -> Error {
        unusable("tls_key", &self.key, cause)
    }
}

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
