//! Finds the token that a request acts for: its API key, or the one behind a sandbox's own token.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::HeaderMap;
use shutfast_api::{Code, Error};
use shutfast_store::Token;

use super::ids::own_id;
use super::paths::E2bService;
use super::signed_urls::UrlSignature;
use super::upload_urls::{authenticate_upload, is_upload};
use crate::app::App;
use crate::compat::protocol::Authentication;

pub(super) const SANDBOX_ID_HEADER: &str = "e2b-sandbox-id";

/// Our own id of the sandbox that a request to envd or the interpreter is for. It is in the request's extensions.
#[derive(Clone)]
pub(super) struct AddressedSandbox(pub String);

/// The tokens that reach one sandbox, and nothing else.
#[derive(Clone, Copy)]
pub(super) enum SandboxToken {
    /// For its commands, files and code.
    Access,
    /// For its ports. It also manages the interpreter's contexts, since clients send no other there.
    Traffic,
}

impl SandboxToken {
    fn purpose(self) -> &'static str {
        match self {
            Self::Access => "access",
            Self::Traffic => "traffic",
        }
    }

    fn header(self) -> &'static str {
        match self {
            Self::Access => "x-access-token",
            Self::Traffic => "e2b-traffic-access-token",
        }
    }

    pub fn derive(self, app: &App, who: &Token, own_id: &str) -> Result<String, Error> {
        app.service
            .callers()
            .derive_secret(who, self.purpose(), own_id)
    }

    /// Returns the token behind it and its sandbox's own id, or `None` if the request has no such header.
    pub fn check(self, app: &App, headers: &HeaderMap) -> Result<Option<(Token, String)>, Error> {
        let Some(secret) = header_text(headers, self.header()) else {
            return Ok(None);
        };
        let (who, own_id) = app
            .service
            .callers()
            .authenticate_derived(secret, self.purpose())?;
        Ok(Some((who, own_id.into())))
    }
}

pub(super) fn authenticate<'a>(app: &'a Arc<App>, request: &'a mut Request) -> Authentication<'a> {
    Box::pin(async move {
        match E2bService::of(request.uri().path()) {
            _ if is_upload(request) => authenticate_upload(app, request),
            None | Some(E2bService::Control) => check_api_key(app, request.headers()),
            Some(service) => authenticate_in_sandbox(app, request, service).await,
        }
    })
}

fn check_api_key(app: &App, headers: &HeaderMap) -> Result<Token, Error> {
    let Some(key) = header_text(headers, "x-api-key") else {
        let remedy =
            "set E2B_API_KEY to a token; the operator makes one with `shutfast token create`";
        return Err(Error::new(
            Code::Unauthorized,
            "the request has no X-API-Key",
            remedy,
        ));
    };
    app.service.callers().authenticate(key)
}

async fn authenticate_in_sandbox(
    app: &Arc<App>,
    request: &mut Request,
    service: E2bService,
) -> Result<Token, Error> {
    let named = match header_text(request.headers(), SANDBOX_ID_HEADER) {
        Some(id) => Some(own_id(id).ok_or_else(not_for_this_sandbox)?),
        None => None,
    };
    let mut found = SandboxToken::Access.check(app, request.headers())?;
    if found.is_none() && service == E2bService::Contexts {
        found = SandboxToken::Traffic.check(app, request.headers())?;
    }
    if found.is_none()
        && service == E2bService::Files
        && let Some(signature) = UrlSignature::of(request.method(), request.uri())?
    {
        let access_token =
            |app: &App, who: &Token, id: &str| SandboxToken::Access.derive(app, who, id);
        found = Some(
            signature
                .find_signer(app, named.clone(), access_token)
                .await?,
        );
    }
    let Some((who, sandbox)) = found else {
        let remedy =
            "send the `envdAccessToken` that creating or connecting to the sandbox returned";
        return Err(Error::new(
            Code::Unauthorized,
            "the request has no X-Access-Token",
            remedy,
        ));
    };
    if named.is_some_and(|named| named != sandbox) {
        return Err(not_for_this_sandbox());
    }
    request.extensions_mut().insert(AddressedSandbox(sandbox));
    Ok(who)
}

fn not_for_this_sandbox() -> Error {
    Error::new(
        Code::Unauthorized,
        "the request has no token for the sandbox that it names",
        "connect to the sandbox, and use the id and the tokens in the reply",
    )
}

/// A header that is not ASCII cannot hold a token or an id.
pub(super) fn header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}
