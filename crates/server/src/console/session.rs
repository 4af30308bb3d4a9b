//! Signing in. A session stands for a token, which is looked up again at every request.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{Method, Uri, header};
use axum::response::{IntoResponse, Redirect, Response};
use parking_lot::Mutex;
use shutfast_api::{Code, Error};
use shutfast_policy::Role;
use shutfast_service::Permit;
use shutfast_store::{Token, digest, new_id};

use super::Console;
use super::page::{Failure, Shown, sign_in_page};
use crate::App;
use crate::body::next_chunk;
use crate::connections::{Busy, Connection};
use crate::query::Query;
use crate::revocation::AccessCheck;

const COOKIE: &str = "shutfast_console";
const LIFETIME: Duration = Duration::from_secs(12 * 3600);
const MAX_FOR_A_TOKEN: usize = 32;
const MAX_FORM_BYTES: usize = 16 << 10;
const FORM_TIMEOUT: Duration = Duration::from_secs(10);

/// By the digest of their cookie.
#[derive(Default)]
pub(super) struct Sessions(Mutex<HashMap<String, Session>>);

#[derive(Clone)]
struct Session {
    token: String,
    form_secret: String,
    began: Instant,
}

/// Someone who has signed in.
#[derive(Clone)]
pub(super) struct Visitor {
    pub app: Arc<App>,
    pub who: Token,
    /// In each of their forms, where another site cannot read it.
    pub form_secret: String,
    session: String,
}

impl Sessions {
    /// Returns the cookie's value.
    fn begin(&self, token: &str) -> Result<String, Error> {
        let secret = || Ok::<_, Error>(digest(new_id("a")? + &new_id("b")?));
        let (cookie, form_secret, mut sessions) = (secret()?, secret()?, self.0.lock());
        let mut own: Vec<_> = sessions
            .values()
            .filter(|other| other.token == token)
            .map(|other| other.began)
            .collect();
        own.sort();
        let too_old = own.iter().rev().nth(MAX_FOR_A_TOKEN - 1);
        sessions.retain(|_, other| {
            other.began.elapsed() < LIFETIME
                && !(other.token == token && Some(&other.began) <= too_old)
        });
        sessions.insert(
            digest(&cookie),
            Session {
                token: token.into(),
                form_secret,
                began: Instant::now(),
            },
        );
        Ok(cookie)
    }

    fn find(&self, request: &Request) -> Option<(String, Session)> {
        let lines = request
            .headers()
            .get_all(header::COOKIE)
            .into_iter()
            .flat_map(|line| line.to_str());
        let cookies = lines
            .flat_map(|line| line.split(';'))
            .filter_map(|pair| pair.trim().split_once('='));
        let sessions = self.0.lock();
        cookies
            .filter(|(name, _)| *name == COOKIE)
            .map(|(_, value)| digest(value))
            .find_map(|key| {
                let session = sessions
                    .get(&key)
                    .filter(|session| session.began.elapsed() < LIFETIME)?
                    .clone();
                Some((key, session))
            })
    }
}

/// Gives the request its [`Visitor`] if it has one, and counts it against their tenant.
pub(super) async fn admit(
    console: &Arc<Console>,
    request: &mut Request,
    who: &mut Option<Token>,
) -> Result<Option<((Permit, Option<Busy>), AccessCheck)>, Error> {
    let Some((
        key,
        Session {
            token, form_secret, ..
        },
    )) = console.sessions.find(request)
    else {
        return Ok(None);
    };
    *who = console
        .app
        .blocking(move |app| app.service.store().token(&token))
        .await?
        .filter(Token::is_valid);
    let Some(who) = who.clone() else {
        return Ok(None);
    };
    let permit = console.app.service.admit(&who)?;
    let check = access_check(
        console.clone(),
        who.id.clone(),
        key.clone(),
        request.method(),
    );
    request.extensions_mut().insert(Visitor {
        app: console.app.clone(),
        who,
        form_secret,
        session: key,
    });
    let busy = request.extensions().get().map(Connection::mark_busy);
    Ok(Some(((permit, busy), check)))
}

fn access_check(
    console: Arc<Console>,
    token_id: String,
    session: String,
    method: &Method,
) -> AccessCheck {
    // Signing in or out ends a session, and must still be answered.
    let needs_session = method == Method::GET;
    Arc::new(move || {
        if needs_session && !console.sessions.0.lock().contains_key(&session) {
            return Err(signed_out());
        }
        console.app.service.check_still_valid(&token_id)
    })
}

fn signed_out() -> Error {
    Error::new(
        Code::Unauthorized,
        "you are not signed in",
        "sign in to go on",
    )
}

impl<S: Sync> FromRequestParts<S> for Visitor {
    type Rejection = Failure;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Failure> {
        Ok(request.extensions.remove().ok_or_else(signed_out)?)
    }
}

impl Visitor {
    pub fn require(&self, role: Role) -> Result<(), Error> {
        let message = format!(
            "this page needs the role `{role}`, and your token has `{}`",
            self.who.role
        );
        let refusal = Error::new(
            Code::Denied,
            message,
            format!("sign in with a token made with --role {role}"),
        );
        self.who.has_role(role).then_some(()).ok_or(refusal)
    }

    /// The fields of one of this visitor's own forms.
    pub async fn form(&self, body: Body) -> Result<Query, Error> {
        let form = read_form(body).await?;
        // Digests are compared, so that the time taken tells nothing of the secret.
        if form.value::<String>("csrf")?.map(digest) != Some(digest(&self.form_secret)) {
            return Err(Error::new(
                Code::Denied,
                "that form is not from this session",
                "reload the page",
            ));
        }
        Ok(form)
    }
}

async fn read_form(mut body: Body) -> Result<Query, Error> {
    let (mut address, started) = (b"/?".to_vec(), Instant::now());
    while let Some(chunk) = next_chunk(&mut body).await? {
        address.extend(chunk);
        if address.len() > MAX_FORM_BYTES || started.elapsed() > FORM_TIMEOUT {
            return Err(Error::new(
                Code::TooLarge,
                "the form is over 16K, or too slow",
                "type less",
            ));
        }
    }
    let address = Uri::try_from(address)
        .map_err(|_| Error::invalid("that is not a form", "reload the page"))?;
    Ok(Query::of(&address))
}

fn home(who: &Token) -> Redirect {
    Redirect::to(if who.has_role(Role::Approve) {
        "/console/approvals"
    } else {
        "/console/runs"
    })
}

fn cookie(app: &App, value: &str, lifetime: Duration) -> [(header::HeaderName, String); 1] {
    let (seconds, secure) = (
        lifetime.as_secs(),
        if app.transport.read().tls.is_some() {
            "; Secure"
        } else {
            ""
        },
    );
    [(
        header::SET_COOKIE,
        format!(
            "{COOKIE}={value}; Path=/console; Max-Age={seconds}; HttpOnly; SameSite=Strict{secure}"
        ),
    )]
}

pub(super) async fn front_door(visitor: Result<Visitor, Failure>) -> Response {
    visitor.map_or_else(
        |_| sign_in_page(None).into_response(),
        |visitor| home(&visitor.who).into_response(),
    )
}

pub(super) async fn sign_in(State(console): State<Arc<Console>>, body: Body) -> Shown<Response> {
    let secret = read_form(body)
        .await?
        .value::<String>("token")?
        .unwrap_or_default();
    let who = console.app.service.authenticate(secret.trim())?;
    let (_permit, signer) = (console.app.service.admit(&who)?, who.clone());
    let details = serde_json::json!({ "role": who.role });
    console
        .app
        .blocking(move |app| {
            app.service
                .store()
                .record("console_signed_in", signer.actor(), &details)
        })
        .await?;
    Ok((
        cookie(&console.app, &console.sessions.begin(&who.id)?, LIFETIME),
        home(&who),
    )
        .into_response())
}

pub(super) async fn sign_out(
    State(console): State<Arc<Console>>,
    visitor: Visitor,
    body: Body,
) -> Shown<Response> {
    visitor.form(body).await?;
    console.sessions.0.lock().remove(&visitor.session);
    Ok((
        cookie(&console.app, "", Duration::ZERO),
        Redirect::to("/console"),
    )
        .into_response())
}
