//! Shipyard Neo's profiles and sandboxes.

use std::collections::BTreeMap;

use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use serde::Deserialize;
use serde_json::{Value, json};
use shutfast_api::Error;
use shutfast_service::NewSandbox;
use shutfast_store::{digest, new_id};

use super::extract::{NeoSandbox, SANDBOX};
use super::reply::{NeoResult, status_ok, unsupported};
use crate::compat::protocol::CompatRouter;
use crate::compat::session::{CompatCaller, CompatSession, positive_seconds};
use crate::json::Json;
use crate::query::Query;

/// The profile that clients ask for unless told otherwise. It stands for the tenant's first.
const DEFAULT_PROFILE: &str = "python-default";
const CAPABILITIES: [&str; 3] = ["filesystem", "python", "shell"];

pub(super) fn routes() -> CompatRouter {
    CompatRouter::new()
        .route("/shipyard-neo/v1/profiles", get(profiles))
        .route("/shipyard-neo/v1/sandboxes", post(create).get(list))
        .route(SANDBOX, get(inspect).delete(delete))
        .route(&format!("{SANDBOX}/stop"), post(stop))
        .route(&format!("{SANDBOX}/keepalive"), post(keep_alive))
        .route(&format!("{SANDBOX}/extend_ttl"), post(extend))
}

fn describe(CompatSession { info, label, .. }: &CompatSession) -> Value {
    json!({
        "id": info.id.replacen("sbx_", "sandbox-", 1),
        "cargo_id": info.id.replacen("sbx_", "ws-", 1),
        "status": if info.enforcement.is_some() { "ready" } else { "idle" },
        "profile": label.details["profile"], "capabilities": CAPABILITIES,
        "created_at": info.created_at, "expires_at": info.expires_at,
        "idle_expires_at": info.used_at.plus(info.idle), "enforcement": info.enforcement,
    })
}

async fn profiles(CompatCaller { app, who, .. }: CompatCaller) -> Json<Value> {
    let runtime = app.service.profiles().runtime_info(&who);
    let idle = app.service.server_settings().sandbox_idle;
    let describe = |name| {
        let verified = &runtime.profiles[name];
        json!({
            "id": name, "image": verified.sandbox_enforcement.backend, "resources": verified.limits,
            "capabilities": CAPABILITIES, "idle_timeout": idle.0.as_secs(),
        })
    };
    // They are listed in the tenant's order, since AstrBot takes the first of equals.
    let items: Vec<_> = runtime.quotas.profiles.iter().map(describe).collect();
    Json(json!({ "items": items }))
}

#[derive(Deserialize)]
struct CreateNeoSandbox {
    profile: Option<String>,
    cargo_id: Option<String>,
    ttl: Option<f64>,
}

async fn create(
    caller: CompatCaller,
    headers: HeaderMap,
    Json(request): Json<CreateNeoSandbox>,
) -> NeoResult<Response> {
    if request.cargo_id.is_some() {
        return Err(unsupported());
    }
    // A request that is sent again with its key finds the sandbox that it made.
    let name = match headers.get("idempotency-key") {
        Some(key) => digest(key),
        None => new_id("any")?,
    };
    let profile = request.profile.unwrap_or(DEFAULT_PROFILE.into());
    let details = json!({ "profile": profile });
    let runtime = caller.app.service.profiles().runtime_info(&caller.who);
    let means_first_profile =
        profile == DEFAULT_PROFILE && !runtime.profiles.contains_key(&profile);
    let profile = if means_first_profile {
        None
    } else {
        Some(profile)
    };
    let settings = NewSandbox {
        profile,
        ttl: positive_seconds(request.ttl),
        ..NewSandbox::default()
    };
    let mut created = describe(&caller.open(name, details, settings).await?);
    // This is the protocol's word for a sandbox that has had no use yet.
    created["status"] = "idle".into();
    Ok((StatusCode::CREATED, Json(created)).into_response())
}

async fn list(caller: CompatCaller, query: Query) -> NeoResult {
    let cursor = query.value::<String>("cursor")?;
    let status = query.value::<String>("status")?;
    let limit = query.value("limit")?.unwrap_or(50).clamp(1, 200);
    let mut remaining = BTreeMap::new();
    for session in caller.sessions().await? {
        // A cursor is one of these sort keys, so it keeps its place when its sandbox has gone.
        let key = format!("{:015}{}", session.info.created_at.0, session.info.id);
        let item = describe(&session);
        let is_after_cursor = cursor.as_ref().is_none_or(|cursor| key > *cursor);
        let has_status = status
            .as_ref()
            .is_none_or(|status| item["status"] == *status);
        if is_after_cursor && has_status {
            remaining.insert(key, item);
        }
    }
    let items: Vec<_> = remaining.values().take(limit).collect();
    let next_cursor = if remaining.len() > limit {
        remaining.keys().nth(limit - 1)
    } else {
        None
    };
    Ok(Json(json!({ "items": items, "next_cursor": next_cursor })))
}

async fn inspect(NeoSandbox(session): NeoSandbox) -> Json<Value> {
    Json(describe(&session))
}

async fn delete(NeoSandbox(session): NeoSandbox) -> NeoResult<StatusCode> {
    session.delete().await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn stop(NeoSandbox(session): NeoSandbox) -> NeoResult {
    session.stop().await?;
    Ok(Json(json!({ "status": "stopped" })))
}

async fn keep_alive(NeoSandbox(mut session): NeoSandbox) -> NeoResult {
    session.prolong(None, None).await?;
    status_ok()
}

#[derive(Deserialize)]
struct ExtendNeoSandbox {
    extend_by: f64,
}

async fn extend(
    NeoSandbox(mut session): NeoSandbox,
    Json(request): Json<ExtendNeoSandbox>,
) -> NeoResult {
    let Some(extend_by) = positive_seconds(Some(request.extend_by)) else {
        return Err(
            Error::invalid("`extend_by` is not above zero", "give the seconds to add").into(),
        );
    };
    session.prolong(Some(extend_by), None).await?;
    Ok(Json(describe(&session)))
}
