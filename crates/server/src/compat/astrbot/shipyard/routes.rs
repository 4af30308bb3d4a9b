//! Shipyard v1's routes. Each session has a ship of its own, whose `ttl` is its idle timeout.

use std::sync::Arc;

use axum::extract::{FromRequestParts, Request};
use axum::http::{HeaderMap, StatusCode, request, response};
use axum::routing::{get, post};
use serde::Deserialize;
use serde_json::{Value, json};
use shutfast_api::{Code, Cpus, Error, Size};
use shutfast_policy::LimitChanges;
use shutfast_runtime::FileOp;
use shutfast_service::NewSandbox;

use super::operations::ShipOperation;
use crate::app::App;
use crate::compat::astrbot::health::health;
use crate::compat::astrbot::{execution, paths, upload};
use crate::compat::protocol::{CompatProtocol, CompatRouter, Credentials};
use crate::compat::session::{CompatCaller, CompatSession, positive_seconds};
use crate::error::{ApiError, ApiResult, http_status};
use crate::extract::PathId;
use crate::json::Json;
use crate::query::Query;

type ShipResult = ApiResult<Json<Value>>;

pub(crate) const SHIPYARD: CompatProtocol = CompatProtocol {
    name: "shipyard",
    docs_page: "docs/adapters/astrbot.md",
    routes,
    open_routes: &["/shipyard/health"],
    credentials: Credentials::Bearer,
    is_patient: false,
    error_body,
};

fn routes() -> CompatRouter {
    CompatRouter::new()
        .route("/shipyard/health", get(health))
        .route("/shipyard/ship", post(create))
        .route("/shipyard/ships", get(list))
        .route("/shipyard/ship/{id}", get(inspect).delete(delete))
        .route("/shipyard/ship/logs/{id}", get(logs))
        .route("/shipyard/ship/{id}/extend-ttl", post(extend))
        .route("/shipyard/ship/{id}/exec", post(exec))
        .route("/shipyard/ship/{id}/upload", post(receive))
        .route("/shipyard/ship/{id}/download", get(download))
}

fn error_body(error: &Error, _: &mut response::Parts) -> Value {
    json!({ "detail": error.to_string(), "code": error.code })
}

/// The ship that the route names.
struct Ship(CompatSession);

/// The ship that the route names, which must belong to the request's `X-SESSION-ID`.
struct OwnShip(CompatSession);

impl FromRequestParts<Arc<App>> for Ship {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut request::Parts, app: &Arc<App>) -> ApiResult<Self> {
        let caller = CompatCaller::from_request_parts(request, app).await?;
        let PathId(id) = PathId::from_request_parts(request, app).await?;
        Ok(Self(caller.find_by_id(id).await?))
    }
}

impl FromRequestParts<Arc<App>> for OwnShip {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut request::Parts, app: &Arc<App>) -> ApiResult<Self> {
        let Ship(session) = Ship::from_request_parts(request, app).await?;
        if session_id(&request.headers)? != session.label.name {
            let remedy = "create a ship with this X-SESSION-ID, and use that one";
            return Err(Error::new(Code::Denied, "this ship is another session's", remedy).into());
        }
        Ok(Self(session))
    }
}

fn session_id(headers: &HeaderMap) -> Result<&str, Error> {
    // A header that is not ASCII is refused as a missing one is.
    let given = headers
        .get("x-session-id")
        .and_then(|value| value.to_str().ok())
        .filter(|id| !id.is_empty());
    given.ok_or_else(|| {
        Error::invalid(
            "the request has no X-SESSION-ID",
            "name the session in that header, in ASCII",
        )
    })
}

fn describe(CompatSession { info, label, .. }: &CompatSession) -> Value {
    // A sandbox that is stopped starts again at its next use, so the client may count it as running.
    json!({
        "id": info.id, "status": 1, "container_id": null, "ip_address": null,
        "created_at": info.created_at, "updated_at": info.used_at,
        "ttl": info.idle.0.as_secs(), "expires_at": info.expires_at,
        "max_session_num": label.details["max_session_num"], "current_session_num": 1,
        "enforcement": info.enforcement,
    })
}

#[derive(Deserialize)]
struct CreateShip {
    ttl: f64,
    max_session_num: Option<u32>,
    spec: Option<ShipSpec>,
}

#[derive(Deserialize)]
#[serde(expecting = "struct Spec")]
struct ShipSpec {
    cpus: Option<Cpus>,
    memory: Option<Size>,
}

async fn create(
    caller: CompatCaller,
    headers: HeaderMap,
    Json(request): Json<CreateShip>,
) -> ApiResult<(StatusCode, Json<Value>)> {
    let limits = request.spec.map(|ShipSpec { cpus, memory }| LimitChanges {
        cpus,
        memory,
        ..LimitChanges::default()
    });
    let idle = positive_seconds(Some(request.ttl));
    let settings = NewSandbox {
        limits,
        idle,
        ..NewSandbox::default()
    };
    let details = json!({ "max_session_num": request.max_session_num.unwrap_or(1) });
    let mut session = caller
        .open(session_id(&headers)?.into(), details, settings)
        .await?;
    // A ship that already exists may be close to its end.
    session.prolong(None, idle).await?;
    Ok((StatusCode::CREATED, Json(describe(&session))))
}

async fn list(caller: CompatCaller) -> ShipResult {
    Ok(Json(
        caller.sessions().await?.iter().map(describe).collect(),
    ))
}

async fn inspect(Ship(session): Ship) -> Json<Value> {
    Json(describe(&session))
}

async fn delete(Ship(session): Ship) -> ApiResult<StatusCode> {
    session.delete().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// The ship's history, oldest first, as a line of JSON for each run.
async fn logs(Ship(session): Ship) -> ShipResult {
    let lines = execution::history(&session)
        .await?
        .into_iter()
        .rev()
        .map(|entry| format!("{entry}\n"));
    Ok(Json(json!({ "logs": lines.collect::<String>() })))
}

#[derive(Deserialize)]
struct ExtendShip {
    ttl: f64,
}

async fn extend(Ship(mut session): Ship, Json(request): Json<ExtendShip>) -> ShipResult {
    session
        .prolong(None, positive_seconds(Some(request.ttl)))
        .await?;
    Ok(Json(describe(&session)))
}

async fn exec(
    OwnShip(session): OwnShip,
    Json(operation): Json<ShipOperation>,
) -> Result<Json<Value>, (StatusCode, ApiError)> {
    // In this protocol a 404 says that the ship has gone.
    let data = operation
        .perform(&session)
        .await
        .map_err(|error| match error.code {
            Code::NotFound | Code::Denied | Code::Conflict => {
                (StatusCode::BAD_REQUEST, error.into())
            }
            code => (http_status(code), error.into()),
        })?;
    Ok(Json(
        json!({ "success": true, "data": data, "error": null }),
    ))
}

async fn receive(OwnShip(session): OwnShip, request: Request) -> ShipResult {
    let (path, size) =
        upload::receive(&session, request, "file_path", paths::resolve_in_workspace).await?;
    let message = format!("{size} bytes were written");
    let path = paths::join(paths::WORKSPACE, path);
    Ok(Json(
        json!({ "success": true, "message": message, "file_path": path, "error": null }),
    ))
}

async fn download(OwnShip(session): OwnShip, query: Query) -> ApiResult {
    let path = paths::resolve_in_workspace(query.path("file_path")?)?;
    session
        .files
        .download(FileOp::Read(path), "application/octet-stream")
        .await
}
