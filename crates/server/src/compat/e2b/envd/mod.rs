//! The routes of envd, the server for commands and files inside an E2B sandbox.

use axum::http::StatusCode;
use axum::routing::get;

use super::sandbox::E2bSandbox;
use crate::compat::protocol::CompatRouter;

/// Clients choose their features by this.
pub(super) const ENVD_VERSION: &str = "0.6.4";

pub(super) fn routes() -> CompatRouter {
    CompatRouter::new().route("/e2b/health", get(health))
}

async fn health(_: E2bSandbox) -> StatusCode {
    StatusCode::NO_CONTENT
}
