//! `/v1/admin`: every tenant's runs and sandboxes, for an operator.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Serialize;
use shutfast_api::{Error, RunResult};
use shutfast_service::{Lookup, PendingRun, ServerActivity, WatchedSandbox};
use shutfast_store::{Approval, KeptCode, RunPage, RunRecord, RunStatistics, Token};
use utoipa::ToSchema;
use utoipa_axum::routes;

use crate::app::App;
use crate::error::ApiResult;
use crate::extract::{ApiRouter, AppState, CallerToken, PathId};
use crate::json::{Json, json_text};
use crate::query::Query;

const DEFAULT_RUNS: u32 = 100;
const MAX_RUNS: u32 = 1000;

pub(super) fn routes() -> ApiRouter {
    ApiRouter::new()
        .routes(routes!(search_runs))
        .routes(routes!(inspect_run))
        .routes(routes!(cancel_any_run))
        .routes(routes!(run_statistics))
        .routes(routes!(watch_sandboxes))
        .routes(routes!(watch_sandbox, delete_any_sandbox))
        .routes(routes!(stop_any_sandbox))
}

/// A run has one of `result`, `pending` and `error`.
#[derive(Serialize, ToSchema)]
struct InspectedRun {
    #[serde(flatten)]
    record: RunRecord,
    /// Null if the server does not keep code, and until an approval is settled.
    code: Option<KeptCode>,
    /// Without its request.
    approval: Option<Approval>,
    result: Option<RunResult>,
    pending: Option<PendingRun>,
    error: Option<Error>,
}

/// Search every tenant's runs (audit)
#[utoipa::path(get, path = "/v1/admin/runs",
    params(("tenant" = Option<String>, Query), ("sandbox" = Option<String>, Query),
        ("outcome" = Option<String>, Query, description = "A result's outcome, or running, succeeded, failed, limit, denied or error"),
        ("since" = Option<String>, Query, description = "A date, an RFC 3339 time, or how long ago, such as 24h"),
        ("until" = Option<String>, Query, description = "As `since`. Runs that started at this time are left out"),
        ("before" = Option<String>, Query, description = "The `next` of the previous page"),
        ("limit" = Option<u32>, Query, description = "100 unless given, and at most 1000")),
    responses((status = 200, description = "Newest first", body = RunPage)))]
async fn search_runs(
    State(app): AppState,
    Extension(who): CallerToken,
    query: Query,
) -> ApiResult<Json<RunPage>> {
    let filter = query.run_filter()?;
    let limit = query.filled("limit")?.unwrap_or(DEFAULT_RUNS);
    if !(1..=MAX_RUNS).contains(&limit) {
        let message = format!("`limit` is not from 1 to {MAX_RUNS}");
        return Err(Error::invalid(message, "read further with `before`").into());
    }
    let page = app.blocking(move |app| app.service.oversight(&who).runs(filter, limit));
    Ok(Json(page.await?))
}

/// Get any tenant's run, with its code and approval (audit)
#[utoipa::path(get, path = "/v1/admin/runs/{id}", params(("id" = String, Path)),
    responses((status = 200, description = "As it stands", body = InspectedRun)))]
async fn inspect_run(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
) -> ApiResult {
    inspected(&app, who, id).await
}

/// Cancel any tenant's run (admin)
#[utoipa::path(post, path = "/v1/admin/runs/{id}/cancel", params(("id" = String, Path)),
    responses((status = 200, description = "How it ended", body = InspectedRun)))]
async fn cancel_any_run(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
) -> ApiResult {
    app.cancel_overseen_run(&who, &id).await?;
    inspected(&app, who, id).await
}

async fn inspected(app: &Arc<App>, who: Token, id: String) -> ApiResult {
    // A result can be large, so it is also encoded on the blocking thread.
    let json = app.blocking(move |app| {
        let detail = app.service.oversight(&who).run(&id)?;
        let mut run = InspectedRun {
            record: detail.record,
            code: detail.code,
            approval: detail.approval,
            result: None,
            pending: None,
            error: None,
        };
        match detail.state {
            Ok(Lookup::Ended(answer)) => run.result = Some(answer.into_result()?),
            Ok(Lookup::Waiting(so_far) | Lookup::Running(so_far)) => run.pending = Some(so_far),
            Err(error) => run.error = Some(error),
        }
        Ok(serde_json::to_string(&run).expect("a run is plain data"))
    });
    Ok(json_text(json.await?))
}

/// Count the kept runs by time and outcome (audit)
#[utoipa::path(get, path = "/v1/admin/statistics",
    params(("tenant" = Option<String>, Query), ("range" = Option<String>, Query, description = "1h, 24h or 7d; 24h unless given")),
    responses((status = 200, description = "The figures behind the console's charts", body = RunStatistics)))]
async fn run_statistics(
    State(app): AppState,
    Extension(who): CallerToken,
    query: Query,
) -> ApiResult<Json<RunStatistics>> {
    let tenant = query.tenant()?;
    let (interval_ms, count) = query.range()?.intervals();
    let statistics = app.blocking(move |app| {
        let oversight = app.service.oversight(&who);
        oversight.statistics(tenant.as_deref(), interval_ms, count)
    });
    Ok(Json(statistics.await?))
}

/// List every tenant's sandboxes, with what they are using (audit)
#[utoipa::path(get, path = "/v1/admin/sandboxes", params(("tenant" = Option<String>, Query)),
    responses((status = 200, description = "The busiest first", body = ServerActivity)))]
async fn watch_sandboxes(
    State(app): AppState,
    Extension(who): CallerToken,
    query: Query,
) -> ApiResult<Json<ServerActivity>> {
    let tenant = query.tenant()?;
    let activity =
        app.blocking(move |app| Ok(app.service.oversight(&who).activity(tenant.as_deref())));
    Ok(Json(activity.await?))
}

/// Get any tenant's sandbox, with what it is using (audit)
#[utoipa::path(get, path = "/v1/admin/sandboxes/{id}", params(("id" = String, Path)),
    responses((status = 200, description = "As it stands", body = WatchedSandbox)))]
async fn watch_sandbox(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
) -> ApiResult<Json<WatchedSandbox>> {
    let sandbox = app.blocking(move |app| app.service.oversight(&who).sandbox(&id));
    Ok(Json(sandbox.await?))
}

/// End the runs and processes of any tenant's sandbox, and keep its workspace (admin)
#[utoipa::path(post, path = "/v1/admin/sandboxes/{id}/stop", params(("id" = String, Path)),
    responses((status = 204, description = "Stopped until its next use")))]
async fn stop_any_sandbox(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
) -> ApiResult<StatusCode> {
    app.blocking(move |app| app.service.oversight(&who).stop_sandbox(&id))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// End any tenant's sandbox and remove its workspace (admin)
#[utoipa::path(delete, path = "/v1/admin/sandboxes/{id}", params(("id" = String, Path)),
    responses((status = 204, description = "Gone")))]
async fn delete_any_sandbox(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
) -> ApiResult<StatusCode> {
    app.blocking(move |app| app.service.oversight(&who).delete_sandbox(&id))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
