//! Takes and lists snapshots. A snapshot is used and deleted as a template.

use axum::http::StatusCode;
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Value, json};
use shutfast_store::Snapshot;

use super::paging::{page, sort_key};
use super::replies::{FILES_ONLY, with_notes};
use crate::compat::e2b::errors::{E2bResult, Unsupported};
use crate::compat::e2b::ids::own_id;
use crate::compat::e2b::sandbox::SandboxInPath;
use crate::compat::e2b::snapshot_labels::{snapshot_label, snapshot_name};
use crate::compat::session::CompatCaller;
use crate::json::Json;
use crate::query::Query;

#[derive(Deserialize)]
pub(super) struct NewE2bSnapshot {
    name: Option<String>,
    memory: Option<bool>,
}

pub(super) async fn create(
    SandboxInPath(sandbox): SandboxInPath,
    Json(request): Json<NewE2bSnapshot>,
) -> E2bResult<Response> {
    let notes = match request.memory {
        Some(true) => return Err(Unsupported::MEMORY_SNAPSHOTS.error().into()),
        Some(false) => Vec::new(),
        None => vec![FILES_ONLY.into()],
    };
    let label = snapshot_label(request.name, &sandbox)?;
    let snapshot = sandbox
        .session
        .with_service(|service, who, id| {
            service
                .sandboxes()
                .create_labelled_snapshot(who, id, Some(label))
        })
        .await?;
    Ok(with_notes(
        StatusCode::CREATED,
        Some(describe(&snapshot)),
        &notes,
    ))
}

pub(super) async fn list(caller: CompatCaller, query: Query) -> E2bResult<Response> {
    let mut found = caller
        .with_service(|service, who| service.snapshots().list(who))
        .await?;
    // The others were taken through `/v1`, or by a template's build.
    found.retain(|snapshot| snapshot.label.is_some());
    if let Some(id) = query.value::<String>("sandboxID")? {
        let id = own_id(&id);
        found.retain(|snapshot| Some(&snapshot.sandbox) == id.as_ref());
    }
    if let Some(name) = query.value::<String>("name")? {
        found.retain(|snapshot| snapshot.id == name || snapshot_name(snapshot) == Some(&name));
    }
    let with_key = |snapshot: Snapshot| (sort_key(snapshot.created_at, &snapshot.id), snapshot);
    Ok(page(
        found.into_iter().map(with_key).collect(),
        &query,
        describe,
    )?)
}

fn describe(snapshot: &Snapshot) -> Value {
    json!({ "snapshotID": snapshot.id, "names": snapshot_name(snapshot).as_slice() })
}
