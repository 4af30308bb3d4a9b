//! Secrets' values, and the placeholders that code has instead. No error here quotes a value.

use std::io::{self, Read};
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::HeaderMap;
use hyper::header::HeaderValue;
use shutfast_policy::text::{quoted, without_bom};
use shutfast_policy::{Destination, Network, Refusal, Secret, SecretSource};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::CertificateDer;

use crate::tls::{self, Authority};

const MOST_VALUE_BYTES: usize = 16 << 10;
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
pub(crate) struct Secrets {
    held: Vec<Held>,
    authority: Option<CertificateDer<'static>>,
}

struct Held {
    name: String,
    secret: Secret,
    placeholder: String,
    value: String,
    acceptor: TlsAcceptor,
}

fn read_value(name: &str, source: &SecretSource) -> Result<String, Refusal> {
    let mut bytes = Vec::new();
    let (place, read) = match source {
        SecretSource::File(path) => (
            format!("the file {}", quoted(&path.to_string_lossy())),
            std::fs::File::open(path).and_then(|file| {
                file.take(4 * MOST_VALUE_BYTES as u64)
                    .read_to_end(&mut bytes)
            }),
        ),
        SecretSource::Variable(variable) => {
            bytes = std::env::var_os(variable)
                .unwrap_or_default()
                .into_encoded_bytes();
            // It may be the value, given by mistake.
            let is_a_name = variable
                .bytes()
                .all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
            (
                if is_a_name {
                    format!("the variable {}", quoted(variable))
                } else {
                    "the variable".into()
                },
                Ok(0),
            )
        }
    };
    let text = without_bom(&bytes);
    let cause = match (read, text.trim_ascii()) {
        (Err(error), _) => format!("cannot be read: {error}"),
        (_, []) => "is empty or not set".into(),
        (_, value) if value.len() > MOST_VALUE_BYTES => "is over 16K".into(),
        (_, value) if !value.iter().all(|byte| (b' '..=b'~').contains(byte)) => {
            "is not one line of ASCII".into()
        }
        (_, value) => return Ok(String::from_utf8_lossy(value).into_owned()),
    };
    let message = format!(
        "nothing ran: {place}, for the secret {}, {cause}",
        quoted(name)
    );
    Err(Refusal::invalid(
        message,
        "put the secret's value there, and nothing else",
    ))
}

impl Secrets {
    pub fn read(network: &Network) -> Result<Self, Refusal> {
        if network.secrets.is_empty() {
            return Ok(Self::default());
        }
        let failed = |error: io::Error| {
            Refusal::unavailable(
                format_args!("could not make the secrets' certificates: {error}"),
                "try again",
            )
        };
        let (authority, mut held) = (Authority::new().map_err(failed)?, Vec::new());
        for (name, secret) in &network.secrets {
            let random =
                getrandom::u64().map_err(|error| failed(io::Error::other(error.to_string())))?;
            held.push(Held {
                name: name.clone(),
                secret: secret.clone(),
                placeholder: format!("shutfast-placeholder-{random:016x}"),
                value: read_value(name, &secret.source)?,
                acceptor: authority.impersonate(&secret.host.host).map_err(failed)?,
            });
        }
        Ok(Self {
            held,
            authority: Some(authority.certificate()),
        })
    }

    pub fn authorities(&self) -> Option<String> {
        self.authority.as_ref().map(tls::bundle)
    }

    pub fn environment(&self, authorities: &Path) -> impl Iterator<Item = (String, String)> {
        let trust = TRUST_VARIABLES
            .into_iter()
            .filter(|_| self.authority.is_some());
        let trust = trust.map(|name| (name.into(), authorities.to_string_lossy().into_owned()));
        trust.chain(
            self.held
                .iter()
                .map(|held| (held.name.clone(), held.placeholder.clone())),
        )
    }

    fn bound_to(&self, destination: &Destination) -> impl Iterator<Item = &Held> {
        self.held
            .iter()
            .filter(move |held| held.secret.host == *destination)
    }

    pub fn names_for(&self, destination: &Destination) -> Vec<String> {
        self.bound_to(destination)
            .map(|held| held.name.clone())
            .collect()
    }

    /// Present only for a host that a secret is bound to.
    pub fn acceptor_for(&self, destination: &Destination) -> Option<TlsAcceptor> {
        self.bound_to(destination)
            .next()
            .map(|held| held.acceptor.clone())
    }

    /// For a request that is about to go down a verified TLS connection to `destination`.
    pub fn put_in(&self, headers: &mut HeaderMap, destination: &Destination) {
        for held in self.bound_to(destination) {
            // Once, so that a request cannot be made to grow.
            let Some(header) = headers.get_mut(&held.secret.header) else {
                continue;
            };
            let replace = |text: &str| text.replacen(&held.placeholder, &held.value, 1);
            let given = String::from_utf8_lossy(header.as_bytes());
            // As git and pip send a password.
            let basic = given
                .split_at_checked(6)
                .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic "));
            let decoded = basic
                .into_iter()
                .flat_map(|(_, encoded)| BASE64_STANDARD.decode(encoded.trim()));
            let filled = match decoded.flat_map(String::from_utf8).next() {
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
