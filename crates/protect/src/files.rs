//! File operations for folders that a workload may have filled with links, FIFOs and locked folders.
//!
//! Nothing here follows a symbolic link to open or change a file.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{
    Access, AtFlags, CWD, FileType, Mode, OFlags, RawDir, ResolveFlags, StatxFlags, StatxTimestamp,
};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use shutfast_sys::procfs;

use crate::errors::{UnreadableFile, quoted_path, unless_unreadable};

/// This is longer than the kernel's clock tick.
const FINE_CLOCK_MARGIN: Duration = Duration::from_millis(20);
/// The margin on file systems that keep whole seconds.
const COARSE_CLOCK_MARGIN: Duration = Duration::from_secs(2);
/// ext4, XFS, Btrfs, overlayfs, F2FS and ZFS. On these no program can change a file and keep its ctime.
const RELIABLE_CTIME_FILE_SYSTEMS: [u32; 6] = [
    0xEF53,
    0x5846_5342,
    0x9123_683E,
    0x794C_7630,
    0xF2F5_2010,
    0x2FC1_2FC1,
];
const TMPFS: u32 = 0x0102_1994;
/// These keep an open harmless if the file has just been swapped for a FIFO or a terminal.
const READ_FLAGS: OFlags = OFlags::RDONLY.union(OFlags::NONBLOCK).union(OFlags::NOCTTY);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum InodeKind {
    File,
    Folder,
    Link,
    Socket,
    Other,
}

/// Identifies a file. The birth time tells it from a later file with the same inode number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct InodeId {
    pub device: u64,
    pub inode: u64,
    born: Duration,
}

/// A value that differs after any change to a file, or to the names in a folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct InodeVersion {
    pub inode: u64,
    pub changed: Duration,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct InodeStatus {
    pub kind: InodeKind,
    pub identity: InodeId,
    pub permissions: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    pub links: u32,
    pub modified: Duration,
    changed: Duration,
}

impl InodeKind {
    fn of(file_type: FileType) -> Self {
        match file_type {
            FileType::RegularFile => Self::File,
            FileType::Directory => Self::Folder,
            FileType::Symlink => Self::Link,
            FileType::Socket => Self::Socket,
            _ => Self::Other,
        }
    }
}

impl InodeId {
    /// Compares without the device number, which may change in a reboot.
    pub fn is_same_after_reboot(self, other: Self) -> bool {
        self.inode == other.inode && self.born == other.born
    }
}

impl InodeStatus {
    pub fn version(&self) -> InodeVersion {
        InodeVersion {
            inode: self.identity.inode,
            changed: self.changed,
        }
    }

    /// When it was made or, where the file system does not say, last changed.
    pub fn made(&self) -> Duration {
        if self.identity.born.is_zero() {
            self.changed
        } else {
            self.identity.born
        }
    }

    /// The version, unless it is so new that a change after `now` could get the same one.
    pub fn settled_version(&self, now: SystemTime) -> Option<InodeVersion> {
        let margin = if self.changed.subsec_nanos() == 0 {
            COARSE_CLOCK_MARGIN
        } else {
            FINE_CLOCK_MARGIN
        };
        let settled_at = SystemTime::UNIX_EPOCH + self.changed + margin;
        (settled_at < now).then(|| self.version())
    }
}

/// The time on the clock that stamps files, which can be a tick behind the ordinary one.
pub(crate) fn now() -> Duration {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
    Duration::new(time.tv_sec.max(0) as u64, time.tv_nsec as u32)
}

/// Whether a folder's version shows every change to its names, on the file system of `path`.
pub(crate) fn versions_track_names(path: &Path) -> io::Result<bool> {
    let file_system = rustix::fs::statfs(path)?.f_type as u32;
    Ok(file_system == TMPFS || RELIABLE_CTIME_FILE_SYSTEMS.contains(&file_system))
}

/// Whether a file's version shows every change to its content. On a tmpfs, a write through a mapping does not.
pub(crate) fn versions_track_content(path: &Path) -> io::Result<bool> {
    Ok(RELIABLE_CTIME_FILE_SYSTEMS.contains(&(rustix::fs::statfs(path)?.f_type as u32)))
}

/// Describes a file without following a link. `None` if there is no such file, or it is closed to this user.
pub(crate) fn status(path: &Path) -> io::Result<Option<InodeStatus>> {
    status_at(CWD, path)
}

pub(crate) fn status_at(folder: impl AsFd, path: &Path) -> io::Result<Option<InodeStatus>> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::EMPTY_PATH;
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME;
    let Some(found) = unless_absent(rustix::fs::statx(folder, path, flags, wanted))? else {
        return Ok(None);
    };
    let time = |time: StatxTimestamp| Duration::new(time.tv_sec.max(0) as u64, time.tv_nsec);
    let device = rustix::fs::makedev(found.stx_dev_major, found.stx_dev_minor);
    Ok(Some(InodeStatus {
        kind: InodeKind::of(FileType::from_raw_mode(found.stx_mode.into())),
        identity: InodeId {
            device,
            inode: found.stx_ino,
            born: time(found.stx_btime),
        },
        permissions: u32::from(found.stx_mode) & 0o7777,
        uid: found.stx_uid,
        gid: found.stx_gid,
        size: found.stx_size,
        links: found.stx_nlink,
        modified: time(found.stx_mtime),
        changed: time(found.stx_ctime),
    }))
}

pub(crate) fn kind(path: &Path) -> io::Result<Option<InodeKind>> {
    Ok(status(path)?.map(|status| status.kind))
}

pub(crate) fn identity(path: &Path) -> io::Result<Option<InodeId>> {
    Ok(status(path)?.map(|status| status.identity))
}

fn unless_absent<T>(result: rustix::io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::ACCESS | Errno::NAMETOOLONG) => {
            Ok(None)
        }
        // Another user's FUSE mount, or one whose server has gone.
        Err(Errno::PERM | Errno::NOTCONN) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

/// Opens a file. `None` if it is absent, closed to this user, or reached through a link.
pub(crate) fn open(path: &Path, flags: OFlags) -> io::Result<Option<OwnedFd>> {
    unless_absent(open_without_links(path, flags))
}

fn open_without_links(path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let flags = flags | OFlags::CLOEXEC;
    rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

/// Opens a regular file for reading.
pub(crate) fn open_file(path: &Path) -> io::Result<Option<File>> {
    // Opening a device can have effects, so look first.
    if kind(path)? != Some(InodeKind::File) {
        return Ok(None);
    }
    Ok(open(path, READ_FLAGS)?.map(File::from))
}

/// A regular file's bytes, or `None` if there is no such file.
///
/// A file that is over `max_bytes`, or is closed to this user, is an [`UnreadableFile`] error.
pub(crate) fn read(path: &Path, max_bytes: u64) -> io::Result<Option<Vec<u8>>> {
    if kind(path)? != Some(InodeKind::File) {
        return Ok(None);
    }
    let opened = open_without_links(path, READ_FLAGS);
    if matches!(opened, Err(Errno::ACCESS | Errno::PERM)) {
        return Err(UnreadableFile::PermissionDenied { path: path.into() }.into());
    }
    let Some(file) = unless_absent(opened)?.map(File::from) else {
        return Ok(None);
    };
    let too_large = || UnreadableFile::TooLarge {
        path: path.into(),
        max_bytes,
    };
    let size = file.metadata()?.len();
    if size > max_bytes {
        return Err(too_large().into());
    }
    let mut bytes = Vec::with_capacity(size as usize + 1);
    file.take(max_bytes + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > max_bytes {
        return Err(too_large().into());
    }
    Ok(Some(bytes))
}

/// As [`read`], but an unreadable file is `None` too. Use it only where `None` leads to the stricter outcome.
pub(crate) fn read_if_readable(path: &Path, max_bytes: u64) -> io::Result<Option<Vec<u8>>> {
    Ok(unless_unreadable(read(path, max_bytes))?.flatten())
}

/// The folder that holds `path`, and the name in it. Changes go through these, so no link redirects them.
pub(crate) fn open_parent(path: &Path) -> io::Result<(OwnedFd, &OsStr)> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let folder = open(parent, OFlags::PATH | OFlags::DIRECTORY)?.ok_or(io::ErrorKind::NotFound)?;
    Ok((folder, name))
}

/// Makes a new file that only its owner can use.
pub(crate) fn create(path: &Path) -> io::Result<File> {
    let (folder, name) = open_parent(path)?;
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(folder, name, flags, Mode::RUSR | Mode::WUSR)?.into())
}

/// Makes a new folder that only its owner can use.
pub(crate) fn create_folder(path: &Path) -> io::Result<()> {
    let (folder, name) = open_parent(path)?;
    Ok(rustix::fs::mkdirat(folder, name, Mode::RWXU)?)
}

/// Root gives what it makes in another user's folder to that user.
pub(crate) fn set_owner(path: &Path, like: &InodeStatus) -> io::Result<()> {
    if !rustix::process::geteuid().is_root() {
        return Ok(());
    }
    let (folder, name) = open_parent(path)?;
    let uid = rustix::fs::Uid::from_raw(like.uid);
    let gid = rustix::fs::Gid::from_raw(like.gid);
    Ok(rustix::fs::chownat(
        folder,
        name,
        Some(uid),
        Some(gid),
        AtFlags::SYMLINK_NOFOLLOW,
    )?)
}

/// Sets a file's mode, unless the file has gone.
pub(crate) fn set_permissions(path: &Path, permissions: u32) -> io::Result<()> {
    let Some(handle) = open(path, OFlags::PATH)? else {
        return Ok(());
    };
    // Only this route changes a file that cannot be opened for reading, without following a link.
    let route = procfs::path_of(&handle);
    Ok(rustix::fs::chmod(route, Mode::from_raw_mode(permissions))?)
}

/// Whether this user may enter a folder and may not list it.
pub(crate) fn is_search_only(parent: &OwnedFd, path: &Path, status: &InodeStatus) -> bool {
    let may = |right| rustix::fs::accessat(parent, path, right, AtFlags::empty()).is_ok();
    // The mode spares nearly every folder the two calls.
    status.permissions & 0o044 != 0o044 && may(Access::EXEC_OK) && !may(Access::READ_OK)
}

/// Calls `visit` with each name in a folder. A folder that cannot be opened has none.
pub(crate) fn for_each_name(
    path: &Path,
    mut visit: impl FnMut(&OsStr, InodeKind),
) -> io::Result<()> {
    let Some(folder) = open(path, OFlags::RDONLY | OFlags::DIRECTORY)? else {
        return Ok(());
    };
    let mut buffer = Vec::with_capacity(32 << 10);
    let mut entries = RawDir::new(&folder, buffer.spare_capacity_mut());
    while let Some(entry) = entries.next() {
        let Some(entry) = unless_absent(entry)? else {
            break;
        };
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name == "." || name == ".." {
            continue;
        }
        if entry.file_type() != FileType::Unknown {
            visit(name, InodeKind::of(entry.file_type()));
        } else if let Some(status) = status_at(&folder, Path::new(name))? {
            visit(name, status.kind);
        }
    }
    Ok(())
}

pub(crate) fn names(path: &Path) -> io::Result<Vec<(OsString, InodeKind)>> {
    let mut names = Vec::new();
    for_each_name(path, |name, kind| names.push((name.to_owned(), kind)))?;
    Ok(names)
}

/// Folders whose mode denied their own owner, and has been widened. Dropping this restores each mode.
#[derive(Default)]
pub(crate) struct UnlockedFolders(Vec<(PathBuf, u32)>);

impl UnlockedFolders {
    pub const LIST: u32 = 0o500;
    pub const CHANGE: u32 = 0o700;

    /// Whether it is a folder of this user's, whose mode denies this user some of `rights`.
    pub fn is_locked(status: &InodeStatus, rights: u32) -> bool {
        if status.kind != InodeKind::Folder || status.permissions & rights == rights {
            return false;
        }
        let user = rustix::process::geteuid();
        !user.is_root() && user.as_raw() == status.uid
    }

    pub fn unlock(&mut self, path: &Path, status: &InodeStatus, rights: u32) -> io::Result<()> {
        if !Self::is_locked(status, rights) {
            return Ok(());
        }
        set_permissions(path, status.permissions | rights)?;
        self.0.push((path.to_owned(), status.permissions));
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Lets names be added to a folder and taken from it.
    pub fn allow_changes(&mut self, folder: &Path) -> io::Result<()> {
        match status(folder)? {
            Some(status) => self.unlock(folder, &status, Self::CHANGE),
            None => Ok(()),
        }
    }

    /// Has a folder end up with these permissions, whatever it had before it was unlocked.
    pub fn finish_with(&mut self, folder: &Path, permissions: u32) {
        self.0.retain(|(path, _)| path != folder);
        self.0.push((folder.to_owned(), permissions));
    }
}

impl Drop for UnlockedFolders {
    fn drop(&mut self) {
        // Inner folders go first, while they can be reached. For one folder, its first mode goes last.
        self.0.sort_by(|a, b| a.0.cmp(&b.0));
        for (path, permissions) in self.0.iter().rev() {
            if let Err(error) = set_permissions(path, *permissions) {
                eprintln!(
                    "shutfast: could not give {} its mode back: {error}",
                    quoted_path(path)
                );
            }
        }
    }
}

pub(crate) fn random_name() -> io::Result<String> {
    let number = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
    Ok(format!("{number:016x}"))
}

/// Serialises a path that need not be UTF-8.
pub(crate) mod raw_path {
    use super::*;

    pub fn serialize<S: serde::Serializer>(path: &Path, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_bytes(path.as_os_str().as_bytes())
    }

    pub fn deserialize<'a, D: serde::Deserializer<'a>>(input: D) -> Result<PathBuf, D::Error> {
        Ok(OsStr::from_bytes(<&[u8]>::deserialize(input)?).into())
    }
}

/// Serialises a list of such paths.
pub(crate) mod raw_paths {
    use super::*;

    pub fn serialize<S: serde::Serializer>(paths: &[PathBuf], out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(paths.iter().map(|path| path.as_os_str()))
    }

    pub fn deserialize<'a, D: serde::Deserializer<'a>>(input: D) -> Result<Vec<PathBuf>, D::Error> {
        Ok(Vec::<OsString>::deserialize(input)?
            .into_iter()
            .map(PathBuf::from)
            .collect())
    }
}
