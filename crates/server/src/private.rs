//! Servers for the one program that started them: `shutfast serve --private` and `shutfast mcp`. Each
//! keeps its state in a temporary folder, and stops when its standard input ends.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use shutfast_api::Error;
use shutfast_api::text::shell_word;
use shutfast_policy::{Policy, Role};
use shutfast_service::Setup;
use tokio::net::UnixListener;

use crate::app::App;
use crate::connections::ServerListener;
use crate::error::cannot_start;
use crate::lifecycle::ServerSignals;
use crate::{compat, lifecycle, logging};

const TENANT: &str = "private";
/// A socket's whole path must fit in 108 bytes.
const MAX_FOLDER_BYTES: usize = 70;

/// Serves on a Unix socket that no other user can reach. `announce` is given the socket and the
/// tokens, once requests can be made.
pub fn serve_privately(
    config: Option<PathBuf>,
    unsafe_host: bool,
    announce: impl FnOnce(&Value) -> Result<(), Error>,
) -> Result<(), Error> {
    let state = temporary_state_folder()?;
    let setup = Setup {
        state: state.path().into(),
        config,
        unsafe_host,
        private: true,
        only_policy: None,
    };
    let app = App::start(setup, None)?;
    let socket = state.path().join("socket");
    let access = json!({
        "socket": socket,
        "token": create_token(&app, Role::Run)?,
        "approver_token": create_token(&app, Role::Approve)?,
    });
    let parent_gone = end_of_stdin()?;
    let served = lifecycle::block_on(async {
        let signals = ServerSignals::catch()?;
        let listener = ServerListener::Unix(UnixListener::bind(&socket).map_err(cannot_start)?);
        // The folder's mode is not enough: under `landlock`, root's sandboxes may pass through it.
        std::fs::set_permissions(&socket, Permissions::from_mode(0o600)).map_err(cannot_start)?;
        announce(&access)?;
        lifecycle::serve_until_stopped(app.clone(), listener, signals, parent_gone).await
    });
    let removed = app.service.remove_workspaces();
    served.and(removed)
}

/// Serves MCP on standard input and output, and listens on nothing. `config` is read for its
/// `[server]` keys.
pub fn serve_mcp(policy: Policy, config: Option<PathBuf>, unsafe_host: bool) -> Result<(), Error> {
    let _flush_at_exit = logging::start();
    let state = temporary_state_folder()?;
    let setup = Setup {
        state: state.path().into(),
        config,
        unsafe_host,
        private: true,
        only_policy: Some(policy),
    };
    let app = App::start(setup, None)?;
    let who = app
        .service
        .callers()
        .authenticate(&create_token(&app, Role::Run)?)?;
    let folder = state.path().to_string_lossy();
    tracing::info!(
        state = &*folder,
        "to see what waits for a person: shutfast approvals list --state {}",
        shell_word(&folder)
    );
    let mut mcp_result = Ok(());
    let parent_gone = async { mcp_result = compat::serve_mcp_on_stdio(app.clone(), who).await };
    let served = lifecycle::block_on(async {
        let signals = ServerSignals::catch()?;
        lifecycle::serve_until_stopped(app.clone(), ServerListener::None, signals, parent_gone)
            .await
    });
    let removed = app.service.remove_workspaces();
    served.and(removed).and(mcp_result)
}

fn create_token(app: &App, role: Role) -> Result<String, Error> {
    app.service.store().create_token(TENANT, role, None, None)
}

/// The folder is removed when the returned value is dropped.
fn temporary_state_folder() -> Result<tempfile::TempDir, Error> {
    let default = std::env::temp_dir();
    let is_short = default
        .to_str()
        .is_some_and(|path| path.len() <= MAX_FOLDER_BYTES);
    let parent = if default.is_absolute() && is_short {
        &default
    } else {
        Path::new("/tmp")
    };
    tempfile::Builder::new()
        .prefix("shutfast-")
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(parent)
        .map_err(cannot_start)
}

/// Discards standard input on a thread of its own. The future completes when the input ends.
fn end_of_stdin() -> Result<impl Future<Output = ()>, Error> {
    let (sender, receiver) = tokio::sync::oneshot::channel::<()>();
    let drain = move || {
        // An input that cannot be read has ended too.
        drop(io::copy(&mut io::stdin(), &mut io::sink()));
        drop(sender);
    };
    std::thread::Builder::new()
        .spawn(drain)
        .map_err(cannot_start)?;
    // Nothing is ever sent: the error that says that the sender was dropped is the signal.
    Ok(async { drop(receiver.await) })
}
