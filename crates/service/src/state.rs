//! The state folder's workspaces and snapshots.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use shutfast_api::text::quoted;
use shutfast_api::{Code, Error};
use shutfast_backends::remove_tree;

pub(crate) struct StateFolder {
    /// Its real path, and each link that led there.
    pub ways: Vec<PathBuf>,
    workspaces: PathBuf,
    snapshots: PathBuf,
    _lock: File,
}

impl StateFolder {
    /// Takes the folder for this server alone.
    pub fn claim(given: &Path) -> Result<Self, Error> {
        let name = quoted(&given.to_string_lossy());
        let claim = || {
            let folder = given.canonicalize()?;
            let lock = File::open(&folder)?;
            lock.try_lock()?;
            let (workspaces, snapshots) = (folder.join("workspaces"), folder.join("snapshots"));
            for folder in [&workspaces, &snapshots] {
                fs::DirBuilder::new()
                    .recursive(true)
                    .mode(0o700)
                    .create(folder)?;
            }
            io::Result::Ok(Self {
                ways: shutfast_runtime::config::ways_to(&std::path::absolute(given)?),
                workspaces,
                snapshots,
                _lock: lock,
            })
        };
        claim().map_err(|error| match error.kind() {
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

    /// Makes the folder if it is missing, and lets its owner back in if a workload has locked it.
    pub fn workspace(&self, sandbox: &str) -> Result<PathBuf, Error> {
        let folder = self.workspaces.join(sandbox);
        match fs::metadata(&folder).map(|found| found.permissions().mode()) {
            Ok(mode) if mode & 0o500 == 0o500 => Ok(()),
            Ok(mode) => {
                fs::set_permissions(&folder, fs::Permissions::from_mode(mode & 0o777 | 0o700))
            }
            Err(_) => fs::DirBuilder::new()
                .recursive(true)
                .mode(0o755)
                .create(&folder),
        }
        .map_err(failed("make a workspace"))?;
        Ok(folder)
    }

    pub fn remove_workspace(&self, sandbox: &str) -> Result<(), Error> {
        remove_tree(&self.workspaces.join(sandbox)).map_err(failed("remove a workspace"))
    }

    pub fn snapshot(&self, id: &str) -> PathBuf {
        self.snapshots.join(id).with_extension("tar")
    }

    pub fn is_in_use(&self) -> Result<bool, Error> {
        let has = |folder: &Path, prefix: &str| {
            let is_ours =
                |entry: fs::DirEntry| entry.file_name().to_string_lossy().starts_with(prefix);
            Ok(fs::read_dir(folder)
                .map_err(failed("read the state folder"))?
                .flatten()
                .any(is_ours))
        };
        Ok(has(&self.workspaces, "sbx_")? || has(&self.snapshots, "snap_")?)
    }

    /// Removes what a crash left half made or half removed. Names that are not ours are left alone.
    pub fn remove_strays(&self, is_known: impl Fn(&str) -> bool) -> Result<(), Error> {
        let sweep = |folder: &Path, prefix: &str, remove: fn(&Path) -> io::Result<()>| {
            fs::read_dir(folder)?.try_for_each(|entry| {
                let path = entry?.path();
                let id = path.file_stem().unwrap_or_default().to_string_lossy();
                if id.starts_with(prefix) && !is_known(&id) {
                    remove(&path)
                } else {
                    Ok(())
                }
            })
        };
        sweep(&self.workspaces, "sbx_", remove_tree)
            .and_then(|()| sweep(&self.snapshots, "snap_", |path| fs::remove_file(path)))
            .map_err(failed("tidy the state folder"))
    }
}

pub(crate) fn failed(action: &'static str) -> impl Fn(io::Error) -> Error {
    move |error| {
        Error::new(
            Code::Internal,
            format!("could not {action}: {error}"),
            "the operator must check the state folder's disk",
        )
    }
}
