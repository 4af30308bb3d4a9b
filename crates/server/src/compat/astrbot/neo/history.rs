//! Shipyard Neo's history of runs.

use axum::routing::get;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use shutfast_api::{Code, Error};

use super::extract::{NeoSandbox, SANDBOX};
use super::reply::NeoResult;
use crate::compat::astrbot::execution::history;
use crate::compat::protocol::CompatRouter;
use crate::compat::session::CompatSession;
use crate::extract::InnerPathId;
use crate::json::Json;
use crate::query::Query;

const MAX_ANNOTATION_BYTES: usize = 4096;

pub(super) fn routes() -> CompatRouter {
    CompatRouter::new()
        .route(&format!("{SANDBOX}/history"), get(list))
        .route(&format!("{SANDBOX}/history/last"), get(last))
        .route(
            &format!("{SANDBOX}/history/{{entry}}"),
            get(get_entry).patch(annotate),
        )
}

/// What a caller says about a run.
#[derive(Deserialize)]
pub(super) struct RunAnnotations {
    description: Option<String>,
    /// The tags are separated by commas.
    tags: Option<String>,
    notes: Option<String>,
}

impl RunAnnotations {
    /// Checks their lengths, and returns those that were given as fields of a history entry.
    pub fn into_fields(self) -> Result<Map<String, Value>, Error> {
        let all = [
            ("description", self.description),
            ("tags", self.tags),
            ("notes", self.notes),
        ];
        let mut fields = Map::new();
        for (name, text) in all {
            let Some(text) = text else { continue };
            if text.len() > MAX_ANNOTATION_BYTES {
                let message = format!("`{name}` is over {MAX_ANNOTATION_BYTES} bytes");
                return Err(Error::invalid(message, "shorten it"));
            }
            fields.insert(name.into(), text.into());
        }
        Ok(fields)
    }
}

fn split_tags(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|tag| !tag.is_empty())
}

/// The entries that pass the query's filters, newest first.
async fn matching_entries(session: &CompatSession, query: &Query) -> Result<Vec<Value>, Error> {
    let kind = query.value::<String>("exec_type")?;
    let wanted_tags = query.value::<String>("tags")?.unwrap_or_default();
    let mut entries = history(session).await?;
    if let Some(kind) = kind {
        entries.retain(|entry| entry["exec_type"] == kind);
    }
    for wanted in split_tags(&wanted_tags) {
        entries.retain(|entry| {
            let tags = entry["tags"].as_str().unwrap_or_default();
            split_tags(tags).any(|tag| tag == wanted)
        });
    }
    for (filter, field) in [
        ("success_only", "success"),
        ("has_notes", "notes"),
        ("has_description", "description"),
    ] {
        if query.is_set(filter)? {
            entries.retain(|entry| {
                entry[field] == true || entry[field].as_str().is_some_and(|text| !text.is_empty())
            });
        }
    }
    Ok(entries)
}

fn entry_or_not_found(entry: Option<Value>) -> NeoResult {
    let missing = || {
        Error::new(
            Code::NotFound,
            "there is no such execution",
            "check it against the history",
        )
    };
    Ok(Json(entry.ok_or_else(missing)?))
}

async fn list(NeoSandbox(session): NeoSandbox, query: Query) -> NeoResult {
    let offset = query.value("offset")?.unwrap_or(0);
    let limit = query.value("limit")?.unwrap_or(100);
    let entries = matching_entries(&session, &query).await?;
    let page: Vec<_> = entries.iter().skip(offset).take(limit).collect();
    Ok(Json(json!({ "entries": page, "total": entries.len() })))
}

async fn last(NeoSandbox(session): NeoSandbox, query: Query) -> NeoResult {
    entry_or_not_found(matching_entries(&session, &query).await?.into_iter().next())
}

async fn get_entry(NeoSandbox(session): NeoSandbox, InnerPathId(run_id): InnerPathId) -> NeoResult {
    find_entry(&session, &run_id).await
}

async fn annotate(
    NeoSandbox(session): NeoSandbox,
    InnerPathId(run_id): InnerPathId,
    Json(annotations): Json<RunAnnotations>,
) -> NeoResult {
    let changes = Value::Object(annotations.into_fields()?);
    let entry_id = run_id.clone();
    session
        .with_service(move |service, _, id| service.store().amend_history(id, &entry_id, &changes))
        .await?;
    find_entry(&session, &run_id).await
}

async fn find_entry(session: &CompatSession, run_id: &str) -> NeoResult {
    let entries = history(session).await?;
    entry_or_not_found(entries.into_iter().find(|entry| entry["id"] == run_id))
}
