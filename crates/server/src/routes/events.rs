//! A run as server-sent events.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use serde_json::json;
use shutfast_api::Enforcement;
use shutfast_runtime::{Observer, Stream};
use shutfast_service::{Executed, RunHandle, RunRequest};
use shutfast_store::StoredAnswer;
use tokio::sync::mpsc;
use tokio::sync::mpsc::error::SendError;
use utoipa::ToSchema;

use super::output_events::{OutputEvents, event};
use super::run_response::run_response;
use crate::app::App;
use crate::body::{BodyChunk, EVENT_STREAM, read_file_chunk, streamed_body};
use crate::error::{ApiResult, internal_error};
use crate::runs::CancelOnDrop;

/// A comment is sent this often, so that a proxy or client does not give up on a quiet run.
pub(super) const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(4);
pub(super) const KEEP_ALIVE: Bytes = Bytes::from_static(b":\n\n");

/// One server-sent event.
#[derive(ToSchema)]
#[expect(dead_code)]
#[schema(as = RunEvent)]
pub(super) struct ServerSentEvent {
    /// `started`, then `stdout` and `stderr`, and last `result` or `error`.
    event: String,
    /// A JSON object.
    data: String,
}

/// Turns what a run reports into events. It is used where the run may block.
struct EventSender {
    run: Arc<RunHandle>,
    sender: mpsc::Sender<BodyChunk>,
    has_started: bool,
    /// Stops the keep-alive, which must not land inside an event that is sent in several chunks.
    is_ending: Arc<Mutex<bool>>,
    output: OutputEvents,
}

/// An error before the run starts is an ordinary response, as is a wait for approval.
pub(super) async fn stream(app: &Arc<App>, run: Arc<RunHandle>, request: RunRequest) -> ApiResult {
    let (sender, mut chunks) = mpsc::channel(4);
    let cancel = CancelOnDrop(run.clone());
    let keep_alive_sender = sender.downgrade();
    let is_ending = Arc::new(Mutex::new(false));
    let mut events = EventSender {
        run: run.clone(),
        sender,
        has_started: false,
        is_ending: is_ending.clone(),
        output: OutputEvents::default(),
    };
    let owner = app.clone();
    // This gives a response only if no event was sent.
    let ordinary_response = app.run_tasks.spawn_on_thread(run.clone(), async move {
        let executed = owner.run(&run, request, None, &mut events).await;
        for text in events.output.flush() {
            events.send(text);
        }
        match executed {
            Ok(Executed::Ended(ended)) => {
                // The parsed result may be large, and the client may be slow.
                drop(ended.result);
                events.send_result(ended.answer);
            }
            Ok(waiting @ Executed::Waiting(_)) => return Ok(Some(run_response(waiting))),
            Err(error) if events.has_started => {
                events.send(event("error", json!({ "error": error })))
            }
            Err(error) => return Err(error),
        }
        Ok(None)
    });
    let Some(first) = chunks.recv().await else {
        return Ok(ordinary_response.await?.ok_or_else(internal_error)?);
    };
    tokio::spawn(keep_alive(keep_alive_sender, is_ending));
    Ok(event_response(streamed_body(first?, chunks, cancel)))
}

pub(super) fn event_response(body: Body) -> Response {
    // nginx, and so many an ingress, holds back a response's body unless it is told not to.
    let headers = [
        (header::CONTENT_TYPE, EVENT_STREAM),
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    (headers, body).into_response()
}

async fn keep_alive(sender: mpsc::WeakSender<BodyChunk>, is_ending: Arc<Mutex<bool>>) {
    loop {
        tokio::time::sleep(KEEP_ALIVE_INTERVAL).await;
        let is_ending = is_ending.lock();
        if *is_ending {
            return;
        }
        let Some(sender) = sender.upgrade() else {
            return;
        };
        // A full queue is traffic enough.
        drop(sender.try_send(Ok(KEEP_ALIVE)));
    }
}

impl EventSender {
    fn send(&self, event: Bytes) {
        // The send fails only if the client has gone, which has cancelled the run.
        drop(self.sender.blocking_send(Ok(event)));
    }

    fn send_result(&self, answer: StoredAnswer) {
        match answer {
            StoredAnswer::Text(text) => self.send(event("result", text)),
            StoredAnswer::File(file, _) => {
                *self.is_ending.lock() = true;
                // This fails only if the client has gone, and the result stays stored for it.
                drop(self.send_result_file(&file));
            }
        }
    }

    fn send_result_file(&self, file: &File) -> Result<(), SendError<BodyChunk>> {
        self.sender
            .blocking_send(Ok("event: result\ndata: ".into()))?;
        loop {
            match read_file_chunk(file) {
                Ok(Some(chunk)) => self.sender.blocking_send(Ok(chunk))?,
                Ok(None) => return self.sender.blocking_send(Ok("\n\n".into())),
                Err(error) => {
                    tracing::error!(%error, "a stored result cannot be read");
                    return self.sender.blocking_send(Err(internal_error()));
                }
            }
        }
    }
}

impl Observer for EventSender {
    fn started(&mut self, enforcement: &Enforcement) {
        self.has_started = true;
        let data = json!({ "id": self.run.id(), "enforcement": enforcement });
        self.send(event("started", data));
    }

    fn output(&mut self, stream: Stream, bytes: &[u8]) {
        if let Some(text) = self.output.push(stream, bytes) {
            self.send(text);
        }
    }
}
