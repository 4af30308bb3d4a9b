//! The routes that follow and steer a run which another request started.

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use shutfast_service::{Lookup, ReaderOptions, Terminal};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::events::ServerSentEvent;
use super::following::Following;
use crate::app::App;
use crate::body::next_chunk;
use crate::error::ApiResult;
use crate::extract::{ApiRouter, AppState, CallerToken, PathId};
use crate::json::Json;
use crate::query::Query;

pub(super) fn routes() -> ApiRouter {
    ApiRouter::new()
        .routes(routes!(follow_run))
        .routes(routes!(write_input))
        .routes(routes!(signal_run))
        .routes(routes!(resize_terminal))
}

/// Write to the input of a run that has `open_stdin`
#[utoipa::path(post, path = "/v1/runs/{id}/stdin",
    params(("id" = String, Path), ("close" = Option<bool>, Query, description = "End the input after this")),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 204, description = "It was passed on, or the run has ended")))]
async fn write_input(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
    query: Query,
    mut body: Body,
) -> ApiResult<StatusCode> {
    let run = app.run_in_progress(&who, &id)?;
    let close = query.is_set("close")?;
    // A run that takes no input is refused even if the body is empty.
    app.write_input(&run, &[]).await?;
    while let Some(chunk) = next_chunk(&mut body).await? {
        app.write_input(&run, &chunk).await?;
    }
    if close {
        app.close_input(&run).await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SignalRequest {
    signal: SignalChoice,
}

/// A name such as `TERM` or `SIGTERM`, or a number.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a signal's name or number")]
enum SignalChoice {
    Name(String),
    Number(i64),
}

/// Send a signal to a run's processes
#[utoipa::path(post, path = "/v1/runs/{id}/signal", params(("id" = String, Path)), request_body = SignalRequest,
    responses((status = 204, description = "It was passed on")))]
async fn signal_run(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
    Json(request): Json<SignalRequest>,
) -> ApiResult<StatusCode> {
    let signal = match request.signal {
        SignalChoice::Name(name) => name.parse()?,
        SignalChoice::Number(number) => number.to_string().parse()?,
    };
    let run = app.run_in_progress(&who, &id)?;
    app.signal_run(&who, &run, signal).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Change the size of a run's terminal
#[utoipa::path(post, path = "/v1/runs/{id}/resize", params(("id" = String, Path)), request_body = Terminal,
    responses((status = 204, description = "It was passed on")))]
async fn resize_terminal(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
    Json(size): Json<Terminal>,
) -> ApiResult<StatusCode> {
    let run = app.run_in_progress(&who, &id)?;
    app.resize_terminal(&run, size).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Follow a run's output. Hanging up does not cancel the run
#[utoipa::path(get, path = "/v1/runs/{id}/events",
    params(("id" = String, Path), ("only_new" = Option<bool>, Query, description = "Leave out the output so far"),
        ("lossless" = Option<bool>, Query, description = "Have the run wait for this reader, however slow it is")),
    responses((status = 200, description = "Its events", content((ServerSentEvent = "text/event-stream")))))]
async fn follow_run(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
    query: Query,
) -> ApiResult {
    let mut options = match query.is_set("lossless")? {
        true => ReaderOptions::LOSSLESS,
        false => ReaderOptions::default(),
    };
    options.with_history = !query.is_set("only_new")?;
    // The reader is in place before the answer begins, so it has all that the client goes on to cause.
    let running = app.service.runs().running(&who, &id);
    let reader = running.map(|run| run.follow(options));
    let mut pending = None;
    if reader.is_none() {
        let token = who.clone();
        let run_id = id.clone();
        let find = move |app: &App| app.service.runs().find(&token, &run_id);
        if let Lookup::Waiting(waiting) = app.blocking(find).await? {
            pending = Some(waiting);
            // All of its output is still to come.
            options.with_history = true;
        }
    }
    let following = Following {
        who,
        id,
        pending,
        reader,
        options,
    };
    Ok(following.respond(app))
}
