//! Shipyard Neo's profiles and sandboxes.

use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use serde::Deserialize;
use serde_json::{Value, json};
use shutfast_api::Error;
use shutfast_service::{NewSandbox, Service};
use shutfast_store::{digest, new_id};

use super::{Reply, SANDBOX, Sandbox, done, unsupported};
use crate::body::Json;
use crate::compat::Routes;
use crate::compat::session::{Caller, Session, seconds};
use crate::query::Query;

/// The profile that clients ask for unless told otherwise. It stands for the tenant's first.
const USUAL_PROFILE: &str = "python-default";
const CAPABILITIES: [&str; 3] = ["filesystem", "python", "shell"];

pub(super) fn routes() -> Routes {
    Routes::new()
        .route("/shipyard-neo/v1/profiles", get(profiles))
        .route("/shipyard-neo/v1/sandboxes", post(create).get(list))
        .route(SANDBOX, get(inspect).delete(delete))
        .route(&format!("{SANDBOX}/stop"), post(stop))
        .route(&format!("{SANDBOX}/keepalive"), post(keep_alive))
        .route(&format!("{SANDBOX}/extend_ttl"), post(extend))
}

fn describe(Session { info, label, .. }: &Session) -> Value {
    json!({
        "id": info.id.replacen("sbx_", "sandbox-", 1),
        "cargo_id": info.id.replacen("sbx_", "ws-", 1),
        "status": if info.enforcement.is_some() { "ready" } else { "idle" },
        "profile": label.details["profile"], "capabilities": CAPABILITIES,
        "created_at": info.created_at, "expires_at": info.expires_at,
        "idle_expires_at": info.used_at.plus(info.idle), "enforcement": info.enforcement,
    })
}

async fn profiles(Caller { app, who, .. }: Caller) -> Json<Value> {
    let (runtime, idle) = (
        app.service.runtime(&who),
        app.service.server_settings().sandbox_idle,
    );
    // In the tenant's order, since AstrBot takes the first of equals.
    let describe = |name| {
        let proved = &runtime.profiles[name];
        json!({
            "id": name, "image": proved.sandbox_enforcement.backend, "resources": proved.limits,
            "capabilities": CAPABILITIES, "idle_timeout": idle.0.as_secs(),
        })
    };
    Json(json!({ "items": runtime.quotas.profiles.iter().map(describe).collect::<Vec<_>>() }))
}

#[derive(Deserialize)]
struct Creation {
    profile: Option<String>,
    cargo_id: Option<String>,
    ttl: Option<f64>,
}

async fn create(
    caller: Caller,
    headers: HeaderMap,
    Json(asked): Json<Creation>,
) -> Reply<Response> {
    if asked.cargo_id.is_some() {
        return Err(unsupported());
    }
    // A request that is sent again with its key finds the sandbox that it made.
    let name = headers
        .get("idempotency-key")
        .map_or_else(|| new_id("any"), |key| Ok(digest(key)))?;
    let profile = asked.profile.unwrap_or(USUAL_PROFILE.into());
    let details = json!({ "profile": profile });
    let is_given = caller
        .app
        .service
        .runtime(&caller.who)
        .profiles
        .contains_key(&profile);
    let profile = Some(profile).filter(|profile| is_given || profile != USUAL_PROFILE);
    let wanted = NewSandbox {
        profile,
        ttl: seconds(asked.ttl),
        ..NewSandbox::default()
    };
    let mut created = describe(&caller.open(name, details, wanted).await?);
    // The protocol's word for a sandbox that has had no use yet.
    created["status"] = "idle".into();
    Ok((StatusCode::CREATED, Json(created)).into_response())
}

async fn list(caller: Caller, query: Query) -> Reply {
    let (cursor, status) = (
        query.value::<String>("cursor")?,
        query.value::<String>("status")?,
    );
    let limit = query.value("limit")?.unwrap_or(50).clamp(1, 200);
    // A cursor still has its place in this order when its sandbox has gone.
    let place = |session: &Session| format!("{:015}{}", session.info.created_at.0, session.info.id);
    let mut rest: Vec<_> = caller
        .sessions()
        .await?
        .iter()
        .map(|each| (place(each), describe(each)))
        .collect();
    rest.retain(|(place, each)| {
        Some(place) > cursor.as_ref()
            && status
                .as_ref()
                .is_none_or(|status| each["status"] == **status)
    });
    rest.sort_by(|a, b| a.0.cmp(&b.0));
    let items: Vec<_> = rest.iter().take(limit).map(|(_, each)| each).collect();
    Ok(Json(
        json!({ "items": items, "next_cursor": (rest.len() > limit).then(|| &rest[limit - 1].0) }),
    ))
}

async fn inspect(Sandbox(session): Sandbox) -> Json<Value> {
    Json(describe(&session))
}

async fn delete(Sandbox(session): Sandbox) -> Reply<StatusCode> {
    session.ask(Service::delete_sandbox).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn stop(Sandbox(session): Sandbox) -> Reply {
    session.ask(Service::stop_sandbox).await?;
    Ok(Json(json!({ "status": "stopped" })))
}

async fn keep_alive(Sandbox(mut session): Sandbox) -> Reply {
    session.prolong(None, None).await?;
    done()
}

#[derive(Deserialize)]
struct Prolongation {
    extend_by: f64,
}

async fn extend(Sandbox(mut session): Sandbox, Json(asked): Json<Prolongation>) -> Reply {
    let nothing = || Error::invalid("`extend_by` is not above zero", "give the seconds to add");
    session
        .prolong(
            Some(seconds(Some(asked.extend_by)).ok_or_else(nothing)?),
            None,
        )
        .await?;
    Ok(Json(describe(&session)))
}
