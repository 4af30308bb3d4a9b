//! The middleware around every console page. It refuses changes from other sites, finds the signed-in
//! user, and adds the security headers.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderName, HeaderValue, Method};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use shutfast_api::{Code, Error};
use shutfast_store::Token;

use super::page::ErrorPage;
use super::session::{ConsoleSession, ConsoleState};
use super::user::{ConsoleUser, signed_out};
use crate::app::App;
use crate::revocation::{AccessCheck, RequestSlot, answer_while_valid};

const SECURITY_HEADERS: [(&str, &str); 7] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; connect-src 'self'; \
         form-action 'self'; frame-ancestors 'none'; base-uri 'none'; require-trusted-types-for 'script'",
    ),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
    ("referrer-policy", "same-origin"),
    ("cache-control", "no-store"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
];

pub(super) async fn guard(
    State(console): State<Arc<ConsoleState>>,
    request: Request,
    next: Next,
) -> Response {
    let is_a_change = ![Method::GET, Method::HEAD].contains(request.method());
    let found = if is_a_change && is_from_another_site(&request) {
        Err(Error::new(
            Code::Denied,
            "that came from another site",
            "use the console's own buttons",
        ))
    } else {
        let session = console.sessions.find(&console.app, request.headers());
        find_user(&console.app, session).await
    };
    let mut who = None;
    let answered = match found {
        Ok(Some(user)) => {
            who = Some(user.who.clone());
            answer_user(&console, user, request, next).await
        }
        // A page that needs a user refuses when it extracts one.
        Ok(None) => Ok(next.run(request).await),
        Err(error) => Err(error),
    };
    let mut response = answered.unwrap_or_else(|error| ErrorPage::from(error).into_response());
    for (name, value) in SECURITY_HEADERS {
        response.headers_mut().insert(
            HeaderName::from_static(name),
            HeaderValue::from_static(value),
        );
    }
    let code = response.extensions().get::<Code>().copied();
    if is_a_change && let Some(code) = code {
        console
            .app
            .record_refusal(who, "POST /console".into(), code)
            .await;
    }
    response
}

/// Returns `None` if there is no session, or if its token is no longer valid.
async fn find_user(
    app: &Arc<App>,
    session: Option<ConsoleSession>,
) -> Result<Option<ConsoleUser>, Error> {
    let Some(session) = session else {
        return Ok(None);
    };
    let token = app
        .blocking(move |app| app.service.store().token(&session.token_id))
        .await?;
    Ok(token.filter(Token::is_valid).map(|who| ConsoleUser {
        app: app.clone(),
        who,
        csrf_secret: session.csrf_secret,
        session_key: session.key,
    }))
}

/// Counts the request against the user's tenant, and answers it for as long as they stay signed in.
async fn answer_user(
    console: &Arc<ConsoleState>,
    user: ConsoleUser,
    mut request: Request,
    next: Next,
) -> Result<Response, Error> {
    let permit = console.app.service.quotas().admit_request(&user.who)?;
    let slot = RequestSlot::new(permit, &request);
    let check = access_check(console.clone(), &user, request.method());
    request.extensions_mut().insert(user);
    answer_while_valid(check, request, |request| next.run(request), slot).await
}

fn access_check(console: Arc<ConsoleState>, user: &ConsoleUser, method: &Method) -> AccessCheck {
    // Signing in or out ends a session, and must still be answered.
    let needs_session = method == Method::GET;
    let session_key = user.session_key.clone();
    let token_id = user.who.id.clone();
    Arc::new(move || {
        if needs_session && !console.sessions.contains(&session_key) {
            return Err(signed_out());
        }
        console.app.service.callers().check_still_valid(&token_id)
    })
}

/// This is a second defence beside each form's CSRF secret, and the only one that signing in can have.
fn is_from_another_site(request: &Request) -> bool {
    let header = |name| request.headers().get(name).map(HeaderValue::as_bytes);
    if let Some(site) = header("sec-fetch-site") {
        return site != b"same-origin";
    }
    let Some(origin) = header("origin") else {
        return false;
    };
    let host = origin
        .strip_prefix(b"https://")
        .or(origin.strip_prefix(b"http://"));
    host.is_none() || host != header("host")
}
