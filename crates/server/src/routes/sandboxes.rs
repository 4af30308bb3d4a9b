use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Serialize;
use shutfast_api::{Code, Error};
use shutfast_runtime::{FileOp, ListedProcess};
use shutfast_service::{NewSandbox, SandboxExtension, SandboxInfo, Source};
use shutfast_store::Snapshot;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{Ids, Routes, Shared, Who};
use crate::body::Json;
use crate::error::Answer;

type Created<T> = Answer<(StatusCode, Json<T>)>;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(create_sandbox, list_sandboxes))
        .routes(routes!(get_sandbox, delete_sandbox))
        .routes(routes!(extend_sandbox))
        .routes(routes!(list_processes))
        .routes(routes!(kill_process))
        .routes(routes!(create_snapshot))
        .routes(routes!(list_snapshots))
        .routes(routes!(delete_snapshot))
}

#[derive(Serialize, ToSchema)]
struct Sandboxes {
    sandboxes: Vec<SandboxInfo>,
}

#[derive(Serialize, ToSchema)]
struct Snapshots {
    snapshots: Vec<Snapshot>,
}

#[derive(Serialize, ToSchema)]
struct Processes {
    processes: Vec<ProcessInfo>,
}

#[derive(Serialize, ToSchema)]
struct ProcessInfo {
    pid: i32,
    command: Vec<String>,
}

/// Create a lasting sandbox
#[utoipa::path(post, path = "/v1/sandboxes", request_body = Option<NewSandbox>,
    responses((status = 201, description = "Proved and ready", body = SandboxInfo)))]
async fn create_sandbox(
    State(app): Shared,
    Extension(who): Who,
    Json(request): Json<NewSandbox>,
) -> Created<SandboxInfo> {
    Ok((
        StatusCode::CREATED,
        Json(
            app.blocking(move |app| app.service.create_sandbox(&who, request))
                .await?,
        ),
    ))
}

/// List the tenant's sandboxes
#[utoipa::path(get, path = "/v1/sandboxes", responses((status = 200, description = "Oldest first", body = Sandboxes)))]
async fn list_sandboxes(State(app): Shared, Extension(who): Who) -> Answer<Json<Sandboxes>> {
    Ok(Json(Sandboxes {
        sandboxes: app
            .blocking(move |app| Ok(app.service.sandboxes(&who)))
            .await?,
    }))
}

/// Inspect a sandbox
#[utoipa::path(get, path = "/v1/sandboxes/{id}", params(("id" = String, Path)),
    responses((status = 200, description = "As it stands", body = SandboxInfo)))]
async fn get_sandbox(
    State(app): Shared,
    Extension(who): Who,
    Ids(id, _): Ids,
) -> Answer<Json<SandboxInfo>> {
    Ok(Json(
        app.blocking(move |app| app.service.sandbox(&who, &id))
            .await?,
    ))
}

/// End a sandbox and remove its workspace
#[utoipa::path(delete, path = "/v1/sandboxes/{id}", params(("id" = String, Path)), responses((status = 204, description = "Gone")))]
async fn delete_sandbox(
    State(app): Shared,
    Extension(who): Who,
    Ids(id, _): Ids,
) -> Answer<StatusCode> {
    app.blocking(move |app| app.service.delete_sandbox(&who, &id))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Extend a sandbox's life
#[utoipa::path(post, path = "/v1/sandboxes/{id}/extend", params(("id" = String, Path)), request_body = Option<SandboxExtension>,
    responses((status = 200, description = "With its new `expires_at`, which is never earlier than before", body = SandboxInfo)))]
async fn extend_sandbox(
    State(app): Shared,
    Extension(who): Who,
    Ids(id, _): Ids,
    Json(asked): Json<SandboxExtension>,
) -> Answer<Json<SandboxInfo>> {
    Ok(Json(
        app.blocking(move |app| app.service.extend_sandbox(&who, &id, asked))
            .await?,
    ))
}

/// List a sandbox's processes
#[utoipa::path(get, path = "/v1/sandboxes/{id}/processes", params(("id" = String, Path)),
    responses((status = 200, description = "Detached ones too", body = Processes)))]
async fn list_processes(
    State(app): Shared,
    Extension(who): Who,
    Ids(id, _): Ids,
) -> Answer<Json<Processes>> {
    let found = app
        .blocking(move |app| {
            app.service
                .ask(&who, &id, FileOp::Processes, Source::Nothing)
        })
        .await?;
    Ok(Json(Processes {
        processes: found
            .into_iter()
            .map(|ListedProcess { pid, command }| ProcessInfo { pid, command })
            .collect(),
    }))
}

/// Kill a process
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/processes/{pid}", params(("id" = String, Path), ("pid" = i32, Path)),
    responses((status = 204, description = "It was sent SIGKILL")))]
async fn kill_process(
    State(app): Shared,
    Extension(who): Who,
    Ids(id, pid): Ids,
) -> Answer<StatusCode> {
    let unknown = |_| {
        Error::new(
            Code::NotFound,
            "there is no such process",
            "give a number from the list of processes",
        )
    };
    let call = FileOp::Kill {
        pid: pid.unwrap_or_default().parse().map_err(unknown)?,
    };
    app.blocking(move |app| app.service.ask::<()>(&who, &id, call, Source::Nothing))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Copy a sandbox's workspace
#[utoipa::path(post, path = "/v1/sandboxes/{id}/snapshots", params(("id" = String, Path)),
    responses((status = 201, description = "Stored", body = Snapshot)))]
async fn create_snapshot(
    State(app): Shared,
    Extension(who): Who,
    Ids(id, _): Ids,
    Json(Nothing {}): Json<Nothing>,
) -> Created<Snapshot> {
    Ok((
        StatusCode::CREATED,
        Json(
            app.blocking(move |app| app.service.create_snapshot(&who, &id))
                .await?,
        ),
    ))
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Nothing {}

/// List the tenant's snapshots
#[utoipa::path(get, path = "/v1/snapshots", responses((status = 200, description = "Oldest first", body = Snapshots)))]
async fn list_snapshots(State(app): Shared, Extension(who): Who) -> Answer<Json<Snapshots>> {
    Ok(Json(Snapshots {
        snapshots: app.blocking(move |app| app.service.snapshots(&who)).await?,
    }))
}

/// Remove a snapshot
#[utoipa::path(delete, path = "/v1/snapshots/{id}", params(("id" = String, Path)), responses((status = 204, description = "Gone")))]
async fn delete_snapshot(
    State(app): Shared,
    Extension(who): Who,
    Ids(id, _): Ids,
) -> Answer<StatusCode> {
    app.blocking(move |app| app.service.delete_snapshot(&who, &id))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
