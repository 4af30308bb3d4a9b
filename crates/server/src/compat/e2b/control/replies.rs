//! A sandbox as E2B's API describes it, and the notes that say where it differs from what was asked for.

use std::num::NonZeroUsize;
use std::sync::LazyLock;

use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use shutfast_api::Error;
use shutfast_service::SandboxInfo;
use shutfast_store::ExpiryAction;

use crate::compat::e2b::credentials::SandboxToken;
use crate::compat::e2b::envd::ENVD_VERSION;
use crate::compat::e2b::sandbox::E2bSandbox;
use crate::json::Json;
use crate::virtual_hosts::sandbox_domain;

pub(super) const FILES_ONLY: &str = "only files are copied, and no processes or variables";

static HOST_CPUS: LazyLock<u32> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZeroUsize::get) as u32);

pub(super) fn description(sandbox: &E2bSandbox, headers: &HeaderMap) -> Value {
    let E2bSandbox {
        id,
        session,
        details,
    } = sandbox;
    let info = &session.info;
    let server = session.files.app.service.server_settings();
    let narrowing = info.network.clone().unwrap_or_default();
    let on_timeout = match info.on_expiry {
        ExpiryAction::Remove => "kill",
        _ => "pause",
    };
    let mut description = json!({
        "sandboxID": id,
        "templateID": details.template,
        "alias": details.alias,
        "clientID": "shutfast",
        "envdVersion": ENVD_VERSION,
        "domain": sandbox_domain(&session.files.app, headers).authority(),
        "metadata": details.metadata,
        "state": sandbox.state(),
        "startedAt": info.created_at,
        "endAt": info.expires_at,
        "expiresAt": sandbox.is_paused().then_some(info.expires_at),
        "pausedRetentionSeconds": server.paused_ttl.0.as_secs(),
        "lifecycle": { "onTimeout": on_timeout, "autoResume": info.resume_on_use },
        "network": {
            "allowOut": narrowing.except,
            "denyOut": narrowing.deny,
            "allowPublicTraffic": server.public_ports && details.public_for.is_some(),
        },
        "cpuCount": cpu_count(info),
        "memoryMB": memory_mb(info),
        "diskSizeMB": info.limits.map_or(0, |limits| limits.disk.0 >> 20),
        "shutfast": info,
    });
    if let Some(has_processes) = info.processes_kept {
        description["pauseMode"] = if has_processes { "full" } else { "filesystem" }.into();
    }
    description
}

/// The description, with the tokens by which the caller reaches the sandbox.
pub(super) fn connection(sandbox: &E2bSandbox, headers: &HeaderMap) -> Result<Value, Error> {
    let files = &sandbox.session.files;
    let derive = |token: SandboxToken| token.derive(&files.app, &files.who, &files.sandbox);
    let mut reply = description(sandbox, headers);
    reply["envdAccessToken"] = derive(SandboxToken::Access)?.into();
    reply["trafficAccessToken"] = derive(SandboxToken::Traffic)?.into();
    Ok(reply)
}

/// How many CPUs it can keep busy, rounded up.
pub(super) fn cpu_count(info: &SandboxInfo) -> u32 {
    let limit = info.limits.and_then(|limits| limits.cpus);
    limit.map_or(*HOST_CPUS, |cpus| {
        cpus.0.div_ceil(1000).clamp(1, *HOST_CPUS)
    })
}

pub(super) fn memory_mb(info: &SandboxInfo) -> u64 {
    info.limits.map_or(0, |limits| limits.memory.0 >> 20)
}

/// Each note goes in a header, since not every reply has a body, and in the field `notes` of an object.
pub(super) fn with_notes(status: StatusCode, body: Option<Value>, notes: &[String]) -> Response {
    let mut response = match body {
        Some(mut body) => {
            if body.is_object() {
                body["notes"] = json!(notes);
            }
            (status, Json(body)).into_response()
        }
        None => status.into_response(),
    };
    for note in notes {
        let note = HeaderValue::from_str(note).expect("a note is one line of our own words");
        response.headers_mut().append("shutfast-note", note);
    }
    response
}

/// Whether a field asks for anything. Clients send empty values for features that are not used.
pub(super) fn is_given(field: &Option<Value>) -> bool {
    match field {
        None => false,
        Some(Value::Array(items)) => !items.is_empty(),
        Some(Value::Object(fields)) => !fields.is_empty(),
        Some(other) => other != "",
    }
}
