//! Hosts, and the rules that allow them. Each host has one spelling, so comparing text is safe.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use shutfast_api::text::quoted;

const DEFAULT_PORTS: [u16; 2] = [80, 443];
const MAX_NAME_BYTES: usize = 253;
const MAX_LABEL_BYTES: usize = 63;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Host {
    /// A DNS name, in lower case and with no final dot.
    Name(String),
    /// An IP address. An IPv4-mapped IPv6 address is held as IPv4.
    Address(IpAddr),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
}

/// One entry of an allow-list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostRule {
    pub host: Host,
    /// The rule allows every name beneath `host`, and not `host` itself.
    pub is_wildcard: bool,
    port: Option<u16>,
}

impl FromStr for Host {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bare = text
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'))
            .unwrap_or(text);
        if let Ok(address) = bare.parse::<Ipv6Addr>() {
            return Ok(Self::Address(address.to_canonical()));
        }
        if let Ok(address) = text.parse::<Ipv4Addr>() {
            return Ok(Self::Address(address.into()));
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let is_label = |label: &str| {
            (1..=MAX_LABEL_BYTES).contains(&label.len())
                && label
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        let last = name.rsplit('.').next().unwrap_or_default();
        if !name.is_ascii() {
            Err("a name that is not ASCII must be written in punycode")
        } else if name.len() > MAX_NAME_BYTES || !name.split('.').all(is_label) {
            Err("it is not a host's name or address")
        } else if last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit()) {
            // Resolvers read 2130706433, 127.1 and 0x7f.0.0.1 as addresses.
            Err("an IPv4 address must be four plain numbers")
        } else {
            Ok(Self::Name(name))
        }
    }
}

pub(crate) fn host_and_port(text: &str) -> Result<(Host, Option<u16>), &'static str> {
    if text.contains('@') {
        return Err("it has a user name or password in it");
    } else if text.contains('/') {
        return Err("it is a URL or a range, not a host");
    }
    let has_port = |host: &str| host.ends_with(']') || !host.contains([':', '[']);
    let Some((host, port)) = text.rsplit_once(':').filter(|(host, _)| has_port(host)) else {
        return Ok((text.parse()?, None));
    };
    match port.parse() {
        Ok(number @ 1..) if !port.starts_with('+') => Ok((host.parse()?, Some(number))),
        _ => Err("its port is not a number from 1 to 65535"),
    }
}

impl Destination {
    pub fn parse(authority: &str, default_port: u16) -> Result<Self, &'static str> {
        host_and_port(authority).map(|(host, port)| Self {
            host,
            port: port.unwrap_or(default_port),
        })
    }

    /// Where an `http` or `https` URL leads.
    pub fn of_url(url: &str) -> Result<Self, &'static str> {
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
        match &*scheme.to_ascii_lowercase() {
            _ if !url.bytes().all(|byte| byte.is_ascii_graphic()) => {
                Err("it has a space or is not ASCII")
            }
            "http" => Self::parse(authority, 80),
            "https" => Self::parse(authority, 443),
            _ => Err("it does not start with https:// or http://"),
        }
    }

    /// The rule that would allow this destination.
    pub fn grant(&self) -> HostRule {
        let is_default_port =
            matches!(self.host, Host::Name(_)) && DEFAULT_PORTS.contains(&self.port);
        HostRule {
            host: self.host.clone(),
            is_wildcard: false,
            port: (!is_default_port).then_some(self.port),
        }
    }
}

impl HostRule {
    pub fn allows(&self, destination: &Destination) -> bool {
        let is_port = match self.port {
            Some(port) => port == destination.port,
            None => DEFAULT_PORTS.contains(&destination.port),
        };
        self.names(&destination.host) && is_port
    }

    pub(crate) fn port(&self) -> Option<u16> {
        self.port
    }

    /// Whether it is about this host, on any port.
    pub(crate) fn names(&self, host: &Host) -> bool {
        match (&self.host, host) {
            (Host::Name(parent), Host::Name(name)) if self.is_wildcard => name
                .strip_suffix(parent)
                .is_some_and(|rest| rest.ends_with('.')),
            (own, asked) => own == asked,
        }
    }

    /// Whether it allows something that `narrower` names. There, no port means every port.
    pub(crate) fn overlaps(&self, narrower: &Self) -> bool {
        let shares_host = match self.host == narrower.host {
            true => self.is_wildcard == narrower.is_wildcard,
            false => self.names(&narrower.host) || narrower.names(&self.host),
        };
        let has_port = |port| {
            self.port
                .map_or(DEFAULT_PORTS.contains(&port), |own| own == port)
        };
        shares_host && narrower.port.is_none_or(has_port)
    }
}

impl FromStr for HostRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let given = text.trim();
        let (rest, is_wildcard) = given
            .strip_prefix("*.")
            .map_or((given, false), |rest| (rest, true));
        let cause = match host_and_port(rest) {
            _ if rest.contains('*') => "`*.` can only come first, before a name",
            Ok((Host::Address(_), _)) if is_wildcard => "`*.` goes with a name, not an address",
            Ok((host, port)) => {
                return Ok(Self {
                    host,
                    is_wildcard,
                    port,
                });
            }
            Err(cause) => cause,
        };
        Err(format!(
            "{} cannot be allowed: {cause}; write api.example.com, *.example.com or 192.0.2.7:8443",
            quoted(text.rsplit('@').next().unwrap_or_default())
        ))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Address(IpAddr::V4(address)) => address.fmt(f),
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

impl fmt::Display for HostRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let wildcard = if self.is_wildcard { "*." } else { "" };
        write!(f, "{wildcard}{}", self.host)?;
        if let Some(port) = self.port {
            write!(f, ":{port}")?;
        }
        Ok(())
    }
}

impl Serialize for Destination {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl Serialize for HostRule {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for HostRule {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(rule: &str, asked: &str) -> bool {
        let rule: HostRule = rule.parse().unwrap();
        Destination::parse(asked, 443).is_ok_and(|destination| rule.allows(&destination))
    }

    #[test]
    fn a_rule_allows_its_own_host_and_ports_only() {
        for (rule, allowed, blocked) in [
            ("Example.COM.", "example.com:80", "example.com:8080"),
            ("example.com", "EXAMPLE.com.", "notexample.com"),
            ("example.com", "example.com", "example.com.evil.test"),
            ("example.com:8443", "example.com:8443", "example.com:443"),
            ("*.example.com", "a.b.example.com", "example.com"),
            ("*.example.com", "a.example.com", "aexample.com"),
            ("192.0.2.7", "[::ffff:c000:207]:80", "192.0.2.70"),
            ("2001:db8::1", "[2001:DB8:0::1]", "[2001:db8::1]:22"),
            (" [::1]:81 ", "[0::1]:81", "127.0.0.1:81"),
        ] {
            assert!(allows(rule, allowed) && !allows(rule, blocked), "{rule}");
        }
    }

    #[test]
    fn an_address_in_disguise_is_not_a_name() {
        for text in [
            "2130706433",
            "127.1",
            "0x7f.0.0.1",
            "0177.0.0.1",
            "1.2.3.0X4",
            "127.0.0.1.",
            "fe80::1%lo",
        ] {
            assert!(text.parse::<Host>().is_err(), "{text}");
        }
    }

    #[test]
    fn each_mistake_in_a_rule_is_named() {
        for (text, named) in [
            ("https://example.com", "URL"),
            ("10.0.0.0/8", "range"),
            ("*", "only come first"),
            ("a.*.com", "only come first"),
            ("*.10.0.0.1", "not an address"),
            ("example.com:0", "port"),
            ("bücher.example", "punycode"),
            ("", "not a host"),
            ("a b", "not a host"),
        ] {
            assert!(
                text.parse::<HostRule>().unwrap_err().contains(named),
                "{text}"
            );
        }
    }
}
