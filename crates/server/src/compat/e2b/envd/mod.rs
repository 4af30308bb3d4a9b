//! The routes of envd, the server for commands and files inside an E2B sandbox.

mod caller;
mod connect;
mod entries;
mod files;
mod filesystem;
mod gzip;
mod process_events;
mod processes;
mod watches;

use std::collections::BTreeMap;

use axum::http::StatusCode;
use axum::routing::get;

pub(super) use self::caller::ClientPath;
use super::sandbox::E2bSandbox;
use crate::compat::protocol::CompatRouter;
use crate::json::Json;

/// Clients choose their features by this.
pub(super) const ENVD_VERSION: &str = "0.6.4";

pub(super) fn routes() -> CompatRouter {
    CompatRouter::new()
        .route("/e2b/health", get(health))
        .route("/e2b/envs", get(variables))
        .merge(files::routes())
        .merge(filesystem::routes())
        .merge(processes::routes())
        .merge(watches::routes())
}

async fn health(_: E2bSandbox) -> StatusCode {
    StatusCode::NO_CONTENT
}

async fn variables(sandbox: E2bSandbox) -> Json<BTreeMap<String, String>> {
    Json(sandbox.details.env)
}
