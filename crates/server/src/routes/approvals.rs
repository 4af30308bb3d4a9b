use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use shutfast_policy::ApprovalStatus;
use shutfast_store::{Approval, Token};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{Ids, Routes, Shared, Who};
use crate::App;
use crate::body::Json;
use crate::error::Answer;
use crate::query::Query;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_approvals))
        .routes(routes!(get_approval))
        .routes(routes!(approve))
        .routes(routes!(deny))
}

#[derive(Serialize, ToSchema)]
struct Approvals {
    approvals: Vec<Approval>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = ApprovalDecision)]
struct Ruling {
    /// For the audit log. The caller is told the note of a denial.
    note: Option<String>,
}

/// List approvals (approve)
#[utoipa::path(get, path = "/v1/approvals",
    params(("status" = Option<String>, Query, description = "`pending` unless given; or `all`"),
        ("wait" = Option<String>, Query, description = "How long to wait for there to be one, up to 5m")),
    responses((status = 200, description = "The latest thousand, oldest first", body = Approvals)))]
async fn list_approvals(
    State(app): Shared,
    Extension(who): Who,
    query: Query,
) -> Answer<Json<Approvals>> {
    let status = match query.value::<String>("status")? {
        Some(all) if all.eq_ignore_ascii_case("all") => None,
        _ => query.value("status")?.or(Some(ApprovalStatus::Pending)),
    };
    let look = move |app: &App| app.service.approvals(&who, status);
    Ok(Json(Approvals {
        approvals: app
            .watch_approvals(query.deadline()?, look, |found| !found.is_empty())
            .await?,
    }))
}

/// Get an approval, with its whole request (approve)
#[utoipa::path(get, path = "/v1/approvals/{id}",
    params(("id" = String, Path), ("wait" = Option<String>, Query, description = "How long to wait for a decision, up to 5m")),
    responses((status = 200, description = "As it stands", body = Approval)))]
async fn get_approval(
    State(app): Shared,
    Extension(who): Who,
    Ids(id, _): Ids,
    query: Query,
) -> Answer<Json<Approval>> {
    let look = move |app: &App| app.service.approval(&who, &id);
    Ok(Json(
        app.watch_approvals(query.deadline()?, look, |found| {
            found.status != ApprovalStatus::Pending
        })
        .await?,
    ))
}

/// Let a run start, once (approve)
#[utoipa::path(post, path = "/v1/approvals/{id}/approve", params(("id" = String, Path)), request_body = Option<Ruling>,
    responses((status = 200, description = "Its run is about to start", body = Approval)))]
async fn approve(
    State(app): Shared,
    Extension(who): Who,
    Ids(id, _): Ids,
    Json(ruling): Json<Ruling>,
) -> Answer<Json<Approval>> {
    decide(&app, who, id, true, ruling).await
}

/// Refuse a run (approve)
#[utoipa::path(post, path = "/v1/approvals/{id}/deny", params(("id" = String, Path)), request_body = Option<Ruling>,
    responses((status = 200, description = "Its run never starts", body = Approval)))]
async fn deny(
    State(app): Shared,
    Extension(who): Who,
    Ids(id, _): Ids,
    Json(ruling): Json<Ruling>,
) -> Answer<Json<Approval>> {
    decide(&app, who, id, false, ruling).await
}

async fn decide(
    app: &Arc<App>,
    who: Token,
    id: String,
    approve: bool,
    ruling: Ruling,
) -> Answer<Json<Approval>> {
    Ok(Json(
        app.blocking(move |app| app.decide(&who, &id, approve, ruling.note.as_deref()))
            .await?,
    ))
}
