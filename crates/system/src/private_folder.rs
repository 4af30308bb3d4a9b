//! Finds the user's private folder, which holds shutfast's journal and caches. No sandbox may see it.

use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use shutfast_api::text::quoted;

/// This folder outlasts a reboot, needs no home folder, and is the same for every process of a user.
const DEFAULT_PARENT: &str = "/var/tmp";

/// Makes the folder in the first place that allows it. A container's /var/tmp may be read-only.
pub fn open() -> io::Result<PathBuf> {
    open_in(Path::new(DEFAULT_PARENT)).or_else(|_| open_in(&std::env::temp_dir()))
}

pub fn open_in(parent: &Path) -> io::Result<PathBuf> {
    let path = path_in(parent)?;
    make_folder(&path)?;
    checked(path)
}

/// The private folders that an earlier run has made. This makes none, so it works where nothing is writable.
pub fn existing() -> Vec<PathBuf> {
    let parents = [PathBuf::from(DEFAULT_PARENT), std::env::temp_dir()];
    // A folder that is missing, or is not private, was never used by a run.
    parents
        .iter()
        .filter_map(|parent| path_in(parent).and_then(checked).ok())
        .collect()
}

/// Makes a folder that only its owner can use, and returns whether it is new.
pub fn make_folder(path: &Path) -> io::Result<bool> {
    match fs::DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        made => made.map(|()| true),
    }
}

fn checked(path: PathBuf) -> io::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let found = fs::symlink_metadata(&path)?;
    if found.is_dir() && found.uid() == user && found.mode() & 0o077 == 0 {
        return Ok(path);
    }
    let name = quoted(&path.to_string_lossy());
    Err(io::Error::other(format!(
        "{name} is not private to this user"
    )))
}

fn path_in(parent: &Path) -> io::Result<PathBuf> {
    let name = format!("shutfast-{}", rustix::process::geteuid().as_raw());
    Ok(parent.canonicalize()?.join(name))
}
