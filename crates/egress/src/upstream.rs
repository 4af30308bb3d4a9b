//! The operator's own proxy, from the variables that curl reads.

use std::io;
use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::HeaderValue;
use percent_encoding::percent_decode_str;
use shutfast_api::Error;
use shutfast_policy::{Destination, Host};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const MAX_ANSWER_BYTES: usize = 16 << 10;

#[derive(Default)]
pub(crate) struct Upstream {
    plain: Option<Hop>,
    tls: Option<Hop>,
    exempt: Vec<String>,
}

#[derive(Clone)]
pub(crate) struct Hop {
    address: Destination,
    pub authorization: Option<HeaderValue>,
}

impl Upstream {
    pub fn from_environment() -> Result<Self, Error> {
        let variable = |name: &str| {
            let values = [name.to_owned(), name.to_ascii_uppercase()]
                .into_iter()
                .flat_map(std::env::var);
            values.into_iter().find(|value| !value.trim().is_empty())
        };
        let hop = |name| {
            let found = [name, "all_proxy"]
                .into_iter()
                .find_map(|name| Some((name, variable(name)?)));
            found
                .map(|(name, url)| Hop::parse(name, url.trim()))
                .transpose()
        };
        let exempt = variable("no_proxy")
            .unwrap_or_default()
            .to_ascii_lowercase();
        let exempt = exempt
            .split([',', ' '])
            .filter(|entry| !entry.is_empty())
            .map(Into::into)
            .collect();
        Ok(Self {
            plain: hop("http_proxy")?,
            tls: hop("https_proxy")?,
            exempt,
        })
    }

    pub fn is_used(&self) -> bool {
        self.plain.is_some() || self.tls.is_some()
    }

    pub fn hop(&self, destination: &Destination, is_tls: bool) -> Option<Hop> {
        let is_exempt = self.exempt.iter().any(|entry| exempts(entry, destination));
        if is_tls { &self.tls } else { &self.plain }
            .clone()
            .filter(|_| !is_exempt)
    }
}

fn exempts(entry: &str, destination: &Destination) -> bool {
    if let (Some((first, bits)), Host::Address(address)) =
        (entry.split_once('/'), &destination.host)
    {
        let differing = match (first.parse(), address) {
            (Ok(IpAddr::V4(first)), IpAddr::V4(address)) => {
                u128::from(first.to_bits() ^ address.to_bits()) << 96
            }
            (Ok(IpAddr::V6(first)), IpAddr::V6(address)) => first.to_bits() ^ address.to_bits(),
            _ => return false,
        };
        return bits
            .parse()
            .is_ok_and(|bits| differing.leading_zeros() >= bits);
    }
    let covers = |named: Destination| match (&named.host, &destination.host) {
        _ if named.port != destination.port => false,
        (Host::Name(parent), Host::Name(name)) => {
            format!(".{name}").ends_with(&format!(".{parent}"))
        }
        (named, asked) => named == asked,
    };
    entry == "*"
        || Destination::parse(entry.trim_start_matches(['*', '.']), destination.port)
            .is_ok_and(covers)
}

impl Hop {
    /// The error does not quote the URL, which may hold a password.
    fn parse(variable: &str, url: &str) -> Result<Self, Error> {
        let refuse = |cause| {
            let message = format!(
                "the upstream proxy in {} cannot be used: {cause}",
                variable.to_ascii_uppercase()
            );
            Error::invalid(
                message,
                "write http://[USER:PASSWORD@]HOST:PORT, or unset it",
            )
        };
        let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
        if !scheme.eq_ignore_ascii_case("http") {
            return Err(refuse("only an http:// proxy is supported"));
        }
        let (user, authority) = rest
            .rsplit_once('@')
            .map_or((None, rest), |(user, rest)| (Some(user), rest));
        let authorization = user.map(|user| {
            let encoded = BASE64_STANDARD.encode(percent_decode_str(user).collect::<Vec<_>>());
            HeaderValue::try_from(format!("Basic {encoded}")).expect("base64 is fit for a header")
        });
        Ok(Self {
            address: Destination::parse(authority.trim_end_matches('/'), 80).map_err(refuse)?,
            authorization,
        })
    }

    pub async fn connect(&self) -> io::Result<TcpStream> {
        let socket = TcpStream::connect(self.address.to_string()).await;
        socket.map_err(|error| {
            io::Error::other(format!("the upstream proxy did not answer: {error}"))
        })
    }

    pub async fn open_tunnel(&self, socket: &mut TcpStream, to: &Destination) -> io::Result<()> {
        let mut request = format!("CONNECT {to} HTTP/1.1\r\nHost: {to}\r\n").into_bytes();
        if let Some(authorization) = &self.authorization {
            request.extend([b"Proxy-Authorization: ", authorization.as_bytes(), b"\r\n"].concat());
        }
        request.extend(b"\r\n");
        socket.write_all(&request).await?;
        // A byte at a time, since what follows the blank line is the server's.
        let mut answer = Vec::new();
        while !answer.ends_with(b"\r\n\r\n") && answer.len() < MAX_ANSWER_BYTES {
            answer.push(socket.read_u8().await?);
        }
        let status = String::from_utf8_lossy(&answer)
            .split([' ', '\r'])
            .nth(1)
            .map(str::parse::<u16>);
        match status {
            Some(Ok(200..300)) if answer.ends_with(b"\r\n\r\n") => Ok(()),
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
