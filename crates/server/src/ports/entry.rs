//! Authenticates a request to a port's URL.
//!
//! A program leaves the secret at the start of every path. A browser trades it for a cookie, so that a page's
//! absolute paths work, and so that the secret is in no page's address or `Referer`.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use maud::{DOCTYPE, html};
use shutfast_api::{Code, Error};
use shutfast_store::digest;

use super::forward::{PortVisit, answer_visit};
use super::headers::{PORT_COOKIE, PublicAddress, text_of};
use super::table::PortUrl;
use crate::app::App;
use crate::cookies::{cookie_name, cookie_values};

pub(crate) async fn answer_at_url(app: &Arc<App>, url: &PortUrl, request: Request) -> Response {
    let visit = authenticate(app, url, &request);
    if let Ok(visit) = &visit
        && !visit.address.prefix.is_empty()
        && is_navigation(&request)
    {
        return give_cookie(url, &visit.target, request.headers());
    }
    answer_visit(app, visit, request).await
}

pub(crate) fn no_such_url() -> Error {
    Error::new(
        Code::NotFound,
        "no port has this URL, or it has ended with its sandbox, its token or the server",
        "ask for a new one with POST /v1/sandboxes/{id}/ports",
    )
}

fn authenticate(app: &App, url: &PortUrl, request: &Request) -> Result<PortVisit, Error> {
    let headers = request.headers();
    // Under any other name, its pages would share cookies with whatever else has that name.
    let host = text_of(headers, "host").unwrap_or_default();
    if url.domain.is_none() && url.origin.strip_prefix("http://") != Some(host) {
        return Err(no_such_url());
    }
    let whole = request.uri().path_and_query().map_or("/", |it| it.as_str());
    let (prefix, target) = match whole.split_at_checked(1 + url.secret.len()) {
        // Callers append a path with or without a slash of its own.
        Some((prefix, rest)) if is_secret(url, &prefix[1..]) => {
            (prefix, format!("/{}", rest.trim_start_matches('/')))
        }
        _ => {
            check_cookie(url, headers)?;
            ("", whole.into())
        }
    };
    app.service.callers().check_still_valid(&url.who.id)?;
    Ok(PortVisit {
        who: url.who.clone(),
        sandbox: url.sandbox.clone(),
        port: url.port,
        target,
        address: PublicAddress {
            origin: Some(url.origin.clone()),
            prefix: prefix.into(),
        },
    })
}

/// Digests are compared, so that the time taken tells nothing of the secret.
fn is_secret(url: &PortUrl, given: &str) -> bool {
    digest(given) == digest(&url.secret)
}

fn name_of_cookie(url: &PortUrl) -> String {
    cookie_name(PORT_COOKIE, url.origin.starts_with("https:"))
}

fn check_cookie(url: &PortUrl, headers: &HeaderMap) -> Result<(), Error> {
    let remedy = "use the whole URL that was given for the port, and append any path to it";
    if !cookie_values(headers, &name_of_cookie(url)).any(|value| is_secret(url, value)) {
        let message = "the request does not have the secret of this port's URL";
        return Err(Error::new(Code::Unauthorized, message, remedy));
    }
    if is_from_another_origin(url, headers) {
        let message = "the request came from a page with another origin";
        return Err(Error::new(Code::Denied, message, remedy));
    }
    Ok(())
}

/// `SameSite` is not enough, since the hosts beneath one domain are one site.
fn is_from_another_origin(url: &PortUrl, headers: &HeaderMap) -> bool {
    if let Some(site) = headers.get("sec-fetch-site") {
        return site != "same-origin" && site != "none";
    }
    // A WebSocket's handshake may have only this.
    if let Some(origin) = headers.get(header::ORIGIN) {
        return *origin != *url.origin;
    }
    let own_pages = format!("{}/", url.origin);
    let referer = headers.get(header::REFERER);
    referer.is_some_and(|page| !page.as_bytes().starts_with(own_pages.as_bytes()))
}

/// Browsers send the first header only to loopback and over TLS.
fn is_navigation(request: &Request) -> bool {
    let headers = request.headers();
    request.method() == Method::GET
        && (text_of(headers, "sec-fetch-mode") == Some("navigate")
            || headers.contains_key(header::UPGRADE_INSECURE_REQUESTS))
}

fn give_cookie(url: &PortUrl, target: &str, headers: &HeaderMap) -> Response {
    // A frame in another site's page can keep only a cookie that is tied to that site.
    let attributes = if text_of(headers, "sec-fetch-dest") == Some("iframe") {
        "SameSite=None; Secure; Partitioned"
    } else if url.origin.starts_with("https:") {
        "SameSite=Strict; Secure"
    } else {
        "SameSite=Strict"
    };
    let name = name_of_cookie(url);
    let cookie = format!("{name}={}; Path=/; HttpOnly; {attributes}", url.secret);
    let common = [
        (header::SET_COOKIE, &*cookie),
        (header::CACHE_CONTROL, "no-store"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CONTENT_TYPE, "text/html; charset=utf-8"),
    ];
    let location = format!("{}{target}", url.origin);
    if text_of(headers, "sec-fetch-site") == Some("none") {
        return (
            StatusCode::SEE_OTHER,
            common,
            [(header::LOCATION, location)],
        )
            .into_response();
    }
    // A redirect would still count as coming from the page that had the link, so a page of this origin goes on.
    // Only a script knows the fragment.
    let page = html! {
        (DOCTYPE)
        script data-to=(location) { "location.replace(document.currentScript.dataset.to + location.hash)" }
        noscript { meta http-equiv="refresh" content={ "0; url=" (location) }; }
    };
    (common, page.into_string()).into_response()
}
