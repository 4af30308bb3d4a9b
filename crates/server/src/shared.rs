//! `shutfast serve`: a server that tenants share, on a TCP port.

use std::net::SocketAddr;
use std::path::PathBuf;

use shutfast_api::Error;
use shutfast_api::text::shell_word;
use shutfast_service::Setup;
use shutfast_store::Token;

use crate::app::App;
use crate::connections::ServerListener;
use crate::lifecycle::{self, ServerSignals};
use crate::logging;

/// The flags of `shutfast serve`.
pub struct ServeOptions {
    pub state: PathBuf,
    pub listen: Option<SocketAddr>,
    pub config: Option<PathBuf>,
    pub unsafe_host: bool,
}

/// Serves until SIGTERM or SIGINT.
pub fn serve(options: &ServeOptions) -> Result<(), Error> {
    let _flush_at_exit = logging::start();
    let setup = Setup {
        state: options.state.clone(),
        config: options.config.clone(),
        unsafe_host: options.unsafe_host,
        private: false,
        only_policy: None,
    };
    let app = App::start(setup, options.listen)?;
    if !app.service.store().tokens()?.iter().any(Token::is_valid) {
        let state = shell_word(&options.state.to_string_lossy()).into_owned();
        tracing::warn!(
            "every request needs a token, and there is none yet: shutfast token create --state {state} --tenant NAME"
        );
    }
    let transport = app.transport.read().clone();
    lifecycle::block_on(async {
        let signals = ServerSignals::catch()?;
        let listener = ServerListener::tcp(&transport).await?;
        lifecycle::serve_until_stopped(app, listener, signals, std::future::pending()).await
    })
}
