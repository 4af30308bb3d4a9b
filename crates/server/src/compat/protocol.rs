//! What a compatibility protocol must supply.

use std::sync::Arc;

use axum::Router;
use axum::http::{Uri, response};
use serde_json::Value;
use shutfast_api::Error;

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
    /// Finds the token, for a protocol whose clients cannot send a header. No URL is ever logged.
    pub token_in_url: Option<fn(&Uri) -> Option<String>>,
    /// Its requests wait for their turn, so the tenant's request rate and open requests do not refuse them.
    pub is_patient: bool,
    /// Builds the body of an error as the protocol's clients expect it. It may change the status.
    pub error_body: fn(&Error, &mut response::Parts) -> Value,
}
