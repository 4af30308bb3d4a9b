//! Signing in and out.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, HeaderName, header};
use axum::response::{IntoResponse, Redirect, Response};
use shutfast_policy::Role;
use shutfast_runtime::CONSOLE_COOKIE;
use shutfast_store::Token;

use super::form::read_form;
use super::page::{ErrorPage, PageResult, sign_in_page};
use super::session::{ConsoleState, SESSION_LIFETIME, has_host_only_cookie};
use super::user::ConsoleUser;
use crate::app::App;
use crate::cookies::cookie_name;

/// Sends a signed-in user to their first page, and shows anyone else the sign-in form.
pub(super) async fn index(user: Result<ConsoleUser, ErrorPage>) -> Response {
    match user {
        Ok(user) => first_page(&user.who).into_response(),
        Err(_) => sign_in_page(None).into_response(),
    }
}

pub(super) async fn sign_in(
    State(console): State<Arc<ConsoleState>>,
    headers: HeaderMap,
    body: Body,
) -> PageResult<Response> {
    let app = &console.app;
    let form = read_form(body).await?;
    let secret = form.value::<String>("token")?.unwrap_or_default();
    let who = app.service.callers().authenticate(secret.trim())?;
    let _permit = app.service.quotas().admit_request(&who)?;
    let token = who.clone();
    app.blocking(move |app| {
        let details = serde_json::json!({ "role": token.role });
        app.service
            .store()
            .record("console_signed_in", token.actor(), &details)
    })
    .await?;
    let cookie = console.sessions.begin(&who.id)?;
    Ok((
        set_cookie(app, &headers, &cookie, SESSION_LIFETIME),
        first_page(&who),
    )
        .into_response())
}

pub(super) async fn sign_out(
    State(console): State<Arc<ConsoleState>>,
    user: ConsoleUser,
    headers: HeaderMap,
    body: Body,
) -> PageResult<Response> {
    user.read_own_form(body).await?;
    console.sessions.end(&user.session_key);
    let remove_cookie = set_cookie(&console.app, &headers, "", Duration::ZERO);
    Ok((remove_cookie, Redirect::to("/console")).into_response())
}

fn first_page(who: &Token) -> Redirect {
    if who.may_read(Role::Run) {
        Redirect::to("/console/overview")
    } else {
        Redirect::to("/console/approvals")
    }
}

fn set_cookie(
    app: &App,
    headers: &HeaderMap,
    value: &str,
    lifetime: Duration,
) -> [(HeaderName, String); 1] {
    let seconds = lifetime.as_secs();
    let is_host_only = has_host_only_cookie(app);
    let name = cookie_name(CONSOLE_COOKIE, is_host_only);
    let path = if is_host_only { "/" } else { "/console" };
    let mut cookie =
        format!("{name}={value}; Path={path}; Max-Age={seconds}; HttpOnly; SameSite=Strict");
    // Behind a reverse proxy that ends TLS, the browser itself says which scheme it used.
    let origin = headers.get(header::ORIGIN);
    let is_https_page = origin.is_some_and(|origin| origin.as_bytes().starts_with(b"https://"));
    if is_host_only || is_https_page || app.transport.read().tls.is_some() {
        cookie.push_str("; Secure");
    }
    [(header::SET_COOKIE, cookie)]
}
