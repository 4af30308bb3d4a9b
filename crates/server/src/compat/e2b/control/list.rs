//! Lists a tenant's sandboxes.

use axum::http::HeaderMap;
use axum::response::Response;
use percent_encoding::percent_decode_str;
use serde_json::Value;
use shutfast_api::text::quoted;
use shutfast_api::{Error, Time};

use super::paging::{page, sort_key};
use super::replies::description;
use crate::compat::e2b::errors::E2bResult;
use crate::compat::e2b::sandbox::E2bSandbox;
use crate::compat::session::CompatCaller;
use crate::json::Json;
use crate::query::Query;

const STATES: [&str; 2] = ["running", "paused"];

struct SandboxFilter {
    metadata: Vec<(String, String)>,
    states: Vec<String>,
    template: Option<String>,
    started_after: Option<Time>,
}

impl SandboxFilter {
    fn of(query: &Query) -> Result<Self, Error> {
        let states: String = query.value("state")?.unwrap_or_default();
        let states: Vec<String> = states.split_terminator(',').map(Into::into).collect();
        if let Some(unknown) = states
            .iter()
            .find(|state| !STATES.contains(&state.as_str()))
        {
            let message = format!("there is no state {}", quoted(unknown));
            return Err(Error::invalid(
                message,
                "give running, paused, or both with a comma",
            ));
        }
        let metadata: String = query.value("metadata")?.unwrap_or_default();
        Ok(Self {
            metadata: metadata.split_terminator('&').map(decode_pair).collect(),
            states,
            template: query.value("template")?,
            started_after: query.value("startedAfter")?,
        })
    }

    fn admits(&self, sandbox: &E2bSandbox) -> bool {
        let details = &sandbox.details;
        let has_pair = |(key, value): &(String, String)| details.metadata.get(key) == Some(value);
        let is_template = |name: &String| *name == details.template || *name == details.alias;
        self.metadata.iter().all(has_pair)
            && (self.states.is_empty() || self.states.iter().any(|state| state == sandbox.state()))
            && self.template.as_ref().is_none_or(is_template)
            && self
                .started_after
                .is_none_or(|time| sandbox.session.info.created_at >= time)
    }

    async fn find(&self, caller: &CompatCaller) -> Result<Vec<E2bSandbox>, Error> {
        let sessions = caller.sessions().await?.into_iter();
        let mut found = sessions
            .map(E2bSandbox::of)
            .collect::<Result<Vec<_>, _>>()?;
        found.retain(|sandbox| self.admits(sandbox));
        Ok(found)
    }
}

/// `metadata` is a query of its own, whose keys and values clients have quoted once more.
fn decode_pair(pair: &str) -> (String, String) {
    let unquote = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let decode = |text: &str| unquote(&unquote(&text.replace('+', " ")));
    let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
    (decode(key), decode(value))
}

pub(super) async fn list(
    caller: CompatCaller,
    query: Query,
    headers: HeaderMap,
) -> E2bResult<Response> {
    let found = SandboxFilter::of(&query)?.find(&caller).await?;
    let with_key = |sandbox: E2bSandbox| {
        let info = &sandbox.session.info;
        (sort_key(info.created_at, &info.id), sandbox)
    };
    let items = found.into_iter().map(with_key).collect();
    Ok(page(items, &query, |sandbox| {
        description(sandbox, &headers)
    })?)
}

/// The first version of the route, which has no pages.
pub(super) async fn list_running(
    caller: CompatCaller,
    query: Query,
    headers: HeaderMap,
) -> E2bResult<Json<Vec<Value>>> {
    let mut filter = SandboxFilter::of(&query)?;
    filter.states = vec!["running".into()];
    let found = filter.find(&caller).await?;
    Ok(Json(
        found
            .iter()
            .map(|sandbox| description(sandbox, &headers))
            .collect(),
    ))
}
