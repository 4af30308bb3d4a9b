//! The state folder's workspaces, layers and archives.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use shutfast_api::Error;
use shutfast_api::text::quoted;
use shutfast_backends::{UpperLayer, remove_tree};

use crate::errors::disk_error;

const SANDBOX_PREFIX: &str = "sbx_";
/// What the ids of the parts of snapshots start with.
pub(crate) const LAYER: &str = "layer";
pub(crate) const PIN: &str = "pin";
pub(crate) const ARCHIVE: &str = "archive";
/// An archive of schema 1, which has its snapshot's id.
const TAR: &str = "snap";
/// What the back ends call the folder in which they try an overlay.
const TRIAL_PREFIX: &str = ".trial-";
const WORKSPACES: &str = "workspaces";
const LAYERS: &str = "layers";
/// What the names of a sandbox's upper layers end with.
const WORKSPACE_UPPER: &str = "workspace";
const ROOT_UPPER: &str = "root";
/// With less than this, not even a few small runs could be recorded.
const MIN_FREE_BYTES: u64 = 1 << 20;

pub(crate) struct StateFolder {
    /// Its real path, and each link that leads there. No sandbox may be able to reach any of them.
    pub private_paths: Vec<PathBuf>,
    /// Its real path.
    pub path: PathBuf,
    pub workspaces: PathBuf,
    pub layers: PathBuf,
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
        let workspaces = folder.join(WORKSPACES);
        let snapshots = folder.join("snapshots");
        let layers = folder.join(LAYERS);
        create_folder(&layers, 0o700)?;
        create_folder(&workspaces, 0o700)?;
        create_folder(&snapshots, 0o700)?;
        Ok(Self {
            private_paths: shutfast_runtime::config::ways_to(&std::path::absolute(given)?),
            path: folder,
            workspaces,
            layers,
            snapshots,
            _lock: lock,
        })
    }

    pub fn of_sandbox(&self, id: &str, generation: u64) -> SandboxFolders {
        SandboxFolders {
            stem: self.workspaces.join(id),
            generation,
        }
    }

    /// The path of every layer from the state folder, with those that sandboxes write to.
    pub fn layer_paths(&self) -> Result<Vec<PathBuf>, Error> {
        let saved = names(&self.layers, &format!("{LAYER}_"))?;
        let mut paths: Vec<_> = saved
            .iter()
            .map(|name| Path::new(LAYERS).join(name))
            .collect();
        for name in names(&self.workspaces, SANDBOX_PREFIX)? {
            if name.ends_with(WORKSPACE_UPPER) || name.ends_with(ROOT_UPPER) {
                paths.push(UpperLayer(Path::new(WORKSPACES).join(name)).files());
            }
        }
        Ok(paths)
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

    /// The path of a layer's folder, an archive, or the file that stands for a pin.
    pub fn part(&self, id: &str) -> PathBuf {
        if id.starts_with(TAR) {
            self.snapshots.join(id).with_extension("tar")
        } else {
            self.layers.join(id)
        }
    }

    /// Names that are not ours are left out.
    pub fn part_ids(&self) -> Result<Vec<String>, Error> {
        let mut ids = Vec::new();
        for (folder, kind) in [
            (&self.layers, LAYER),
            (&self.layers, PIN),
            (&self.layers, ARCHIVE),
            (&self.snapshots, TAR),
        ] {
            for name in names(folder, &format!("{kind}_"))? {
                ids.push(name.trim_end_matches(".tar").to_owned());
            }
        }
        Ok(ids)
    }

    pub fn flush_names_of_parts(&self) -> Result<(), Error> {
        let flushed = File::open(&self.layers).and_then(|folder| folder.sync_all());
        flushed.map_err(disk_error("write the snapshot"))
    }

    pub fn has_workspaces_or_snapshots(&self) -> Result<bool, Error> {
        Ok(!names(&self.workspaces, SANDBOX_PREFIX)?.is_empty() || !self.part_ids()?.is_empty())
    }

    /// Removes the folders that a crash left half made or half removed. Names that are not ours are left alone.
    /// `is_known` is given a sandbox's id and the generation of a folder.
    pub fn remove_strays(&self, is_known: impl Fn(&str, u64) -> bool) -> Result<(), Error> {
        let mut strays = names(&self.workspaces, SANDBOX_PREFIX)?;
        strays.retain(|name| {
            let mut words = name.split(['.', '-']);
            let id = words.next().unwrap_or_default();
            let generation = words.next().and_then(|word| word.parse().ok());
            !is_known(id, generation.unwrap_or(0))
        });
        strays.extend(names(&self.workspaces, TRIAL_PREFIX)?);
        for name in strays {
            remove_tree(&self.workspaces.join(name))
                .map_err(disk_error("tidy the state folder"))?;
        }
        Ok(())
    }
}

/// The folders that a sandbox may have between two rollbacks. One that never meets a snapshot has only `plain`.
pub(crate) struct SandboxFolders {
    stem: PathBuf,
    generation: u64,
}

impl SandboxFolders {
    /// The whole workspace, unless that is an overlay.
    pub fn plain(&self) -> PathBuf {
        match self.generation {
            0 => self.stem.clone(),
            _ => self.named("plain"),
        }
    }

    /// What is written over a snapshot's workspace.
    pub fn upper(&self) -> UpperLayer {
        UpperLayer(self.named(WORKSPACE_UPPER))
    }

    /// What is written over an image.
    pub fn root(&self) -> UpperLayer {
        UpperLayer(self.named(ROOT_UPPER))
    }

    /// What finds the changes since its last snapshot.
    pub fn indexes(&self) -> PathBuf {
        self.named("indexes")
    }

    /// It is there while a snapshot is being copied.
    pub fn unfinished(&self) -> PathBuf {
        self.named("unfinished")
    }

    fn named(&self, name: &str) -> PathBuf {
        let generation = self.generation;
        self.stem.with_extension(format!("{generation}-{name}"))
    }

    pub fn remove(&self) -> Result<(), Error> {
        let (upper, root) = (self.upper().0, self.root().0);
        for folder in [self.plain(), upper, root, self.indexes(), self.unfinished()] {
            remove_tree(&folder).map_err(disk_error("remove a workspace"))?;
        }
        Ok(())
    }
}

/// Makes the folder if it is missing, and unlocks it.
pub(crate) fn ready_workspace(folder: PathBuf) -> Result<PathBuf, Error> {
    create_folder(&folder, 0o755).map_err(disk_error("make a workspace"))?;
    unlock_workspace(&folder)?;
    Ok(folder)
}

/// Lets its owner back in if a workload has locked it, and returns whether one had.
pub(crate) fn unlock_workspace(folder: &Path) -> Result<bool, Error> {
    let unlocked = match fs::metadata(folder).map(|found| found.permissions().mode()) {
        Ok(mode) if mode & 0o500 == 0o500 => return Ok(false),
        Ok(mode) => fs::set_permissions(folder, fs::Permissions::from_mode(mode & 0o777 | 0o700)),
        // The sandbox has just been removed or rolled back, which its next step reports.
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
        Err(error) => Err(error),
    };
    unlocked.map_err(disk_error("unlock a workspace"))?;
    Ok(true)
}

pub(crate) fn create_folder(path: &Path, mode: u32) -> io::Result<()> {
    fs::DirBuilder::new()
        .recursive(true)
        .mode(mode)
        .create(path)
}

/// The names in `folder` that start with `prefix`.
fn names(folder: &Path, prefix: &str) -> Result<Vec<String>, Error> {
    let cannot_read = disk_error("read the state folder");
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).map_err(&cannot_read)? {
        let name = entry.map_err(&cannot_read)?.file_name();
        if let Some(name) = name.to_str().filter(|name| name.starts_with(prefix)) {
            names.push(name.to_owned());
        }
    }
    Ok(names)
}
