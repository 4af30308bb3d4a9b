//! Finds a host's addresses in `/etc/hosts`, or else in DNS.

use std::ffi::{CStr, c_char, c_int};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, TYPE};

/// The most that a DNS message over TCP can hold.
const MAX_ANSWER_BYTES: usize = 65_535;

unsafe extern "C" {
    /// Asks the servers in `/etc/resolv.conf`, with its search list and timeouts. It loads no module.
    fn res_search(
        name: *const c_char,
        class: c_int,
        kind: c_int,
        answer: *mut u8,
        size: c_int,
    ) -> c_int;
}

/// Empty if the name is unknown, or no server answered.
pub(super) fn addresses_of(name: &CStr) -> io::Result<Vec<IpAddr>> {
    let text = name.to_string_lossy();
    if let Ok(literal) = text.parse() {
        return Ok(vec![literal]);
    }
    let table = match std::fs::read("/etc/hosts") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        read => read?,
    };
    let mut found = listed_in(&String::from_utf8_lossy(&table), &text);
    if found.is_empty() {
        found = ask_dns(name, TYPE::A)?;
        found.extend(ask_dns(name, TYPE::AAAA)?);
    }
    Ok(found)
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

fn ask_dns(name: &CStr, kind: TYPE) -> io::Result<Vec<IpAddr>> {
    let mut answer = vec![0; MAX_ANSWER_BYTES];
    // SAFETY: the name ends in a NUL, and the buffer has the size that is passed. Each thread has its own resolver.
    let length = unsafe {
        res_search(
            name.as_ptr(),
            CLASS::IN as c_int,
            u16::from(kind).into(),
            answer.as_mut_ptr(),
            answer.len() as c_int,
        )
    };
    let Ok(length) = usize::try_from(length) else {
        return Ok(Vec::new());
    };
    answer.truncate(length);
    let packet = Packet::parse(&answer).map_err(|_| io::ErrorKind::InvalidData)?;
    let addresses = packet
        .answers
        .iter()
        .filter_map(|record| match &record.rdata {
            RData::A(record) => Some(Ipv4Addr::from(record.address).into()),
            RData::AAAA(record) => Some(Ipv6Addr::from(record.address).into()),
            _ => None,
        });
    Ok(addresses.collect())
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
