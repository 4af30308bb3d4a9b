use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use serde::Serialize;
use shutfast_api::{Code, Enforcement, Error, RunResult};
use shutfast_service::{Install, Lookup, Observer, PendingRun, RunHandle, RunRequest, RunSummary};
use shutfast_store::Token;
use tokio::sync::oneshot;
use tokio::time::Instant;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{Ids, Routes, Shared, Who, events, respond};
use crate::App;
use crate::body::{Json, next_chunk, stored};
use crate::error::Answer;
use crate::query::Query;
use crate::runs::CancelOnDrop;

/// Longer than a sandbox is given to end a run.
const CANCEL_WAIT: Duration = Duration::from_secs(6);

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(run_once, list_runs))
        .routes(routes!(run_in_sandbox, list_sandbox_runs))
        .routes(routes!(install_packages))
        .routes(routes!(get_run))
        .routes(routes!(cancel_run))
        .routes(routes!(write_input))
}

#[derive(Serialize, ToSchema)]
struct Runs {
    runs: Vec<RunSummary>,
}

/// A run's result, or its output so far.
// Only for the document: the stored answer is passed on as it is.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
#[expect(dead_code)]
enum RunState {
    Ended(Box<RunResult>),
    Pending(PendingRun),
}

/// One server-sent event.
#[derive(ToSchema)]
#[expect(dead_code)]
struct RunEvent {
    /// `started`, then `stdout` and `stderr`, and last `result` or `error`.
    event: String,
    /// A JSON object.
    data: String,
}

/// Run in a fresh sandbox
#[utoipa::path(post, path = "/v1/runs", request_body = RunRequest, responses(
    (status = 200, description = "It ran", content((RunResult = "application/json"), (RunEvent = "text/event-stream"))),
    (status = 202, description = "It is running in the background, or waiting for a person's approval", body = PendingRun)))]
async fn run_once(
    State(app): Shared,
    Extension(who): Who,
    headers: HeaderMap,
    Json(request): Json<RunRequest>,
) -> Answer {
    start(app, who, None, &headers, request).await
}

/// Run in a lasting sandbox
#[utoipa::path(post, path = "/v1/sandboxes/{id}/runs", params(("id" = String, Path)), request_body = RunRequest, responses(
    (status = 200, description = "It ran", content((RunResult = "application/json"), (RunEvent = "text/event-stream"))),
    (status = 202, description = "It is running in the background, or waiting for a person's approval", body = PendingRun)))]
async fn run_in_sandbox(
    State(app): Shared,
    Extension(who): Who,
    Ids(id, _): Ids,
    headers: HeaderMap,
    Json(request): Json<RunRequest>,
) -> Answer {
    start(app, who, Some(id), &headers, request).await
}

/// Install packages in a lasting sandbox
#[utoipa::path(post, path = "/v1/sandboxes/{id}/packages", params(("id" = String, Path)), request_body = Install, responses(
    (status = 200, description = "The package manager ran", content((RunResult = "application/json"), (RunEvent = "text/event-stream"))),
    (status = 202, description = "It is waiting for a person's approval", body = PendingRun)))]
async fn install_packages(
    State(app): Shared,
    Extension(who): Who,
    Ids(id, _): Ids,
    headers: HeaderMap,
    Json(install): Json<Install>,
) -> Answer {
    let request = app.service.plan_install(&who, &id, install)?;
    start(app, who, Some(id), &headers, request).await
}

struct TellWhenStarted(Option<oneshot::Sender<()>>);

impl Observer for TellWhenStarted {
    fn started(&mut self, _: &Enforcement) {
        self.0.take().map(|started| started.send(()));
    }
}

async fn start(
    app: Arc<App>,
    who: Token,
    sandbox: Option<String>,
    headers: &HeaderMap,
    request: RunRequest,
) -> Answer {
    let background = request.background == Some(true);
    let accepts_events = headers.get(header::ACCEPT).is_some_and(|accepted| {
        accepted
            .as_bytes()
            .starts_with(events::MEDIA_TYPE.as_bytes())
    });
    let stream = request.stream.unwrap_or(accepts_events && !background);
    if stream && background {
        return Err(
            Error::invalid("a run cannot be both `stream` and `background`", "keep one").into(),
        );
    }
    let run = RunHandle::new(who, sandbox, background)?;
    if stream {
        return events::stream(&app, run, request).await;
    }
    let ((tell, started), handle) = (oneshot::channel(), run.clone());
    let executed = app.blocking(move |app| {
        app.execute(
            &handle,
            request,
            &mut TellWhenStarted(background.then_some(tell)),
        )
    });
    if background && started.await.is_ok() {
        return Ok((StatusCode::ACCEPTED, Json(run.pending())).into_response());
    }
    let _cancel = CancelOnDrop(run);
    Ok(respond(executed.await?))
}

/// List the runs in progress
#[utoipa::path(get, path = "/v1/runs", responses((status = 200, description = "Oldest first", body = Runs)))]
async fn list_runs(State(app): Shared, Extension(who): Who) -> Answer<Json<Runs>> {
    Ok(Json(Runs {
        runs: app.service.runs_in_progress(&who, None)?,
    }))
}

/// List a sandbox's runs in progress
#[utoipa::path(get, path = "/v1/sandboxes/{id}/runs", params(("id" = String, Path)),
    responses((status = 200, description = "Oldest first", body = Runs)))]
async fn list_sandbox_runs(
    State(app): Shared,
    Extension(who): Who,
    Ids(id, _): Ids,
) -> Answer<Json<Runs>> {
    Ok(Json(Runs {
        runs: app.service.runs_in_progress(&who, Some(&id))?,
    }))
}

/// Get a run's result, or its output so far
#[utoipa::path(get, path = "/v1/runs/{id}",
    params(("id" = String, Path), ("wait" = Option<String>, Query, description = "How long to wait for its end, up to 5m")),
    responses((status = 200, description = "As it stands", body = RunState)))]
async fn get_run(State(app): Shared, Extension(who): Who, Ids(id, _): Ids, query: Query) -> Answer {
    state_at(&app, &who, &id, query.deadline()?).await
}

/// End a run's processes
#[utoipa::path(post, path = "/v1/runs/{id}/cancel", params(("id" = String, Path)),
    responses((status = 200, description = "How it ended", body = RunState)))]
async fn cancel_run(State(app): Shared, Extension(who): Who, Ids(id, _): Ids) -> Answer {
    let (asker, run) = (who.clone(), id.clone());
    app.blocking(move |app| app.service.cancel(&asker, &run))
        .await?;
    app.approvals_changed.notify_waiters();
    state_at(&app, &who, &id, Instant::now() + CANCEL_WAIT).await
}

/// Write to the input of a run that has `open_stdin`
#[utoipa::path(post, path = "/v1/runs/{id}/stdin",
    params(("id" = String, Path), ("close" = Option<bool>, Query, description = "End the input after this")),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 204, description = "It was passed on, or the run has ended")))]
async fn write_input(
    State(app): Shared,
    Extension(who): Who,
    Ids(id, _): Ids,
    query: Query,
    mut body: Body,
) -> Answer<StatusCode> {
    let unknown = || {
        Error::new(
            Code::NotFound,
            "there is no such run in progress",
            "check the id",
        )
    };
    let (input, close) = (
        app.service
            .running(&who, &id)
            .ok_or_else(unknown)?
            .input()?,
        query.is_set("close")?,
    );
    while let Some(chunk) = next_chunk(&mut body).await? {
        let input = input.clone();
        app.blocking(move |_| Ok(input.write_input(&chunk))).await?;
    }
    app.blocking(move |_| Ok(close.then(|| input.close_input())))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn state_at(app: &Arc<App>, who: &Token, id: &str, deadline: Instant) -> Answer {
    Ok(match app.await_run(who, id, deadline).await? {
        Lookup::Waiting(run) | Lookup::Running(run) => Json(run).into_response(),
        Lookup::Ended(answer) => stored(answer),
    })
}
