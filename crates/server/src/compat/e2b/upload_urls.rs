//! The URLs to which clients upload the files of a template. Clients send no API key there.
//!
//! Each holds a secret that stands for the key which asked for it, for one upload's name and until a set time.

use axum::extract::{MatchedPath, Request};
use axum::http::{HeaderMap, Method, header};
use shutfast_api::{Code, Error, Time};
use shutfast_store::Token;

use super::paths::BASE;
use crate::app::App;
use crate::query::Query;

pub(super) const UPLOAD_ROUTE: &str = "/e2b/templates/{template}/files/{hash}";
const PURPOSE: &str = "upload";
const LIFETIME_SECONDS: i64 = 3600;

/// `template` and `hash` must need no escaping in a URL, and `hash` must have no dot.
pub(super) fn upload_url(
    app: &App,
    who: &Token,
    headers: &HeaderMap,
    template: &str,
    hash: &str,
) -> Result<String, Error> {
    let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let host = text(header::HOST.as_str());
    let host = host.ok_or_else(|| Error::invalid("the request has no Host", "send one"))?;
    let is_secure =
        app.transport.read().tls.is_some() || text("x-forwarded-proto") == Some("https");
    let scheme = if is_secure { "https" } else { "http" };
    let subject = format!("{}-{hash}", Time::now().0 / 1000 + LIFETIME_SECONDS);
    let secret = app
        .service
        .callers()
        .derive_secret(who, PURPOSE, &subject)?;
    Ok(format!(
        "{scheme}://{host}{BASE}/templates/{template}/files/{hash}?key={secret}"
    ))
}

pub(super) fn is_upload(request: &Request) -> bool {
    let route = request.extensions().get::<MatchedPath>();
    request.method() == Method::PUT && route.is_some_and(|route| route.as_str() == UPLOAD_ROUTE)
}

pub(super) fn authenticate_upload(app: &App, request: &Request) -> Result<Token, Error> {
    let secret: String = Query::of(request.uri()).value("key")?.unwrap_or_default();
    let (who, subject) = app
        .service
        .callers()
        .authenticate_derived(&secret, PURPOSE)?;
    let (expiry, hash) = subject.split_once('-').unwrap_or_default();
    let is_current = expiry
        .parse::<i64>()
        .is_ok_and(|expiry| expiry > Time::now().0 / 1000);
    if !is_current || request.uri().path().rsplit('/').next() != Some(hash) {
        let message = "the upload's URL has expired, or is for other files";
        return Err(Error::new(Code::Unauthorized, message, "ask for a new one"));
    }
    Ok(who)
}
