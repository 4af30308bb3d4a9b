//! Routes about the server itself: its profiles, audit log, config, metrics and health.

use std::time::{Duration, Instant};

use axum::Extension;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use shutfast_api::Error;
use shutfast_service::RuntimeInfo;
use shutfast_store::{AuditEntry, AuditFilter};
use tokio::sync::Mutex;
use tokio::time::timeout;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::openapi::OpenApiJson;
use crate::error::ApiResult;
use crate::extract::{ApiRouter, AppState, CallerToken};
use crate::json::{Json, json_text};
use crate::query::Query;

const MAX_ENTRIES: u32 = 1000;
const READINESS_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) fn routes() -> ApiRouter {
    ApiRouter::new()
        .routes(routes!(runtime))
        .routes(routes!(audit))
        .routes(routes!(reload))
        .routes(routes!(metrics))
        .routes(routes!(health))
        .routes(routes!(readiness))
        .routes(routes!(openapi))
}

#[derive(Serialize, ToSchema)]
struct AuditPage {
    entries: Vec<AuditEntry>,
    /// Of the whole log, for `shutfast audit verify --head`.
    head: String,
}

#[derive(Serialize, ToSchema)]
struct Health {
    status: &'static str,
}

struct ReadinessCheck {
    began: Instant,
    verdict: Result<(), Error>,
}

/// What would hold a run
#[utoipa::path(get, path = "/v1/runtime", responses((status = 200, description = "For the token's tenant", body = RuntimeInfo)))]
async fn runtime(State(app): AppState, Extension(who): CallerToken) -> Json<RuntimeInfo> {
    Json(app.service.profiles().runtime_info(&who))
}

/// Read the audit log (audit)
#[utoipa::path(get, path = "/v1/audit",
    params(("after" = Option<i64>, Query, description = "An entry's seq"), ("limit" = Option<u32>, Query),
        ("tenant" = Option<String>, Query), ("event" = Option<String>, Query)),
    responses((status = 200, description = "Oldest first", body = AuditPage)))]
async fn audit(State(app): AppState, query: Query) -> ApiResult<Json<AuditPage>> {
    let limit = query.value("limit")?.unwrap_or(MAX_ENTRIES);
    if !(1..=MAX_ENTRIES).contains(&limit) {
        return Err(Error::invalid(
            format!("`limit` is not from 1 to {MAX_ENTRIES}"),
            "read further with `after`",
        )
        .into());
    }
    let filter = AuditFilter {
        after: query.value("after")?.unwrap_or(0),
        limit,
        tenant: query.value("tenant")?,
        event: query.value("event")?,
    };
    let read = app.blocking(move |app| {
        let store = app.service.store();
        Ok(AuditPage {
            entries: store.audit(&filter)?,
            head: store.audit_head()?.to_string(),
        })
    });
    Ok(Json(read.await?))
}

/// Read the config file again (admin)
#[utoipa::path(post, path = "/v1/config/reload", responses((status = 204, description = "Proved and in force")))]
async fn reload(State(app): AppState, Extension(who): CallerToken) -> ApiResult<StatusCode> {
    app.blocking(move |app| app.reload(Some(&who))).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Prometheus metrics (audit)
#[utoipa::path(get, path = "/metrics",
    responses((status = 200, description = "OpenMetrics text", body = String, content_type = "application/openmetrics-text")))]
async fn metrics(State(app): AppState) -> Response {
    let media_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let runs = app.service.runs().count();
    let sandboxes = app.service.sandboxes().count();
    let text = app.metrics.render(runs, sandboxes);
    ([(header::CONTENT_TYPE, media_type)], text).into_response()
}

/// Whether the process serves
#[utoipa::path(get, path = "/healthz", responses((status = 200, description = "It does", body = Health)))]
async fn health() -> Json<Health> {
    Json(Health { status: "ok" })
}

/// Whether it is taking runs
#[utoipa::path(get, path = "/readyz", responses((status = 200, description = "It is", body = Health)))]
async fn readiness(State(app): AppState) -> ApiResult<Json<Health>> {
    // This route needs no token, so checks take turns, and one answers all who were waiting when it began.
    static LAST: Mutex<Option<ReadinessCheck>> = Mutex::const_new(None);
    let asked = Instant::now();
    let check = async {
        let mut last = LAST.lock().await;
        if let Some(last) = last.as_ref().filter(|last| last.began > asked) {
            return last.verdict.clone();
        }
        let checked = app.blocking(move |app| {
            let began = Instant::now();
            let verdict = app.service.check_ready();
            *last = Some(ReadinessCheck {
                began,
                verdict: verdict.clone(),
            });
            verdict
        });
        checked.await
    };
    timeout(READINESS_TIMEOUT, check).await.map_err(|_| {
        Error::unavailable(
            "writing a record or starting a sandbox is taking too long",
            "the operator must check the host's load and the state folder's disk",
        )
    })??;
    Ok(Json(Health { status: "ok" }))
}

/// This document
#[utoipa::path(get, path = "/openapi.json", responses((status = 200, description = "OpenAPI 3.1", body = Object)))]
async fn openapi(Extension(document): Extension<OpenApiJson>) -> Response {
    json_text(document.0.to_string())
}
