//! The operator's own proxies, from the variables that curl reads.

use std::io;
use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::Uri;
use hyper::header::HeaderValue;
use percent_encoding::percent_decode_str;
use shutfast_api::Error;
use shutfast_policy::{Destination, Host};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const MAX_HEAD_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct UpstreamProxies {
    http: Option<UpstreamProxy>,
    https: Option<UpstreamProxy>,
    /// The entries of `no_proxy`.
    exempt: Vec<String>,
}

#[derive(Clone)]
pub struct UpstreamProxy {
    address: Destination,
    pub authorization: Option<HeaderValue>,
}

impl UpstreamProxies {
    pub fn from_environment() -> Result<Self, Error> {
        Ok(Self {
            http: UpstreamProxy::from_variable("http_proxy")?,
            https: UpstreamProxy::from_variable("https_proxy")?,
            exempt: read_no_proxy(),
        })
    }

    pub fn is_used(&self) -> bool {
        self.http.is_some() || self.https.is_some()
    }

    pub fn proxy_for(&self, destination: &Destination, is_tls: bool) -> Option<UpstreamProxy> {
        if self.exempt.iter().any(|entry| exempts(entry, destination)) {
            return None;
        }
        if is_tls {
            self.https.clone()
        } else {
            self.http.clone()
        }
    }
}

/// Reads a variable by its lower-case name, or else its upper-case one. A value that is blank or not UTF-8 is skipped.
fn read_variable(name: &str) -> Option<String> {
    for name in [name.to_owned(), name.to_ascii_uppercase()] {
        if let Ok(value) = std::env::var(name)
            && !value.trim().is_empty()
        {
            return Some(value);
        }
    }
    None
}

fn read_no_proxy() -> Vec<String> {
    let no_proxy = read_variable("no_proxy").unwrap_or_default();
    no_proxy
        .split([',', ' '])
        .filter(|entry| !entry.is_empty())
        .map(str::to_ascii_lowercase)
        .collect()
}

fn is_loopback(host: &Host) -> bool {
    match host {
        Host::Name(name) => name == "localhost" || name.ends_with(".localhost"),
        Host::Address(address) => address.is_loopback(),
    }
}

/// Whether an entry of `no_proxy` covers the destination. An entry that cannot be parsed covers nothing.
fn exempts(entry: &str, destination: &Destination) -> bool {
    if entry == "*" {
        return true;
    }
    if let Some((network, prefix_length)) = entry.split_once('/')
        && let Host::Address(address) = &destination.host
    {
        return is_in_subnet(*address, network, prefix_length);
    }
    let entry = entry.trim_start_matches(['*', '.']);
    let Ok(exempt) = Destination::parse(entry, destination.port) else {
        return false;
    };
    let covers_host = match (&exempt.host, &destination.host) {
        (Host::Name(parent), Host::Name(name)) => {
            format!(".{name}").ends_with(&format!(".{parent}"))
        }
        (exempt, requested) => exempt == requested,
    };
    covers_host && exempt.port == destination.port
}

fn is_in_subnet(address: IpAddr, network: &str, prefix_length: &str) -> bool {
    let differing_bits = match (network.parse(), address) {
        (Ok(IpAddr::V4(network)), IpAddr::V4(address)) => {
            u128::from(network.to_bits() ^ address.to_bits()) << 96
        }
        (Ok(IpAddr::V6(network)), IpAddr::V6(address)) => network.to_bits() ^ address.to_bits(),
        _ => return false,
    };
    prefix_length
        .parse()
        .is_ok_and(|length| differing_bits.leading_zeros() >= length)
}

impl UpstreamProxy {
    /// The proxy that the environment names for one server. A variable that does not apply to it is not parsed.
    pub fn for_server(server: &Uri) -> Result<Option<Self>, Error> {
        // A host that cannot be parsed matches no entry.
        if let Ok(destination) = Destination::of_url(&server.to_string()) {
            let is_exempt = |entry: &String| exempts(entry, &destination);
            if is_loopback(&destination.host) || read_no_proxy().iter().any(is_exempt) {
                return Ok(None);
            }
        }
        match server.scheme_str() {
            Some("https") => Self::from_variable("https_proxy"),
            _ => Self::from_variable("http_proxy"),
        }
    }

    /// The proxy in `variable`, or else in `all_proxy`.
    fn from_variable(variable: &str) -> Result<Option<Self>, Error> {
        for name in [variable, "all_proxy"] {
            if let Some(url) = read_variable(name) {
                return Self::parse(&name.to_ascii_uppercase(), url.trim()).map(Some);
            }
        }
        Ok(None)
    }

    /// The error names `setting`, and does not quote the URL, which may hold a password.
    pub fn parse(setting: &str, url: &str) -> Result<Self, Error> {
        let unusable = |cause| {
            let message = format!("the upstream proxy in {setting} cannot be used: {cause}");
            Error::invalid(
                message,
                "write http://[USER:PASSWORD@]HOST:PORT, or unset it",
            )
        };
        let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
        if !scheme.eq_ignore_ascii_case("http") {
            return Err(unusable("only an http:// proxy is supported"));
        }
        let (user, authority) = match rest.rsplit_once('@') {
            Some((user, authority)) => (Some(user), authority),
            None => (None, rest),
        };
        let authorization = user.map(|user| {
            let encoded = BASE64_STANDARD.encode(percent_decode_str(user).collect::<Vec<_>>());
            HeaderValue::try_from(format!("Basic {encoded}")).expect("base64 is fit for a header")
        });
        Ok(Self {
            address: Destination::parse(authority.trim_end_matches('/'), 80).map_err(unusable)?,
            authorization,
        })
    }

    pub async fn connect(&self) -> io::Result<TcpStream> {
        let socket = TcpStream::connect(self.address.to_string()).await;
        socket.map_err(|error| {
            io::Error::other(format!("the upstream proxy did not answer: {error}"))
        })
    }

    /// Sends CONNECT on a new connection to this proxy, and reads the response's head.
    pub async fn open_tunnel(&self, socket: &mut TcpStream, to: &Destination) -> io::Result<()> {
        let mut request = format!("CONNECT {to} HTTP/1.1\r\nHost: {to}\r\n").into_bytes();
        if let Some(authorization) = &self.authorization {
            request.extend([b"Proxy-Authorization: ", authorization.as_bytes(), b"\r\n"].concat());
        }
        request.extend(b"\r\n");
        socket.write_all(&request).await?;
        // The head is read a byte at a time, since what follows the blank line is the server's.
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_HEAD_BYTES {
            head.push(socket.read_u8().await?);
        }
        let status = String::from_utf8_lossy(&head)
            .split([' ', '\r'])
            .nth(1)
            .map(str::parse::<u16>);
        match status {
            Some(Ok(200..300)) if head.ends_with(b"\r\n\r\n") => Ok(()),
            Some(Ok(status)) => Err(io::Error::other(format!(
                "the upstream proxy answered {status}"
            ))),
            _ => Err(io::Error::other("the upstream proxy's answer is not HTTP")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_is_read_as_curl_reads_it() {
        for (entry, exempt, proxied) in [
            (".corp.test", "corp.test", "mycorp.test"),
            ("corp.test", "a.corp.test", "corp.test.other"),
            ("corp.test:8443", "corp.test:8443", "corp.test"),
            ("10.0.0.0/8", "10.9.9.9", "11.0.0.1"),
            ("fd00::/8", "[fd12::1]", "[fe80::1]"),
        ] {
            let is_exempt = |host| exempts(entry, &Destination::parse(host, 443).unwrap());
            assert!(is_exempt(exempt) && !is_exempt(proxied), "{entry}");
        }
    }
}
