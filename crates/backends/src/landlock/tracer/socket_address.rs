//! The address that a workload gives a socket, and the file name that stands for it.
//!
//! The kernel remembers the name that a socket was bound to. The address is spelt out in that name, so the tracer
//! keeps no table of sockets.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use libc::{AF_INET, AF_INET6, AF_UNIX};
use rustix::io::{Errno, Result};

/// The size of `struct sockaddr_un`, which is the largest address.
pub(super) const MAX_ADDRESS_BYTES: usize = 110;
const MAX_NAME_BYTES: usize = 107;
const INTERNET_MARK: u8 = b'i';
const UNIX_MARK: u8 = b'u';
/// A file's name can hold neither a slash nor a NUL.
const ESCAPES: [(u8, u8); 2] = [(b'/', 1), (0, 2)];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum SocketAddress {
    Internet(SocketAddr),
    /// A path, or an abstract name, which begins with a NUL.
    Unix(Vec<u8>),
}

impl SocketAddress {
    /// Reads a `struct sockaddr`.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let (family, rest) = bytes.split_first_chunk().ok_or(Errno::INVAL)?;
        let internet = |ip: Option<IpAddr>| {
            let port = u16::from_be_bytes(*rest.first_chunk().ok_or(Errno::INVAL)?);
            Ok(Self::Internet(SocketAddr::new(
                ip.ok_or(Errno::INVAL)?,
                port,
            )))
        };
        match i32::from(u16::from_ne_bytes(*family)) {
            AF_INET => internet(field::<4>(rest, 2).map(IpAddr::from)),
            AF_INET6 => internet(field::<16>(rest, 6).map(IpAddr::from)),
            AF_UNIX if rest.starts_with(&[0]) => Ok(Self::Unix(rest.into())),
            AF_UNIX => Ok(Self::Unix(
                rest.iter().copied().take_while(|byte| *byte != 0).collect(),
            )),
            _ => Err(Errno::AFNOSUPPORT),
        }
    }

    /// Writes a `struct sockaddr`.
    pub fn to_bytes(&self) -> Vec<u8> {
        let family = |family: i32| (family as u16).to_ne_bytes();
        match self {
            Self::Internet(SocketAddr::V4(address)) => [
                &family(AF_INET)[..],
                &address.port().to_be_bytes(),
                &address.ip().octets(),
                &[0; 8],
            ]
            .concat(),
            Self::Internet(SocketAddr::V6(address)) => [
                &family(AF_INET6)[..],
                &address.port().to_be_bytes(),
                &[0; 4],
                &address.ip().octets(),
                &[0; 4],
            ]
            .concat(),
            Self::Unix(name) if name.is_empty() || name.starts_with(&[0]) => {
                [&family(AF_UNIX)[..], name].concat()
            }
            Self::Unix(path) => [&family(AF_UNIX)[..], path, &[0]].concat(),
        }
    }

    /// The name to bind the real socket to. The longest Unix names lose their last two bytes.
    pub fn to_file_name(&self) -> Vec<u8> {
        let mut name = match self {
            Self::Internet(address) => [&[INTERNET_MARK], address.to_string().as_bytes()].concat(),
            Self::Unix(name) => [&[UNIX_MARK], &escaped(name)[..]].concat(),
        };
        name.truncate(MAX_NAME_BYTES);
        name
    }

    /// `None` unless [`Self::to_file_name`] made the name.
    pub fn from_file_name(name: &[u8]) -> Option<Self> {
        match name.split_first()? {
            (&INTERNET_MARK, text) => std::str::from_utf8(text)
                .ok()?
                .parse()
                .ok()
                .map(Self::Internet),
            (&UNIX_MARK, text) => {
                let plain = |byte: &u8| {
                    ESCAPES
                        .iter()
                        .find(|(_, escape)| escape == byte)
                        .map_or(*byte, |(plain, _)| *plain)
                };
                Some(Self::Unix(text.iter().map(plain).collect()))
            }
            _ => None,
        }
    }

    /// A peer's address as a socket of this family sees it.
    pub fn in_family_of(self, own: IpAddr) -> Self {
        let Self::Internet(peer) = self else {
            return self;
        };
        let ip = match (own, peer.ip()) {
            (IpAddr::V4(_), IpAddr::V6(_)) => Ipv4Addr::LOCALHOST.into(),
            (IpAddr::V6(_), IpAddr::V4(ip)) => ip.to_ipv6_mapped().into(),
            (_, same_family) => same_family,
        };
        Self::Internet(SocketAddr::new(ip, peer.port()))
    }

    /// The address as one end of a connection has it, where "any address" is loopback.
    pub fn connected(self) -> Self {
        match self {
            Self::Internet(address) if address.ip().is_unspecified() => {
                Self::Internet(SocketAddr::new(loopback_like(address.ip()), address.port()))
            }
            other => other,
        }
    }
}

pub(super) fn loopback_like(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(ip) if ip.to_ipv4_mapped().is_some() => {
            Ipv4Addr::LOCALHOST.to_ipv6_mapped().into()
        }
        IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
    }
}

pub(super) fn escaped(name: &[u8]) -> Vec<u8> {
    let escape = |byte: &u8| {
        ESCAPES
            .iter()
            .find(|(plain, _)| plain == byte)
            .map_or(*byte, |(_, escape)| *escape)
    };
    name.iter().map(escape).collect()
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_survives_both_forms() {
        let internet = ["127.0.0.1:80", "[::]:65535"]
            .map(|text| SocketAddress::Internet(text.parse().unwrap()));
        let unix = [&b"/tmp/a b/../socket"[..], b"\0name\0\0"]
            .map(|name| SocketAddress::Unix(name.into()));
        for address in internet.into_iter().chain(unix) {
            let name = address.to_file_name();
            assert!(!name.contains(&b'/') && !name.contains(&0), "{address:?}");
            assert_eq!(
                SocketAddress::from_file_name(&name).as_ref(),
                Some(&address)
            );
            assert_eq!(SocketAddress::parse(&address.to_bytes()), Ok(address));
        }
    }

    #[test]
    fn a_short_or_unknown_address_is_refused() {
        assert_eq!(
            SocketAddress::parse(&[AF_INET as u8, 0, 0, 80, 127]),
            Err(Errno::INVAL)
        );
        assert_eq!(
            SocketAddress::parse(&[40, 0, 0, 0]),
            Err(Errno::AFNOSUPPORT)
        );
    }
}
