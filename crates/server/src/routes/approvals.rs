//! `/v1/approvals`: listing and deciding the runs that wait for a person.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use shutfast_policy::ApprovalStatus;
use shutfast_store::{Approval, Token};
use utoipa::ToSchema;
use utoipa_axum::routes;

use crate::app::App;
use crate::error::ApiResult;
use crate::extract::{ApiRouter, AppState, CallerToken, PathId};
use crate::json::Json;
use crate::query::Query;

pub(super) fn routes() -> ApiRouter {
    ApiRouter::new()
        .routes(routes!(list_approvals))
        .routes(routes!(get_approval))
        .routes(routes!(approve))
        .routes(routes!(deny))
}

#[derive(Serialize, ToSchema)]
#[schema(as = Approvals)]
struct ApprovalList {
    approvals: Vec<Approval>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct ApprovalDecision {
    /// For the audit log. The caller is told the note of a denial.
    note: Option<String>,
}

/// List approvals (approve)
#[utoipa::path(get, path = "/v1/approvals",
    params(("status" = Option<String>, Query, description = "`pending` unless given; or `all`"),
        ("wait" = Option<String>, Query, description = "How long to wait for there to be one, up to 5m")),
    responses((status = 200, description = "The latest thousand, oldest first", body = ApprovalList)))]
async fn list_approvals(
    State(app): AppState,
    Extension(who): CallerToken,
    query: Query,
) -> ApiResult<Json<ApprovalList>> {
    let status = match query.value::<String>("status")? {
        Some(all) if all.eq_ignore_ascii_case("all") => None,
        _ => query.value("status")?.or(Some(ApprovalStatus::Pending)),
    };
    let list = move |app: &App| app.service.approvals().list(&who, status);
    let approvals = app
        .watch_approvals(query.deadline()?, list, |found| !found.is_empty())
        .await?;
    Ok(Json(ApprovalList { approvals }))
}

/// Get an approval, with its whole request (approve)
#[utoipa::path(get, path = "/v1/approvals/{id}",
    params(("id" = String, Path), ("wait" = Option<String>, Query, description = "How long to wait for a decision, up to 5m")),
    responses((status = 200, description = "As it stands", body = Approval)))]
async fn get_approval(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
    query: Query,
) -> ApiResult<Json<Approval>> {
    let find = move |app: &App| app.service.approvals().find(&who, &id);
    let is_decided = |found: &Approval| found.status != ApprovalStatus::Pending;
    let approval = app
        .watch_approvals(query.deadline()?, find, is_decided)
        .await?;
    Ok(Json(approval))
}

/// Let a run start, once (approve)
#[utoipa::path(post, path = "/v1/approvals/{id}/approve", params(("id" = String, Path)), request_body = Option<ApprovalDecision>,
    responses((status = 200, description = "Its run is about to start", body = Approval)))]
async fn approve(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
    Json(decision): Json<ApprovalDecision>,
) -> ApiResult<Json<Approval>> {
    decide(&app, who, id, true, decision).await
}

/// Refuse a run (approve)
#[utoipa::path(post, path = "/v1/approvals/{id}/deny", params(("id" = String, Path)), request_body = Option<ApprovalDecision>,
    responses((status = 200, description = "Its run never starts", body = Approval)))]
async fn deny(
    State(app): AppState,
    Extension(who): CallerToken,
    PathId(id): PathId,
    Json(decision): Json<ApprovalDecision>,
) -> ApiResult<Json<Approval>> {
    decide(&app, who, id, false, decision).await
}

async fn decide(
    app: &Arc<App>,
    who: Token,
    id: String,
    approve: bool,
    decision: ApprovalDecision,
) -> ApiResult<Json<Approval>> {
    let decided = app.blocking(move |app| app.decide(&who, &id, approve, decision.note.as_deref()));
    Ok(Json(decided.await?))
}
