//! MCP on standard input and output, for `shutfast mcp`.

use std::io;
use std::sync::Arc;

use rmcp::RoleServer;
use rmcp::model::{ClientJsonRpcMessage, ServerJsonRpcMessage};
use rmcp::service::ServerInitializeError;
use rmcp::transport::Transport;
use rmcp::transport::io::{StdioReader, StdioWriter, stdio_pipes};
use serde::Serialize;
use shutfast_api::Error;
use shutfast_api::text::quoted;
use shutfast_store::Token;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::{Mutex, mpsc};

use super::handler::{McpHandler, PROTOCOL_NAME};
use super::message::{self, ClientMessage, MAX_MESSAGE_BYTES};
use crate::app::App;
use crate::compat::session::CompatCaller;
use crate::error::internal_error;

/// This much of a line that is too long is searched for its id, which some clients write last.
const MAX_LINE_BYTES: u64 = 4 * MAX_MESSAGE_BYTES as u64;

/// Answers the client with the rights of `who`, until standard input ends.
pub(crate) async fn serve_mcp_on_stdio(app: Arc<App>, who: Token) -> Result<(), Error> {
    let handler = McpHandler(CompatCaller {
        app,
        who,
        protocol: PROTOCOL_NAME,
    });
    match rmcp::serve_server(handler, LineTransport::start()).await {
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

/// One message to a line. rmcp's own transport leaves some bad lines unanswered, and answers others without their id.
struct LineTransport {
    messages: mpsc::Receiver<ClientJsonRpcMessage>,
    output: LineWriter,
}

impl LineTransport {
    fn start() -> Self {
        let (input, output) = stdio_pipes();
        let output = LineWriter(Arc::new(Mutex::new(output)));
        let (sender, messages) = mpsc::channel(1);
        let reading = read_messages(BufReader::new(input), sender, output.clone());
        tokio::spawn(async {
            if let Err(error) = reading.await {
                tracing::error!(%error, "the connection to the MCP client broke");
            }
        });
        Self { messages, output }
    }
}

impl Transport<RoleServer> for LineTransport {
    type Error = io::Error;

    fn send(
        &mut self,
        message: ServerJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        // rmcp may drop this future, so a task writes the line to its end.
        let writing = tokio::spawn(self.output.clone().write(message));
        async { writing.await? }
    }

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        self.messages.recv().await
    }

    async fn close(&mut self) -> io::Result<()> {
        self.output.0.lock().await.flush().await
    }
}

#[derive(Clone)]
struct LineWriter(Arc<Mutex<StdioWriter>>);

impl LineWriter {
    async fn write(self, message: impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(&message)?;
        line.push(b'\n');
        let mut output = self.0.lock().await;
        output.write_all(&line).await?;
        output.flush().await
    }
}

async fn read_messages(
    mut input: BufReader<StdioReader>,
    messages: mpsc::Sender<ClientJsonRpcMessage>,
    output: LineWriter,
) -> io::Result<()> {
    let mut is_line_start = true;
    loop {
        let mut part = Vec::new();
        let mut bounded = (&mut input).take(MAX_LINE_BYTES);
        if bounded.read_until(b'\n', &mut part).await? == 0 {
            return Ok(());
        }
        // The rest of a line that is too long is skipped.
        let is_message = is_line_start && !part.trim_ascii().is_empty();
        is_line_start = part.ends_with(b"\n");
        if !is_message {
            continue;
        }
        match message::parse(&part) {
            ClientMessage::Valid(message) => {
                if messages.send(*message).await.is_err() {
                    return Ok(());
                }
            }
            ClientMessage::Ignored => {}
            ClientMessage::Invalid(error) => output.clone().write(error).await?,
        }
    }
}
