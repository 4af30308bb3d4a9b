//! SandboxFusion's `/run_code`, which reinforcement-learning trainers such as verl call for each test case.

mod execution;
mod reply;
mod request;

use axum::http::{StatusCode, Uri, response};
use axum::routing::post;
use serde_json::{Value, json};
use shutfast_api::{Code, Error};

use self::reply::RunCodeReply;
use self::request::RunCodeRequest;
use super::protocol::{CompatProtocol, CompatRouter, Credentials};
use super::session::CompatCaller;
use crate::error::ApiResult;
use crate::json::Json;
use crate::query::Query;

pub(super) const PROTOCOL: CompatProtocol = CompatProtocol {
    name: "sandbox-fusion",
    docs_page: "docs/adapters/sandbox-fusion.md",
    routes,
    open_routes: &[],
    credentials: Credentials::BearerOrUrl(token_in_url),
    is_patient: true,
    error_body,
};

fn routes() -> CompatRouter {
    CompatRouter::new()
        .route("/sandbox-fusion/run_code", post(run_code))
        .route("/sandbox-fusion/{token}/run_code", post(run_code))
}

/// verl is given a whole URL, and SandboxFusion's own client a base to which it adds `/run_code`.
fn token_in_url(uri: &Uri) -> Option<String> {
    let beneath = uri.path().strip_prefix("/sandbox-fusion/")?;
    match beneath.strip_suffix("/run_code") {
        Some(token) => Some(token.into()),
        // A value that is not text cannot be a token, and the error would quote it.
        None => Query::of(uri).value("token").ok()?,
    }
}

fn error_body(error: &Error, head: &mut response::Parts) -> Value {
    head.status = match error.code {
        // verl sends a request again only after a 504, and scores any other error as a wrong answer.
        Code::QuotaExceeded | Code::ServerBusy | Code::ShuttingDown => StatusCode::GATEWAY_TIMEOUT,
        Code::InvalidRequest => StatusCode::UNPROCESSABLE_ENTITY,
        _ => head.status,
    };
    let mut body = json!(RunCodeReply::sandbox_error(error.to_string()));
    body["code"] = json!(error.code);
    body
}

async fn run_code(
    caller: CompatCaller,
    Json(request): Json<RunCodeRequest>,
) -> ApiResult<Json<RunCodeReply>> {
    Ok(Json(execution::run(caller, request).await?))
}
