//! `shutfast mcp`: a server for the one client that started it, which listens on nothing.

use std::path::PathBuf;

use rmcp::service::ServerInitializeError;
use rmcp::transport::async_rw::AsyncRwTransport;
use shutfast_api::Error;
use shutfast_api::text::shell_word;
use shutfast_policy::{Policy, Role};
use shutfast_service::Setup;

use super::{Handler, MAX_MESSAGE_BYTES};
use crate::compat::Protocol;
use crate::compat::session::Caller;
use crate::connections::Listener;
use crate::private::{TENANT, passing_state};
use crate::{App, block_on, logging, run};

/// Serves until standard input ends, or a signal. `config` is read for its `[server]` keys.
pub fn serve_mcp(policy: Policy, config: Option<PathBuf>, unsafe_host: bool) -> Result<(), Error> {
    let (_flush_at_exit, state) = (logging::start(), passing_state()?);
    let setup = Setup {
        state: state.path().into(),
        config,
        unsafe_host,
        private: true,
        only_policy: Some(policy),
    };
    let app = App::start(setup, None)?;
    let who = app.service.authenticate(&app.service.store().create_token(
        TENANT,
        Role::Run,
        None,
        None,
    )?)?;
    let folder = state.path().to_string_lossy();
    tracing::info!(
        state = &*folder,
        "to see what waits for a person: shutfast approvals list --state {}",
        shell_word(&folder)
    );
    let mut talked = Ok(());
    let talk = async {
        talked = talk(Handler(Caller {
            app: app.clone(),
            who,
            protocol: Protocol::Mcp,
        }))
        .await
    };
    let served = block_on(run(app.clone(), Listener::Deaf, talk));
    served.and(app.service.remove_workspaces()).and(talked)
}

async fn talk(handler: Handler) -> Result<(), Error> {
    let (input, output) = rmcp::transport::io::stdio_pipes();
    let transport =
        AsyncRwTransport::new_server(input, output).with_max_line_length(MAX_MESSAGE_BYTES);
    match rmcp::serve_server(handler, transport).await {
        Ok(running) => running
            .waiting()
            .await
            .map(drop)
            .map_err(|_| crate::error::internal()),
        Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        Err(error) => Err(Error::invalid(
            format!(
                "the MCP handshake failed: {}",
                shutfast_api::text::quoted(&error.to_string())
            ),
            "have an MCP client start this command",
        )),
    }
}
