//! Starts systemd's own programs.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// The caller's PATH is not searched, because a workload may have written to a folder on it.
const FOLDERS: [&str; 3] = ["/usr/bin", "/bin", "/run/current-system/sw/bin"];

/// Where this user's own systemd has its sockets.
pub(crate) fn runtime_folder() -> PathBuf {
    format!("/run/user/{}", rustix::process::geteuid().as_raw()).into()
}

/// A command with nothing of the caller's environment, or `None` if the host lacks the program.
pub(crate) fn command(name: &str) -> Option<Command> {
    let mut paths = FOLDERS
        .into_iter()
        .map(|folder| Path::new(folder).join(name));
    let mut command = Command::new(paths.find(|path| path.exists())?);
    command
        .env_clear()
        .env("XDG_RUNTIME_DIR", runtime_folder())
        .stdin(Stdio::null());
    Some(command)
}
