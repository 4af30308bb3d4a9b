//! `/v1/changes`: what a run or a sandbox has changed in a workspace under review.

use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;
use shutfast_api::Changes;
use shutfast_service::{ApplyRequest, ChangesDiff};
use utoipa_axum::routes;

use crate::error::ApiResult;
use crate::extract::{ApiRouter, AppState, CallerToken, PathId};
use crate::json::Json;

pub(super) fn routes() -> ApiRouter {
    ApiRouter::new()
        .routes(routes!(get_changes, discard_changes))
        .routes(routes!(diff_changes))
        .routes(routes!(apply_changes))
}

/// List the paths in a set of changes
#[utoipa::path(get, path = "/v1/changes/{id}", params(("id" = String, Path)),
    responses((status = 200, description = "As they stand", body = Changes)))]
async fn get_changes(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
) -> ApiResult<Json<Changes>> {
    let changes = app.blocking(move |app| app.service.reviews().changes(&who, &id));
    Ok(Json(changes.await?))
}

/// Show a set of changes as a patch
#[utoipa::path(get, path = "/v1/changes/{id}/diff", params(("id" = String, Path)),
    responses((status = 200, description = "As they stand", body = ChangesDiff)))]
async fn diff_changes(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
) -> ApiResult<Json<ChangesDiff>> {
    let diff = app.blocking(move |app| app.service.reviews().diff(&who, &id));
    Ok(Json(diff.await?))
}

/// Apply a set of changes, on a private server
#[utoipa::path(post, path = "/v1/changes/{id}/apply", params(("id" = String, Path)), request_body = Option<ApplyRequest>,
    responses((status = 200, description = "What was applied", body = Changes)))]
async fn apply_changes(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
    Json(request): Json<ApplyRequest>,
) -> ApiResult<Json<Changes>> {
    let applied = app.blocking(move |app| app.service.reviews().apply(&who, &id, request));
    Ok(Json(applied.await?))
}

/// Discard a set of changes
#[utoipa::path(delete, path = "/v1/changes/{id}", params(("id" = String, Path)), responses((status = 204, description = "Gone")))]
async fn discard_changes(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
) -> ApiResult<StatusCode> {
    app.blocking(move |app| app.service.reviews().discard(&who, &id))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
