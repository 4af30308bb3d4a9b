//! The user's private folder, which holds the journal and the caches. No sandbox may see it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::errors::quoted_path;
use crate::files::{self, InodeKind};

/// This folder outlasts a reboot, needs no home folder, and is the same for every process of a user.
const DEFAULT_PARENT: &str = "/var/tmp";
/// In each cache folder, a link to the grant that the cache is for.
const GRANT_LINK: &str = "grant";

#[derive(Clone)]
pub(crate) struct PrivateFolder(PathBuf);

impl PrivateFolder {
    /// Makes the folder in the first place that allows it. A container's /var/tmp may be read-only.
    pub fn open() -> io::Result<Self> {
        Self::open_in(Path::new(DEFAULT_PARENT)).or_else(|_| Self::open_in(&std::env::temp_dir()))
    }

    pub fn open_in(parent: &Path) -> io::Result<Self> {
        let path = path_in(parent)?;
        make_folder(&path)?;
        Self::checked(path)
    }

    /// The private folders that an earlier run has made. This makes none, so it works where nothing is writable.
    pub fn existing() -> Vec<Self> {
        let parents = [PathBuf::from(DEFAULT_PARENT), std::env::temp_dir()];
        // A folder that is missing, or is not private, was never used by a run.
        parents
            .iter()
            .filter_map(|parent| path_in(parent).and_then(Self::checked).ok())
            .collect()
    }

    fn checked(path: PathBuf) -> io::Result<Self> {
        let user = rustix::process::geteuid().as_raw();
        match files::status(&path)? {
            Some(found)
                if found.kind == InodeKind::Folder
                    && found.uid == user
                    && found.permissions & 0o077 == 0 =>
            {
                Ok(Self(path))
            }
            _ => Err(io::Error::other(format!(
                "{} is not private to this user",
                quoted_path(&path)
            ))),
        }
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Where the cache with this key is, if it has been made.
    pub fn cache(&self, key: impl Hash) -> PathBuf {
        let mut hasher = DefaultHasher::new();
        key.hash(&mut hasher);
        self.0.join(format!("cache/{:016x}", hasher.finish()))
    }

    /// Makes a cache's folder. Each new one clears out the caches of grants that no longer exist.
    pub fn make_cache(&self, cache: &Path, grant: &Path) -> io::Result<()> {
        let all = self.0.join("cache");
        make_folder(&all)?;
        if !make_folder(cache)? {
            return Ok(());
        }
        symlink(grant, cache.join(GRANT_LINK))?;
        for other in fs::read_dir(all)? {
            let other = other?.path();
            let link = other.join(GRANT_LINK);
            if link.is_symlink() && !link.exists() {
                remove_all(&other)?;
            }
        }
        Ok(())
    }
}

fn path_in(parent: &Path) -> io::Result<PathBuf> {
    Ok(parent
        .canonicalize()?
        .join(format!("shutfast-{}", rustix::process::geteuid().as_raw())))
}

/// Makes a folder that only its owner can use, and returns whether it is new.
pub(crate) fn make_folder(path: &Path) -> io::Result<bool> {
    match fs::DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        made => made.map(|()| true),
    }
}

/// Removes a folder. It may already be gone, since another process may be removing it too.
pub(crate) fn remove_all(folder: &Path) -> io::Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

/// Writes a value so that a reader finds all of it or none.
pub(crate) fn save(path: &Path, value: &impl serde::Serialize) -> io::Result<()> {
    let draft = path.with_extension(files::random_name()?);
    fs::write(
        &draft,
        postcard::to_stdvec(value).map_err(io::Error::other)?,
    )?;
    fs::rename(draft, path)
}

/// Reads what [`save`] wrote. `None` if the file is absent, or was cut short by a power cut.
pub(crate) fn load<T: serde::de::DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        bytes => Ok(postcard::from_bytes(&bytes?).ok()),
    }
}
