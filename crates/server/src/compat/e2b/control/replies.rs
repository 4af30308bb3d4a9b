//! A sandbox as E2B's API describes it.

use axum::http::HeaderMap;
use serde_json::{Value, json};
use shutfast_api::Error;

use crate::compat::e2b::credentials::SandboxToken;
use crate::compat::e2b::envd::ENVD_VERSION;
use crate::compat::e2b::sandbox::E2bSandbox;
use crate::virtual_hosts::sandbox_domain;

pub(super) fn description(sandbox: &E2bSandbox, headers: &HeaderMap) -> Value {
    let E2bSandbox {
        id,
        session,
        details,
    } = sandbox;
    let info = &session.info;
    json!({
        "sandboxID": id,
        "templateID": details.template,
        "alias": details.alias,
        "clientID": "shutfast",
        "envdVersion": ENVD_VERSION,
        "domain": sandbox_domain(&session.files.app, headers).authority(),
        "metadata": details.metadata,
        "state": "running",
        "startedAt": info.created_at,
        "endAt": info.expires_at,
        "expiresAt": null,
        "pausedRetentionSeconds": null,
        "cpuCount": 1,
        "memoryMB": info.limits.map_or(0, |limits| limits.memory.0 >> 20),
        "diskSizeMB": info.limits.map_or(0, |limits| limits.disk.0 >> 20),
        "shutfast": info,
    })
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
