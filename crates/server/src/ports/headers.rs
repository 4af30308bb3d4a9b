//! Changes the headers that pass between a client and a sandbox's server.
//!
//! The server is told that it was reached at `localhost`, which passes a dev server's checks of `Host` and `Origin`.
//! It gets none of our credentials, and can set nothing for another host.

use axum::http::{HeaderMap, HeaderName, HeaderValue, header};
use shutfast_http::remove_hop_by_hop;
use shutfast_runtime::CONSOLE_COOKIE;

use crate::cookies::{cookies, is_cookie_named};

pub(super) const PORT_COOKIE: &str = "shutfast_port";
/// These route a request to a sandbox, or would tell its server another host than `Host` does.
const ROUTING_HEADERS: [&str; 7] = [
    "e2b-sandbox-id",
    "e2b-sandbox-port",
    "e2b-traffic-access-token",
    "forwarded",
    "x-forwarded-host",
    "x-forwarded-port",
    "x-forwarded-proto",
];
/// A workload may have a use of its own for these, so each is removed only if it holds a token of ours.
const TOKEN_HEADERS: [&str; 3] = ["authorization", "x-api-key", "x-access-token"];
/// The first would clear the cookies of the whole site. The others would command the browser or a reverse proxy to go
/// somewhere else, to send a file of its own machine, or to cache the answer.
const COMMAND_HEADERS: [&str; 7] = [
    "clear-site-data",
    "alt-svc",
    "x-accel-redirect",
    "x-sendfile",
    "x-accel-expires",
    "cdn-cache-control",
    "surrogate-control",
];
const LOOPBACK_NAMES: [&str; 5] = ["localhost", "127.0.0.1", "0.0.0.0", "[::1]", "[::]"];

/// Where the client finds the port.
pub(crate) struct PublicAddress {
    /// Absent if the request named the port in headers, and so came to the API's own origin.
    pub origin: Option<String>,
    /// What the client puts before each path.
    pub prefix: String,
}

pub(super) fn text_of<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

pub(super) fn is_websocket(headers: &HeaderMap) -> bool {
    text_of(headers, "upgrade").is_some_and(|kind| kind.eq_ignore_ascii_case("websocket"))
}

/// No other upgrade is passed on. After one to HTTP/2, later requests would go by unchanged.
fn keep_only_websocket(headers: &mut HeaderMap) {
    let is_upgrade = is_websocket(headers);
    remove_hop_by_hop(headers);
    if is_upgrade {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    }
}

pub(super) fn change_request(
    headers: &mut HeaderMap,
    address: &PublicAddress,
    port: u16,
    is_own_token: impl Fn(&str) -> bool,
) {
    keep_only_websocket(headers);
    let close = HeaderValue::from_static("close");
    headers.entry(header::CONNECTION).or_insert(close);
    for name in ROUTING_HEADERS {
        headers.remove(name);
    }
    for name in TOKEN_HEADERS.map(HeaderName::from_static) {
        change_each(headers, name, |value| {
            let text = String::from_utf8_lossy(value);
            let token = text.rsplit(' ').next().unwrap_or_default();
            (!is_own_token(token)).then(|| value.into())
        });
    }
    let theirs: Vec<_> = cookies(headers).filter(|it| !is_own_cookie(it)).collect();
    let theirs = theirs.join(&b"; "[..]);
    headers.remove(header::COOKIE);
    if !theirs.is_empty() {
        append(headers, header::COOKIE, &theirs);
    }

    let host = format!("localhost:{port}");
    headers.remove(header::HOST);
    append(headers, header::HOST, host.as_bytes());
    let Some(origin) = &address.origin else {
        return;
    };
    for name in [header::ORIGIN, header::REFERER] {
        change_each(headers, name, |value| {
            let Some(path) = path_at(value, origin) else {
                return Some(value.into());
            };
            let path = path.strip_prefix(address.prefix.as_bytes()).unwrap_or(path);
            Some([b"http://", host.as_bytes(), path].concat())
        });
    }
}

pub(super) fn change_response(headers: &mut HeaderMap, address: &PublicAddress, port: u16) {
    keep_only_websocket(headers);
    for name in COMMAND_HEADERS {
        headers.remove(name);
    }
    change_each(headers, header::SET_COOKIE, |cookie| {
        (!is_own_cookie(cookie)).then(|| confine_cookie(cookie, &address.prefix))
    });
    let origin = address.origin.as_deref().unwrap_or_default();
    change_each(headers, header::LOCATION, |location| {
        let inner_origins = LOOPBACK_NAMES.map(|name| format!("http://{name}:{port}"));
        let is_path = location.starts_with(b"/") && !location.starts_with(b"//");
        let mut paths = inner_origins.iter().filter_map(|it| path_at(location, it));
        Some(match paths.next().or(is_path.then_some(location)) {
            Some(path) => [origin.as_bytes(), address.prefix.as_bytes(), path].concat(),
            None => location.into(),
        })
    });
    // A cache answers with no check of who asks. The hosts beneath one domain even share one in the browser, so an
    // answer may be used again only for a request that would be judged in the same way.
    append(headers, header::CACHE_CONTROL, b"private");
    append(headers, header::VARY, b"Origin, Sec-Fetch-Site");
    let mut set = |name, value| headers.insert(name, HeaderValue::from_static(value));
    // This turns off `document.domain`, by which two hosts beneath one domain could share an origin.
    set("origin-agent-cluster", "?1");
    set("x-accel-buffering", "no");
    if address.origin.is_none() {
        // No browser can open such an answer as a page, unless a cache has kept it.
        set("content-security-policy", "sandbox");
        set("cache-control", "no-store");
        headers.remove(header::STRICT_TRANSPORT_SECURITY);
        // Every sandbox has this host, so a client would send one's cookies to the others.
        headers.remove(header::SET_COOKIE);
    }
}

fn is_own_cookie(cookie: &[u8]) -> bool {
    is_cookie_named(cookie, PORT_COOKIE) || is_cookie_named(cookie, CONSOLE_COOKIE)
}

/// Without its `Domain`, a cookie is only for the host that set it. Its `Path` follows the client's prefix.
fn confine_cookie(cookie: &[u8], prefix: &str) -> Vec<u8> {
    let mut parts = cookie.split(|byte| *byte == b';');
    let mut confined = parts.next().unwrap_or_default().to_vec();
    for attribute in parts {
        let mut sides = attribute.splitn(2, |byte| *byte == b'=');
        let name = sides.next().unwrap_or_default().trim_ascii();
        let value = sides.next().unwrap_or_default().trim_ascii();
        if name.eq_ignore_ascii_case(b"path") && value != b"/" {
            confined.extend([b"; Path=", prefix.as_bytes(), value].concat());
        } else if !name.eq_ignore_ascii_case(b"domain") {
            confined.extend([b";", attribute].concat());
        }
    }
    confined
}

/// The rest of a URL that has this origin.
fn path_at<'a>(url: &'a [u8], origin: &str) -> Option<&'a [u8]> {
    let rest = url.strip_prefix(origin.as_bytes())?;
    matches!(rest.first(), None | Some(b'/' | b'?' | b'#')).then_some(rest)
}

/// A value that `change` turns into `None` is removed.
fn change_each(
    headers: &mut HeaderMap,
    name: HeaderName,
    change: impl Fn(&[u8]) -> Option<Vec<u8>>,
) {
    let values = headers.get_all(&name).iter();
    let changed: Vec<_> = values.filter_map(|old| change(old.as_bytes())).collect();
    headers.remove(&name);
    for value in changed {
        append(headers, name.clone(), &value);
    }
}

fn append(headers: &mut HeaderMap, name: HeaderName, value: &[u8]) {
    let value = HeaderValue::from_bytes(value).expect("it is made of parts of valid values");
    headers.append(name, value);
}
