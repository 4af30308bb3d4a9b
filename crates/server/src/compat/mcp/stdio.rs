//! MCP on standard input and output, for `shutfast mcp`.

use std::sync::Arc;

use rmcp::service::ServerInitializeError;
use rmcp::transport::async_rw::AsyncRwTransport;
use shutfast_api::Error;
use shutfast_api::text::quoted;
use shutfast_store::Token;

use super::handler::{MAX_MESSAGE_BYTES, McpHandler, PROTOCOL_NAME};
use crate::app::App;
use crate::compat::session::CompatCaller;
use crate::error::internal_error;

/// Answers the client with the rights of `who`, until standard input ends.
pub(crate) async fn serve_mcp_on_stdio(app: Arc<App>, who: Token) -> Result<(), Error> {
    let handler = McpHandler(CompatCaller {
        app,
        who,
        protocol: PROTOCOL_NAME,
    });
    let (input, output) = rmcp::transport::io::stdio_pipes();
    let transport =
        AsyncRwTransport::new_server(input, output).with_max_line_length(MAX_MESSAGE_BYTES);
    match rmcp::serve_server(handler, transport).await {
        Ok(running) => {
            // The wait fails only by a panic, which the panic hook has logged.
            running.waiting().await.map_err(|_| internal_error())?;
            Ok(())
        }
        Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        Err(error) => Err(Error::invalid(
            format!("the MCP handshake failed: {}", quoted(&error.to_string())),
            "have an MCP client start this command",
        )),
    }
}
