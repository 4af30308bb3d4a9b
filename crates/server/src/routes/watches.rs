//! The changes in a sandbox's folder, as server-sent events.

use std::convert::Infallible;

use axum::body::{Body, Bytes};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use shutfast_runtime::{Watch, WatchReport, WatchTarget, WatchedChange};
use tokio::time::timeout;
use utoipa_axum::routes;

use super::events::{KEEP_ALIVE, KEEP_ALIVE_INTERVAL, event_response};
use super::output_events::event;
use crate::error::ApiResult;
use crate::extract::ApiRouter;
use crate::files::SandboxFiles;
use crate::query::Query;

pub(super) fn routes() -> ApiRouter {
    ApiRouter::new().routes(routes!(watch_folder))
}

/// Watch a folder for changes
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/watch", params(("id" = String, Path),
        ("path" = Option<String>, Query, description = "A folder. It defaults to the workspace"), ("recursive" = Option<bool>, Query)),
    responses((status = 200, description = "The events `started`, `change`, `overflow` and `error`", body = String, content_type = "text/event-stream")))]
async fn watch_folder(files: SandboxFiles, query: Query) -> ApiResult {
    let target = WatchTarget {
        path: query.path_or_workspace()?,
        recursive: query.is_set("recursive")?,
        with_status: false,
    };
    let watch = files.watch(target).await?;
    let started = stream::iter([event("started", json!({}))]);
    let events = started.chain(stream::unfold(Some(watch), next_event));
    Ok(event_response(Body::from_stream(
        events.map(Ok::<_, Infallible>),
    )))
}

/// The watch is `None` once it has ended.
async fn next_event(watch: Option<Watch>) -> Option<(Bytes, Option<Watch>)> {
    let mut watch = watch?;
    let bytes = match timeout(KEEP_ALIVE_INTERVAL, watch.next()).await {
        Err(_elapsed) => KEEP_ALIVE,
        Ok(Ok(WatchReport::Change(change))) => event("change", describe(&change)),
        Ok(Ok(WatchReport::Overflow)) => event("overflow", json!({})),
        Ok(Err(error)) => return Some((event("error", json!({ "error": error })), None)),
    };
    Some((bytes, Some(watch)))
}

fn describe(change: &WatchedChange) -> Value {
    let mut data = json!({ "path": change.path.to_string_lossy(), "type": change.kind });
    if change.path.to_str().is_none() {
        data["path_base64"] = BASE64_STANDARD
            .encode(change.path.as_encoded_bytes())
            .into();
    }
    data
}
