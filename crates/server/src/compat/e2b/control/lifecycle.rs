//! Inspects, connects to, pauses and kills a sandbox, and sets its timeout.

use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use serde::Deserialize;
use serde_json::Value;
use shutfast_api::{Code, Error};

use super::replies::{connection, cpu_count, memory_mb, with_notes};
use super::timeouts::granted_ttl;
use crate::compat::e2b::errors::{E2bError, E2bResult, Unsupported};
use crate::compat::e2b::sandbox::SandboxInPath;
use crate::json::Json;

pub(super) async fn inspect(
    SandboxInPath(sandbox): SandboxInPath,
    headers: HeaderMap,
) -> E2bResult<Json<Value>> {
    Ok(Json(connection(&sandbox, &headers)?))
}

pub(super) async fn kill(SandboxInPath(sandbox): SandboxInPath) -> E2bResult<StatusCode> {
    sandbox.session.delete().await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ConnectToSandbox {
    timeout: Option<u64>,
    /// False starts a paused sandbox from its files alone.
    memory: Option<bool>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    cpu_count: Option<u32>,
}

/// Resumes a paused sandbox. It never shortens the life of one that is running.
pub(super) async fn connect(
    SandboxInPath(mut sandbox): SandboxInPath,
    headers: HeaderMap,
    Json(request): Json<ConnectToSandbox>,
) -> E2bResult<Response> {
    let session = &sandbox.session;
    if request
        .memory_mb
        .is_some_and(|asked| asked != memory_mb(&session.info))
        || request
            .cpu_count
            .is_some_and(|asked| asked != cpu_count(&session.info))
    {
        return Err(Unsupported::RESIZING.error().into());
    }
    let was_paused = sandbox.is_paused();
    let mut notes = Vec::new();
    if session.info.processes_kept == Some(false) {
        notes.push("the sandbox has its files, but no earlier processes or variables".into());
    }
    let ttl = granted_ttl(&session.files.app.service, request.timeout, &mut notes);
    sandbox.session.info = session
        .with_service(move |service, who, id| {
            if was_paused && request.memory == Some(false) {
                service.sandboxes().pause(who, id, false)?;
            }
            service.sandboxes().resume(who, id, Some(ttl))
        })
        .await?;
    let status = if was_paused {
        StatusCode::CREATED
    } else {
        StatusCode::OK
    };
    Ok(with_notes(
        status,
        Some(connection(&sandbox, &headers)?),
        &notes,
    ))
}

#[derive(Deserialize)]
pub(super) struct PauseE2bSandbox {
    /// False keeps only the files.
    memory: Option<bool>,
}

pub(super) async fn pause(
    SandboxInPath(sandbox): SandboxInPath,
    Json(request): Json<PauseE2bSandbox>,
) -> E2bResult<StatusCode> {
    if sandbox.is_paused() {
        let message = "the sandbox is paused already";
        return Err(Error::new(Code::Conflict, message, "connect to it to resume it").into());
    }
    let keep_processes = request.memory != Some(false);
    let session = &sandbox.session;
    let paused = session
        .with_service(move |service, who, id| service.sandboxes().pause(who, id, keep_processes));
    match paused.await {
        Ok(_) => Ok(StatusCode::NO_CONTENT),
        // Clients take any 409 to mean that it is paused.
        Err(error) if error.code == Code::Conflict => {
            Err(E2bError::with_status(error, StatusCode::BAD_REQUEST))
        }
        Err(error) => Err(error.into()),
    }
}

#[derive(Deserialize)]
pub(super) struct NewTimeout {
    timeout: u64,
}

pub(super) async fn set_timeout(
    SandboxInPath(sandbox): SandboxInPath,
    Json(request): Json<NewTimeout>,
) -> E2bResult<Response> {
    let session = &sandbox.session;
    let mut notes = Vec::new();
    let ttl = granted_ttl(
        &session.files.app.service,
        Some(request.timeout),
        &mut notes,
    );
    session
        .with_service(move |service, who, id| service.sandboxes().set_ttl(who, id, ttl))
        .await?;
    Ok(with_notes(StatusCode::NO_CONTENT, None, &notes))
}
