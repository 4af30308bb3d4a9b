//! What a compatibility protocol must supply.

use std::pin::Pin;
use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::{Uri, response};
use serde_json::Value;
use shutfast_api::Error;
use shutfast_store::Token;

use crate::app::App;

pub(crate) type CompatRouter = Router<Arc<App>>;

pub(crate) struct CompatProtocol {
    /// The first segment of its routes' paths. It is also stored in the label of each of its sandboxes.
    pub name: &'static str,
    /// The page that an error about a malformed request points to.
    pub docs_page: &'static str,
    pub routes: fn() -> CompatRouter,
    /// The routes that need no token. Every other one needs the role `run`.
    pub open_routes: &'static [&'static str],
    pub credentials: Credentials,
    /// Its requests wait for their turn, so the tenant's request rate and open requests do not refuse them.
    pub is_patient: bool,
    /// Builds the body of an error as the protocol's clients expect it. It may change the status.
    pub error_body: fn(&Error, &mut response::Parts) -> Value,
}

/// How a protocol's clients say who they are. No URL is ever logged.
#[derive(Clone, Copy)]
pub(crate) enum Credentials {
    /// The header `Authorization: Bearer TOKEN`.
    Bearer,
    /// That header, or else the token that this finds, for clients that cannot send a header.
    BearerOrUrl(fn(&Uri) -> Option<String>),
    /// This finds the valid token that the request acts for. The guard treats it like any other.
    Custom(for<'a> fn(&'a Arc<App>, &'a mut Request) -> Authentication<'a>),
}

pub(crate) type Authentication<'a> =
    Pin<Box<dyn Future<Output = Result<Token, Error>> + Send + 'a>>;
