//! Writes, as a layer, how a tree differs from an index of it. The tree may be changing meanwhile.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, OsStr};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{Mode, Stat};
use shutfast_sys::leases::check_no_writer;

use super::index::{ChangeStamp, ChangedFolders, FolderKey, FolderRecord, TreeIndex};
use crate::copy::{Marks, TreeCopy};
use crate::marks::{make_opaque, make_whiteout_in_layer};
use crate::measure::counted_bytes;
use crate::walk::{self, kind};

/// For one file, which a workload may replace again and again.
const MAX_ATTEMPTS: usize = 20;

pub(super) struct DeltaRequest<'a> {
    pub source: BorrowedFd<'a>,
    /// An empty folder.
    pub target: BorrowedFd<'a>,
    /// `Keep` if the source is a layer, and otherwise `Drop`.
    pub marks: Marks,
    pub takes_ownership: bool,
    pub max_bytes: u64,
}

/// Returns the index of what the target shows, once it is on top of the layers that `earlier` describes.
pub(super) fn write_delta(request: &DeltaRequest, mut earlier: TreeIndex) -> io::Result<TreeIndex> {
    let first = DeltaWriter::write(request, earlier.clone())?;
    // Names of one file must be in one layer to stay linked, and a folder's move changes only some of them.
    let is_split = |inode| {
        first
            .missing_names
            .get(&inode)
            .is_some_and(|left| *left > 0)
    };
    let has_split_file = first.missing_names.values().any(|left| *left > 0);
    if !has_split_file || !earlier.forget_files(is_split) {
        return Ok(first.index);
    }
    walk::unlock(request.target)?;
    for name in walk::names(request.target)? {
        walk::remove(request.target, &name)?;
    }
    Ok(DeltaWriter::write(request, earlier)?.index)
}

struct DeltaWriter<'a> {
    marks: Marks,
    copy: TreeCopy<'a>,
    index: TreeIndex,
    changed: ChangedFolders,
    /// The time on the file system's own clock, which moves in steps.
    started: i64,
    room: u64,
    /// For each file with several names, how many have not been copied.
    missing_names: HashMap<u64, u64>,
}

impl<'a> DeltaWriter<'a> {
    fn write(request: &DeltaRequest<'a>, index: TreeIndex) -> io::Result<Self> {
        rustix::fs::fchmod(request.target, Mode::RWXU)?;
        let started = ChangeStamp::of(&rustix::fs::fstat(request.target)?).changed;
        let mut copy = TreeCopy::new(request.target, request.marks);
        if request.takes_ownership {
            copy.take_files_of(&rustix::fs::fstat(request.source)?);
        }
        let mut writer = Self {
            marks: request.marks,
            copy,
            changed: index.changed_folders(request.source, request.marks),
            index,
            started,
            room: request.max_bytes,
            missing_names: HashMap::new(),
        };
        writer.write_folder(request.source, request.target, FolderKey::new())?;
        Ok(writer)
    }

    fn write_folder(
        &mut self,
        source: BorrowedFd,
        target: BorrowedFd,
        key: FolderKey,
    ) -> io::Result<()> {
        walk::check_depth(as_path(&key).iter().count())?;
        let mut earlier = self.index.0.remove(&key);
        let present = match self.changed.remove(&key).flatten() {
            Some(present) => present,
            None => FolderRecord::read(source, earlier.as_ref(), self.marks)?,
        };
        let status = rustix::fs::fstat(source)?;
        let was_opaque = earlier.as_ref().is_some_and(|record| record.is_opaque);
        if present.is_opaque != was_opaque && !key.is_empty() {
            make_opaque(target)?;
            self.index.forget_folder(&key);
            earlier = None;
        }
        let mut unseen: BTreeMap<_, _> = earlier.iter().flat_map(FolderRecord::entries).collect();
        let mut written = FolderRecord::new(self.settled(present.stamp), present.is_opaque);
        for (name, stamp) in present.entries() {
            let before = unseen.remove(name);
            let outcome = if stamp == ChangeStamp::FOLDER {
                self.write_inner_folder(source, target, &key, name)
            } else if before == Some(stamp) {
                Ok(stamp)
            } else {
                self.index.forget_folder(&inner_key(&key, name));
                self.write_file(source, target, &key, name)
            };
            match outcome {
                Ok(stamp) => written.push(name, stamp),
                Err(error) if has_gone(&error) => {
                    walk::remove(target, name)?;
                    unseen.insert(name, stamp);
                    written.push(name, ChangeStamp::UNKNOWN);
                }
                Err(error) => return Err(error),
            }
        }
        // With nothing beneath it, a layer must have no whiteout, since it may be all that a plain folder is made from.
        let has_lower = earlier.is_some() || self.marks == Marks::Keep;
        for name in unseen.into_keys() {
            self.index.forget_folder(&inner_key(&key, name));
            if has_lower {
                make_whiteout_in_layer(target, name)?;
            }
        }
        self.index.0.insert(key, written);
        self.copy.copy_metadata(source, &status, target)
    }

    fn write_inner_folder(
        &mut self,
        source: BorrowedFd,
        target: BorrowedFd,
        parent: &FolderKey,
        name: &CStr,
    ) -> io::Result<ChangeStamp> {
        let key = inner_key(parent, name);
        let next_change = self.changed.range(key.clone()..).next();
        let has_change = next_change.is_some_and(|(other, _)| other.starts_with(&key));
        if has_change || !self.index.0.contains_key(&key) {
            let folder = walk::open_folder(source, name)?;
            self.take_room(&rustix::fs::fstat(&folder)?)?;
            rustix::fs::mkdirat(target, name, Mode::RWXU)?;
            let copy = walk::open_folder(target, name)?;
            self.write_folder(folder.as_fd(), copy.as_fd(), key)?;
        }
        Ok(ChangeStamp::FOLDER)
    }

    /// A file that becomes a whiteout as it is opened, or a link that becomes a file, gives an error that could also
    /// have a lasting cause. So it is tried again, and not taken to have gone.
    fn write_file(
        &mut self,
        source: BorrowedFd,
        target: BorrowedFd,
        parent: &FolderKey,
        name: &CStr,
    ) -> io::Result<ChangeStamp> {
        let room = self.room;
        for _ in 1..MAX_ATTEMPTS {
            match self.write_file_once(source, target, parent, name) {
                Err(error) if matches!(error.raw_os_error(), Some(libc::EACCES | libc::EINVAL)) => {
                    walk::remove(target, name)?;
                    self.room = room;
                }
                outcome => return outcome,
            }
        }
        self.write_file_once(source, target, parent, name)
    }

    fn write_file_once(
        &mut self,
        source: BorrowedFd,
        target: BorrowedFd,
        parent: &FolderKey,
        name: &CStr,
    ) -> io::Result<ChangeStamp> {
        let status = walk::status(source, name)?.filter(|status| !kind(status).is_dir());
        let status = status.ok_or(io::ErrorKind::NotFound)?;
        self.take_room(&status)?;
        let mut stamp = self.settled(ChangeStamp::of(&status));
        // Whoever has it mapped can write to it with no new change time.
        if kind(&status).is_file()
            && check_no_writer(walk::open_file(source, name)?.as_fd()).is_err()
        {
            stamp = ChangeStamp::UNKNOWN;
        }
        self.copy
            .copy_file(source, name, &status, target, as_path(parent))?;
        // Overlayfs makes all its whiteouts names of one file, which means nothing.
        if status.st_nlink > 1 && !kind(&status).is_char_device() {
            let left = self.missing_names.entry(status.st_ino);
            let left = left.or_insert(status.st_nlink as _);
            *left = left.saturating_sub(1);
        }
        Ok(stamp)
    }

    /// What changed in the clock's present step can change again and keep its stamp.
    fn settled(&self, stamp: ChangeStamp) -> ChangeStamp {
        if stamp.changed < self.started {
            stamp
        } else {
            ChangeStamp::UNKNOWN
        }
    }

    fn take_room(&mut self, status: &Stat) -> io::Result<()> {
        let left = self.room.checked_sub(counted_bytes(status));
        self.room = left.ok_or(io::ErrorKind::FileTooLarge)?;
        Ok(())
    }
}

fn inner_key(parent: &FolderKey, name: &CStr) -> FolderKey {
    [parent, name.to_bytes(), b"/"].concat()
}

fn as_path(key: &FolderKey) -> &Path {
    Path::new(OsStr::from_bytes(key))
}

/// Whether the entry was removed, or replaced by one of another kind, after its folder was read.
fn has_gone(error: &io::Error) -> bool {
    let is_replaced = [libc::ENOTDIR, libc::ELOOP, libc::ENXIO].map(Some);
    error.kind() == io::ErrorKind::NotFound || is_replaced.contains(&error.raw_os_error())
}
