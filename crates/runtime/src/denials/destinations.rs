//! Finds the host and port that a failed connection was for.

use std::net::{IpAddr, Ipv4Addr};

use shutfast_policy::{Destination, Host};

use super::failure::{FailedRun, after};

const HTTPS_PORT: u16 = 443;
/// What programs print just before the host.
#[rustfmt::skip]
const BEFORE_HOST: [&str; 24] = [
    "resolve host: ", "resolve host address ", "resolve hostname ", "to resolve '", "not resolve '", "resolving '",
    "(host=", "EAI_AGAIN ", "ENOTFOUND ", "ECONNREFUSED ", "ENETUNREACH ", "connect EACCES ", "UnknownHostException: ",
    "Unknown host ", "lookup ", "dial tcp ", "connect to host ", "onnect to ", "Connecting to ", "host name ",
    "server at ", "bad address ", "TCP connection to ", "getaddrinfo for ",
];
const SOCKET_CALLS: [&str; 4] = [
    "connect((",
    "create_connection((",
    "gethostbyname(",
    "getaddrinfo(",
];
/// A cloud's metadata service hands out credentials.
const METADATA_ADDRESSES: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
    IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)),
];

/// The host that the output names, or else the only one that the request's URLs name.
pub(super) fn wanted(run: &FailedRun, line: &str) -> Option<Destination> {
    let other_lines = run.lines.iter().rev().map(String::as_str);
    let named = [line].into_iter().chain(other_lines).find_map(named_in);
    let urls = || run.texts().flat_map(urls_in);
    match named {
        Some((host, Some(port))) => Some(Destination { host, port }),
        Some((host, None)) => {
            let port = urls()
                .find(|url| url.host == host)
                .map_or(HTTPS_PORT, |url| url.port);
            Some(Destination { host, port })
        }
        None => {
            let in_request = || only_url_in(run.request).or_else(|| socket_address_in(run.request));
            urls_in(line).next().or_else(in_request)
        }
    }
}

fn named_in(line: &str) -> Option<(Host, Option<u16>)> {
    BEFORE_HOST.iter().find_map(|marker| {
        let rest = after(line, marker)?.trim_start_matches(['\'', '"', '‘']);
        let (word, rest) = rest.split_at(authority_length(rest));
        let found = Destination::parse(word.trim_end_matches([':', '.']), 0).ok()?;
        // Prose such as "connect to server" names no host.
        if matches!(&found.host, Host::Name(name) if !name.contains('.') && name != "localhost") {
            return None;
        }
        let port = Some(found.port).filter(|port| *port != 0);
        Some((found.host, port.or_else(|| port_in(rest))))
    })
}

/// As in `port 80` and `port=80`.
fn port_in(text: &str) -> Option<u16> {
    let digits = after(text, " port")?.strip_prefix([' ', '='])?;
    let digits = digits.split(|c: char| !c.is_ascii_digit()).next()?;
    digits.parse().ok().filter(|port| *port != 0)
}

fn authority_length(text: &str) -> usize {
    let is_part = |c: char| c.is_ascii_alphanumeric() || ".-_:[]".contains(c);
    text.find(|c| !is_part(c)).unwrap_or(text.len())
}

pub(super) fn urls_in(text: &str) -> impl Iterator<Item = Destination> {
    text.match_indices("://").filter_map(|(at, separator)| {
        let port = match &text[..at] {
            before if before.ends_with("https") => HTTPS_PORT,
            before if before.ends_with("http") => 80,
            _ => return None,
        };
        let rest = &text[at + separator.len()..];
        let end = rest.find(['/', ' ', '\'', '"', '\n']).unwrap_or(rest.len());
        // A user and a password stay out of the note.
        let authority = rest[..end].rsplit('@').next()?;
        Destination::parse(&authority[..authority_length(authority)], port).ok()
    })
}

fn only_url_in(text: &str) -> Option<Destination> {
    let mut urls = urls_in(text);
    let first = urls.next()?;
    urls.all(|other| other == first).then_some(first)
}

/// As in Python's `connect(("host", 5432))`.
fn socket_address_in(code: &str) -> Option<Destination> {
    let rest = SOCKET_CALLS.iter().find_map(|call| after(code, call))?;
    let (host, rest) = rest.strip_prefix(['\'', '"'])?.split_once(['\'', '"'])?;
    let digits = rest
        .trim_start_matches([',', ' '])
        .split(|c: char| !c.is_ascii_digit())
        .next()?;
    let port = digits
        .parse()
        .ok()
        .filter(|port| *port != 0)
        .unwrap_or(HTTPS_PORT);
    Some(Destination {
        host: host.parse().ok()?,
        port,
    })
}

pub(super) fn is_loopback(host: &Host) -> bool {
    match host {
        Host::Name(name) => name == "localhost" || name.ends_with(".localhost"),
        Host::Address(address) => address.is_loopback() || address.is_unspecified(),
    }
}

/// Whether this entry of an allow-list would open a metadata service.
pub(crate) fn is_metadata_grant(entry: &str) -> bool {
    Destination::parse(entry, HTTPS_PORT).is_ok_and(|allowed| is_metadata_service(&allowed.host))
}

pub(super) fn is_metadata_service(host: &Host) -> bool {
    match host {
        Host::Name(name) => name.starts_with("metadata.") || name.starts_with("instance-data."),
        Host::Address(address) if METADATA_ADDRESSES.contains(address) => true,
        Host::Address(IpAddr::V4(address)) => address.is_link_local(),
        Host::Address(IpAddr::V6(address)) => {
            address.is_unicast_link_local() || address.segments()[..2] == [0xfd00, 0xec2]
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_is_found_in_each_programs_words() {
        for (line, port) in [
            ("curl: (6) Could not resolve host: a.test", None),
            ("wget: unable to resolve host address ‘a.test’", None),
            (
                "HTTPSConnectionPool(host='a.test', port=8443): Max retries exceeded",
                Some(8443),
            ),
            (
                "Failed to connect to a.test port 81 after 0 ms: Couldn't connect to server",
                Some(81),
            ),
            (
                "Connecting to a.test:81... failed: Network is unreachable.",
                Some(81),
            ),
            (
                "dial tcp: lookup a.test on [::1]:53: connection refused",
                None,
            ),
            (
                "java.net.UnknownHostException: a.test: Temporary failure",
                None,
            ),
            (
                "connection to server at \"a.test\" (::1), port 5432 failed",
                Some(5432),
            ),
        ] {
            assert_eq!(
                named_in(line),
                Some((Host::Name("a.test".into()), port)),
                "{line}"
            );
        }
        assert_eq!(named_in("Couldn't connect to server"), None);
    }

    #[test]
    fn a_password_in_a_url_is_left_out() {
        let found = only_url_in("get('https://me:word@a.test:8443/x')").unwrap();
        assert_eq!(found.to_string(), "a.test:8443");
    }

    #[test]
    fn metadata_services_are_recognised() {
        for host in [
            "169.254.169.254",
            "fd00:ec2::254",
            "metadata.google.internal",
        ] {
            assert!(is_metadata_service(&host.parse().unwrap()), "{host}");
        }
    }
}
