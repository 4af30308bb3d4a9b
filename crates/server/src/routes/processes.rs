//! The routes that follow and steer a run which another request started.

use std::fs::File;
use std::pin::pin;
use std::sync::Arc;

use axum::Extension;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::json;
use shutfast_api::Error;
use shutfast_service::{Lookup, ReaderOptions, RunEvent, RunReader, Terminal};
use shutfast_store::{StoredAnswer, Token};
use tokio::sync::mpsc;
use tokio::time::timeout;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::events::{KEEP_ALIVE, KEEP_ALIVE_INTERVAL, ServerSentEvent, event_response};
use super::output_events::{OutputEvents, event};
use crate::app::App;
use crate::body::{BodyChunk, next_chunk, read_file_chunk, streamed_body};
use crate::error::{ApiResult, internal_error};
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
    params(("id" = String, Path), ("only_new" = Option<bool>, Query, description = "Leave out the output so far")),
    responses((status = 200, description = "Its events", content((ServerSentEvent = "text/event-stream")))))]
async fn follow_run(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
    query: Query,
) -> ApiResult {
    let mut options = ReaderOptions {
        with_history: !query.is_set("only_new")?,
        ..ReaderOptions::default()
    };
    let (sender, chunks) = mpsc::channel(1);
    let stream = AttachedStream {
        app,
        who,
        id,
        sender,
    };
    // The reader is in place before the answer begins, so it has all that the client goes on to cause.
    let mut first = KEEP_ALIVE;
    let mut reader = None;
    let (app, who, id) = (&stream.app, &stream.who, &stream.id);
    if let Some(run) = app.service.runs().running(who, id) {
        reader = Some(run.follow(options));
    } else if let Lookup::Waiting(pending) = stream.look_up().await? {
        first = event("pending", json!(pending));
        // All of its output is still to come.
        options.with_history = true;
    }
    tokio::spawn(async move {
        let relay = async {
            if let Err(error) = stream.relay(reader, options).await {
                stream.send(event("error", json!({ "error": error }))).await;
            }
        };
        tokio::select! {
            () = relay => {}
            () = stream.sender.closed() => {}
        }
    });
    Ok(event_response(streamed_body(first, chunks, ())))
}

/// One client's stream of a run's events.
struct AttachedStream {
    app: Arc<App>,
    who: Token,
    id: String,
    sender: mpsc::Sender<BodyChunk>,
}

impl AttachedStream {
    async fn look_up(&self) -> Result<Lookup, Error> {
        let who = self.who.clone();
        let id = self.id.clone();
        let collect = move |app: &App| app.service.runs().collect(&who, &id);
        self.app.blocking(collect).await
    }

    async fn send(&self, bytes: Bytes) {
        // The send fails only if the client has gone, which ends the task.
        drop(self.sender.send(Ok(bytes)).await);
    }

    async fn with_keep_alive<T>(&self, next: impl Future<Output = T>) -> T {
        let mut next = pin!(next);
        loop {
            match timeout(KEEP_ALIVE_INTERVAL, &mut next).await {
                Ok(value) => return value,
                Err(_) => self.send(KEEP_ALIVE).await,
            }
        }
    }

    async fn relay(&self, reader: Option<RunReader>, options: ReaderOptions) -> Result<(), Error> {
        let mut reader = match reader {
            Some(reader) => reader,
            None => {
                let follow = self.app.follow_run(&self.who, &self.id, options);
                self.with_keep_alive(follow).await?
            }
        };
        let mut output = OutputEvents::default();
        loop {
            match self.with_keep_alive(reader.next()).await {
                RunEvent::Started(run) => {
                    let data =
                        json!({ "id": self.id, "pid": run.pid, "enforcement": run.enforcement });
                    self.send(event("started", data)).await;
                }
                RunEvent::Output(stream, bytes) => {
                    if let Some(text) = output.push(stream, &bytes) {
                        self.send(text).await;
                    }
                }
                RunEvent::Missed(counts) => {
                    self.flush(&mut output).await;
                    self.send(event("missed", json!(counts))).await;
                }
                RunEvent::Ended(ending) => {
                    drop(reader);
                    self.flush(&mut output).await;
                    ending?;
                    return self.send_result().await;
                }
            }
        }
    }

    async fn flush(&self, output: &mut OutputEvents) {
        for text in output.flush() {
            self.send(text).await;
        }
    }

    async fn send_result(&self) -> Result<(), Error> {
        match self.look_up().await? {
            Lookup::Ended(StoredAnswer::Text(text)) => self.send(event("result", text)).await,
            Lookup::Ended(StoredAnswer::File(file, _)) => {
                if let Err(error) = self.send_result_file(Arc::new(file)).await {
                    // No event can follow a part of one, so the connection is cut.
                    drop(self.sender.send(Err(error)).await);
                }
            }
            Lookup::Waiting(_) | Lookup::Running(_) => return Err(internal_error()),
        }
        Ok(())
    }

    async fn send_result_file(&self, file: Arc<File>) -> Result<(), Error> {
        let read = move |_: &App| {
            read_file_chunk(&file)
                .inspect_err(|error| tracing::error!(%error, "a stored result cannot be read"))
                .map_err(|_| internal_error())
        };
        self.send("event: result\ndata: ".into()).await;
        while let Some(chunk) = self.app.blocking(read.clone()).await? {
            self.send(chunk).await;
        }
        self.send("\n\n".into()).await;
        Ok(())
    }
}
