//! The Model Context Protocol, over HTTP and on standard input and output.

mod content;
mod stdio;
mod tools;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header;
use axum::routing::post;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, ErrorCode,
    Implementation, ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde_json::{Value, json};
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error};

pub use self::stdio::serve_mcp;
use super::Routes;
use super::session::Caller;
use crate::body::{check_value_count, whole};
use crate::error::Answer;

const MAX_MESSAGE_BYTES: usize = 16 << 20;

pub(super) fn routes() -> Routes {
    Routes::new().route("/mcp", post(over_http))
}

pub(super) fn error(refusal: &Error) -> Value {
    let error = ErrorData::new(
        ErrorCode::INVALID_REQUEST,
        refusal.to_string(),
        Some(json!(refusal)),
    );
    json!({ "jsonrpc": "2.0", "id": null, "error": error })
}

/// With no protocol sessions, each request stands on its own token.
async fn over_http(caller: Caller, request: Request) -> Answer {
    // Only browsers send one. A page whose name was rebound to this address would match the Host header.
    if request.headers().contains_key(header::ORIGIN) {
        let remedy = "connect from a program, or a proxy, that sends no Origin header";
        return Err(Error::new(Code::Denied, "a web page may not call /mcp", remedy).into());
    }
    let (head, body) = request.into_parts();
    let message = whole(body, MAX_MESSAGE_BYTES).await?;
    check_value_count(&message)?;
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .with_max_request_body_bytes(MAX_MESSAGE_BYTES)
        // The server goes by any name that its operator gives it. The token keeps strangers out.
        .disable_allowed_hosts();
    let sessions = Arc::new(NeverSessionManager::default());
    let service = StreamableHttpService::new(move || Ok(Handler(caller.clone())), sessions, config);
    Ok(service
        .handle(Request::from_parts(head, Body::from(message)))
        .await
        .map(Body::new))
}

struct Handler(Caller);

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("shutfast", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tools::list()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let called = tools::call(
            &self.0,
            &request.name,
            request.arguments.unwrap_or_default().into(),
        );
        // Dropping the call ends its run, or withdraws its approval.
        let refusal = match context.ct.run_until_cancelled(called).await {
            Some(Ok(Some(result))) => return Ok(result.into()),
            Some(Ok(None)) => {
                return Err(ErrorData::invalid_params(
                    format!("there is no tool {}", quoted(&request.name)),
                    None,
                ));
            }
            Some(Err(refusal)) => refusal,
            None => return Err(ErrorData::internal_error("the call was cancelled", None)),
        };
        // The guard sees only a 200, or on standard input nothing at all.
        let Caller { app, who, .. } = &self.0;
        app.record_refusal(Some(who.clone()), "MCP tools/call".into(), refusal.code)
            .await;
        // As a result and not a protocol error, so that the model reads it.
        let mut result = CallToolResult::error(vec![ContentBlock::text(refusal.to_string())]);
        result.structured_content = Some(json!({ "error": refusal }));
        Ok(result.into())
    }
}
