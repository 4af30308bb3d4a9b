//! Forks a sandbox's files.

use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use serde::Deserialize;
use serde_json::json;
use shutfast_store::Label;

use super::replies::{FILES_ONLY, connection, with_notes};
use super::timeouts::granted_ttl;
use crate::compat::e2b::errors::E2bResult;
use crate::compat::e2b::sandbox::{E2bSandbox, SandboxInPath};
use crate::compat::session::CompatCaller;
use crate::error::internal_error;
use crate::json::Json;

#[derive(Deserialize)]
pub(super) struct ForkE2bSandbox {
    timeout: Option<u64>,
    count: Option<u32>,
}

pub(super) async fn fork(
    caller: CompatCaller,
    SandboxInPath(original): SandboxInPath,
    headers: HeaderMap,
    Json(request): Json<ForkE2bSandbox>,
) -> E2bResult<Response> {
    let mut notes = vec![FILES_ONLY.into()];
    let ttl = granted_ttl(&caller.app.service, request.timeout, &mut notes);
    let mut details = original.details;
    details.public_for = details.public_for.map(|_| caller.who.id.clone());
    let label = Label {
        details: json!(details),
        ..original.session.label.clone()
    };
    let count = request.count.unwrap_or(1);
    let forks = original
        .session
        .with_service(move |service, who, id| {
            service
                .sandboxes()
                .fork_session(who, id, count, ttl, &label)
        })
        .await?;
    let mut replies = Vec::new();
    for info in forks {
        let fork = E2bSandbox::of(caller.as_session(info).ok_or_else(internal_error)?)?;
        replies.push(json!({ "sandbox": connection(&fork, &headers)?, "notes": notes }));
    }
    Ok(with_notes(
        StatusCode::CREATED,
        Some(replies.into()),
        &notes,
    ))
}
