use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use serde::Serialize;
use shutfast_engine::service::{Lookup, Observer, PendingRun, RunHandle, RunRequest, RunSummary};
use shutfast_policy::{Enforcement, Refusal, RunResult, Span};
use shutfast_store::Token;
use tokio::sync::oneshot;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{Ids, Routes, Shared, Who, events};
use crate::App;
use crate::body::{Json, json_text};
use crate::error::Answer;
use crate::query::Query;

const LONGEST_WAIT: Span = Span(Duration::from_secs(300));
/// Longer than a sandbox is given to end a run.
const CANCEL_WAIT: Duration = Duration::from_secs(6);

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(run_once, list_runs))
        .routes(routes!(run_in_sandbox, list_sandbox_runs))
        .routes(routes!(get_run))
        .routes(routes!(cancel_run))
}

#[derive(Serialize, ToSchema)]
struct Runs {
    runs: Vec<RunSummary>,
}

/// Only for the document: the stored answer is passed on as it is.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
#[expect(dead_code)]
enum RunState {
    Ended(Box<RunResult>),
    Pending(PendingRun),
    Failed(crate::error::ApiError),
}

/// Run in a fresh sandbox
#[utoipa::path(post, path = "/v1/runs", request_body = RunRequest, responses(
    (status = 200, description = "It ran", content((RunResult = "application/json"), (String = "text/event-stream"))),
    (status = 202, description = "It is running in the background", body = PendingRun)))]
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
    (status = 200, description = "It ran", content((RunResult = "application/json"), (String = "text/event-stream"))),
    (status = 202, description = "It is running in the background", body = PendingRun)))]
async fn run_in_sandbox(
    State(app): Shared,
    Extension(who): Who,
    Ids(id, _): Ids,
    headers: HeaderMap,
    Json(request): Json<RunRequest>,
) -> Answer {
    start(app, who, Some(id), &headers, request).await
}

/// Cancels a run whose caller has hung up.
pub(super) struct CancelOnDrop(pub Arc<RunHandle>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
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
    let accepts_events = headers
        .get(header::ACCEPT)
        .is_some_and(|accepted| accepted.as_bytes().starts_with(events::MEDIA_TYPE.as_bytes()));
    let stream = request.stream.unwrap_or(accepts_events && !background);
    if stream && background {
        return Err(Refusal::invalid("a run cannot be both `stream` and `background`", "keep one").into());
    }
    let run = RunHandle::new(who, sandbox, background)?;
    if stream {
        return events::stream(&app, run, request).await;
    }
    let ((tell, started), handle) = (oneshot::channel(), run.clone());
    let ended = app.blocking(move |app| {
        execute(app, &handle, request, &mut TellWhenStarted(background.then_some(tell)))
    });
    if background && started.await.is_ok() {
        return Ok((StatusCode::ACCEPTED, Json(run.pending())).into_response());
    }
    let _cancel = CancelOnDrop(run);
    Ok(json_text(ended.await?))
}

pub(super) fn execute(
    app: &App,
    run: &Arc<RunHandle>,
    request: RunRequest,
    observer: &mut dyn Observer,
) -> Result<String, Refusal> {
    let ended = app.service.execute(run, request, observer);
    app.run_ended.notify_waiters();
    let (outcome, answer) = ended?;
    app.metrics.count_run(outcome);
    Ok(answer)
}

/// List the runs in progress
#[utoipa::path(get, path = "/v1/runs", responses((status = 200, description = "Oldest first", body = Runs)))]
async fn list_runs(State(app): Shared, Extension(who): Who) -> Answer<Json<Runs>> {
    Ok(Json(Runs { runs: app.service.runs_in_progress(&who, None)? }))
}

/// List a sandbox's runs in progress
#[utoipa::path(get, path = "/v1/sandboxes/{id}/runs", params(("id" = String, Path)),
    responses((status = 200, description = "Oldest first", body = Runs)))]
async fn list_sandbox_runs(State(app): Shared, Extension(who): Who, Ids(id, _): Ids) -> Answer<Json<Runs>> {
    Ok(Json(Runs { runs: app.service.runs_in_progress(&who, Some(&id))? }))
}

/// Get a run's result, or its output so far
#[utoipa::path(get, path = "/v1/runs/{id}",
    params(("id" = String, Path), ("wait" = Option<String>, Query, description = "How long to wait for its end, up to 5m")),
    responses((status = 200, description = "As it stands", body = RunState)))]
async fn get_run(State(app): Shared, Extension(who): Who, Ids(id, _): Ids, query: Query) -> Answer {
    let wait = if query.value::<String>("wait")?.is_some_and(|wait| wait == "0") {
        None
    } else {
        query.value::<Span>("wait")?
    };
    if wait > Some(LONGEST_WAIT) {
        return Err(Refusal::invalid(
            format!("`wait` is above the limit of {LONGEST_WAIT}"),
            "wait again when it runs out",
        )
        .into());
    }
    state_after(&app, who, id, wait.map_or(Duration::ZERO, |wait| wait.0)).await
}

/// End a run's processes
#[utoipa::path(post, path = "/v1/runs/{id}/cancel", params(("id" = String, Path)),
    responses((status = 200, description = "How it ended", body = RunState)))]
async fn cancel_run(State(app): Shared, Extension(who): Who, Ids(id, _): Ids) -> Answer {
    app.service.running(&who, &id).inspect(|run| run.cancel());
    state_after(&app, who, id, CANCEL_WAIT).await
}

async fn state_after(app: &Arc<App>, who: Token, id: String, wait: Duration) -> Answer {
    let deadline = tokio::time::Instant::now() + wait;
    loop {
        let mut any_ended = pin!(app.run_ended.notified());
        any_ended.as_mut().enable();
        if app.service.running(&who, &id).is_none()
            || tokio::time::timeout_at(deadline, any_ended).await.is_err()
        {
            break;
        }
    }
    let look_up = move |app: &App| {
        Ok(match app.service.find_run(&who, &id)? {
            Lookup::Running(run) => Json(run.pending()).into_response(),
            Lookup::Ended(answer) => json_text(answer),
        })
    };
    Ok(app.blocking(look_up).await?)
}
