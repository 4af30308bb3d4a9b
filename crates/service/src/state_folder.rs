//! The state folder's workspaces and snapshots.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use shutfast_api::Error;
use shutfast_api::text::quoted;
use shutfast_backends::remove_tree;

use crate::errors::disk_error;

const SANDBOX_PREFIX: &str = "sbx_";
const SNAPSHOT_PREFIX: &str = "snap_";
/// With less than this, not even a few small runs could be recorded.
const MIN_FREE_BYTES: u64 = 1 << 20;

pub(crate) struct StateFolder {
    /// Its real path, and each link that leads there. No sandbox may be able to reach any of them.
    pub private_paths: Vec<PathBuf>,
    workspaces: PathBuf,
    snapshots: PathBuf,
    _lock: File,
}

impl StateFolder {
    /// Takes the folder for this server alone.
    pub fn claim(given: &Path) -> Result<Self, Error> {
        let name = quoted(&given.to_string_lossy());
        Self::lock_and_prepare(given).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => Error::invalid(
                format!("another server is using the state folder {name}"),
                "stop it, or give another --state",
            ),
            _ => Error::invalid(
                format!("the state folder {name} cannot be used: {error}"),
                "run as its owner",
            ),
        })
    }

    fn lock_and_prepare(given: &Path) -> io::Result<Self> {
        let folder = given.canonicalize()?;
        let lock = File::open(&folder)?;
        lock.try_lock()?;
        let workspaces = folder.join("workspaces");
        let snapshots = folder.join("snapshots");
        create_folder(&workspaces, 0o700)?;
        create_folder(&snapshots, 0o700)?;
        Ok(Self {
            private_paths: shutfast_runtime::config::ways_to(&std::path::absolute(given)?),
            workspaces,
            snapshots,
            _lock: lock,
        })
    }

    /// Makes the folder if it is missing, and lets its owner back in if a workload has locked it.
    pub fn workspace(&self, sandbox: &str) -> Result<PathBuf, Error> {
        let folder = self.workspaces.join(sandbox);
        let prepared = match fs::metadata(&folder).map(|found| found.permissions().mode()) {
            Ok(mode) if mode & 0o500 == 0o500 => Ok(()),
            Ok(mode) => {
                fs::set_permissions(&folder, fs::Permissions::from_mode(mode & 0o777 | 0o700))
            }
            // If the fault is not that it is missing, making it reports that.
            Err(_) => create_folder(&folder, 0o755),
        };
        prepared.map_err(disk_error("make a workspace"))?;
        Ok(folder)
    }

    /// Fails if a new workspace could not be made and written to.
    pub fn check_room(&self) -> Result<(), Error> {
        let remedy = "the operator must check the state folder's disk";
        let disk = rustix::fs::access(&self.workspaces, Access::WRITE_OK)
            .and_then(|()| rustix::fs::statvfs(&self.workspaces))
            .map_err(|error| {
                Error::unavailable(format!("no workspace can be made: {error}"), remedy)
            })?;
        // A file system that makes inodes as it needs them reports none at all.
        let lacks_inodes = disk.f_files > 0 && disk.f_favail == 0;
        if lacks_inodes || disk.f_bavail.saturating_mul(disk.f_frsize) < MIN_FREE_BYTES {
            return Err(Error::unavailable(
                "the state folder's disk is full",
                remedy,
            ));
        }
        Ok(())
    }

    pub fn remove_workspace(&self, sandbox: &str) -> Result<(), Error> {
        remove_tree(&self.workspaces.join(sandbox)).map_err(disk_error("remove a workspace"))
    }

    /// The path of a snapshot's archive.
    pub fn snapshot(&self, id: &str) -> PathBuf {
        self.snapshots.join(id).with_extension("tar")
    }

    pub fn has_workspaces_or_snapshots(&self) -> Result<bool, Error> {
        let cannot_read = disk_error("read the state folder");
        let workspaces = entries(&self.workspaces, SANDBOX_PREFIX).map_err(&cannot_read)?;
        let snapshots = entries(&self.snapshots, SNAPSHOT_PREFIX).map_err(&cannot_read)?;
        Ok(!workspaces.is_empty() || !snapshots.is_empty())
    }

    /// Removes what a crash left half made or half removed. Names that are not ours are left alone.
    pub fn remove_strays(&self, is_known: impl Fn(&str) -> bool) -> Result<(), Error> {
        let cannot_tidy = disk_error("tidy the state folder");
        for path in entries(&self.workspaces, SANDBOX_PREFIX).map_err(&cannot_tidy)? {
            if !is_known(&id_of(&path)) {
                remove_tree(&path).map_err(&cannot_tidy)?;
            }
        }
        for path in entries(&self.snapshots, SNAPSHOT_PREFIX).map_err(&cannot_tidy)? {
            if !is_known(&id_of(&path)) {
                fs::remove_file(&path).map_err(&cannot_tidy)?;
            }
        }
        Ok(())
    }
}

fn create_folder(path: &Path, mode: u32) -> io::Result<()> {
    fs::DirBuilder::new()
        .recursive(true)
        .mode(mode)
        .create(path)
}

/// The paths in `folder` whose names start with `prefix`.
fn entries(folder: &Path, prefix: &str) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if id_of(&path).starts_with(prefix) {
            paths.push(path);
        }
    }
    Ok(paths)
}

fn id_of(path: &Path) -> String {
    path.file_stem()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}
