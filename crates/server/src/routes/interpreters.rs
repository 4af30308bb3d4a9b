//! The interpreters of a persistent sandbox.

use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Serialize;
use shutfast_service::InterpreterInfo;
use utoipa::ToSchema;
use utoipa_axum::routes;

use crate::error::ApiResult;
use crate::extract::{ApiRouter, AppState, CallerToken, InnerPathId, PathId};
use crate::json::Json;

#[derive(Serialize, ToSchema)]
struct InterpreterList {
    interpreters: Vec<InterpreterInfo>,
}

pub(super) fn routes() -> ApiRouter {
    ApiRouter::new()
        .routes(routes!(list_interpreters))
        .routes(routes!(remove_interpreter))
}

/// List a sandbox's interpreters
#[utoipa::path(get, path = "/v1/sandboxes/{id}/interpreters", params(("id" = String, Path)),
    responses((status = 200, description = "The oldest is first", body = InterpreterList)))]
async fn list_interpreters(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
) -> ApiResult<Json<InterpreterList>> {
    let listed = app.blocking(move |app| app.service.sandboxes().interpreters(&who, &id));
    Ok(Json(InterpreterList {
        interpreters: listed.await?,
    }))
}

/// End an interpreter
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/interpreters/{name}", params(("id" = String, Path), ("name" = String, Path)),
    responses((status = 204, description = "The sandbox has no interpreter of this name any more")))]
async fn remove_interpreter(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
    InnerPathId(name): InnerPathId,
) -> ApiResult<StatusCode> {
    app.blocking(move |app| app.service.sandboxes().remove_interpreter(&who, &id, &name))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
