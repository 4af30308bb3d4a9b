//! `server.sandbox_domain`: the name beneath which each port of a sandbox has a host of its own.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use shutfast_api::text::quoted;

use crate::hosts::{Host, host_and_port};

const LOCALHOST: &str = "localhost";

/// A domain as clients reach it, which may be through a reverse proxy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SandboxDomain {
    /// In lower case, with no final dot.
    pub name: String,
    /// Absent if it is the scheme's own.
    pub port: Option<u16>,
    pub is_https: bool,
}

impl SandboxDomain {
    /// The domain of a server that has none in its config.
    pub fn localhost(port: Option<u16>, is_https: bool) -> Self {
        Self::new(LOCALHOST.into(), port, is_https)
    }

    fn new(name: String, port: Option<u16>, is_https: bool) -> Self {
        let default_port = if is_https { 443 } else { 80 };
        Self {
            name,
            port: port.filter(|port| *port != default_port),
            is_https,
        }
    }

    pub fn scheme(&self) -> &'static str {
        if self.is_https { "https" } else { "http" }
    }

    /// The name, with the port if it needs one.
    pub fn authority(&self) -> String {
        match self.port {
            Some(port) => format!("{}:{port}", self.name),
            None => self.name.clone(),
        }
    }

    /// What comes before the domain in a name that is beneath it.
    pub fn subdomain_of<'a>(&self, name: &'a str) -> Option<&'a str> {
        name.strip_suffix(&self.name)?.strip_suffix('.')
    }
}

impl FromStr for SandboxDomain {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let given = text.trim().to_ascii_lowercase();
        let (scheme, rest) = given.split_once("://").unwrap_or(("", &given));
        let rest = rest.trim_end_matches('/').trim_start_matches("*.");
        let cause = match (scheme, host_and_port(rest)) {
            (_, Err(cause)) => cause,
            (_, Ok((Host::Address(_), _))) => "an address has no names beneath it",
            ("http" | "https", Ok((Host::Name(name), port))) => {
                return Ok(Self::new(name, port, scheme == "https"));
            }
            ("", Ok((Host::Name(name), port))) => {
                let is_local = name.rsplit('.').next() == Some(LOCALHOST);
                return Ok(Self::new(name, port, !is_local));
            }
            _ => "its scheme is not https or http",
        };
        Err(format!(
            "{} is not a domain: {cause}; write one like sandboxes.example.net",
            quoted(text)
        ))
    }
}

impl fmt::Display for SandboxDomain {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}://{}", self.scheme(), self.authority())
    }
}

impl Serialize for SandboxDomain {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for SandboxDomain {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.parse().map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_domain_is_read_as_people_write_it() {
        for (text, meant) in [
            ("Boxes.Example.NET.", "https://boxes.example.net"),
            (" *.example.net:443 ", "https://example.net"),
            ("https://*.example.net:8443/", "https://example.net:8443"),
            ("http://boxes.internal", "http://boxes.internal"),
            ("localhost:7878", "http://localhost:7878"),
        ] {
            assert_eq!(text.parse::<SandboxDomain>().unwrap().to_string(), meant);
        }
        for text in ["", "10.0.0.1", "ftp://a.net", "a.net/path", "a.net:0"] {
            assert!(text.parse::<SandboxDomain>().is_err(), "{text}");
        }
    }

    #[test]
    fn only_a_whole_label_is_beneath_a_domain() {
        let domain: SandboxDomain = "example.net".parse().unwrap();
        assert_eq!(domain.subdomain_of("80-a.example.net"), Some("80-a"));
        assert_eq!(domain.subdomain_of("badexample.net"), None);
        assert_eq!(domain.subdomain_of("example.net"), None);
    }
}
