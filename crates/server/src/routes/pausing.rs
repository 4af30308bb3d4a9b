//! `/v1/sandboxes/{id}/pause` and `/resume`.

use axum::Extension;
use axum::extract::State;
use serde::Deserialize;
use shutfast_api::HumanDuration;
use shutfast_service::SandboxInfo;
use utoipa::ToSchema;
use utoipa_axum::routes;

use crate::error::ApiResult;
use crate::extract::{ApiRouter, AppState, CallerToken, PathId};
use crate::json::Json;

pub(super) fn routes() -> ApiRouter {
    ApiRouter::new()
        .routes(routes!(pause_sandbox))
        .routes(routes!(resume_sandbox))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct PauseRequest {
    /// True by default. If false, its runs and processes end, and only its files are kept.
    keep_processes: Option<bool>,
}

/// Pause a sandbox
#[utoipa::path(post, path = "/v1/sandboxes/{id}/pause", params(("id" = String, Path)), request_body = Option<PauseRequest>,
    responses((status = 200, description = "Nothing in it can run. It is kept until its new `expires_at`", body = SandboxInfo)))]
async fn pause_sandbox(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
    Json(request): Json<PauseRequest>,
) -> ApiResult<Json<SandboxInfo>> {
    let keep_processes = request.keep_processes.unwrap_or(true);
    let sandbox = app
        .blocking(move |app| app.service.sandboxes().pause(&who, &id, keep_processes))
        .await?;
    Ok(Json(sandbox))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct ResumeRequest {
    /// How long it is to live from now. By default it has the time that it had left, and at least five minutes.
    ttl: Option<HumanDuration>,
}

/// Resume a sandbox
#[utoipa::path(post, path = "/v1/sandboxes/{id}/resume", params(("id" = String, Path)), request_body = Option<ResumeRequest>,
    responses((status = 200, description = "It is running", body = SandboxInfo)))]
async fn resume_sandbox(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
    Json(ResumeRequest { ttl }): Json<ResumeRequest>,
) -> ApiResult<Json<SandboxInfo>> {
    let sandbox = app
        .blocking(move |app| app.service.sandboxes().resume(&who, &id, ttl))
        .await?;
    Ok(Json(sandbox))
}
