//! Many runs in one request, whose results are streamed as they end.

use std::fs::File;
use std::num::NonZeroUsize;
use std::sync::Arc;

use axum::Extension;
use axum::body::Bytes;
use axum::extract::State;
use serde::Deserialize;
use serde_json::{Value, json};
use shutfast_api::{Code, Error, HumanDuration};
use shutfast_service::{Permit, RunRequest};
use shutfast_store::{StoredAnswer, Token};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinSet;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::events::{KEEP_ALIVE, KEEP_ALIVE_INTERVAL, event_response};
use crate::app::App;
use crate::body::{BodyChunk, read_file_chunk, streamed_body};
use crate::error::{ApiResult, internal_error};
use crate::extract::{ApiRouter, AppState, CallerToken};
use crate::held_runs::FirstOutcome;
use crate::json::{Json, from_value};
use crate::pacing::Pacer;

const MAX_RUNS: usize = 10_000;
const MAX_CONCURRENCY: usize = 1024;
const ROUTE: &str = "POST /v1/batches";

pub(super) fn routes() -> ApiRouter {
    ApiRouter::new().routes(routes!(run_batch))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct BatchRequest {
    // Each is parsed when its turn comes, so that a mistake in one spoils no other.
    #[schema(value_type = Vec<RunRequest>, max_items = 10000)]
    runs: Vec<Value>,
    /// The most that are in progress at once. Twice the server's CPUs, unless given.
    #[schema(minimum = 1, maximum = 1024)]
    concurrency: Option<usize>,
}

/// One server-sent event.
#[derive(ToSchema)]
#[expect(dead_code)]
struct BatchEvent {
    /// `result` or `refusal` for each run, `pending` before either if a person must decide, and last `end`.
    event: String,
    /// A JSON object, with the run's `index` and a field that is named as the event is.
    data: String,
}

/// Run many programs, each in a fresh sandbox
#[utoipa::path(post, path = "/v1/batches", request_body = BatchRequest, responses(
    (status = 200, description = "Each run's answer, as it ends", body = BatchEvent, content_type = "text/event-stream")))]
async fn run_batch(
    State(app): AppState,
    Extension(who): CallerToken,
    Json(request): Json<BatchRequest>,
) -> ApiResult {
    let concurrency = check(&request)?;
    let (sender, chunks) = mpsc::channel(4);
    let batch = Arc::new(Batch {
        pacer: Pacer::new(app.clone(), who.clone(), None),
        app,
        who,
        sender: Mutex::new(sender.clone()),
    });
    tokio::spawn(async move {
        // Dropping `run_all` cancels every run that it has started.
        tokio::select! {
            () = batch.run_all(request.runs, concurrency) => {}
            () = batch.keep_alive() => {}
            () = sender.closed() => {}
        }
    });
    Ok(event_response(streamed_body(KEEP_ALIVE, chunks, ())))
}

/// Returns the concurrency.
fn check(request: &BatchRequest) -> Result<usize, Error> {
    if request.runs.len() > MAX_RUNS {
        return Err(Error::new(
            Code::TooLarge,
            format!("there are more than {MAX_RUNS} `runs`"),
            "send them as several batches",
        ));
    }
    match request.concurrency {
        Some(concurrency @ 1..=MAX_CONCURRENCY) => Ok(concurrency),
        Some(concurrency) => Err(Error::invalid(
            format!("`concurrency` is {concurrency}"),
            format!("give 1 to {MAX_CONCURRENCY}"),
        )),
        None => Ok(2 * std::thread::available_parallelism().map_or(1, NonZeroUsize::get)),
    }
}

fn parse_run(run: Value) -> Result<RunRequest, Error> {
    if !run.is_object() {
        let remedy = r#"write it like {"code": "print(1)"}"#;
        return Err(Error::invalid("a run is not a JSON object", remedy));
    }
    let request: RunRequest = from_value(run)?;
    if [request.stream, request.background, request.open_stdin].contains(&Some(true)) {
        return Err(Error::invalid(
            "a run in a batch cannot have `stream`, `background` or `open_stdin`",
            "send it to POST /v1/runs, with `paced`",
        ));
    }
    Ok(request)
}

struct Batch {
    app: Arc<App>,
    who: Token,
    pacer: Pacer,
    /// It is locked for the whole of an event.
    sender: Mutex<mpsc::Sender<BodyChunk>>,
}

/// The end of a run's last event. It keeps the run's place in the batch until the connection has written it, so
/// a caller who loses the server knows that only the first `concurrency` unanswered runs can have started.
struct LastChunk {
    text: String,
    _slot: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for LastChunk {
    fn as_ref(&self) -> &[u8] {
        self.text.as_bytes()
    }
}

impl Batch {
    /// Starts the runs in order, and returns when each has been answered.
    async fn run_all(self: &Arc<Self>, runs: Vec<Value>, concurrency: usize) {
        let slots = Arc::new(Semaphore::new(concurrency));
        let mut tasks = JoinSet::new();
        let mut is_shut_out = false;
        for (index, run) in runs.into_iter().enumerate() {
            let slot = slots
                .clone()
                .acquire_owned()
                .await
                .expect("it is never closed");
            while tasks.try_join_next().is_some() {}
            let ready = match parse_run(run) {
                Ok(request) => {
                    let permit = self.permit(&mut tasks, is_shut_out).await;
                    is_shut_out = permit.is_err();
                    permit.map(|permit| (request, permit))
                }
                Err(error) => Err(error),
            };
            let batch = self.clone();
            tasks.spawn(async move {
                let answer = match ready {
                    Ok((request, permit)) => batch.run_one(index, request, permit).await,
                    Err(error) => Err(error),
                };
                batch.send_answer(index, answer, slot).await;
            });
        }
        while tasks.join_next().await.is_some() {}
        self.send("event: end\ndata: {}\n\n".into()).await;
    }

    /// Waits for as long as the batch's own runs are what fills the quota. After one run has waited in vain,
    /// the next ones do not wait at all.
    async fn permit(&self, tasks: &mut JoinSet<()>, is_shut_out: bool) -> Result<Permit, Error> {
        if is_shut_out {
            return self.app.service.quotas().begin_work(&self.who);
        }
        loop {
            let permit = self.pacer.wait_for_quota().await;
            while tasks.try_join_next().is_some() {}
            match permit {
                Err(error) if error.code == Code::QuotaExceeded && !tasks.is_empty() => {}
                permit => return permit,
            }
        }
    }

    async fn run_one(
        &self,
        index: usize,
        request: RunRequest,
        permit: Permit,
    ) -> Result<StoredAnswer, Error> {
        match self.pacer.run(request, permit).await? {
            FirstOutcome::Ended(ended) => Ok(ended.answer),
            FirstOutcome::NeedsApproval(approval) => {
                let event = event_start("pending", index)
                    + &json!(approval.pending).to_string()
                    + EVENT_END;
                self.send(event.into()).await;
                // The approval has an expiry of its own.
                approval.answer(HumanDuration::MAX).await
            }
        }
    }

    async fn send_answer(
        &self,
        index: usize,
        answer: Result<StoredAnswer, Error>,
        slot: OwnedSemaphorePermit,
    ) {
        let last = |text| Bytes::from_owner(LastChunk { text, _slot: slot });
        match answer {
            Ok(StoredAnswer::Text(text)) => {
                self.send(last(event_start("result", index) + &text + EVENT_END))
                    .await;
            }
            Ok(StoredAnswer::File(file, _)) => {
                let sender = self.sender.lock().await;
                let start = event_start("result", index).into();
                if let Err(error) = send_file(&sender, start, file, last(EVENT_END.into())).await {
                    // This cuts the connection, unless the caller has gone already.
                    drop(sender.send(Err(error)).await);
                }
            }
            Err(error) => {
                self.app.metrics.count_refusal(error.code);
                let who = Some(self.who.clone());
                self.app.record_refusal(who, ROUTE.into(), error.code).await;
                let event = event_start("refusal", index) + &json!(error).to_string() + EVENT_END;
                self.send(last(event)).await;
            }
        }
    }

    async fn send(&self, event: Bytes) {
        // The send fails only if the caller has gone, which ends the batch.
        drop(self.sender.lock().await.send(Ok(event)).await);
    }

    async fn keep_alive(&self) {
        loop {
            tokio::time::sleep(KEEP_ALIVE_INTERVAL).await;
            self.send(KEEP_ALIVE).await;
        }
    }
}

const EVENT_END: &str = "}\n\n";

/// An event up to its value. A stored result goes in as it is, without being parsed.
fn event_start(name: &str, index: usize) -> String {
    format!("event: {name}\ndata: {{\"index\":{index},\"{name}\":")
}

async fn send_file(
    sender: &mpsc::Sender<BodyChunk>,
    start: Bytes,
    file: File,
    end: Bytes,
) -> Result<(), Error> {
    let file = Arc::new(file);
    let mut next = Some(start);
    while let Some(chunk) = next {
        sender.send(Ok(chunk)).await.map_err(|_| internal_error())?;
        let file = file.clone();
        let read = tokio::task::spawn_blocking(move || read_file_chunk(&file));
        next = read.await.map_err(|_| internal_error())?.map_err(|error| {
            tracing::error!(%error, "a stored result cannot be read");
            internal_error()
        })?;
    }
    sender.send(Ok(end)).await.map_err(|_| internal_error())
}
