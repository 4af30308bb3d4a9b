//! envd's watches: those that stream, and those that a client polls.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use futures_util::FutureExt;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use shutfast_api::{Code, Error};
use shutfast_runtime::{Watch, WatchReport, WatchTarget, WatchedChangeKind};
use shutfast_store::new_id;

use super::caller::{ClientPath, EnvdCaller};
use super::connect::{MessageSource, RequestFrames, call_timeout, error_response, stream_response};
use super::entries::entry;
use crate::compat::e2b::errors::E2bResult;
use crate::compat::protocol::CompatRouter;
use crate::json::Json;

/// How soon a polled watch is forgotten once its sandbox has stopped.
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);
/// The rest wait for the next poll, so that a busy folder cannot keep one from ending.
const MAX_EVENTS_PER_POLL: usize = 10_000;

/// The polled watches, by their sandbox's id and their own.
type PolledWatches = Arc<Mutex<HashMap<(String, String), Arc<Mutex<EnvdWatch>>>>>;

pub(super) fn routes() -> CompatRouter {
    CompatRouter::new()
        .route("/e2b/filesystem.Filesystem/WatchDir", post(stream_changes))
        .route("/e2b/filesystem.Filesystem/CreateWatcher", post(create))
        .route("/e2b/filesystem.Filesystem/GetWatcherEvents", post(poll))
        .route("/e2b/filesystem.Filesystem/RemoveWatcher", post(remove))
        .layer(Extension(PolledWatches::default()))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct EnvdWatchRequest {
    path: String,
    recursive: bool,
    #[serde(alias = "include_entry")]
    include_entry: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WatcherSelector {
    #[serde(alias = "watcher_id")]
    watcher_id: String,
}

struct EnvdWatch {
    watch: Watch,
    folder: ClientPath,
    /// What the next poll fails with. The events before it have been given out.
    failure: Option<Error>,
}

impl EnvdWatch {
    async fn begin(caller: &EnvdCaller, request: EnvdWatchRequest) -> Result<Self, Error> {
        let folder = caller.resolve(&request.path)?;
        let target = WatchTarget {
            path: folder.inside(),
            recursive: request.recursive,
            with_status: request.include_entry,
        };
        let watch = caller.files().watch(target).await?;
        Ok(Self {
            watch,
            folder,
            failure: None,
        })
    }

    /// The protocol has no event for lost changes, so a loss is an error.
    async fn next_event(&mut self) -> Result<Value, Error> {
        let WatchReport::Change(change) = self.watch.next().await? else {
            return Err(Error::new(
                Code::Conflict,
                "changes came faster than they were read, and some were lost",
                "list the folder, and watch it again",
            ));
        };
        let kind = match change.kind {
            WatchedChangeKind::Created => "EVENT_TYPE_CREATE",
            WatchedChangeKind::Modified => "EVENT_TYPE_WRITE",
            WatchedChangeKind::Removed => "EVENT_TYPE_REMOVE",
            WatchedChangeKind::Renamed => "EVENT_TYPE_RENAME",
            WatchedChangeKind::Attributes => "EVENT_TYPE_CHMOD",
        };
        let mut event = json!({ "name": change.path.to_string_lossy(), "type": kind });
        if let Some(status) = &change.status {
            event["entry"] = entry(&self.folder.join(&change.path), status);
        }
        Ok(event)
    }

    fn take_events(&mut self) -> Result<Vec<Value>, Error> {
        let mut events = Vec::new();
        while self.failure.is_none()
            && events.len() < MAX_EVENTS_PER_POLL
            && let Some(next) = self.next_event().now_or_never()
        {
            match next {
                Ok(event) => events.push(event),
                Err(error) => self.failure = Some(error),
            }
        }
        match &self.failure {
            Some(error) if events.is_empty() => Err(error.clone()),
            _ => Ok(events),
        }
    }
}

impl MessageSource for EnvdWatch {
    async fn next(&mut self) -> Result<Option<Value>, Error> {
        Ok(Some(json!({ "filesystem": self.next_event().await? })))
    }

    fn keep_alive() -> Value {
        json!({ "keepalive": {} })
    }
}

async fn stream_changes(caller: EnvdCaller, headers: HeaderMap, body: Body) -> Response {
    let answer = async {
        let timeout = call_timeout(&headers)?;
        let watch = EnvdWatch::begin(&caller, RequestFrames::only(body).await?).await?;
        Ok(stream_response(&json!({ "start": {} }), watch, timeout))
    };
    answer.await.unwrap_or_else(error_response)
}

async fn create(
    caller: EnvdCaller,
    Extension(watches): Extension<PolledWatches>,
    Json(request): Json<EnvdWatchRequest>,
) -> E2bResult<Json<Value>> {
    let id = new_id("watch")?;
    let watch = EnvdWatch::begin(&caller, request).await?;
    let key = key_of(&caller, id.clone());
    watches
        .lock()
        .insert(key.clone(), Arc::new(Mutex::new(watch)));
    tokio::spawn(forget_when_ended(watches, key));
    Ok(Json(json!({ "watcherId": id })))
}

/// Clients often leave a watch behind, and it holds some of its instance's descriptors.
async fn forget_when_ended(watches: PolledWatches, key: (String, String)) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let Some(found) = watches.lock().get(&key).cloned() else {
            return;
        };
        if found.lock().watch.has_instance_ended() {
            watches.lock().remove(&key);
        }
    }
}

async fn poll(
    caller: EnvdCaller,
    Extension(watches): Extension<PolledWatches>,
    Json(selector): Json<WatcherSelector>,
) -> E2bResult {
    let found = watches
        .lock()
        .get(&key_of(&caller, selector.watcher_id))
        .cloned();
    let found = found.ok_or_else(no_watch)?;
    let response = caller.files().blocking(move |_| {
        let events = found.lock().take_events()?;
        Ok(Json(json!({ "events": events })).into_response())
    });
    Ok(response.await?)
}

async fn remove(
    caller: EnvdCaller,
    Extension(watches): Extension<PolledWatches>,
    Json(selector): Json<WatcherSelector>,
) -> E2bResult<Json<Value>> {
    let removed = watches.lock().remove(&key_of(&caller, selector.watcher_id));
    removed.ok_or_else(no_watch)?;
    Ok(Json(json!({})))
}

fn key_of(caller: &EnvdCaller, watcher_id: String) -> (String, String) {
    (caller.files().sandbox.clone(), watcher_id)
}

fn no_watch() -> Error {
    Error::new(
        Code::NotFound,
        "there is no such watch",
        "watch again; a watch ends when its sandbox is stopped",
    )
}
