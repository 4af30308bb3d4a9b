//! Shipyard Neo: its errors, sandboxes and runs.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::extract::FromRequestParts;
use axum::http::{HeaderMap, StatusCode, request, response};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use serde::Deserialize;
use serde_json::{Value, json};
use shutfast_engine::service::{NewSandbox, RunRequest, Service};
use shutfast_policy::{Code, Refusal, Span};
use shutfast_store::{digest, new_id};

use super::execution::{self, Execution};
use super::history::Remarks;
use super::neo_files::checked;
use crate::App;
use crate::body::Json;
use crate::borrowed::Routes;
use crate::borrowed::running::LONG_PATIENCE;
use crate::borrowed::session::{Caller, Session, seconds};
use crate::error::ApiError;
use crate::query::Query;
use crate::routes::Ids;

pub(super) const SANDBOX: &str = "/shipyard-neo/v1/sandboxes/{id}";
/// The profile that clients ask for unless told otherwise. It stands for the tenant's first.
const USUAL_PROFILE: &str = "python-default";
const USUAL_TIMEOUT: Span = Span(Duration::from_secs(30));
const CAPABILITIES: [&str; 3] = ["filesystem", "python", "shell"];

pub(super) fn routes() -> Routes {
    let served = Routes::new()
        .route("/shipyard-neo/v1/profiles", get(profiles))
        .route("/shipyard-neo/v1/sandboxes", post(create).get(list))
        .route(SANDBOX, get(inspect).delete(delete))
        .route(&format!("{SANDBOX}/stop"), post(stop))
        .route(&format!("{SANDBOX}/keepalive"), post(keep_alive))
        .route(&format!("{SANDBOX}/extend_ttl"), post(extend))
        .route(&format!("{SANDBOX}/python/exec"), post(python))
        .route(&format!("{SANDBOX}/shell/exec"), post(shell));
    ["cargos", "cargos/{*rest}", "skills/{*rest}", "sandboxes/{id}/browser/{*rest}"]
        .into_iter()
        .fold(served, |all, path| {
            all.route(&format!("/shipyard-neo/v1/{path}"), any(|| async { unsupported() }))
        })
}

/// A refusal, with the protocol's code where that is finer than ours.
pub(super) struct Fault(pub Refusal, pub Option<FinerCode>);

#[derive(Clone, Copy)]
pub(super) struct FinerCode(pub &'static str);

pub(super) type Reply<T = Json<Value>> = Result<T, Fault>;

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        Self(refusal, None)
    }
}

impl IntoResponse for Fault {
    fn into_response(self) -> Response {
        (self.1.map(Extension), ApiError::from(self.0)).into_response()
    }
}

pub(in crate::borrowed) fn error(refusal: &Refusal, head: &mut response::Parts) -> Value {
    let usual = match refusal.code {
        Code::InvalidRequest | Code::MethodNotAllowed | Code::RequestTimeout | Code::TooLarge => {
            "validation_error"
        }
        Code::Denied => "forbidden",
        Code::IsolationUnavailable | Code::AuditUnavailable | Code::ShuttingDown => "session_not_ready",
        Code::SandboxLost => {
            head.status = StatusCode::BAD_GATEWAY;
            "ship_error"
        }
        Code::Internal => "internal_error",
        Code::Unauthorized | Code::NotFound | Code::Conflict | Code::QuotaExceeded => refusal.code.name(),
    };
    let code = head.extensions.get::<FinerCode>().map_or(usual, |finer| finer.0);
    json!({ "error": { "code": code, "message": refusal.to_string(), "details": refusal } })
}

fn unsupported() -> Fault {
    let message = "shutfast has no browser, cargo volumes or skill releases";
    let refusal = Refusal::invalid(message, "use the shell, Python and file calls");
    Fault(refusal, Some(FinerCode("capability_not_supported")))
}

/// The sandbox that the route names.
pub(super) struct Sandbox(pub Session);

impl FromRequestParts<Arc<App>> for Sandbox {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut request::Parts, app: &Arc<App>) -> Result<Self, ApiError> {
        let caller = Caller::from_request_parts(request, app).await?;
        let Ids(id, _) = Ids::from_request_parts(request, app).await?;
        Ok(Self(caller.with_id(id.replacen("sandbox-", "sbx_", 1)).await?))
    }
}

fn describe(Session { info, label, .. }: &Session) -> Value {
    json!({
        "id": info.id.replacen("sbx_", "sandbox-", 1),
        "cargo_id": info.id.replacen("sbx_", "ws-", 1),
        "status": if info.enforcement.is_some() { "ready" } else { "idle" },
        "profile": label.details["profile"], "capabilities": CAPABILITIES,
        "created_at": info.created_at, "expires_at": info.expires_at,
        "idle_expires_at": info.used_at.plus(info.idle), "enforcement": info.enforcement,
    })
}

pub(super) fn done() -> Reply {
    Ok(Json(json!({ "status": "ok" })))
}

async fn profiles(Caller { app, who, .. }: Caller) -> Json<Value> {
    let (runtime, idle) = (app.service.runtime(&who), app.service.server_settings().sandbox_idle);
    // In the tenant's order, since AstrBot takes the first of equals.
    let describe = |name| {
        let proved = &runtime.profiles[name];
        json!({
            "id": name, "image": proved.sandbox_enforcement.backend, "resources": proved.limits,
            "capabilities": CAPABILITIES, "idle_timeout": idle.0.as_secs(),
        })
    };
    Json(json!({ "items": runtime.quotas.profiles.iter().map(describe).collect::<Vec<_>>() }))
}

#[derive(Deserialize)]
struct Creation {
    profile: Option<String>,
    cargo_id: Option<String>,
    ttl: Option<f64>,
}

async fn create(caller: Caller, headers: HeaderMap, Json(asked): Json<Creation>) -> Reply<Response> {
    if asked.cargo_id.is_some() {
        return Err(unsupported());
    }
    // A request that is sent again with its key finds the sandbox that it made.
    let name = headers.get("idempotency-key").map_or_else(|| new_id("any"), |key| Ok(digest(key)))?;
    let profile = asked.profile.unwrap_or(USUAL_PROFILE.into());
    let details = json!({ "profile": profile });
    let is_given = caller.app.service.runtime(&caller.who).profiles.contains_key(&profile);
    let profile = Some(profile).filter(|profile| is_given || profile != USUAL_PROFILE);
    let wanted = NewSandbox { profile, ttl: seconds(asked.ttl), ..NewSandbox::default() };
    let mut created = describe(&caller.open(name, details, wanted).await?);
    // The protocol's word for a sandbox that has had no use yet.
    created["status"] = "idle".into();
    Ok((StatusCode::CREATED, Json(created)).into_response())
}

async fn list(caller: Caller, query: Query) -> Reply {
    let (cursor, status) = (query.value::<String>("cursor")?, query.value::<String>("status")?);
    let limit = query.value("limit")?.unwrap_or(50).clamp(1, 200);
    // A cursor still has its place in this order when its sandbox has gone.
    let place = |session: &Session| format!("{:015}{}", session.info.created_at.0, session.info.id);
    let mut rest: Vec<_> =
        caller.sessions().await?.iter().map(|each| (place(each), describe(each))).collect();
    rest.retain(|(place, each)| {
        Some(place) > cursor.as_ref() && status.as_ref().is_none_or(|status| each["status"] == **status)
    });
    rest.sort_by(|a, b| a.0.cmp(&b.0));
    let items: Vec<_> = rest.iter().take(limit).map(|(_, each)| each).collect();
    Ok(Json(json!({ "items": items, "next_cursor": (rest.len() > limit).then(|| &rest[limit - 1].0) })))
}

async fn inspect(Sandbox(session): Sandbox) -> Json<Value> {
    Json(describe(&session))
}

async fn delete(Sandbox(session): Sandbox) -> Reply<StatusCode> {
    session.ask(Service::delete_sandbox).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn stop(Sandbox(session): Sandbox) -> Reply {
    session.ask(Service::stop_sandbox).await?;
    Ok(Json(json!({ "status": "stopped" })))
}

async fn keep_alive(Sandbox(mut session): Sandbox) -> Reply {
    session.prolong(None, None).await?;
    done()
}

#[derive(Deserialize)]
struct Prolongation {
    extend_by: f64,
}

async fn extend(Sandbox(mut session): Sandbox, Json(asked): Json<Prolongation>) -> Reply {
    let nothing = || Refusal::invalid("`extend_by` is not above zero", "give the seconds to add");
    session.prolong(Some(seconds(Some(asked.extend_by)).ok_or_else(nothing)?), None).await?;
    Ok(Json(describe(&session)))
}

#[derive(Deserialize)]
struct Options {
    timeout: Option<f64>,
    include_code: Option<bool>,
    #[serde(flatten)]
    remarks: Remarks,
}

impl Options {
    /// Also gives the fields that both kinds of run answer with.
    async fn run(self, session: &Session, request: RunRequest) -> Reply<(Execution, Value)> {
        let timeout = self.timeout.map_or(Some(USUAL_TIMEOUT), |given| seconds(Some(given)));
        // The client hangs up ten seconds after its timeout.
        let patience = timeout.map_or(LONG_PATIENCE, |timeout| timeout.min(LONG_PATIENCE));
        let ran = Execution::of(session, request, (timeout, patience), self.remarks.check()?).await?;
        let reply = json!({
            "success": ran.success, "output": ran.output, "error": ran.error,
            "execution_id": ran.result.id, "execution_time_ms": ran.result.duration_ms,
            "enforcement": ran.result.enforcement,
        });
        Ok((ran, reply))
    }

    fn echo(&self, code: &str) -> Value {
        (self.include_code == Some(true)).then_some(code).into()
    }
}

#[derive(Deserialize)]
struct Cell {
    code: String,
    #[serde(flatten)]
    options: Options,
}

async fn python(Sandbox(session): Sandbox, Json(Cell { code, options }): Json<Cell>) -> Reply {
    let echo = options.echo(&code);
    let (ran, mut reply) = options.run(&session, execution::python(code)).await?;
    reply["data"] = json!({ "execution_count": ran.number, "output": ran.display() });
    reply["code"] = echo;
    Ok(Json(reply))
}

#[derive(Deserialize)]
struct Script {
    command: String,
    cwd: Option<String>,
    #[serde(flatten)]
    options: Options,
}

async fn shell(Sandbox(session): Sandbox, Json(Script { command, cwd, options }): Json<Script>) -> Reply {
    let cwd = cwd.map(checked).transpose()?.map(|cwd| cwd.to_string_lossy().into_owned());
    let echo = options.echo(&command);
    let (ran, mut reply) = options.run(&session, execution::shell(command, cwd)).await?;
    reply["exit_code"] = ran.result.exit_code.into();
    reply["command"] = echo;
    Ok(Json(reply))
}
