//! Runs code in a context, and streams what it writes and shows.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::IntoResponse;
use futures_util::stream::unfold;
use serde::Deserialize;
use shutfast_api::{Code, Enforcement, Error, Language, RunResult};
use shutfast_runtime::{Observer, Stream};
use shutfast_service::{RunHandle, RunRequest};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

use super::contexts::{CodeContext, parse_language};
use super::lines::{ExecutionError, ExecutionLines};
use crate::body::BodyChunk;
use crate::compat::e2b::errors::E2bResult;
use crate::compat::e2b::sandbox::E2bSandbox;
use crate::compat::run::DEFAULT_APPROVAL_TIMEOUT;
use crate::files::SandboxFiles;
use crate::json::Json;
use crate::runs::CANCEL_TIMEOUT;

/// How long text waits for the end of its line. Python writes a line's text and its end apart.
const PARTIAL_LINE_DELAY: Duration = Duration::from_millis(200);
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(4);
const REMOVAL_POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Deserialize)]
pub(super) struct ExecuteRequest {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
}

enum ExecutionEvent {
    /// With the execution's number, if it has a context.
    Started(Option<u64>),
    Output(Stream, Vec<u8>),
}

/// It is used where the run may block.
struct ExecutionObserver {
    sender: mpsc::Sender<ExecutionEvent>,
    files: SandboxFiles,
    context: Option<CodeContext>,
}

type AwaitedResult = Pin<Box<dyn Future<Output = Result<RunResult, Error>> + Send>>;

/// A run and its answer. Dropping it interrupts the run, or withdraws its approval.
struct Execution {
    run: Arc<RunHandle>,
    files: SandboxFiles,
    events: mpsc::Receiver<ExecutionEvent>,
    /// `None` once the run has ended.
    result: Option<AwaitedResult>,
    lines: ExecutionLines,
    has_started: bool,
    /// When the text that waits for the end of its line is to be sent anyway.
    partial_text_due: Option<Instant>,
    /// The language, if it keeps no state.
    stateless: Option<Language>,
}

pub(super) async fn execute(sandbox: E2bSandbox, Json(request): Json<ExecuteRequest>) -> E2bResult {
    let files = sandbox.session.files;
    let language = parse_language(request.language.as_deref())?;
    let context = match (&request.context_id, &request.language) {
        (Some(_), Some(_)) => {
            let message = "both `context_id` and `language` are given";
            return Err(Error::invalid(message, "keep one").into());
        }
        (Some(id), None) => Some(CodeContext::find(&files, id)?),
        (None, _) => CodeContext::default_for(&files, language)?,
    };
    let mut env = sandbox.details.env;
    env.extend(request.env_vars.unwrap_or_default());
    let mut run_request = RunRequest {
        code: Some(request.code),
        language: Some(language),
        env: Some(env),
        ..RunRequest::default()
    };
    if let Some(context) = &context {
        context.register(&files)?;
        place_in(context, &mut run_request);
    }

    let run = RunHandle::new(files.who.clone(), Some(files.sandbox.clone()), false)?;
    let (sender, events) = mpsc::channel(4);
    let stateless = context.is_none().then_some(language);
    let observer = ExecutionObserver {
        sender,
        files: files.clone(),
        context,
    };
    let app = files.app.clone();
    let held = run.clone();
    let result = Box::pin(async move {
        let outcome = app
            .hold_observed_run(held, run_request, None, observer)
            .await?;
        outcome.result(DEFAULT_APPROVAL_TIMEOUT).await
    });
    let mut execution = Execution {
        run,
        files,
        events,
        result: Some(result),
        lines: ExecutionLines::new(sandbox.session.info.limits.unwrap_or_default().output),
        has_started: false,
        partial_text_due: None,
        stateless,
    };
    // An error before the run starts is an ordinary response.
    while !execution.has_started {
        execution.advance().await?;
    }
    let chunks = unfold(execution, |mut execution| async move {
        Some((execution.next_chunk().await?, execution))
    });
    let headers = [
        (header::CONTENT_TYPE, "application/x-ndjson"),
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    Ok((headers, Body::from_stream(chunks)).into_response())
}

fn place_in(context: &CodeContext, request: &mut RunRequest) {
    request.language = Some(context.language);
    if context.language == Language::Bash {
        request.shell = Some(context.id.clone());
        request.keep_env = Some(false);
        // The shell keeps its folder from its first run on.
        request.cwd = context.start_folder().filter(|_| context.count == 0);
    } else {
        request.interpreter = Some(context.id.clone());
        request.interpreter_cwd = context.start_folder();
        request.detailed_results = Some(true);
    }
}

/// The error for a run whose sandbox is being removed. A client whose connection breaks asks at once whether the
/// sandbox is running, so this waits until it is gone.
async fn removal(files: &SandboxFiles) -> Error {
    let deadline = Instant::now() + CANCEL_TIMEOUT;
    while CodeContext::all(files).is_ok() && Instant::now() < deadline {
        sleep(REMOVAL_POLL_INTERVAL).await;
    }
    let message = "the sandbox was killed or reached its timeout";
    Error::new(Code::NotFound, message, "create another")
}

impl Observer for ExecutionObserver {
    fn started(&mut self, _: &Enforcement) {
        // The run has the context to itself, so the count is its own. It is missing if the context has just gone.
        let find = |context: &CodeContext| CodeContext::find(&self.files, &context.id).ok();
        let count = self
            .context
            .as_ref()
            .and_then(find)
            .map(|found| found.count);
        // A send fails only if the client has gone, which has cancelled the run.
        drop(self.sender.blocking_send(ExecutionEvent::Started(count)));
    }

    fn output(&mut self, stream: Stream, bytes: &[u8]) {
        drop(
            self.sender
                .blocking_send(ExecutionEvent::Output(stream, bytes.into())),
        );
    }
}

impl Execution {
    /// An error cuts the connection.
    async fn next_chunk(&mut self) -> Option<BodyChunk> {
        loop {
            let lines = self.lines.take();
            if !lines.is_empty() {
                return Some(Ok(lines.into()));
            }
            self.result.as_ref()?;
            if let Err(error) = self.advance().await {
                return Some(Err(error));
            }
        }
    }

    /// Waits for one thing to happen, and adds its lines.
    async fn advance(&mut self) -> Result<(), Error> {
        let Some(result) = &mut self.result else {
            return Ok(());
        };
        let due = self
            .partial_text_due
            .unwrap_or_else(|| Instant::now() + KEEP_ALIVE_INTERVAL);
        tokio::select! {
            biased;
            Some(event) = self.events.recv() => self.add_event(event),
            ended = result => {
                self.result = None;
                while let Ok(event) = self.events.try_recv() {
                    self.add_event(event);
                }
                if self.run.has_lost_its_sandbox() {
                    return Err(removal(&self.files).await);
                }
                return self.add_ending(ended);
            }
            () = sleep_until(due), if self.has_started => match self.partial_text_due.take() {
                Some(_) => self.lines.add_partial_text(),
                None => self.lines.add_keep_alive(),
            },
        }
        Ok(())
    }

    fn add_event(&mut self, event: ExecutionEvent) {
        self.has_started = true;
        match event {
            ExecutionEvent::Started(Some(count)) => self.lines.add_count(count),
            ExecutionEvent::Started(None) => self.lines.add_keep_alive(),
            ExecutionEvent::Output(stream, bytes) => self.lines.add_output(stream, &bytes),
        }
        let due = self
            .partial_text_due
            .unwrap_or_else(|| Instant::now() + PARTIAL_LINE_DELAY);
        self.partial_text_due = self.lines.has_partial_text().then_some(due);
    }

    fn add_ending(&mut self, ended: Result<RunResult, Error>) -> Result<(), Error> {
        let result = match ended {
            Ok(result) => result,
            Err(error) if self.has_started => {
                let error = ExecutionError::new("ExecutionAborted", error.to_string());
                self.lines.add_error(&error);
                return Ok(());
            }
            Err(error) => return Err(error),
        };
        if !std::mem::replace(&mut self.has_started, true) {
            self.lines.add_stored_output(&result);
        }
        if let Some(language) = self.stateless.filter(|_| result.exit_code != 0) {
            let note = format!(
                "code in {language} must be a whole program, and no state is kept between runs"
            );
            self.lines.add_note(&note);
        }
        self.lines.add_ending(&result);
        Ok(())
    }
}
