//! `/v1/sandboxes` and `/v1/snapshots`: persistent sandboxes, their processes and their snapshots.

use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use shutfast_api::{Code, Error, LiveUsage};
use shutfast_policy::NetworkNarrowing;
use shutfast_runtime::call::Source;
use shutfast_runtime::{FileOp, ListedProcess};
use shutfast_service::{NewSandbox, SandboxExtension, SandboxInfo};
use shutfast_store::Snapshot;
use utoipa::ToSchema;
use utoipa_axum::routes;

use crate::error::ApiResult;
use crate::extract::{ApiRouter, AppState, CallerToken, InnerPathId, PathId};
use crate::json::Json;

pub(super) fn routes() -> ApiRouter {
    ApiRouter::new()
        .routes(routes!(create_sandbox, list_sandboxes))
        .routes(routes!(get_sandbox, delete_sandbox))
        .routes(routes!(extend_sandbox))
        .routes(routes!(set_sandbox_network))
        .routes(routes!(get_sandbox_usage))
        .routes(routes!(list_processes))
        .routes(routes!(kill_process))
        .routes(routes!(create_snapshot))
        .routes(routes!(roll_back_sandbox))
        .routes(routes!(fork_sandbox))
        .routes(routes!(list_snapshots))
        .routes(routes!(delete_snapshot))
}

#[derive(Serialize, ToSchema)]
#[schema(as = Sandboxes)]
struct SandboxList {
    sandboxes: Vec<SandboxInfo>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Snapshots)]
struct SnapshotList {
    snapshots: Vec<Snapshot>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Processes)]
struct ProcessList {
    processes: Vec<ProcessListEntry>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = ProcessInfo)]
struct ProcessListEntry {
    pid: i32,
    command: Vec<String>,
}

/// Create a persistent sandbox
#[utoipa::path(post, path = "/v1/sandboxes", request_body = Option<NewSandbox>,
    responses((status = 201, description = "Proved and ready", body = SandboxInfo)))]
async fn create_sandbox(
    State(app): AppState,
    Extension(who): CallerToken,
    Json(request): Json<NewSandbox>,
) -> ApiResult<(StatusCode, Json<SandboxInfo>)> {
    let sandbox = app
        .blocking(move |app| app.service.sandboxes().create(&who, request))
        .await?;
    Ok((StatusCode::CREATED, Json(sandbox)))
}

/// List the tenant's sandboxes
#[utoipa::path(get, path = "/v1/sandboxes", responses((status = 200, description = "Oldest first", body = SandboxList)))]
async fn list_sandboxes(
    State(app): AppState,
    Extension(who): CallerToken,
) -> ApiResult<Json<SandboxList>> {
    let sandboxes = app
        .blocking(move |app| Ok(app.service.sandboxes().list(&who)))
        .await?;
    Ok(Json(SandboxList { sandboxes }))
}

/// Inspect a sandbox
#[utoipa::path(get, path = "/v1/sandboxes/{id}", params(("id" = String, Path)),
    responses((status = 200, description = "As it stands", body = SandboxInfo)))]
async fn get_sandbox(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
) -> ApiResult<Json<SandboxInfo>> {
    let sandbox = app
        .blocking(move |app| app.service.sandboxes().info(&who, &id))
        .await?;
    Ok(Json(sandbox))
}

/// End a sandbox and remove its workspace
#[utoipa::path(delete, path = "/v1/sandboxes/{id}", params(("id" = String, Path)), responses((status = 204, description = "Gone")))]
async fn delete_sandbox(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
) -> ApiResult<StatusCode> {
    app.blocking(move |app| app.service.sandboxes().delete(&who, &id))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Extend a sandbox's life
#[utoipa::path(post, path = "/v1/sandboxes/{id}/extend", params(("id" = String, Path)), request_body = Option<SandboxExtension>,
    responses((status = 200, description = "With its new `expires_at`, which is never earlier than before", body = SandboxInfo)))]
async fn extend_sandbox(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
    Json(extension): Json<SandboxExtension>,
) -> ApiResult<Json<SandboxInfo>> {
    let sandbox = app
        .blocking(move |app| app.service.sandboxes().extend(&who, &id, extension))
        .await?;
    Ok(Json(sandbox))
}

/// Replace what a sandbox gives up of its profile's allow-list
#[utoipa::path(put, path = "/v1/sandboxes/{id}/network", params(("id" = String, Path)), request_body = NetworkNarrowing,
    responses((status = 200, description = "In force, for open connections too", body = SandboxInfo)))]
async fn set_sandbox_network(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
    Json(rules): Json<NetworkNarrowing>,
) -> ApiResult<Json<SandboxInfo>> {
    let sandbox = app
        .blocking(move |app| app.service.sandboxes().set_network(&who, &id, rules, false))
        .await?;
    Ok(Json(sandbox))
}

/// Measure what a sandbox is using
#[utoipa::path(get, path = "/v1/sandboxes/{id}/usage", params(("id" = String, Path)),
    responses((status = 200, description = "It is neither started nor resumed for this", body = LiveUsage)))]
async fn get_sandbox_usage(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
) -> ApiResult<Json<LiveUsage>> {
    let usage = app
        .blocking(move |app| app.service.sandboxes().usage(&who, &id))
        .await?;
    Ok(Json(usage))
}

/// List a sandbox's processes
#[utoipa::path(get, path = "/v1/sandboxes/{id}/processes", params(("id" = String, Path)),
    responses((status = 200, description = "Detached ones too", body = ProcessList)))]
async fn list_processes(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
) -> ApiResult<Json<ProcessList>> {
    let found = app
        .blocking(move |app| {
            app.service
                .sandboxes()
                .call_and_decode(&who, &id, FileOp::Processes, Source::Nothing)
        })
        .await?;
    Ok(Json(ProcessList {
        processes: found
            .into_iter()
            .map(|ListedProcess { pid, command }| ProcessListEntry { pid, command })
            .collect(),
    }))
}

/// Kill a process
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/processes/{pid}", params(("id" = String, Path), ("pid" = i32, Path)),
    responses((status = 204, description = "It was sent SIGKILL")))]
async fn kill_process(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
    InnerPathId(pid): InnerPathId,
) -> ApiResult<StatusCode> {
    let unknown = |_| {
        Error::new(
            Code::NotFound,
            "there is no such process",
            "give a number from the list of processes",
        )
    };
    let kill = FileOp::Kill {
        pid: pid.parse().map_err(unknown)?,
    };
    app.blocking(move |app| {
        app.service
            .sandboxes()
            .call_and_decode::<()>(&who, &id, kill, Source::Nothing)
    })
    .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Save a sandbox's files
#[utoipa::path(post, path = "/v1/sandboxes/{id}/snapshots", params(("id" = String, Path)),
    responses((status = 201, description = "Stored", body = Snapshot)))]
async fn create_snapshot(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
    Json(NoFields {}): Json<NoFields>,
) -> ApiResult<(StatusCode, Json<Snapshot>)> {
    let snapshot = app
        .blocking(move |app| app.service.sandboxes().create_snapshot(&who, &id))
        .await?;
    Ok((StatusCode::CREATED, Json(snapshot)))
}

/// A body that must be empty, or `{}`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NoFields {}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct RollbackRequest {
    /// The id of any of the tenant's snapshots.
    snapshot: String,
}

/// End a sandbox's processes, and give it a snapshot's files
#[utoipa::path(post, path = "/v1/sandboxes/{id}/rollback", params(("id" = String, Path)), request_body = RollbackRequest,
    responses((status = 200, description = "Its next use starts it with those files", body = SandboxInfo)))]
async fn roll_back_sandbox(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
    Json(RollbackRequest { snapshot }): Json<RollbackRequest>,
) -> ApiResult<Json<SandboxInfo>> {
    let sandbox = app
        .blocking(move |app| app.service.sandboxes().roll_back(&who, &id, &snapshot))
        .await?;
    Ok(Json(sandbox))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct ForkRequest {
    /// From 1, the default, to 1000.
    count: Option<u32>,
}

/// Create sandboxes that have a sandbox's files, and none of its processes
#[utoipa::path(post, path = "/v1/sandboxes/{id}/fork", params(("id" = String, Path)), request_body = Option<ForkRequest>,
    responses((status = 201, description = "Each is started by its first use", body = SandboxList)))]
async fn fork_sandbox(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
    Json(ForkRequest { count }): Json<ForkRequest>,
) -> ApiResult<(StatusCode, Json<SandboxList>)> {
    let sandboxes = app
        .blocking(move |app| app.service.sandboxes().fork(&who, &id, count.unwrap_or(1)))
        .await?;
    Ok((StatusCode::CREATED, Json(SandboxList { sandboxes })))
}

/// List the tenant's snapshots
#[utoipa::path(get, path = "/v1/snapshots", responses((status = 200, description = "Oldest first", body = SnapshotList)))]
async fn list_snapshots(
    State(app): AppState,
    Extension(who): CallerToken,
) -> ApiResult<Json<SnapshotList>> {
    let snapshots = app
        .blocking(move |app| app.service.snapshots().list(&who))
        .await?;
    Ok(Json(SnapshotList { snapshots }))
}

/// Remove a snapshot
#[utoipa::path(delete, path = "/v1/snapshots/{id}", params(("id" = String, Path)), responses((status = 204, description = "Gone")))]
async fn delete_snapshot(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
) -> ApiResult<StatusCode> {
    app.blocking(move |app| app.service.snapshots().delete(&who, &id))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
