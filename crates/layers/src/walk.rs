//! Reads and removes trees by descriptor. No link is followed, and neither /proc nor a thread is needed.

use std::ffi::{CStr, CString, OsStr};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;
use rustix::path::Arg;

/// A walk holds a descriptor for each level, and a copy holds two.
pub const MAX_DEPTH: usize = 256;

const READ: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC);

/// Opens a folder for reading. It fails if the last part of `name` is a link.
pub fn open_folder(parent: impl AsFd, name: impl Arg) -> io::Result<OwnedFd> {
    let flags = READ | OFlags::DIRECTORY;
    Ok(rustix::fs::openat(parent, name, flags, Mode::empty())?)
}

/// Opens the folder at a relative path of any length, through no link.
pub fn open_beneath(top: impl AsFd, path: &Path) -> io::Result<OwnedFd> {
    let mut folder = open_folder(top, c".")?;
    for name in path {
        if name == ".." || name == "/" {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        folder = open_folder(&folder, name)?;
    }
    Ok(folder)
}

/// Opens a file for reading. It does not wait, even if a FIFO has taken the file's place.
pub fn open_file(parent: impl AsFd, name: impl Arg) -> io::Result<OwnedFd> {
    let flags = READ | OFlags::NONBLOCK | OFlags::NOCTTY;
    Ok(rustix::fs::openat(parent, name, flags, Mode::empty())?)
}

/// The names in a folder, sorted by their bytes.
pub fn names(folder: impl AsFd) -> io::Result<Vec<CString>> {
    let mut names = Vec::new();
    for entry in Dir::read_from(folder)? {
        let entry = entry?;
        if ![c".", c".."].contains(&entry.file_name()) {
            names.push(entry.file_name().to_owned());
        }
    }
    names.sort_unstable();
    Ok(names)
}

/// The status of the entry itself, or `None` if there is none.
pub fn status(folder: impl AsFd, name: impl Arg) -> io::Result<Option<Stat>> {
    match rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
        Ok(status) => Ok(Some(status)),
        Err(Errno::NOENT) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

pub fn kind(status: &Stat) -> FileType {
    FileType::from_raw_mode(status.st_mode)
}

pub fn as_path(name: &CStr) -> &Path {
    Path::new(OsStr::from_bytes(name.to_bytes()))
}

pub fn check_depth(depth: usize) -> io::Result<()> {
    if depth <= MAX_DEPTH {
        return Ok(());
    }
    let message = format!("folders are nested more than {MAX_DEPTH} deep");
    Err(io::Error::new(io::ErrorKind::InvalidData, message))
}

/// One name that a walk has found.
pub struct WalkEntry<'a> {
    pub parent: BorrowedFd<'a>,
    pub name: &'a CStr,
    /// From the top of the walk, with `name` as its last part.
    pub path: &'a Path,
    pub status: &'a Stat,
}

/// Visits all that is beneath `top` in the order of their names, a folder before what it holds.
/// `visit` says whether to go into the entry, if it is a folder.
pub fn walk(
    top: impl AsFd,
    visit: &mut dyn FnMut(&WalkEntry) -> io::Result<bool>,
) -> io::Result<()> {
    walk_folder(top.as_fd(), &mut PathBuf::new(), 0, visit)
}

fn walk_folder(
    parent: BorrowedFd,
    path: &mut PathBuf,
    depth: usize,
    visit: &mut dyn FnMut(&WalkEntry) -> io::Result<bool>,
) -> io::Result<()> {
    check_depth(depth)?;
    for name in names(parent)? {
        let Some(status) = status(parent, &name)? else {
            continue;
        };
        path.push(as_path(&name));
        let entry = WalkEntry {
            parent,
            name: &name,
            path,
            status: &status,
        };
        if visit(&entry)? && kind(&status).is_dir() {
            let folder = open_folder(parent, &name)?;
            walk_folder(folder.as_fd(), path, depth + 1, visit)?;
        }
        path.pop();
    }
    Ok(())
}

/// Removes an entry, if it is there, with all that it holds.
pub fn remove(parent: impl AsFd, name: &CStr) -> io::Result<()> {
    remove_at(parent.as_fd(), name, 0)
}

fn remove_at(parent: BorrowedFd, name: &CStr, depth: usize) -> io::Result<()> {
    match rustix::fs::unlinkat(parent, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => return Ok(()),
        Err(Errno::ISDIR) => check_depth(depth)?,
        Err(errno) => return Err(errno.into()),
    }
    let folder = open_folder(parent, name)?;
    unlock(&folder)?;
    for inner in names(&folder)? {
        remove_at(folder.as_fd(), &inner, depth + 1)?;
    }
    Ok(rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR)?)
}

/// Lets a folder's owner change what it holds.
pub(crate) fn unlock(folder: impl AsFd) -> io::Result<()> {
    let mode = Mode::from_raw_mode(rustix::fs::fstat(&folder)?.st_mode);
    if !mode.contains(Mode::RWXU) {
        rustix::fs::fchmod(folder, mode | Mode::RWXU)?;
    }
    Ok(())
}
