//! What a sandbox may reach, the secrets that are sent for it, and where its packages come from.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use shutfast_api::text::quoted;
use shutfast_api::{Entrance, Error, PolicyOption, Size, Vocabulary, named_enum};

use crate::hosts::{Destination, HostRule};
use crate::validation::check_variable;

const MAX_RULES: usize = 10_000;
const MAX_SECRETS: usize = 100;
/// The proxy sets or removes these headers itself.
const NOT_FOR_SECRETS: [&str; 9] = [
    "host",
    "connection",
    "content-length",
    "expect",
    "keep-alive",
    "te",
    "transfer-encoding",
    "upgrade",
    "proxy-authorization",
];

named_enum! {
    PackageManager, "package manager" {
        Pip = "pip",
        Npm = "npm",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Network {
    pub allow: Vec<HostRule>,
    /// The secrets, by the variable in which code finds the placeholder.
    pub secrets: BTreeMap<String, Secret>,
    /// The most bytes that one instance may send and receive, added together.
    pub transfer: Size,
}

/// A credential that the proxy adds to requests. It says where the value is, since a policy never holds the value.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Secret {
    pub host: Destination,
    /// The header's name, in lower case.
    pub header: String,
    #[serde(skip)]
    pub source: SecretSource,
}

#[derive(Clone, Debug, PartialEq)]
pub enum SecretSource {
    File(PathBuf),
    Variable(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(
    deny_unknown_fields,
    default,
    expecting = "a table with pip_index or npm_registry"
)]
pub struct Packages {
    pub pip_index: Option<String>,
    pub npm_registry: Option<String>,
}

impl Default for Network {
    fn default() -> Self {
        Self {
            allow: Vec::new(),
            secrets: BTreeMap::new(),
            transfer: Size(16 << 30),
        }
    }
}

impl Network {
    pub fn allows(&self, destination: &Destination) -> bool {
        self.allow.iter().any(|rule| rule.allows(destination))
    }

    pub fn secret_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.secrets
            .values()
            .filter_map(|secret| match &secret.source {
                SecretSource::File(path) => Some(path),
                SecretSource::Variable(_) => None,
            })
    }

    /// The variables that hold a placeholder inside, or a value outside.
    pub fn secret_variables(&self) -> impl Iterator<Item = &String> {
        let sources = self
            .secrets
            .values()
            .filter_map(|secret| match &secret.source {
                SecretSource::Variable(name) => Some(name),
                SecretSource::File(_) => None,
            });
        self.secrets.keys().chain(sources)
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        if self.allow.len() > MAX_RULES || self.secrets.len() > MAX_SECRETS {
            let message =
                format!("there are over {MAX_RULES} allowed hosts, or over {MAX_SECRETS} secrets");
            return Err(Error::invalid(
                message,
                "use wildcards, or several profiles",
            ));
        }
        for (name, secret) in &self.secrets {
            self.require(
                &secret.host,
                &format!("the host of the secret {}", quoted(name)),
            )?;
        }
        Ok(())
    }

    /// Refuses a destination that is not on the allow-list. Naming a host elsewhere never allows it, so that the
    /// list says all that can be reached.
    pub(crate) fn require(&self, destination: &Destination, subject: &str) -> Result<(), Error> {
        if self.allows(destination) {
            return Ok(());
        }
        // Only a config file and Python can name a host without allowing it.
        let list = match Entrance::current().vocabulary() {
            Vocabulary::Keywords => PolicyOption::AllowHost.to_string(),
            Vocabulary::Flags | Vocabulary::ConfigKeys => "network.allow".into(),
        };
        let remedy = format!("add \"{}\" to {list}", destination.grant());
        Err(Error::invalid(
            format!("{subject} is not on the allow-list"),
            remedy,
        ))
    }
}

impl Secret {
    /// The header is `Authorization` unless one is given.
    pub fn new(
        name: &str,
        host: &str,
        header: Option<&str>,
        source: SecretSource,
    ) -> Result<Self, Error> {
        check_variable(name, "")?;
        let refuse = |what: &str, cause: &str, remedy: &str| {
            Error::invalid(
                format!(
                    "the {what} of the secret {} cannot be used: {cause}",
                    quoted(name)
                ),
                remedy,
            )
        };
        if ["PATH", "HOME", "USER", "LANG"].contains(&name)
            || name.to_ascii_lowercase().ends_with("_proxy")
        {
            return Err(refuse(
                "name",
                "every sandbox needs that variable",
                "choose another",
            ));
        }
        let host = Destination::parse(host.trim(), 443)
            .map_err(|cause| refuse("host", cause, "name one host, such as api.example.com"))?;
        let header = header
            .unwrap_or("authorization")
            .trim()
            .to_ascii_lowercase();
        let is_name = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        if header.is_empty() || !header.bytes().all(is_name) || NOT_FOR_SECRETS.contains(&&*header)
        {
            return Err(refuse(
                "header",
                "it is not one that carries a key",
                "name one such as X-Api-Key",
            ));
        }
        Ok(Self {
            host,
            header,
            source,
        })
    }
}
