//! Secrets' values, and the placeholders that the workload has instead. No error here quotes a value.

use std::io;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::HeaderMap;
use hyper::header::HeaderValue;
use shutfast_api::Error;
use shutfast_api::decoding::read_text;
use shutfast_api::text::quoted;
use shutfast_policy::{Destination, Network, Secret, SecretSource};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::CertificateDer;

use crate::tls::{self, InstanceAuthority};

const MAX_VALUE_BYTES: usize = 16 << 10;
/// Where OpenSSL, requests, curl, git, pip, Node.js and the AWS clients look for authorities.
const TRUST_VARIABLES: [&str; 7] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "AWS_CA_BUNDLE",
];

#[derive(Default)]
pub(crate) struct ProxySecrets {
    loaded: Vec<LoadedSecret>,
    /// The certificate of the authority behind each `acceptor`. There is none if there are no secrets.
    authority: Option<CertificateDer<'static>>,
}

struct LoadedSecret {
    name: String,
    secret: Secret,
    placeholder: String,
    value: String,
    /// The TLS server that the workload meets in origin of the secret's host.
    acceptor: TlsAcceptor,
}

fn is_variable_name(text: &str) -> bool {
    text.bytes()
        .all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'))
}

fn read_value(name: &str, source: &SecretSource) -> Result<String, Error> {
    let origin = match source {
        SecretSource::File(path) => format!("the file {}", quoted(&path.to_string_lossy())),
        SecretSource::Variable(variable) if is_variable_name(variable) => {
            format!("the variable {}", quoted(variable))
        }
        // The name is not quoted, because it may be the value, given by mistake.
        SecretSource::Variable(_) => "the variable".into(),
    };
    let text = match source {
        // UTF-16 and line ends make a file larger than its value.
        SecretSource::File(path) => read_text(path, 4 * MAX_VALUE_BYTES),
        SecretSource::Variable(variable) => {
            let value = std::env::var_os(variable).unwrap_or_default();
            Ok(value.to_string_lossy().into_owned())
        }
    };
    let cause = match text.as_deref().map(str::trim_ascii) {
        Err(error) if error.kind() == io::ErrorKind::FileTooLarge => "is over 16K".into(),
        Err(error) => format!("cannot be read: {error}"),
        Ok("") => "is empty or not set".into(),
        Ok(value) if value.len() > MAX_VALUE_BYTES => "is over 16K".into(),
        Ok(value) if !value.bytes().all(|byte| (b' '..=b'~').contains(&byte)) => {
            "is not one line of ASCII".into()
        }
        Ok(value) => return Ok(value.to_owned()),
    };
    let message = format!(
        "nothing ran: {origin}, for the secret {}, {cause}",
        quoted(name)
    );
    Err(Error::invalid(
        message,
        "put the secret's value there, and nothing else",
    ))
}

impl ProxySecrets {
    pub fn read(network: &Network) -> Result<Self, Error> {
        if network.secrets.is_empty() {
            return Ok(Self::default());
        }
        let failed = |error: io::Error| {
            Error::unavailable(
                format_args!("could not make the secrets' certificates: {error}"),
                "try again",
            )
        };
        let authority = InstanceAuthority::new().map_err(failed)?;
        let mut loaded = Vec::new();
        for (name, secret) in &network.secrets {
            let random =
                getrandom::u64().map_err(|error| failed(io::Error::other(error.to_string())))?;
            loaded.push(LoadedSecret {
                name: name.clone(),
                secret: secret.clone(),
                placeholder: format!("shutfast-placeholder-{random:016x}"),
                value: read_value(name, &secret.source)?,
                acceptor: authority.acceptor_for(&secret.host.host).map_err(failed)?,
            });
        }
        Ok(Self {
            loaded,
            authority: Some(authority.certificate()),
        })
    }

    pub fn authorities(&self) -> Option<String> {
        self.authority.as_ref().map(tls::bundle)
    }

    /// The variables that hold the placeholders, and those that make clients trust the file `authorities`.
    pub fn environment(&self, authorities: &Path) -> Vec<(String, String)> {
        let mut variables = Vec::new();
        if self.authority.is_some() {
            for name in TRUST_VARIABLES {
                variables.push((name.into(), authorities.to_string_lossy().into_owned()));
            }
        }
        for loaded in &self.loaded {
            variables.push((loaded.name.clone(), loaded.placeholder.clone()));
        }
        variables
    }

    fn bound_to(&self, destination: &Destination) -> impl Iterator<Item = &LoadedSecret> {
        self.loaded
            .iter()
            .filter(move |loaded| loaded.secret.host == *destination)
    }

    pub fn names_for(&self, destination: &Destination) -> Vec<String> {
        self.bound_to(destination)
            .map(|loaded| loaded.name.clone())
            .collect()
    }

    /// Returns `None` unless a secret is bound to the destination.
    pub fn acceptor_for(&self, destination: &Destination) -> Option<TlsAcceptor> {
        self.bound_to(destination)
            .next()
            .map(|loaded| loaded.acceptor.clone())
    }

    /// Replaces placeholders with values, in a request that is about to go down a verified TLS connection to
    /// `destination`.
    pub fn substitute(&self, headers: &mut HeaderMap, destination: &Destination) {
        for loaded in self.bound_to(destination) {
            // Only the first placeholder of the first header is replaced, so that a request cannot be made to grow.
            let Some(header) = headers.get_mut(&loaded.secret.header) else {
                continue;
            };
            let replace = |text: &str| text.replacen(&loaded.placeholder, &loaded.value, 1);
            let given = String::from_utf8_lossy(header.as_bytes());
            let filled = match basic_credentials(&given) {
                Some(credentials) => {
                    format!("Basic {}", BASE64_STANDARD.encode(replace(&credentials)))
                }
                None => replace(&given),
            };
            *header = HeaderValue::from_bytes(filled.as_bytes())
                .expect("both parts were fit for a header");
            header.set_sensitive(true);
        }
    }
}

/// Decodes a header of the Basic scheme, in which git and pip send a password.
fn basic_credentials(header: &str) -> Option<String> {
    let (scheme, encoded) = header.split_once(' ')?;
    if !scheme.eq_ignore_ascii_case("basic") {
        return None;
    }
    // A header that does not decode is treated as any other text.
    let decoded = BASE64_STANDARD.decode(encoded.trim()).ok()?;
    String::from_utf8(decoded).ok()
}
