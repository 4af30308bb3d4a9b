//! MCP over Streamable HTTP, at `POST /mcp`.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{StatusCode, header, response};
use axum::response::IntoResponse;
use axum::routing::post;
use rmcp::ErrorData;
use rmcp::model::ErrorCode;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use serde_json::{Value, json};
use shutfast_api::{Code, Error};

use super::handler::{McpHandler, PROTOCOL_NAME};
use super::message::{self, ClientMessage, MAX_MESSAGE_BYTES};
use crate::body::read_to_end;
use crate::compat::protocol::{CompatProtocol, CompatRouter, Credentials};
use crate::compat::session::CompatCaller;
use crate::error::ApiResult;
use crate::json::{Json, check_value_count};

pub(crate) const PROTOCOL: CompatProtocol = CompatProtocol {
    name: PROTOCOL_NAME,
    docs_page: "docs/adapters/mcp.md",
    routes,
    open_routes: &[],
    credentials: Credentials::Bearer,
    is_patient: false,
    error_body,
};

fn routes() -> CompatRouter {
    CompatRouter::new().route("/mcp", post(over_http))
}

fn error_body(error: &Error, _: &mut response::Parts) -> Value {
    let error = ErrorData::new(
        ErrorCode::INVALID_REQUEST,
        error.to_string(),
        Some(json!(error)),
    );
    json!({ "jsonrpc": "2.0", "id": null, "error": error })
}

/// There are no MCP sessions, so each request is authorised by its own token.
async fn over_http(caller: CompatCaller, request: Request) -> ApiResult {
    // Only browsers send an Origin. After DNS rebinding it would match the Host header, so none is allowed.
    if request.headers().contains_key(header::ORIGIN) {
        let remedy = "connect from a program, or a proxy, that sends no Origin header";
        return Err(Error::new(Code::Denied, "a web page may not call /mcp", remedy).into());
    }
    let (head, body) = request.into_parts();
    let bytes = read_to_end(body, MAX_MESSAGE_BYTES).await?;
    check_value_count(&bytes)?;
    if let ClientMessage::Invalid(error) = message::parse(&bytes) {
        return Ok((StatusCode::BAD_REQUEST, Json(error)).into_response());
    }
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .with_max_request_body_bytes(MAX_MESSAGE_BYTES)
        // The operator may give the server any host name. The token is what keeps strangers out.
        .disable_allowed_hosts();
    let sessions = Arc::new(NeverSessionManager::default());
    let service =
        StreamableHttpService::new(move || Ok(McpHandler(caller.clone())), sessions, config);
    let request = Request::from_parts(head, Body::from(bytes));
    Ok(service.handle(request).await.map(Body::new))
}
