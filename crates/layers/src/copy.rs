//! Copies a tree faithfully: holes, modes, modification times, attributes, hard links, FIFOs, and owners where
//! that is allowed. No link is followed on either side.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, Stat};
use serde::{Deserialize, Serialize};

use crate::file_copy::{copy_content, copy_metadata, copy_metadata_at};
use crate::marks::{is_opaque, is_whiteout, make_opaque, make_whiteout_in_layer};
use crate::walk::{self, as_path, kind};

/// What a copy does with whiteouts and opaque marks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Marks {
    /// From a layer to a layer. The target then acts as the two did, with the source on top.
    Keep,
    /// From a layer to a plain tree, from which what the marks hide is removed.
    Apply,
    /// From a plain folder, where they mean nothing. They are left out.
    Drop,
}

/// Copies what `source` holds, and its own metadata, over what `target` holds. Both are open for reading.
pub fn copy_tree(source: impl AsFd, target: impl AsFd, marks: Marks) -> io::Result<()> {
    let target = target.as_fd();
    walk::unlock(target)?;
    TreeCopy::new(target, marks).copy_contents(source.as_fd(), target, Path::new(""))
}

/// A copy of any number of entries into one tree. Names of one file stay names of one file.
pub struct TreeCopy<'a> {
    top: BorrowedFd<'a>,
    marks: Marks,
    /// The folder and name of the first copy of each file that has several names, by device and inode.
    first_names: HashMap<(u64, u64), (PathBuf, CString)>,
    /// The user whose files become the caller's.
    replaced_owner: Option<u32>,
}

impl<'a> TreeCopy<'a> {
    /// `top` is the target tree.
    pub fn new(top: BorrowedFd<'a>, marks: Marks) -> Self {
        Self {
            top,
            marks,
            first_names: HashMap::new(),
            replaced_owner: None,
        }
    }

    /// Makes the caller the owner of the copies of what the owner of `status` has.
    pub(crate) fn take_files_of(&mut self, status: &Stat) {
        let own = rustix::process::geteuid().as_raw();
        self.replaced_owner = Some(status.st_uid).filter(|owner| *owner != own);
    }

    fn status_of_copy(&self, status: &Stat) -> Stat {
        let mut status = *status;
        if self.replaced_owner == Some(status.st_uid) {
            status.st_uid = rustix::process::geteuid().as_raw();
            status.st_gid = rustix::process::getegid().as_raw();
            if !kind(&status).is_dir() {
                status.st_mode &= !(Mode::SUID | Mode::SGID).bits();
            }
        }
        status
    }

    pub(crate) fn copy_metadata(
        &self,
        source: impl AsFd,
        status: &Stat,
        target: impl AsFd,
    ) -> io::Result<()> {
        copy_metadata(source, &self.status_of_copy(status), target)
    }

    /// Copies the entry `name` of `source`, with all that it holds, into `target`, which is at the path `at`
    /// beneath the top. A folder is merged with a folder of that name, and anything else there is replaced.
    pub fn copy_entry(
        &mut self,
        source: BorrowedFd,
        name: &CStr,
        target: BorrowedFd,
        at: &Path,
    ) -> io::Result<()> {
        let Some(status) = walk::status(source, name)? else {
            return Ok(());
        };
        if kind(&status).is_dir() {
            let folder = walk::open_folder(source, name)?;
            let copy = self.prepare_folder(folder.as_fd(), target, name)?;
            return self.copy_contents(folder.as_fd(), copy.as_fd(), &at.join(as_path(name)));
        }
        if is_whiteout(&status) && self.marks == Marks::Drop {
            return Ok(());
        }
        walk::remove(target, name)?;
        self.copy_file(source, name, &status, target, at)
    }

    fn copy_contents(
        &mut self,
        source: BorrowedFd,
        target: BorrowedFd,
        at: &Path,
    ) -> io::Result<()> {
        walk::check_depth(at.iter().count())?;
        let status = rustix::fs::fstat(source)?;
        for name in walk::names(source)? {
            self.copy_entry(source, &name, target, at)?;
        }
        self.copy_metadata(source, &status, target)
    }

    /// Opens the folder that is to take what `source` holds.
    fn prepare_folder(
        &self,
        source: BorrowedFd,
        parent: BorrowedFd,
        name: &CStr,
    ) -> io::Result<OwnedFd> {
        let existing = walk::status(parent, name)?.map(|status| kind(&status));
        let hides_lower = (self.marks != Marks::Drop && is_opaque(source)?)
            || existing.is_some_and(|kind| !kind.is_dir());
        if hides_lower {
            walk::remove(parent, name)?;
        }
        if hides_lower || existing.is_none() {
            rustix::fs::mkdirat(parent, name, Mode::RWXU)?;
        }
        let folder = walk::open_folder(parent, name)?;
        walk::unlock(&folder)?;
        if hides_lower && self.marks == Marks::Keep {
            make_opaque(&folder)?;
        }
        Ok(folder)
    }

    /// Copies what is not a folder to a name that is free.
    pub(crate) fn copy_file(
        &mut self,
        source: BorrowedFd,
        name: &CStr,
        status: &Stat,
        target: BorrowedFd,
        at: &Path,
    ) -> io::Result<()> {
        if is_whiteout(status) {
            return match self.marks {
                Marks::Keep => make_whiteout_in_layer(target, name),
                Marks::Apply | Marks::Drop => Ok(()),
            };
        }
        let identity = (status.st_dev, status.st_ino);
        if status.st_nlink > 1
            && let Some((folder, first)) = self.first_names.get(&identity)
        {
            let folder = walk::open_beneath(self.top, folder)?;
            rustix::fs::linkat(folder, first, target, name, AtFlags::empty())?;
            return Ok(());
        }
        match kind(status) {
            FileType::RegularFile => self.copy_regular_file(source, name, target)?,
            FileType::Symlink => {
                let destination = rustix::fs::readlinkat(source, name, Vec::new())?;
                rustix::fs::symlinkat(destination, target, name)?;
                copy_metadata_at(&self.status_of_copy(status), target, name)?;
            }
            other => {
                let mode = Mode::from_raw_mode(status.st_mode);
                rustix::fs::mknodat(target, name, other, mode, status.st_rdev)?;
                copy_metadata_at(&self.status_of_copy(status), target, name)?;
            }
        }
        if status.st_nlink > 1 {
            self.first_names.insert(identity, (at.into(), name.into()));
        }
        Ok(())
    }

    fn copy_regular_file(
        &self,
        source: BorrowedFd,
        name: &CStr,
        target: BorrowedFd,
    ) -> io::Result<()> {
        let original = File::from(walk::open_file(source, name)?);
        // The name may lead to another file by now.
        let status = rustix::fs::fstat(&original)?;
        if !kind(&status).is_file() {
            return Err(io::ErrorKind::NotFound.into());
        }
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let copy = rustix::fs::openat(target, name, flags, Mode::RUSR | Mode::WUSR)?;
        let copy = File::from(copy);
        copy_content(&original, &copy, status.st_size as u64)?;
        self.copy_metadata(&original, &status, &copy)
    }
}
