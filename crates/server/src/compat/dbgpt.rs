//! DB-GPT's sandbox routes. Every outcome is a 200 with `status`, `output` and `error`.

use axum::http::{StatusCode, response};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, Language, Outcome, RunResult};
use shutfast_policy::PackageManager;
use shutfast_service::{Install, NewSandbox, RunRequest, Service, check_path};

use super::Routes;
use super::running::{LONG_TIMEOUT, complaints};
use super::session::{Caller, MAX_READ, Session};
use crate::body::{Json, from_value};
use crate::error::ApiError;

const METHODS: [(&str, &str, &str); 8] = [
    ("POST", "/api/connect", "Open a session"),
    ("POST", "/api/configure", "Install a session's dependencies"),
    (
        "POST",
        "/api/disconnect",
        "End a session and remove its files",
    ),
    ("POST", "/api/execute", "Run code"),
    ("POST", "/api/status", "Describe a session"),
    ("POST", "/api/get_file", "Read a file"),
    ("GET", "/api/sessions", "List the sessions"),
    ("GET", "/api/methods", "List the routes"),
];

pub(super) fn routes() -> Routes {
    let greeting =
        get(|| async { Json(json!({ "message": "shutfast is serving DB-GPT's sandbox API" })) });
    Routes::new()
        .route("/dbgpt", greeting.clone())
        .route("/dbgpt/", greeting)
        .route("/dbgpt/api/health", get(health))
        .route("/dbgpt/api/methods", get(methods))
        .route("/dbgpt/api/sessions", get(sessions))
        .route("/dbgpt/api/connect", post(connect))
        .route("/dbgpt/api/configure", post(configure))
        .route("/dbgpt/api/disconnect", post(disconnect))
        .route("/dbgpt/api/execute", post(execute))
        .route("/dbgpt/api/status", post(status))
        .route("/dbgpt/api/get_file", post(get_file))
        .route("/dbgpt/api/manual", post(manual))
}

/// A refusal of a well-formed request with a good token, which is an outcome like any other.
struct Failure(Error);

type Reply = Result<Json<Value>, Failure>;

impl From<Error> for Failure {
    fn from(refusal: Error) -> Self {
        Self(refusal)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (StatusCode::OK, ApiError::from(self.0)).into_response()
    }
}

pub(super) fn error(refusal: &Error, head: &mut response::Parts) -> Value {
    if head.status == StatusCode::BAD_REQUEST {
        head.status = StatusCode::UNPROCESSABLE_ENTITY;
        return json!({ "detail": [{ "type": "value_error", "loc": ["body"], "msg": refusal.to_string() }] });
    }
    json!({ "status": "error", "output": "", "error": refusal.to_string(), "code": refusal.code })
}

fn success(session: &Session, output: impl Into<Value>) -> Reply {
    let (output, enforcement) = (output.into(), &session.info.enforcement);
    Ok(Json(
        json!({ "status": "success", "output": output, "error": "", "enforcement": enforcement }),
    ))
}

#[derive(Deserialize)]
struct Task<More> {
    user_id: String,
    task_id: String,
    #[serde(flatten)]
    more: More,
}

#[derive(Deserialize)]
struct Within<More> {
    session_id: String,
    #[serde(flatten)]
    more: More,
}

#[derive(Deserialize)]
struct Nothing {}

impl<More> Task<More> {
    /// As the caller computes it.
    fn session_id(&self) -> String {
        format!("{}_{}", self.user_id, self.task_id)
    }

    /// `a_b` with `c` has the same session id as `a` with `b_c`, and must not get its files.
    fn check_owns(&self, session: Session) -> Result<Session, Error> {
        if session.label.details["user_id"] != *self.user_id {
            let message = format!(
                "another user and task have the session id {}",
                quoted(&self.session_id())
            );
            return Err(Error::new(Code::Conflict, message, "use another task_id"));
        }
        Ok(session)
    }
}

async fn find(caller: &Caller, id: String) -> Result<Session, Error> {
    let message = format!("there is no session {}", quoted(&id));
    let missing = || {
        Error::new(
            Code::NotFound,
            message,
            "connect first; it may have expired",
        )
    };
    caller.named(id).await?.ok_or_else(missing)
}

fn language_of(session: &Session) -> Result<Language, Error> {
    from_value(session.label.details["language"].clone())
}

async fn health(caller: Caller) -> Json<Value> {
    let runtime = caller.app.service.runtime(&caller.who);
    let default = runtime
        .quotas
        .profiles
        .first()
        .map(|name| &runtime.profiles[name].sandbox_enforcement);
    Json(json!({ "status": "ok", "enforcement": default }))
}

async fn methods() -> Json<Value> {
    let describe =
        |(method, path, does)| json!({ "path": path, "method": method, "description": does });
    Json(json!({ "methods": METHODS.map(describe) }))
}

async fn sessions(caller: Caller) -> Reply {
    let ids: Vec<_> = caller
        .sessions()
        .await?
        .into_iter()
        .map(|session| session.label.name)
        .collect();
    Ok(Json(json!({ "sessions": ids })))
}

#[derive(Deserialize)]
struct Image {
    image_type: String,
}

async fn connect(caller: Caller, Json(task): Json<Task<Image>>) -> Reply {
    let image = task.more.image_type.trim_end_matches("-vnc");
    let language: Language = image
        .parse()
        .map_err(|cause| Error::invalid(format!("`image_type`: {cause}"), "name a language"))?;
    let (id, details) = (
        task.session_id(),
        json!({ "user_id": task.user_id, "language": language }),
    );
    let session = task.check_owns(
        caller
            .open(id.clone(), details, NewSandbox::default())
            .await?,
    )?;
    if language_of(&session)? != language {
        let message = format!(
            "the session {} is connected with another `image_type`",
            quoted(&id)
        );
        return Err(Error::new(Code::Conflict, message, "disconnect it first").into());
    }
    success(&session, format!("session {id} connected"))
}

#[derive(Deserialize)]
struct Configuration {
    config_info: ConfigInfo,
}

#[derive(Deserialize)]
struct ConfigInfo {
    dependencies: Option<Vec<String>>,
}

async fn configure(caller: Caller, Json(task): Json<Task<Configuration>>) -> Reply {
    let session = task.check_owns(find(&caller, task.session_id()).await?)?;
    let packages = task.more.config_info.dependencies.unwrap_or_default();
    if packages.is_empty() {
        return success(&session, "there are no dependencies to install");
    }
    let manager = match language_of(&session)? {
        Language::Python | Language::Bash | Language::Sh => PackageManager::Pip,
        Language::JavaScript => PackageManager::Npm,
        other => {
            let message = format!("`dependencies` cannot be installed for {other}");
            return Err(Error::invalid(
                message,
                "send an empty list: only pip and npm are supported",
            )
            .into());
        }
    };
    let install = Install {
        packages,
        manager: Some(manager),
        timeout: None,
        extra_gate: None,
    };
    let request = caller
        .app
        .service
        .plan_install(&caller.who, &session.info.id, install)?;
    report(&session.run(request, None, LONG_TIMEOUT).await?)
}

async fn disconnect(caller: Caller, Json(task): Json<Task<Nothing>>) -> Reply {
    let session = task.check_owns(find(&caller, task.session_id()).await?)?;
    session.ask(Service::delete_sandbox).await?;
    success(&session, format!("session {} destroyed", task.session_id()))
}

#[derive(Deserialize)]
struct Source {
    /// Required, and ignored: `image_type` has fixed the language.
    #[serde(rename = "code_type")]
    _kind: String,
    code_content: String,
}

async fn execute(caller: Caller, Json(Within { session_id, more }): Json<Within<Source>>) -> Reply {
    let session = find(&caller, session_id).await?;
    let (code, language) = (Some(more.code_content), Some(language_of(&session)?));
    let request = RunRequest {
        code,
        language,
        stateful: Some(false),
        ..RunRequest::default()
    };
    report(&session.run(request, None, LONG_TIMEOUT).await?)
}

fn report(result: &RunResult) -> Reply {
    let status = match result.outcome {
        Outcome::Exited if result.exit_code == 0 => "success",
        Outcome::Timeout => "timeout",
        Outcome::OutOfMemory | Outcome::OutOfDisk => "resource_limit",
        _ => "error",
    };
    Ok(Json(json!({
        "status": status, "output": result.stdout, "error": complaints(result),
        "exit_code": result.exit_code, "enforcement": result.enforcement,
    })))
}

async fn status(caller: Caller, Json(within): Json<Within<Nothing>>) -> Reply {
    let session = find(&caller, within.session_id).await?;
    let (info, language) = (&session.info, language_of(&session)?);
    let [created, used] = [info.created_at, info.used_at].map(|time| time.0 as f64 / 1000.0);
    // A Python dict, printed.
    let output = format!(
        "{{'status': '{}', 'language': '{language}', 'created_at': {created}, 'last_accessed': {used}}}",
        info.status
    );
    success(&session, output)
}

#[derive(Deserialize)]
struct FileName {
    file_name: String,
}

async fn get_file(
    caller: Caller,
    Json(Within { session_id, more }): Json<Within<FileName>>,
) -> Reply {
    let session = find(&caller, session_id).await?;
    let read = session
        .files
        .read(check_path(more.file_name.clone().into_bytes())?, MAX_READ)
        .await;
    let (status, content, error, exit_code, files) = match read {
        Ok(bytes) => (
            "success",
            BASE64_STANDARD.encode(bytes),
            String::new(),
            0,
            vec![more.file_name],
        ),
        Err(refusal) if refusal.code == Code::NotFound => {
            ("error", String::new(), refusal.to_string(), -1, vec![])
        }
        Err(refusal) => return Err(refusal.into()),
    };
    let file = json!({
        "status": status, "output": content, "error": error, "execution_time": 0, "exit_code": exit_code,
        "files": files, "logs": [], "gui_frame": null, "gui_url": null, "screenshots": [],
    });
    success(&session, file)
}

async fn manual(caller: Caller, Json(within): Json<Within<Nothing>>) -> Reply {
    find(&caller, within.session_id).await?;
    Err(Error::invalid(
        "a sandbox has no desktop to operate by hand",
        "use /api/execute",
    )
    .into())
}
