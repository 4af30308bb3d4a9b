//! Looks a name up in DNS, through the C library's resolver, which loads no module.

use std::ffi::{CString, c_char, c_int};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::{io, ptr};

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, RCODE, TYPE};

const MAX_QUERY_BYTES: usize = 512;
/// The most that a DNS message over TCP can hold.
const MAX_ANSWER_BYTES: usize = 65_535;
const STANDARD_QUERY: c_int = 0;

unsafe extern "C" {
    fn res_mkquery(
        operation: c_int,
        name: *const c_char,
        class: c_int,
        kind: c_int,
        data: *const u8,
        data_size: c_int,
        record: *const u8,
        query: *mut u8,
        size: c_int,
    ) -> c_int;
    /// Asks the servers in `/etc/resolv.conf`, with its timeouts and retries.
    fn res_send(query: *const u8, query_size: c_int, answer: *mut u8, size: c_int) -> c_int;
}

enum DnsAnswer {
    /// The name exists, though it may have no address of this type.
    Addresses(Vec<IpAddr>),
    NoSuchName,
    ServerFailure,
}

/// The addresses of the first name in the search order that has any. Fails with `TimedOut` if a server did.
pub(super) fn search(name: &str, resolv_conf: &[u8]) -> io::Result<Vec<IpAddr>> {
    let mut has_server_failed = false;
    for candidate in search_order(name, resolv_conf) {
        let mut found = match ask(&candidate, TYPE::A)? {
            DnsAnswer::Addresses(addresses) => addresses,
            DnsAnswer::NoSuchName => continue,
            DnsAnswer::ServerFailure => {
                has_server_failed = true;
                continue;
            }
        };
        // Some servers mishandle this query, which must not lose the addresses already found.
        match ask(&candidate, TYPE::AAAA) {
            Ok(DnsAnswer::Addresses(addresses)) => found.extend(addresses),
            Err(error) if found.is_empty() => return Err(error),
            _ => {}
        }
        if !found.is_empty() {
            return Ok(found);
        }
    }
    if has_server_failed {
        return Err(io::ErrorKind::TimedOut.into());
    }
    Ok(Vec::new())
}

/// The names to try, as resolv.conf(5) orders them.
fn search_order(name: &str, resolv_conf: &[u8]) -> Vec<String> {
    if name.ends_with('.') {
        return vec![name.into()];
    }
    // The C library also skips the lines that it does not understand.
    let (settings, _) = resolv_conf::Config::parse_with_errors(resolv_conf);
    let domains = settings.get_last_search_or_domain();
    let mut names: Vec<String> = domains.map(|domain| format!("{name}.{domain}")).collect();
    if name.matches('.').count() >= settings.ndots as usize {
        names.insert(0, name.into());
    } else {
        names.push(name.into());
    }
    names
}

fn ask(name: &str, kind: TYPE) -> io::Result<DnsAnswer> {
    let name = CString::new(name)?;
    let mut query = [0; MAX_QUERY_BYTES];
    // SAFETY: the name ends in a NUL, and the buffer has the size that is passed. Each thread has its own resolver.
    let query_length = unsafe {
        res_mkquery(
            STANDARD_QUERY,
            name.as_ptr(),
            CLASS::IN as c_int,
            u16::from(kind).into(),
            ptr::null(),
            0,
            ptr::null(),
            query.as_mut_ptr(),
            query.len() as c_int,
        )
    };
    if query_length < 0 {
        // The name is too long, or has an empty label.
        return Ok(DnsAnswer::NoSuchName);
    }
    let mut answer = vec![0; MAX_ANSWER_BYTES];
    // SAFETY: both buffers have the sizes that are passed.
    let length = unsafe {
        res_send(
            query.as_ptr(),
            query_length,
            answer.as_mut_ptr(),
            answer.len() as c_int,
        )
    };
    let Ok(length) = usize::try_from(length) else {
        // The call also fails if every server reports a failure, and then leaves the last report in the buffer.
        return match simple_dns::header_buffer::rcode(&answer) {
            Ok(RCODE::ServerFailure) => Ok(DnsAnswer::ServerFailure),
            _ => Err(io::ErrorKind::TimedOut.into()),
        };
    };
    answer.truncate(length);
    let packet = Packet::parse(&answer).map_err(|_| io::ErrorKind::InvalidData)?;
    Ok(match packet.rcode() {
        RCODE::NoError => DnsAnswer::Addresses(addresses_in(&packet, kind)),
        RCODE::NameError => DnsAnswer::NoSuchName,
        _ => DnsAnswer::ServerFailure,
    })
}

/// Only records of the name that was asked for count, or of the name that its aliases lead to.
fn addresses_in(packet: &Packet, kind: TYPE) -> Vec<IpAddr> {
    let Some(question) = packet.questions.first() else {
        return Vec::new();
    };
    let mut owner = question.qname.to_string();
    let mut found = Vec::new();
    for record in &packet.answers {
        if record.class != CLASS::IN || !record.name.to_string().eq_ignore_ascii_case(&owner) {
            continue;
        }
        match (&record.rdata, kind) {
            (RData::CNAME(alias), _) => owner = alias.0.to_string(),
            (RData::A(data), TYPE::A) => found.push(Ipv4Addr::from(data.address).into()),
            (RData::AAAA(data), TYPE::AAAA) => found.push(Ipv6Addr::from(data.address).into()),
            _ => {}
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_with_few_dots_is_tried_in_the_search_domains_first() {
        let settings = b"nonsense\nsearch a.test b.test\noptions ndots:2 unknown\n";
        assert_eq!(
            search_order("db.x", settings),
            ["db.x.a.test", "db.x.b.test", "db.x"]
        );
        assert_eq!(
            search_order("db.x.y", settings),
            ["db.x.y", "db.x.y.a.test", "db.x.y.b.test"]
        );
        assert_eq!(search_order("db.", settings), ["db."]);
    }
}
