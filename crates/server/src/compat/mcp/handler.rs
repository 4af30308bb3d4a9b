//! What an MCP request does, whichever transport it came by.

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde_json::json;
use shutfast_api::text::quoted;

use super::tools;
use crate::compat::session::CompatCaller;

pub(super) const PROTOCOL_NAME: &str = "mcp";
pub(super) const MAX_MESSAGE_BYTES: usize = 16 << 20;

pub(super) struct McpHandler(pub CompatCaller);

impl ServerHandler for McpHandler {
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
        let error = match context.ct.run_until_cancelled(called).await {
            Some(Ok(Some(result))) => return Ok(result.into()),
            Some(Ok(None)) => {
                return Err(ErrorData::invalid_params(
                    format!("there is no tool {}", quoted(&request.name)),
                    None,
                ));
            }
            Some(Err(error)) => error,
            None => return Err(ErrorData::internal_error("the call was cancelled", None)),
        };
        // The guard cannot record this: over HTTP it sees a 200, and standard input has no guard.
        let CompatCaller { app, who, .. } = &self.0;
        app.record_refusal(Some(who.clone()), "MCP tools/call".into(), error.code)
            .await;
        // It is sent as a result and not a protocol error, so that the model reads it.
        let mut result = CallToolResult::error(vec![ContentBlock::text(error.to_string())]);
        result.structured_content = Some(json!({ "error": error }));
        Ok(result.into())
    }
}
