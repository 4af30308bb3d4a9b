//! Where a host path really leads, and through which symbolic links.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

/// The kernel's own limit.
const MAX_LINKS: usize = 40;

/// A symbolic link on the way to a grant, to be made again inside.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Symlink {
    pub path: OsString,
    pub points_to: OsString,
}

/// A resolved path, with the symbolic links that were followed to reach it.
pub struct ResolvedPath {
    pub real: PathBuf,
    pub(crate) links: Vec<Symlink>,
}

impl ResolvedPath {
    /// Walks an absolute path as the kernel would.
    pub fn follow(path: &Path) -> io::Result<Self> {
        let mut resolved_path = Self {
            real: "/".into(),
            links: Vec::new(),
        };
        resolved_path.walk(path)?;
        Ok(resolved_path)
    }

    /// Walks as far as it can, and says whether the end was reached. If not, the links are those before the first missing name.
    pub fn follow_while_it_exists(path: &Path) -> (Self, bool) {
        let mut resolved_path = Self {
            real: "/".into(),
            links: Vec::new(),
        };
        let exists = resolved_path.walk(path).is_ok();
        (resolved_path, exists)
    }

    pub fn links(&self) -> impl Iterator<Item = &Path> {
        self.links.iter().map(|link| Path::new(&link.path))
    }

    pub fn has_links(&self) -> bool {
        !self.links.is_empty()
    }

    fn walk(&mut self, path: &Path) -> io::Result<()> {
        for component in path.components() {
            match component {
                Component::CurDir | Component::Prefix(_) => {}
                Component::RootDir => self.real = "/".into(),
                Component::ParentDir => {
                    self.real.pop();
                }
                Component::Normal(name) => self.enter(name)?,
            }
        }
        Ok(())
    }

    fn enter(&mut self, name: &OsStr) -> io::Result<()> {
        self.real.push(name);
        let points_to = match std::fs::read_link(&self.real) {
            // The name exists, and is not a link.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => return Ok(()),
            points_to => points_to?,
        };
        if self.links.len() == MAX_LINKS {
            return Err(rustix::io::Errno::LOOP.into());
        }
        self.links.push(Symlink {
            path: self.real.clone().into(),
            points_to: points_to.clone().into(),
        });
        self.real.pop();
        self.walk(&points_to)
    }

    /// Each link on the way, and the end. Whoever can replace one of them chooses the file.
    pub fn stops(&self) -> impl Iterator<Item = &Path> {
        self.links().chain([&*self.real])
    }

    /// A link by which the path leaves one of these real folders. An earlier workload could have made it.
    pub fn link_out_of(&self, writable: &[impl AsRef<Path>]) -> Option<&Path> {
        let leaves =
            |stop: &Path, folder| stop.starts_with(folder) && !self.real.starts_with(folder);
        self.stops()
            .find(|stop| writable.iter().any(|folder| leaves(stop, folder)))
    }
}
