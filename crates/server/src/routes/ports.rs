//! `/v1/sandboxes/{id}/ports`: URLs for the servers that run in a sandbox.

use axum::Extension;
use axum::extract::State;
use axum::http::request::Parts;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use crate::error::ApiResult;
use crate::extract::{ApiRouter, AppState, CallerToken, PathId};
use crate::json::Json;
use crate::ports::url_for_port;

pub(super) fn routes() -> ApiRouter {
    ApiRouter::new().routes(routes!(open_port))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct PortRequest {
    /// A TCP port on the sandbox's loopback. Nothing need be listening yet.
    #[schema(minimum = 1, maximum = 65535)]
    port: u16,
}

#[derive(Serialize, ToSchema)]
struct PortInfo {
    port: u16,
    /// It holds a secret, and lasts as long as the sandbox and the caller's token. A path may be appended to it.
    url: String,
}

/// Get a URL for a port of a sandbox
#[utoipa::path(post, path = "/v1/sandboxes/{id}/ports", params(("id" = String, Path)), request_body = PortRequest,
    responses((status = 200, description = "It carries HTTP and WebSockets", body = PortInfo)))]
async fn open_port(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
    request: Parts,
    Json(PortRequest { port }): Json<PortRequest>,
) -> ApiResult<Json<PortInfo>> {
    let url = url_for_port(&app, &request, who, id, port).await?;
    Ok(Json(PortInfo { port, url }))
}
