//! The user's private folder, which holds the journal and the caches. No sandbox may see it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use shutfast_system::private_folder;
pub(crate) use shutfast_system::private_folder::make_folder;

use crate::files;

/// In each cache folder, a link to the grant that the cache is for.
const GRANT_LINK: &str = "grant";

/// Where this user's changes under review are kept. No sandbox may see the folder as a whole.
pub fn changes_folder() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    let in_home = || Some(std::env::home_dir()?.join(".local/state"));
    let state = named.filter(|path| path.is_absolute()).or_else(in_home)?;
    Some(state.join("shutfast-changes"))
}

#[derive(Clone)]
pub(crate) struct PrivateFolder(PathBuf);

impl PrivateFolder {
    pub fn open() -> io::Result<Self> {
        private_folder::open().map(Self)
    }

    pub fn open_in(parent: &Path) -> io::Result<Self> {
        private_folder::open_in(parent).map(Self)
    }

    /// The private folders that an earlier run has made.
    pub fn existing() -> Vec<Self> {
        private_folder::existing().into_iter().map(Self).collect()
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
            if !link.is_symlink() || link.exists() {
                continue;
            }
            match remove_all(&other) {
                // A run whose grant was removed under it is still writing there.
                Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {}
                removed => removed?,
            }
        }
        Ok(())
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
