//! Reads and names the server's own cookies.

use axum::http::{HeaderMap, header};

/// Browsers let no other host set a cookie whose name has this prefix. It needs TLS and `Path=/`.
const HOST_ONLY_PREFIX: &str = "__Host-";

pub(crate) fn cookie_name(name: &str, is_host_only: bool) -> String {
    let prefix = if is_host_only { HOST_ONLY_PREFIX } else { "" };
    format!("{prefix}{name}")
}

/// Whether a `NAME=VALUE` has this name, with or without the prefix.
pub(crate) fn is_cookie_named(cookie: &[u8], name: &str) -> bool {
    let given = cookie.split(|byte| *byte == b'=').next();
    let given = given.unwrap_or_default().trim_ascii();
    let bare = given.strip_prefix(HOST_ONLY_PREFIX.as_bytes());
    bare.unwrap_or(given) == name.as_bytes()
}

/// Each `NAME=VALUE` that a request has. Other programs' cookies need not be text.
pub(crate) fn cookies(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let lines = headers.get_all(header::COOKIE).iter();
    let all = lines.flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
    all.map(<[u8]>::trim_ascii)
}

pub(crate) fn cookie_values<'a>(
    headers: &'a HeaderMap,
    name: &'a str,
) -> impl Iterator<Item = &'a str> {
    cookies(headers).filter_map(move |cookie| {
        let (given, value) = std::str::from_utf8(cookie).ok()?.split_once('=')?;
        (given == name).then_some(value)
    })
}
