//! What the host's resolver and routing table say about a name or an address.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs, UdpSocket};

use shutfast_policy::Host;

use crate::addresses::is_public;

/// Looks a name up. It is [`resolve`], except in tests.
pub(crate) type NameResolver = Box<dyn Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync>;

pub(crate) fn is_localhost(name: &str) -> bool {
    name.rsplit('.').next() == Some("localhost")
}

/// Names under `localhost` and `invalid` are answered without a lookup, as RFC 6761 says.
pub(crate) fn resolve(name: &str) -> io::Result<Vec<IpAddr>> {
    if is_localhost(name) {
        return Ok(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]);
    }
    if name.rsplit('.').next() == Some("invalid") {
        return Err(io::ErrorKind::NotFound.into());
    }
    let found = (name, 0).to_socket_addrs()?;
    Ok(found.map(|address| address.ip()).collect())
}

/// Those of a host's addresses that are public and not this machine's, or `None` if it has only others.
/// A name that cannot be looked up has no addresses, and only an upstream proxy can reach it.
pub fn public_addresses(host: &Host) -> Option<Vec<IpAddr>> {
    let found = match host {
        Host::Address(address) => vec![*address],
        Host::Name(name) => resolve(name).unwrap_or_default(),
    };
    let canonical = found.iter().map(IpAddr::to_canonical);
    let public: Vec<_> = canonical
        .filter(|address| is_public(*address) && !is_this_machine(*address))
        .collect();
    (found.is_empty() || !public.is_empty()).then_some(public)
}

/// Whether `address` is one of this machine's own. Even a public one leads to its services from inside any firewall.
pub(crate) fn is_this_machine(address: IpAddr) -> bool {
    use io::ErrorKind::{AddrNotAvailable, HostUnreachable, NetworkUnreachable};
    match source_address_for(address) {
        Ok(source) => source == address,
        // Any other error leaves the question open, and the safe answer is yes.
        Err(error) => !matches!(
            error.kind(),
            AddrNotAvailable | NetworkUnreachable | HostUnreachable
        ),
    }
}

/// Connecting a UDP socket chooses a route, and sends nothing.
fn source_address_for(address: IpAddr) -> io::Result<IpAddr> {
    // For a local address, IPv6 chooses that same address as the source. IPv4 would choose the subnet's first, so the
    // socket is bound to the address: the kernel routes only from one of its own.
    let local = match address {
        IpAddr::V4(_) => address,
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((local, 0))?;
    socket.connect((address, 9))?;
    Ok(socket.local_addr()?.ip())
}
