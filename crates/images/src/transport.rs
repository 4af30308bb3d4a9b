//! Sends a pull's requests, and decides where they may go.
//!
//! A registry chooses its redirects and its token service, and a tenant may choose the registry. So every URL is
//! judged here, before anything is dialled.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use shutfast_api::text::quoted;
use shutfast_api::{Code, Error};
use shutfast_http::{
    BlockingClient, BodyReader, ConnectionSettings, Request, Response, Uri, header, is_loopback,
    parse_url,
};
use shutfast_policy::{Destination, HostRule};

/// For an answer's head, for a whole document, and for each piece of a layer.
pub(crate) const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REDIRECTS: usize = 10;
const CONNECTIONS: ConnectionSettings = ConnectionSettings {
    connect_timeout: Duration::from_secs(30),
    keep_idle: Some(Duration::from_secs(5)),
};

pub(crate) struct RegistryTransport {
    /// For a tenant, the only hosts that need not be public. The store's own user may reach any.
    private_hosts: Option<Vec<HostRule>>,
    registry_is_loopback: bool,
    /// By scheme, host and port.
    clients: HashMap<String, BlockingClient>,
}

pub(crate) struct RegistryAnswer {
    pub response: Response<BodyReader>,
    /// Whether it came from the server that was asked, and not from one that a redirect named.
    pub is_from_origin: bool,
}

pub(crate) fn registry_failure(message: String) -> Error {
    Error::new(
        Code::IsolationUnavailable,
        message,
        "check the registry's name and this host's network, and try again",
    )
}

/// A URL's path and query may hold a signature, so a message names only this part.
pub(crate) fn origin_of(url: &Uri) -> String {
    let authority = url.authority().map_or("", |authority| authority.as_str());
    format!(
        "{}://{}",
        url.scheme_str().unwrap_or_default(),
        authority.to_ascii_lowercase()
    )
}

impl RegistryTransport {
    pub fn new(registry: &Uri, private_hosts: Option<Vec<HostRule>>) -> Self {
        Self {
            private_hosts,
            registry_is_loopback: is_loopback(registry),
            clients: HashMap::new(),
        }
    }

    /// Follows redirects. Once one leaves the first server, the credentials are gone for good.
    pub fn send(&mut self, mut request: Request<Vec<u8>>) -> Result<RegistryAnswer, Error> {
        let first = origin_of(request.uri());
        let mut is_from_origin = true;
        for _ in 0..=MAX_REDIRECTS {
            let origin = origin_of(request.uri());
            let sent = self
                .client_for(request.uri())?
                .send(request.clone(), Some(ANSWER_TIMEOUT));
            let response = sent
                .map_err(|error| registry_failure(format!("{origin} did not answer: {error}")))?;
            if !matches!(response.status().as_u16(), 301..=303 | 307 | 308) {
                return Ok(RegistryAnswer {
                    response,
                    is_from_origin,
                });
            }
            let location = response.headers().get(header::LOCATION);
            let next =
                location.and_then(|location| join_url(request.uri(), location.to_str().ok()?));
            let next = next
                .ok_or_else(|| registry_failure(format!("{origin} redirected to no usable URL")))?;
            if origin_of(&next) != first {
                is_from_origin = false;
                request.headers_mut().remove(header::AUTHORIZATION);
                request.body_mut().clear();
            }
            *request.uri_mut() = next;
        }
        Err(registry_failure(format!(
            "{first} redirected more than {MAX_REDIRECTS} times"
        )))
    }

    fn client_for(&mut self, url: &Uri) -> Result<&BlockingClient, Error> {
        let origin = origin_of(url);
        if !self.clients.contains_key(&origin) {
            let client = BlockingClient::at_addresses(url, self.judge(url)?, CONNECTIONS);
            let client = client.map_err(|error| {
                registry_failure(format!("{origin} cannot be reached: {error}"))
            })?;
            self.clients.insert(origin.clone(), client);
        }
        Ok(&self.clients[&origin])
    }

    /// Returns the only addresses that may be dialled for the URL, or `None` if any may be.
    fn judge(&self, url: &Uri) -> Result<Option<Vec<SocketAddr>>, Error> {
        let origin = origin_of(url);
        let is_local = self.registry_is_loopback && is_loopback(url);
        if url.scheme_str() != Some("https") && !is_local {
            return Err(Error::new(
                Code::Denied,
                format!(
                    "the registry pointed to {}, which has no TLS",
                    quoted(&origin)
                ),
                "use a registry whose redirects and token service use https",
            ));
        }
        let Some(private_hosts) = &self.private_hosts else {
            return Ok(None);
        };
        let destination = Destination::of_url(&origin).map_err(|cause| {
            registry_failure(format!("{} cannot be reached: {cause}", quoted(&origin)))
        })?;
        if private_hosts.iter().any(|rule| rule.allows(&destination)) {
            return Ok(None);
        }
        let Some(public) = shutfast_egress::public_addresses(&destination.host) else {
            return Err(Error::new(
                Code::Denied,
                format!("{destination} is not a public address"),
                "if it is meant to be reached, the operator must list it in the tenant's registries.private_hosts",
            ));
        };
        let with_port = |address| SocketAddr::new(address, destination.port);
        Ok(Some(public.into_iter().map(with_port).collect()))
    }
}

fn join_url(base: &Uri, location: &str) -> Option<Uri> {
    let scheme = base.scheme_str()?;
    let whole = if location.starts_with("//") {
        format!("{scheme}:{location}")
    } else if location.starts_with('/') {
        format!("{}{location}", origin_of(base))
    } else if location.split(['/', '?']).next()?.contains(':') {
        location.to_owned()
    } else {
        let (folder, _) = base.path().rsplit_once('/')?;
        format!("{}{folder}/{location}", origin_of(base))
    };
    parse_url(&whole)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every host here is an address or `localhost`, so nothing is looked up or dialled.
    fn is_allowed(registry: &str, private_hosts: Option<&str>, url: &str) -> bool {
        let rules = private_hosts.map(|hosts| {
            hosts
                .split_whitespace()
                .map(|rule| rule.parse().unwrap())
                .collect()
        });
        let transport = RegistryTransport::new(&parse_url(registry).unwrap(), rules);
        transport.judge(&parse_url(url).unwrap()).is_ok()
    }

    #[test]
    fn a_tenant_reaches_a_private_address_only_if_it_is_listed() {
        for host in [
            "169.254.169.254",
            "10.0.0.5",
            "[fd00:ec2::254]",
            "[::ffff:10.0.0.5]",
            "localhost",
        ] {
            let url = format!("https://{host}/token");
            assert!(
                !is_allowed("https://a.test", Some("10.0.0.6"), &url),
                "{host}"
            );
            assert!(is_allowed("https://a.test", Some(host), &url), "{host}");
            assert!(is_allowed("https://a.test", None, &url), "{host}");
        }
        assert!(!is_allowed(
            "https://a.test",
            Some(""),
            "https://2130706433/"
        ));
        assert!(!is_allowed(
            "https://a.test",
            Some("10.0.0.5:5000"),
            "https://10.0.0.5:22/"
        ));
    }

    #[test]
    fn plain_http_is_only_for_a_registry_on_loopback() {
        assert!(is_allowed(
            "http://localhost:5000",
            None,
            "http://127.0.0.1:5001/"
        ));
        assert!(!is_allowed(
            "http://localhost:5000",
            None,
            "http://10.0.0.5/"
        ));
        assert!(!is_allowed(
            "https://a.test",
            None,
            "http://127.0.0.1:5001/"
        ));
    }

    #[test]
    fn a_redirect_may_be_relative() {
        let base = parse_url("https://a.test/v2/x/blobs/sha256:1?q").unwrap();
        let joined = |location| join_url(&base, location).map(|url| url.to_string());
        assert_eq!(joined("/b?c=d:e").unwrap(), "https://a.test/b?c=d:e");
        assert_eq!(joined("//b.test/c").unwrap(), "https://b.test/c");
        assert_eq!(joined("c").unwrap(), "https://a.test/v2/x/blobs/c");
        assert_eq!(joined("file:///etc/passwd"), None);
    }
}
