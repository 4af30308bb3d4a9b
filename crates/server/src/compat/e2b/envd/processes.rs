//! envd's Process service. Each process is a background run.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::HeaderMap;
use axum::response::Response;
use axum::routing::post;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};
use shutfast_api::{Code, Error, HumanDuration};
use shutfast_policy::LimitChanges;
use shutfast_service::{RunEvent, RunHandle, RunRequest, RunSignal, Terminal};
use tokio::time::timeout;

use super::caller::EnvdCaller;
use super::connect::{RequestFrames, call_timeout, empty_response, error_response};
use super::process_events::{ProcessStream, reader_options};
use crate::compat::e2b::errors::E2bResult;
use crate::compat::e2b::sandbox::DEFAULT_HOME;
use crate::compat::protocol::CompatRouter;
use crate::json::Json;
use crate::runs::CANCEL_TIMEOUT;

/// Clients set these for every terminal, so they give way to a profile's own.
const TERMINAL_VARIABLES: [&str; 3] = ["TERM", "LANG", "LC_ALL"];

pub(super) fn routes() -> CompatRouter {
    CompatRouter::new()
        .route("/e2b/process.Process/Start", post(start))
        .route("/e2b/process.Process/Connect", post(reattach))
        .route("/e2b/process.Process/List", post(list))
        .route("/e2b/process.Process/Update", post(resize))
        .route("/e2b/process.Process/SendInput", post(send_input))
        .route("/e2b/process.Process/StreamInput", post(stream_input))
        .route("/e2b/process.Process/CloseStdin", post(close_input))
        .route("/e2b/process.Process/SendSignal", post(send_signal))
}

#[derive(Deserialize)]
struct EnvdStartRequest {
    process: EnvdCommand,
    pty: Option<EnvdTerminal>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct EnvdCommand {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct EnvdTerminal {
    size: EnvdTerminalSize,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct EnvdTerminalSize {
    cols: u16,
    rows: u16,
}

impl From<EnvdTerminal> for Terminal {
    /// Protobuf cannot tell zero from a number that was left out.
    fn from(EnvdTerminal { size }: EnvdTerminal) -> Self {
        let usual = Self::default();
        Self {
            rows: if size.rows == 0 {
                usual.rows
            } else {
                size.rows
            },
            columns: if size.cols == 0 {
                usual.columns
            } else {
                size.cols
            },
        }
    }
}

/// A call about a process that is running. Each method reads its own fields.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ProcessCall {
    process: ProcessSelector,
    input: EnvdInput,
    pty: Option<EnvdTerminal>,
    /// Its name or its number.
    signal: Value,
}

#[derive(Default, Deserialize)]
struct ProcessSelector {
    pid: Option<u32>,
    tag: Option<String>,
}

#[derive(Default, Deserialize)]
struct EnvdInput {
    #[serde(alias = "pty")]
    stdin: Option<String>,
}

#[derive(Deserialize)]
struct StreamedInput {
    start: Option<ProcessCall>,
    data: Option<ProcessCall>,
}

async fn start(caller: EnvdCaller, headers: HeaderMap, body: Body) -> Response {
    let answer = async {
        let timeout = call_timeout(&headers)?;
        let request = run_request(&caller, RequestFrames::only(body).await?, timeout)?;
        let has_terminal = request.terminal.is_some();
        let files = caller.files();
        let run = RunHandle::new(files.who.clone(), Some(files.sandbox.clone()), true)?;
        let (reader, run) = files
            .app
            .spawn_followed_run(run, request, reader_options(true))
            .await?;
        let stream = ProcessStream {
            reader,
            run,
            has_terminal,
            lacks_root: caller.lacks_root,
            has_ended: false,
        };
        // The run has the timeout itself, which does not count while it is queued or paused.
        stream.respond(None).await
    };
    answer.await.unwrap_or_else(error_response)
}

/// The command goes to the gate as it came, and the gate reads the script of a `bash -c`.
fn run_request(
    caller: &EnvdCaller,
    start: EnvdStartRequest,
    timeout: Option<Duration>,
) -> Result<RunRequest, Error> {
    let EnvdCommand {
        cmd,
        args,
        envs,
        cwd,
    } = start.process;
    let files = caller.files();
    let bounds = files
        .app
        .service
        .sandboxes()
        .background_bounds(&files.who, &files.sandbox)?;
    let mut env = caller.sandbox.details.env.clone();
    if caller.home != DEFAULT_HOME && !bounds.fixed_variables.contains("HOME") {
        env.entry("HOME".into()).or_insert(caller.home.into());
    }
    env.extend(envs);
    env.retain(|name, _| {
        !(TERMINAL_VARIABLES.contains(&name.as_str()) && bounds.fixed_variables.contains(name))
    });
    let folder = caller.resolve(&cwd.unwrap_or_default())?;
    Ok(RunRequest {
        command: Some([vec![cmd], args].concat()),
        cwd: folder.as_cwd(),
        env: Some(env),
        open_stdin: Some(start.pty.is_some() || start.stdin != Some(false)),
        terminal: start.pty.map(Terminal::from),
        name: start.tag,
        background: Some(true),
        limits: Some(LimitChanges {
            timeout: timeout.map(|asked| HumanDuration(asked).min(bounds.max_timeout)),
            ..LimitChanges::default()
        }),
        ..RunRequest::default()
    })
}

async fn reattach(caller: EnvdCaller, headers: HeaderMap, body: Body) -> Response {
    let answer = async {
        let timeout = call_timeout(&headers)?;
        let call: ProcessCall = RequestFrames::only(body).await?;
        let run = find(&caller, &call.process)?;
        let has_terminal = run.launch().terminal.is_some();
        let reader = run.follow(reader_options(false));
        let stream = ProcessStream {
            reader,
            run: Some(run),
            has_terminal,
            lacks_root: false,
            has_ended: false,
        };
        stream.respond(timeout).await
    };
    answer.await.unwrap_or_else(error_response)
}

/// The sandbox's commands in progress. A cell of the code interpreter is not one.
fn commands(caller: &EnvdCaller) -> Result<Vec<Arc<RunHandle>>, Error> {
    let files = caller.files();
    let mut runs = files
        .app
        .service
        .runs()
        .handles(&files.who, Some(&files.sandbox))?;
    runs.retain(|run| run.pid().is_some() && run.launch().command.is_some());
    Ok(runs)
}

fn find(caller: &EnvdCaller, selector: &ProcessSelector) -> Result<Arc<RunHandle>, Error> {
    let is_selected = |run: &Arc<RunHandle>| match selector {
        ProcessSelector { pid: Some(pid), .. } => run.pid() == Some(*pid),
        ProcessSelector { tag, .. } => tag.is_some() && run.launch().name == *tag,
    };
    commands(caller)?
        .into_iter()
        .rfind(is_selected)
        .ok_or_else(|| {
            Error::new(
                Code::NotFound,
                "the process was not found",
                "list the commands; it may have ended",
            )
        })
}

async fn list(caller: EnvdCaller, Json(_): Json<Value>) -> E2bResult<Json<Value>> {
    let mut processes = Vec::new();
    for run in commands(&caller)? {
        let mut launch = run.launch().clone();
        launch
            .env
            .retain(|name, value| caller.sandbox.details.env.get(name) != Some(value));
        let mut args = launch.command.unwrap_or_default().into_iter();
        let cwd = launch.cwd.map(|cwd| Path::new(DEFAULT_HOME).join(cwd));
        let config = json!({ "cmd": args.next(), "args": Vec::from_iter(args), "envs": launch.env, "cwd": cwd });
        processes.push(json!({ "pid": run.pid(), "tag": launch.name, "config": config }));
    }
    Ok(Json(json!({ "processes": processes })))
}

async fn resize(caller: EnvdCaller, Json(call): Json<ProcessCall>) -> E2bResult<Json<Value>> {
    let run = find(&caller, &call.process)?;
    if let Some(terminal) = call.pty {
        caller
            .files()
            .app
            .resize_terminal(&run, terminal.into())
            .await?;
    }
    Ok(Json(json!({})))
}

async fn send_input(caller: EnvdCaller, Json(call): Json<ProcessCall>) -> E2bResult<Json<Value>> {
    write(&caller, &*find(&caller, &call.process)?, call.input).await?;
    Ok(Json(json!({})))
}

async fn stream_input(caller: EnvdCaller, body: Body) -> Response {
    let answer = async {
        let mut frames = RequestFrames::of(body);
        let mut run = None;
        while let Some(StreamedInput { start, data }) = frames.next().await? {
            if let Some(start) = start {
                run = Some(find(&caller, &start.process)?);
            }
            if let Some(data) = data {
                let unnamed = || Error::invalid("the input names no process", "send `start` first");
                write(&caller, run.as_ref().ok_or_else(unnamed)?, data.input).await?;
            }
        }
        Ok(empty_response())
    };
    answer.await.unwrap_or_else(error_response)
}

async fn write(caller: &EnvdCaller, run: &RunHandle, input: EnvdInput) -> Result<(), Error> {
    let bytes = BASE64_STANDARD
        .decode(input.stdin.unwrap_or_default())
        .map_err(|error| {
            Error::invalid(format!("the input is not base64: {error}"), "encode it")
        })?;
    caller.files().app.write_input(run, &bytes).await
}

async fn close_input(caller: EnvdCaller, Json(call): Json<ProcessCall>) -> E2bResult<Json<Value>> {
    let run = find(&caller, &call.process)?;
    caller.files().app.close_input(&run).await?;
    Ok(Json(json!({})))
}

async fn send_signal(caller: EnvdCaller, Json(call): Json<ProcessCall>) -> E2bResult<Json<Value>> {
    let signal: RunSignal = match &call.signal {
        Value::String(name) => name.trim_start_matches("SIGNAL_").parse()?,
        number => number.to_string().parse()?,
    };
    let run = find(&caller, &call.process)?;
    let files = caller.files();
    files.app.signal_run(&files.who, &run, signal).await?;
    if signal == RunSignal::KILL {
        // Clients take the process for gone once they are answered. If it is slow to go, they are answered anyway.
        let mut reader = run.follow(reader_options(false));
        let ended = async { while !matches!(reader.next().await, RunEvent::Ended(_)) {} };
        drop(timeout(CANCEL_TIMEOUT, ended).await);
    }
    Ok(Json(json!({})))
}
