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
use shutfast_service::{Install, NewSandbox, RunRequest, check_path};

use super::protocol::{CompatProtocol, CompatRouter, Credentials};
use super::run::DEFAULT_APPROVAL_TIMEOUT;
use super::session::{CompatCaller, CompatSession, MAX_READ_SIZE};
use super::text::stderr_with_notes;
use crate::error::ApiError;
use crate::json::{Json, from_value};

pub(super) const PROTOCOL: CompatProtocol = CompatProtocol {
    name: "dbgpt",
    docs_page: "docs/adapters/dbgpt-routes.md",
    routes,
    open_routes: &[],
    credentials: Credentials::Bearer,
    is_patient: false,
    error_body,
};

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

fn routes() -> CompatRouter {
    let greeting =
        get(|| async { Json(json!({ "message": "shutfast is serving DB-GPT's sandbox API" })) });
    CompatRouter::new()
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

/// An error in a well-formed request with a good token. DB-GPT answers those with a 200.
struct DbGptError(Error);

type DbGptResult = Result<Json<Value>, DbGptError>;

impl From<Error> for DbGptError {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for DbGptError {
    fn into_response(self) -> Response {
        (StatusCode::OK, ApiError::from(self.0)).into_response()
    }
}

fn error_body(error: &Error, head: &mut response::Parts) -> Value {
    if head.status == StatusCode::BAD_REQUEST {
        head.status = StatusCode::UNPROCESSABLE_ENTITY;
        return json!({ "detail": [{ "type": "value_error", "loc": ["body"], "msg": error.to_string() }] });
    }
    json!({ "status": "error", "output": "", "error": error.to_string(), "code": error.code })
}

fn success(session: &CompatSession, output: impl Into<Value>) -> DbGptResult {
    let output: Value = output.into();
    let enforcement = &session.info.enforcement;
    Ok(Json(
        json!({ "status": "success", "output": output, "error": "", "enforcement": enforcement }),
    ))
}

/// A request that names its session by user and task.
#[derive(Deserialize)]
struct TaskRequest<Fields> {
    user_id: String,
    task_id: String,
    #[serde(flatten)]
    fields: Fields,
}

/// A request that names its session by id.
#[derive(Deserialize)]
struct SessionRequest<Fields> {
    session_id: String,
    #[serde(flatten)]
    fields: Fields,
}

#[derive(Deserialize)]
struct NoOtherFields {}

impl<Fields> TaskRequest<Fields> {
    /// DB-GPT's client computes the same id.
    fn session_id(&self) -> String {
        format!("{}_{}", self.user_id, self.task_id)
    }

    /// User `a_b` with task `c` has the same session id as user `a` with task `b_c`, and must not get its files.
    fn check_owns(&self, session: &CompatSession) -> Result<(), Error> {
        if session.label.details["user_id"] != *self.user_id {
            let message = format!(
                "another user and task have the session id {}",
                quoted(&self.session_id())
            );
            return Err(Error::new(Code::Conflict, message, "use another task_id"));
        }
        Ok(())
    }
}

async fn find(caller: &CompatCaller, id: String) -> Result<CompatSession, Error> {
    let message = format!("there is no session {}", quoted(&id));
    let missing = || {
        Error::new(
            Code::NotFound,
            message,
            "connect first; it may have expired",
        )
    };
    caller.find_by_name(id).await?.ok_or_else(missing)
}

fn language_of(session: &CompatSession) -> Result<Language, Error> {
    from_value(session.label.details["language"].clone())
}

async fn health(caller: CompatCaller) -> Json<Value> {
    let runtime = caller.app.service.profiles().runtime_info(&caller.who);
    let default = runtime
        .quotas
        .profiles
        .first()
        .map(|name| &runtime.profiles[name].sandbox_enforcement);
    Json(json!({ "status": "ok", "enforcement": default }))
}

async fn methods() -> Json<Value> {
    let describe = |(method, path, description)| json!({ "path": path, "method": method, "description": description });
    Json(json!({ "methods": METHODS.map(describe) }))
}

async fn sessions(caller: CompatCaller) -> DbGptResult {
    let ids: Vec<_> = caller
        .sessions()
        .await?
        .into_iter()
        .map(|session| session.label.name)
        .collect();
    Ok(Json(json!({ "sessions": ids })))
}

#[derive(Deserialize)]
struct ConnectFields {
    image_type: String,
}

async fn connect(
    caller: CompatCaller,
    Json(task): Json<TaskRequest<ConnectFields>>,
) -> DbGptResult {
    let image = task.fields.image_type.trim_end_matches("-vnc");
    let language: Language = image
        .parse()
        .map_err(|cause| Error::invalid(format!("`image_type`: {cause}"), "name a language"))?;
    let id = task.session_id();
    let details = json!({ "user_id": task.user_id, "language": language });
    let session = caller
        .open(id.clone(), details, NewSandbox::default())
        .await?;
    task.check_owns(&session)?;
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
struct ConfigureFields {
    config_info: ConfigInfo,
}

#[derive(Deserialize)]
struct ConfigInfo {
    dependencies: Option<Vec<String>>,
}

async fn configure(
    caller: CompatCaller,
    Json(task): Json<TaskRequest<ConfigureFields>>,
) -> DbGptResult {
    let session = find(&caller, task.session_id()).await?;
    task.check_owns(&session)?;
    let packages = task.fields.config_info.dependencies.unwrap_or_default();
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
    let request =
        caller
            .app
            .service
            .sandboxes()
            .plan_install(&caller.who, &session.info.id, install)?;
    let result = session.run(request, None, DEFAULT_APPROVAL_TIMEOUT).await?;
    run_reply(&result)
}

async fn disconnect(
    caller: CompatCaller,
    Json(task): Json<TaskRequest<NoOtherFields>>,
) -> DbGptResult {
    let session = find(&caller, task.session_id()).await?;
    task.check_owns(&session)?;
    session.delete().await?;
    success(&session, format!("session {} destroyed", task.session_id()))
}

#[derive(Deserialize)]
struct ExecuteFields {
    /// DB-GPT requires this and ignores it, since `image_type` has fixed the language.
    #[serde(rename = "code_type")]
    _code_type: String,
    code_content: String,
}

async fn execute(
    caller: CompatCaller,
    Json(SessionRequest { session_id, fields }): Json<SessionRequest<ExecuteFields>>,
) -> DbGptResult {
    let session = find(&caller, session_id).await?;
    let request = RunRequest {
        code: Some(fields.code_content),
        language: Some(language_of(&session)?),
        stateful: Some(false),
        ..RunRequest::default()
    };
    let result = session.run(request, None, DEFAULT_APPROVAL_TIMEOUT).await?;
    run_reply(&result)
}

fn run_reply(result: &RunResult) -> DbGptResult {
    let status = match result.outcome {
        Outcome::Exited if result.exit_code == 0 => "success",
        Outcome::Timeout => "timeout",
        Outcome::OutOfMemory | Outcome::OutOfDisk => "resource_limit",
        _ => "error",
    };
    Ok(Json(json!({
        "status": status, "output": result.stdout, "error": stderr_with_notes(result),
        "exit_code": result.exit_code, "enforcement": result.enforcement,
    })))
}

async fn status(
    caller: CompatCaller,
    Json(request): Json<SessionRequest<NoOtherFields>>,
) -> DbGptResult {
    let session = find(&caller, request.session_id).await?;
    let info = &session.info;
    let language = language_of(&session)?;
    let [created, used] = [info.created_at, info.used_at].map(|time| time.0 as f64 / 1000.0);
    // DB-GPT answers with a printed Python dict.
    let output = format!(
        "{{'status': '{}', 'language': '{language}', 'created_at': {created}, 'last_accessed': {used}}}",
        info.status
    );
    success(&session, output)
}

#[derive(Deserialize)]
struct GetFileFields {
    file_name: String,
}

async fn get_file(
    caller: CompatCaller,
    Json(SessionRequest { session_id, fields }): Json<SessionRequest<GetFileFields>>,
) -> DbGptResult {
    let session = find(&caller, session_id).await?;
    let path = check_path(fields.file_name.clone().into_bytes())?;
    let mut file = json!({
        "status": "success", "output": "", "error": "", "execution_time": 0, "exit_code": 0,
        "files": [], "logs": [], "gui_frame": null, "gui_url": null, "screenshots": [],
    });
    match session.files.read(path, MAX_READ_SIZE).await {
        Ok(bytes) => {
            file["output"] = BASE64_STANDARD.encode(bytes).into();
            file["files"] = json!([fields.file_name]);
        }
        Err(error) if error.code == Code::NotFound => {
            file["status"] = "error".into();
            file["error"] = error.to_string().into();
            file["exit_code"] = json!(-1);
        }
        Err(error) => return Err(error.into()),
    }
    success(&session, file)
}

async fn manual(
    caller: CompatCaller,
    Json(request): Json<SessionRequest<NoOtherFields>>,
) -> DbGptResult {
    find(&caller, request.session_id).await?;
    Err(Error::invalid(
        "a sandbox has no desktop to operate by hand",
        "use /api/execute",
    )
    .into())
}
