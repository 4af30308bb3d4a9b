//! A server for the one program that started it: on a socket that no other user can reach, and only
//! for as long as that program holds its standard input.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use shutfast_api::Error;
use shutfast_policy::Role;
use shutfast_service::Setup;
use tokio::net::UnixListener;

use crate::connections::Listener;
use crate::{App, block_on, cannot_start, run};

pub(crate) const TENANT: &str = "private";
/// A socket's whole path must fit in 108 bytes.
const MAX_FOLDER_BYTES: usize = 70;

/// A state folder that is removed when this is dropped.
pub(crate) fn passing_state() -> Result<tempfile::TempDir, Error> {
    let usual = std::env::temp_dir();
    let fits = usual.is_absolute()
        && usual
            .to_str()
            .is_some_and(|path| path.len() <= MAX_FOLDER_BYTES);
    let mut folder = tempfile::Builder::new();
    folder
        .prefix("shutfast-")
        .permissions(Permissions::from_mode(0o700));
    folder
        .tempdir_in(if fits { &usual } else { Path::new("/tmp") })
        .map_err(cannot_start)
}

/// `announce` is given the socket and the tokens, once requests can be made.
pub fn serve_privately(
    config: Option<PathBuf>,
    unsafe_host: bool,
    announce: impl FnOnce(&Value) -> Result<(), Error>,
) -> Result<(), Error> {
    let state = passing_state()?;
    let app = App::start(
        Setup {
            state: state.path().into(),
            config,
            unsafe_host,
            private: true,
            only_policy: None,
        },
        None,
    )?;
    let (socket, (hang_up, abandoned)) = (
        state.path().join("socket"),
        tokio::sync::oneshot::channel::<()>(),
    );
    let token = |role| app.service.store().create_token(TENANT, role, None, None);
    let access = json!({ "socket": socket, "token": token(Role::Run)?, "approver_token": token(Role::Approve)? });
    let watch = move || drop((io::copy(&mut io::stdin(), &mut io::sink()), hang_up));
    std::thread::Builder::new()
        .spawn(watch)
        .map_err(cannot_start)?;
    let served = block_on(async {
        let listener = Listener::Unix(UnixListener::bind(&socket).map_err(cannot_start)?);
        // Under `landlock`, root's sandboxes must be able to pass through the folder.
        std::fs::set_permissions(&socket, Permissions::from_mode(0o600)).map_err(cannot_start)?;
        announce(&access)?;
        run(app.clone(), listener, async { drop(abandoned.await) }).await
    });
    served.and(app.service.remove_workspaces())
}
