//! Inspects and kills a sandbox.

use axum::http::{HeaderMap, StatusCode};
use serde_json::Value;

use super::replies::description;
use crate::compat::e2b::errors::E2bResult;
use crate::compat::e2b::sandbox::SandboxInPath;
use crate::json::Json;

pub(super) async fn inspect(
    SandboxInPath(sandbox): SandboxInPath,
    headers: HeaderMap,
) -> Json<Value> {
    Json(description(&sandbox, &headers))
}

pub(super) async fn kill(SandboxInPath(sandbox): SandboxInPath) -> E2bResult<StatusCode> {
    sandbox.session.delete().await?;
    Ok(StatusCode::NO_CONTENT)
}
