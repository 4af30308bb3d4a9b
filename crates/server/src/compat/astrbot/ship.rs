//! Shipyard v1. Each session has a ship of its own, whose `ttl` is how long its processes run on unused.

use std::sync::Arc;

use axum::extract::{FromRequestParts, Request};
use axum::http::{HeaderMap, StatusCode, request};
use axum::routing::{get, post};
use serde::Deserialize;
use serde_json::{Value, json};
use shutfast_api::{Code, Cpus, Error, Size};
use shutfast_policy::LimitChanges;
use shutfast_runtime::FileOp;
use shutfast_service::{NewSandbox, Service};

use super::operations::Operation;
use super::{execution, paths, upload};
use crate::App;
use crate::body::Json;
use crate::compat::Routes;
use crate::compat::session::{Caller, Session, seconds};
use crate::error::{Answer, ApiError};
use crate::query::Query;
use crate::routes::Ids;

type Reply = Answer<Json<Value>>;

pub(super) fn routes() -> Routes {
    Routes::new()
        .route("/shipyard/ship", post(create))
        .route("/shipyard/ships", get(list))
        .route("/shipyard/ship/{id}", get(inspect).delete(delete))
        .route("/shipyard/ship/logs/{id}", get(logs))
        .route("/shipyard/ship/{id}/extend-ttl", post(extend))
        .route("/shipyard/ship/{id}/exec", post(exec))
        .route("/shipyard/ship/{id}/upload", post(receive))
        .route("/shipyard/ship/{id}/download", get(download))
}

pub(in crate::compat) fn error(refusal: &Error) -> Value {
    json!({ "detail": refusal.to_string(), "code": refusal.code })
}

/// The ship that the route names.
struct Ship(Session);

/// The same, for the session that it belongs to.
struct OwnShip(Session);

impl FromRequestParts<Arc<App>> for Ship {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut request::Parts, app: &Arc<App>) -> Answer<Self> {
        let caller = Caller::from_request_parts(request, app).await?;
        Ok(Self(
            caller
                .with_id(Ids::from_request_parts(request, app).await?.0)
                .await?,
        ))
    }
}

impl FromRequestParts<Arc<App>> for OwnShip {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut request::Parts, app: &Arc<App>) -> Answer<Self> {
        let Ship(session) = Ship::from_request_parts(request, app).await?;
        if session_id(&request.headers)? != session.label.name {
            let remedy = "create a ship with this X-SESSION-ID, and use that one";
            return Err(Error::new(Code::Denied, "this ship is another session's", remedy).into());
        }
        Ok(Self(session))
    }
}

fn session_id(headers: &HeaderMap) -> Result<&str, Error> {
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

fn describe(Session { info, label, .. }: &Session) -> Value {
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
struct Creation {
    ttl: f64,
    max_session_num: Option<u32>,
    spec: Option<Spec>,
}

#[derive(Deserialize)]
struct Spec {
    cpus: Option<Cpus>,
    memory: Option<Size>,
}

async fn create(
    caller: Caller,
    headers: HeaderMap,
    Json(asked): Json<Creation>,
) -> Answer<(StatusCode, Json<Value>)> {
    let limits = asked.spec.map(|Spec { cpus, memory }| LimitChanges {
        cpus,
        memory,
        ..LimitChanges::default()
    });
    let wanted = NewSandbox {
        limits,
        idle: seconds(Some(asked.ttl)),
        ..NewSandbox::default()
    };
    let details = json!({ "max_session_num": asked.max_session_num.unwrap_or(1) });
    let mut session = caller
        .open(session_id(&headers)?.into(), details, wanted)
        .await?;
    // A ship that already exists may be close to its end.
    session.prolong(None, seconds(Some(asked.ttl))).await?;
    Ok((StatusCode::CREATED, Json(describe(&session))))
}

async fn list(caller: Caller) -> Reply {
    Ok(Json(
        caller.sessions().await?.iter().map(describe).collect(),
    ))
}

async fn inspect(Ship(session): Ship) -> Json<Value> {
    Json(describe(&session))
}

async fn delete(Ship(session): Ship) -> Answer<StatusCode> {
    session.ask(Service::delete_sandbox).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Its history, oldest first, as a line of JSON for each run.
async fn logs(Ship(session): Ship) -> Reply {
    let lines = execution::history(&session)
        .await?
        .into_iter()
        .rev()
        .map(|entry| format!("{entry}\n"));
    Ok(Json(json!({ "logs": lines.collect::<String>() })))
}

#[derive(Deserialize)]
struct Prolongation {
    ttl: f64,
}

async fn extend(Ship(mut session): Ship, Json(asked): Json<Prolongation>) -> Reply {
    session.prolong(None, seconds(Some(asked.ttl))).await?;
    Ok(Json(describe(&session)))
}

async fn exec(
    OwnShip(session): OwnShip,
    Json(operation): Json<Operation>,
) -> Result<Json<Value>, (StatusCode, ApiError)> {
    // In this protocol a 404 says that the ship has gone.
    let data = operation
        .perform(&session)
        .await
        .map_err(|refusal| match refusal.code {
            Code::NotFound | Code::Denied | Code::Conflict => {
                (StatusCode::BAD_REQUEST, refusal.into())
            }
            code => (crate::error::status(code), refusal.into()),
        })?;
    Ok(Json(
        json!({ "success": true, "data": data, "error": null }),
    ))
}

async fn receive(OwnShip(session): OwnShip, request: Request) -> Reply {
    let (path, size) = upload::receive(&session, request, "file_path", paths::beneath).await?;
    let (message, path) = (
        format!("{size} bytes were written"),
        paths::joined(paths::WORKSPACE, path),
    );
    Ok(Json(
        json!({ "success": true, "message": message, "file_path": path, "error": null }),
    ))
}

async fn download(OwnShip(session): OwnShip, query: Query) -> Answer {
    let path = paths::beneath(query.path("file_path")?)?;
    session
        .files
        .download(FileOp::Read(path), "application/octet-stream")
        .await
}
