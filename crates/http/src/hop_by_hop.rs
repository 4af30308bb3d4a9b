//! The headers that concern one connection, and that a proxy must not pass on.

use hyper::{HeaderMap, header};

const HOP_BY_HOP_HEADERS: [&str; 8] = [
    "connection",
    "expect",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "upgrade",
];

/// Removes the standard hop-by-hop headers, and those that `Connection` names.
pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let mut listed = Vec::new();
    for value in headers.get_all(header::CONNECTION) {
        // A value that is not ASCII is not a list of header names.
        if let Ok(names) = value.to_str() {
            listed.extend(names.split(',').map(|name| name.trim().to_owned()));
        }
    }
    for name in listed.iter().map(String::as_str).chain(HOP_BY_HOP_HEADERS) {
        headers.remove(name);
    }
}
