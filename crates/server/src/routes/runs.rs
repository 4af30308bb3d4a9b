//! The routes that start, list, await and cancel runs.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use serde::Serialize;
use shutfast_api::{Enforcement, RunResult};
use shutfast_runtime::Observer;
use shutfast_service::{
    Executed, Install, Lookup, PendingRun, ReaderOptions, RunHandle, RunRequest, RunSummary,
};
use shutfast_store::Token;
use tokio::sync::oneshot;
use tokio::time::Instant;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::events::{self, ServerSentEvent};
use super::following::Following;
use super::run_response::run_response;
use crate::app::App;
use crate::body::EVENT_STREAM;
use crate::error::ApiResult;
use crate::extract::{ApiRouter, AppState, CallerToken, PathId};
use crate::json::{Json, stored_json};
use crate::query::Query;
use crate::runs::{CANCEL_TIMEOUT, CancelOnDrop};

pub(super) fn routes() -> ApiRouter {
    ApiRouter::new()
        .routes(routes!(run_once, list_runs))
        .routes(routes!(run_in_sandbox, list_sandbox_runs))
        .routes(routes!(install_packages))
        .routes(routes!(get_run))
        .routes(routes!(cancel_run))
}

#[derive(Serialize, ToSchema)]
#[schema(as = Runs)]
struct RunList {
    runs: Vec<RunSummary>,
}

/// A run's result, or its output so far.
// This type only describes the answer in the OpenAPI document. The stored JSON is sent as it is.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
#[expect(dead_code)]
#[schema(as = RunState)]
enum RunStateSchema {
    Ended(Box<RunResult>),
    Pending(PendingRun),
}

/// Run in a fresh sandbox
#[utoipa::path(post, path = "/v1/runs", request_body = RunRequest, responses(
    (status = 200, description = "It ran", content((RunResult = "application/json"), (ServerSentEvent = "text/event-stream"))),
    (status = 202, description = "It is running in the background, or waiting for a person's approval", body = PendingRun)))]
async fn run_once(
    State(app): AppState,
    Extension(who): CallerToken,
    headers: HeaderMap,
    Json(request): Json<RunRequest>,
) -> ApiResult {
    start(app, who, None, &headers, request).await
}

/// Run in a persistent sandbox
#[utoipa::path(post, path = "/v1/sandboxes/{id}/runs", params(("id" = String, Path)), request_body = RunRequest, responses(
    (status = 200, description = "It ran", content((RunResult = "application/json"), (ServerSentEvent = "text/event-stream"))),
    (status = 202, description = "It is running in the background, or waiting for a person's approval", body = PendingRun)))]
async fn run_in_sandbox(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
    headers: HeaderMap,
    Json(request): Json<RunRequest>,
) -> ApiResult {
    start(app, who, Some(id), &headers, request).await
}

/// Install packages in a persistent sandbox
#[utoipa::path(post, path = "/v1/sandboxes/{id}/packages", params(("id" = String, Path)), request_body = Install, responses(
    (status = 200, description = "The package manager ran", content((RunResult = "application/json"), (ServerSentEvent = "text/event-stream"))),
    (status = 202, description = "It is waiting for a person's approval", body = PendingRun)))]
async fn install_packages(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
    headers: HeaderMap,
    Json(install): Json<Install>,
) -> ApiResult {
    let request = app.service.sandboxes().plan_install(&who, &id, install)?;
    start(app, who, Some(id), &headers, request).await
}

struct StartNotifier(Option<oneshot::Sender<()>>);

impl Observer for StartNotifier {
    fn queued(&mut self) {
        self.notify();
    }

    fn started(&mut self, _: &Enforcement) {
        self.notify();
    }
}

impl StartNotifier {
    fn notify(&mut self) {
        if let Some(sender) = self.0.take() {
            // The send fails only if the caller has hung up, and a background run goes on without it.
            let _ = sender.send(());
        }
    }
}

async fn start(
    app: Arc<App>,
    who: Token,
    sandbox: Option<String>,
    headers: &HeaderMap,
    request: RunRequest,
) -> ApiResult {
    let background = request.background == Some(true);
    let accepts_events = headers
        .get(header::ACCEPT)
        .is_some_and(|accepted| accepted.as_bytes().starts_with(EVENT_STREAM.as_bytes()));
    let stream = request.stream.unwrap_or(accepts_events && !background);
    let run = RunHandle::new(who, sandbox, background)?;
    if background {
        return start_in_background(app, run, request, stream).await;
    }
    if stream {
        return events::stream(&app, run, request).await;
    }
    let _cancel = CancelOnDrop(run.clone());
    let owner = app.clone();
    let executed = app.run_tasks.spawn_on_thread(run.clone(), async move {
        owner.run(&run, request, None, &mut ()).await
    });
    Ok(run_response(executed.await?))
}

/// Answers as soon as the program has started, or the run has joined the queue.
async fn start_in_background(
    app: Arc<App>,
    run: Arc<RunHandle>,
    request: RunRequest,
    stream: bool,
) -> ApiResult {
    let options = ReaderOptions::LOSSLESS;
    let reader = stream.then(|| run.follow(options));
    let (sender, started) = oneshot::channel();
    let executed = app.spawn_run(run.clone(), request, StartNotifier(Some(sender)));
    // The sender is dropped unused if the run is refused or waits for approval. `executed` then says which.
    let (pending, reader) = match started.await {
        Ok(()) => (run.pending(), reader),
        Err(_) => match executed.await? {
            // An approved run has a handle of its own.
            Executed::Waiting(approval) => (PendingRun::waiting_for(&approval), None),
            ended @ Executed::Ended(_) if !stream => return Ok(run_response(ended)),
            Executed::Ended(_) => (run.pending(), reader),
        },
    };
    if !stream {
        return Ok((StatusCode::ACCEPTED, Json(pending)).into_response());
    }
    let following = Following {
        who: run.caller().clone(),
        id: run.id().into(),
        pending: Some(pending),
        reader,
        options,
    };
    Ok(following.respond(app))
}

/// List the runs in progress
#[utoipa::path(get, path = "/v1/runs", responses((status = 200, description = "Oldest first", body = RunList)))]
async fn list_runs(State(app): AppState, Extension(who): CallerToken) -> ApiResult<Json<RunList>> {
    Ok(Json(RunList {
        runs: app.service.runs().in_progress(&who, None)?,
    }))
}

/// List a sandbox's runs in progress
#[utoipa::path(get, path = "/v1/sandboxes/{id}/runs", params(("id" = String, Path)),
    responses((status = 200, description = "Oldest first", body = RunList)))]
async fn list_sandbox_runs(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
) -> ApiResult<Json<RunList>> {
    Ok(Json(RunList {
        runs: app.service.runs().in_progress(&who, Some(&id))?,
    }))
}

/// Get a run's result, or its output so far
#[utoipa::path(get, path = "/v1/runs/{id}",
    params(("id" = String, Path), ("wait" = Option<String>, Query, description = "How long to wait for its end, up to 5m")),
    responses((status = 200, description = "As it stands", body = RunStateSchema)))]
async fn get_run(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
    query: Query,
) -> ApiResult {
    await_run_state(&app, &who, &id, query.deadline()?).await
}

/// End a run's processes
#[utoipa::path(post, path = "/v1/runs/{id}/cancel", params(("id" = String, Path)),
    responses((status = 200, description = "How it ended", body = RunStateSchema)))]
async fn cancel_run(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
) -> ApiResult {
    let token = who.clone();
    let run_id = id.clone();
    let cancel = move |app: &App| {
        let runs = app.service.runs();
        if let Some(run) = runs.running(&token, &run_id) {
            runs.wake(&token, &run)?;
        }
        runs.cancel(&token, &run_id)
    };
    app.blocking(cancel).await?;
    app.approvals_changed.notify_waiters();
    await_run_state(&app, &who, &id, Instant::now() + CANCEL_TIMEOUT).await
}

async fn await_run_state(app: &Arc<App>, who: &Token, id: &str, deadline: Instant) -> ApiResult {
    Ok(match app.await_run(who, id, deadline).await? {
        Lookup::Waiting(run) | Lookup::Running(run) => Json(run).into_response(),
        Lookup::Ended(answer) => stored_json(answer),
    })
}
