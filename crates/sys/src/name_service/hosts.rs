//! Finds a host's addresses in `/etc/hosts`, or else in DNS.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

use super::dns;

/// Empty if the name is unknown. Addresses to which there is a route come first.
pub(super) fn addresses_of(name: &str) -> io::Result<Vec<IpAddr>> {
    if let Ok(literal) = name.parse() {
        return Ok(vec![literal]);
    }
    let table = read_settings("/etc/hosts")?;
    let mut found = listed_in(&String::from_utf8_lossy(&table), name);
    if found.is_empty() {
        found = dns::search(name, &read_settings("/etc/resolv.conf")?)?;
    }
    found.sort_by_cached_key(|address| !has_route(*address));
    Ok(found)
}

/// As for the C library, a file that is missing or closed to this user has no settings.
fn read_settings(path: &str) -> io::Result<Vec<u8>> {
    use io::ErrorKind::{NotFound, PermissionDenied};
    match std::fs::read(path) {
        Err(error) if matches!(error.kind(), NotFound | PermissionDenied) => Ok(Vec::new()),
        read => read,
    }
}

/// Connecting a datagram socket chooses a route, and sends nothing.
fn has_route(address: IpAddr) -> bool {
    const DISCARD_PORT: u16 = 9;
    let any: IpAddr = match address {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    UdpSocket::bind((any, 0)).is_ok_and(|socket| socket.connect((address, DISCARD_PORT)).is_ok())
}

fn listed_in(table: &str, name: &str) -> Vec<IpAddr> {
    let mut found = Vec::new();
    for line in table.lines() {
        let entry = line.split('#').next().unwrap_or_default();
        let mut words = entry.split_whitespace();
        let Some(Ok(address)) = words.next().map(str::parse) else {
            continue;
        };
        if words.any(|listed| listed.eq_ignore_ascii_case(name)) {
            found.push(address);
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_of_hosts_is_read_as_the_c_library_reads_it() {
        let table =
            "# 10.0.0.1 db\n10.0.0.2\tother DB # old\r\nnonsense db\n::2 db\n10.0.0.3 db.example\n";
        let expected = ["10.0.0.2", "::2"].map(|text| text.parse::<IpAddr>().unwrap());
        assert_eq!(listed_in(table, "db"), expected);
        assert!(listed_in(table, "old").is_empty());
    }
}
