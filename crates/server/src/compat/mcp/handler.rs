//! What an MCP request does, whichever transport it came by.

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, CustomRequest,
    CustomResult, ErrorCode, Implementation, ListToolsResult, PaginatedRequestParams,
    ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde_json::json;
use shutfast_api::text::quoted;

use super::{listing, tools};
use crate::compat::session::CompatCaller;

pub(super) const PROTOCOL_NAME: &str = "mcp";
/// The methods that are served here and that take parameters.
const METHODS: [&str; 4] = ["initialize", "server/discover", "tools/list", "tools/call"];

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
        let who = self.0.who.clone();
        let contents = self
            .0
            .app
            .blocking(move |app| app.service.profiles().default_contents(&who));
        match contents.await {
            Ok(contents) => Ok(ListToolsResult::with_all_items(listing::list(&contents))),
            Err(error) => Err(ErrorData::invalid_request(
                error.to_string(),
                Some(json!(error)),
            )),
        }
    }

    /// rmcp takes a request whose parameters do not fit for one with an unknown method.
    async fn on_custom_request(
        &self,
        request: CustomRequest,
        _: RequestContext<RoleServer>,
    ) -> Result<CustomResult, ErrorData> {
        let method = quoted(&request.method);
        if METHODS.contains(&request.method.as_str()) {
            return Err(ErrorData::invalid_params(
                format!("`params` do not fit {method}"),
                None,
            ));
        }
        Err(ErrorData::new(
            ErrorCode::METHOD_NOT_FOUND,
            format!("there is no method {method}"),
            None,
        ))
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
