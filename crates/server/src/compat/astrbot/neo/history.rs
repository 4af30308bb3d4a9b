//! Shipyard Neo's history of runs.

use axum::routing::get;
use serde::Deserialize;
use serde_json::{Value, json};
use shutfast_api::{Code, Error};

use super::{Reply, SANDBOX, Sandbox};
use crate::body::Json;
use crate::compat::Routes;
use crate::compat::astrbot::execution::history;
use crate::compat::session::Session;
use crate::query::Query;
use crate::routes::Ids;

const MAX_REMARK_BYTES: usize = 4096;

pub(super) fn routes() -> Routes {
    Routes::new()
        .route(&format!("{SANDBOX}/history"), get(list))
        .route(&format!("{SANDBOX}/history/last"), get(last))
        .route(
            &format!("{SANDBOX}/history/{{entry}}"),
            get(one).patch(annotate),
        )
}

/// What a caller says about a run.
#[derive(Deserialize)]
pub(super) struct Remarks {
    description: Option<String>,
    /// Separated by commas.
    tags: Option<String>,
    notes: Option<String>,
}

impl Remarks {
    /// Those that were given.
    pub fn check(self) -> Result<Value, Error> {
        let all = [
            ("description", self.description),
            ("tags", self.tags),
            ("notes", self.notes),
        ];
        let given = all
            .into_iter()
            .filter_map(|(name, text)| Some((name, text?)));
        let check = |(name, text): (&str, String)| match text.len() {
            ..=MAX_REMARK_BYTES => Ok((name.to_owned(), Value::from(text))),
            _ => Err(Error::invalid(
                format!("`{name}` is over {MAX_REMARK_BYTES} bytes"),
                "shorten it",
            )),
        };
        given.map(check).collect()
    }
}

fn tags(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|tag| !tag.is_empty())
}

async fn matching(session: &Session, query: &Query) -> Result<Vec<Value>, Error> {
    let (kind, wanted) = (
        query.value::<String>("exec_type")?,
        query.value::<String>("tags")?,
    );
    let mut entries = history(session).await?;
    entries.retain(|entry| {
        let has = |tag| tags(entry["tags"].as_str().unwrap_or_default()).any(|own| own == tag);
        kind.as_ref()
            .is_none_or(|kind| entry["exec_type"] == **kind)
            && tags(wanted.as_deref().unwrap_or_default()).all(has)
    });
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

fn found(entry: Option<Value>) -> Reply {
    let missing = || {
        Error::new(
            Code::NotFound,
            "there is no such execution",
            "check it against the history",
        )
    };
    Ok(Json(entry.ok_or_else(missing)?))
}

async fn list(Sandbox(session): Sandbox, query: Query) -> Reply {
    let (offset, limit) = (
        query.value("offset")?.unwrap_or(0),
        query.value("limit")?.unwrap_or(100),
    );
    let entries = matching(&session, &query).await?;
    let page: Vec<_> = entries.iter().skip(offset).take(limit).collect();
    Ok(Json(json!({ "entries": page, "total": entries.len() })))
}

async fn last(Sandbox(session): Sandbox, query: Query) -> Reply {
    found(matching(&session, &query).await?.into_iter().next())
}

async fn one(Sandbox(session): Sandbox, Ids(_, run): Ids) -> Reply {
    found(
        history(&session)
            .await?
            .into_iter()
            .find(|entry| entry["id"].as_str() == run.as_deref()),
    )
}

async fn annotate(sandbox: Sandbox, ids: Ids, Json(remarks): Json<Remarks>) -> Reply {
    let (run, changes) = (ids.1.clone().unwrap_or_default(), remarks.check()?);
    sandbox
        .0
        .ask(move |service, _, id| service.store().amend_history(id, &run, &changes))
        .await?;
    one(sandbox, ids).await
}
