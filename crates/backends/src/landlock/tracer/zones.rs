//! What the policy allows at each place. Whenever the tracer acts on a file for a workload, it first opens the
//! file, then asks here about that open file, and then acts on it.

use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};
use shutfast_sys::procfs;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ZoneAccess {
    Write,
    Read,
    /// The file or folder is closed. The stand-in that has this index is read in its place.
    StandIn(usize),
}

/// A file, or a folder with all that is beneath it and in no other zone.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Zone {
    pub path: OsString,
    pub access: ZoneAccess,
}

type Inode = (u64, u64);

/// A path with the file that it led to at the start. The file is known by either, so it stays known if the host
/// renames or replaces it, or if the file system ignores letter case.
struct Landmark {
    path: PathBuf,
    /// The descriptor keeps the number from being used again.
    inode: Option<(Inode, OwnedFd)>,
}

impl Landmark {
    fn new(path: &OsStr) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let inode =
            match rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
                Ok(file) => Some((inode_of(&rustix::fs::fstat(&file)?), file)),
                // No file has this real path, or it is out of the workload's reach too, since that is the same user.
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::ACCESS | Errno::PERM) => {
                    None
                }
                Err(errno) => return Err(errno),
            };
        Ok(Self {
            path: Path::new(path).components().collect(),
            inode,
        })
    }

    fn is(&self, path: &Path, inode: Option<Inode>) -> bool {
        self.path == path
            || self
                .inode
                .as_ref()
                .is_some_and(|(own, _)| Some(*own) == inode)
    }
}

/// The zone that holds a file.
pub(super) struct ZoneMatch {
    pub access: ZoneAccess,
    /// The file's path from the top of the zone.
    pub relative: PathBuf,
}

pub(crate) struct Zones {
    /// Stand-ins come first, so that they win over a grant of the same path.
    zones: Vec<(Landmark, ZoneAccess)>,
    /// The folders that lead to a zone inside another. Landlock gives them only the rights of the innermost.
    split_folders: Vec<Landmark>,
    stand_ins: Vec<OwnedFd>,
}

impl Zones {
    pub fn new(
        zones: &[Zone],
        split_folders: &[OsString],
        stand_ins: Vec<OwnedFd>,
    ) -> Result<Self> {
        let zones = zones
            .iter()
            .map(|zone| Ok((Landmark::new(&zone.path)?, zone.access)));
        let mut zones = zones.collect::<Result<Vec<_>>>()?;
        zones.sort_by_key(|(_, access)| !matches!(access, ZoneAccess::StandIn(_)));
        let split_folders = split_folders.iter().map(|path| Landmark::new(path));
        Ok(Self {
            zones,
            split_folders: split_folders.collect::<Result<_>>()?,
            stand_ins,
        })
    }

    /// The innermost zone around an open file.
    pub(super) fn find(&self, file: &OwnedFd) -> Result<Option<ZoneMatch>> {
        let place = place_of(file)?;
        let inode = inode_of(&rustix::fs::fstat(file)?);
        // A file that has been replaced keeps its old name, with this after it.
        let former_name = place.as_os_str().as_bytes().strip_suffix(b" (deleted)");
        let place = match former_name {
            Some(name) if self.inode_at(&place)? != Some(inode) => {
                Path::new(OsStr::from_bytes(name))
            }
            _ => &place,
        };
        if !place.is_absolute() {
            return Ok(None);
        }
        for path in place.ancestors() {
            let inode = if path == place {
                Some(inode)
            } else {
                self.inode_at(path)?
            };
            let mut zones = self.zones.iter();
            if let Some((_, access)) = zones.find(|(landmark, _)| landmark.is(path, inode)) {
                let relative = place.strip_prefix(path).or(Err(Errno::INVAL))?.into();
                return Ok(Some(ZoneMatch {
                    access: *access,
                    relative,
                }));
            }
        }
        Ok(None)
    }

    /// Where something is closed, a file that cannot be looked at could be that under another name.
    fn inode_at(&self, path: &Path) -> Result<Option<Inode>> {
        match rustix::fs::lstat(path) {
            Ok(status) => Ok(Some(inode_of(&status))),
            Err(Errno::NOENT) => Ok(None),
            Err(errno) if self.has_split_folders() => Err(errno),
            Err(_) => Ok(None),
        }
    }

    pub(super) fn is_readable(&self, file: &OwnedFd) -> Result<bool> {
        let access = self.find(file)?.map(|found| found.access);
        Ok(matches!(access, Some(ZoneAccess::Read | ZoneAccess::Write)))
    }

    pub(super) fn check_writable(&self, file: &OwnedFd) -> Result<()> {
        writable(self.find(file)?)
    }

    /// Fails unless a name in this folder may be made, removed or renamed.
    pub(super) fn check_entry(&self, folder: &OwnedFd, name: &[u8]) -> Result<()> {
        self.check_writable(folder)?;
        let place = place_of(folder)?.join(OsStr::from_bytes(name));
        let inode = self.inode_at(&place)?;
        let mut fixed = self.split_folders.iter().chain(self.closed_zones());
        // A mount point gives the same error under `native`.
        match fixed.any(|landmark| landmark.is(&place, inode)) {
            true => Err(Errno::BUSY),
            false => Ok(()),
        }
    }

    fn closed_zones(&self) -> impl Iterator<Item = &Landmark> {
        let closed = self
            .zones
            .iter()
            .filter(|(_, access)| *access != ZoneAccess::Write);
        closed.map(|(landmark, _)| landmark)
    }

    /// The zone of a path as it is written, with no link followed.
    pub(super) fn find_by_name(&self, path: &Path) -> Option<ZoneMatch> {
        // Both sides are normalised, so that bytes can be compared, which is much quicker.
        let path: PathBuf = path.components().collect();
        path.ancestors().find_map(|top| {
            let (_, access) = self
                .zones
                .iter()
                .find(|(landmark, _)| landmark.path.as_os_str() == top.as_os_str())?;
            let relative = path.strip_prefix(top).ok()?.into();
            Some(ZoneMatch {
                access: *access,
                relative,
            })
        })
    }

    /// Opens, with `O_PATH`, a stand-in or something beneath it.
    pub(super) fn open_stand_in(&self, index: usize, relative: &Path) -> Result<OwnedFd> {
        let top = &self.stand_ins[index];
        if relative.as_os_str().is_empty() {
            return rustix::io::fcntl_dupfd_cloexec(top, 0);
        }
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let rules = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        rustix::fs::openat2(top, relative, flags, Mode::empty(), rules)
    }

    /// The path for which this file stands, if it is in a stand-in for a folder.
    pub(super) fn original_of(&self, file: &OwnedFd) -> Result<Option<PathBuf>> {
        let place = place_of(file)?;
        for (landmark, access) in &self.zones {
            if let ZoneAccess::StandIn(index) = access
                && let Ok(relative) = place.strip_prefix(place_of(&self.stand_ins[*index])?)
            {
                return Ok(Some(landmark.path.join(relative)));
            }
        }
        Ok(None)
    }

    /// `None` if the file is no link.
    pub(super) fn read_link_in_stand_in(
        &self,
        index: usize,
        relative: &Path,
    ) -> Result<Option<PathBuf>> {
        let file = self.open_stand_in(index, relative)?;
        let target = rustix::fs::readlinkat(file, "", Vec::new()).ok();
        Ok(target.map(|target| OsStr::from_bytes(target.as_bytes()).into()))
    }

    /// Whether some closed path ends in this name.
    pub(super) fn has_stand_in_named(&self, name: &OsStr) -> bool {
        self.zones.iter().any(|(landmark, access)| {
            matches!(access, ZoneAccess::StandIn(_)) && landmark.path.file_name() == Some(name)
        })
    }

    pub(super) fn has_split_folders(&self) -> bool {
        !self.split_folders.is_empty()
    }
}

fn writable(found: Option<ZoneMatch>) -> Result<()> {
    match found.map(|found| found.access) {
        Some(ZoneAccess::Write) => Ok(()),
        Some(_) => Err(Errno::ROFS),
        None => Err(Errno::ACCESS),
    }
}

pub(super) fn inode_of(status: &Stat) -> Inode {
    (status.st_dev, status.st_ino)
}

/// The kernel's name for an open file, which has no link or `..` in it.
pub(super) fn place_of(file: &OwnedFd) -> Result<PathBuf> {
    let name = rustix::fs::readlink(procfs::path_of(file), Vec::new())?;
    Ok(OsStr::from_bytes(name.as_bytes()).into())
}
