//! Copies what one file holds, and what is recorded about it.

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{
    AtFlags, Gid, Mode, SeekFrom, Stat, Timespec, Timestamps, UTIME_OMIT, Uid, XattrFlags,
};
use rustix::io::Errno;

use crate::marks::OVERLAY_ATTRIBUTES;
use crate::walk::kind;

/// The most that Linux allows for an attribute's value, and for the list of their names.
const MAX_ATTRIBUTE_BYTES: usize = 1 << 16;
const ACLS: [&[u8]; 2] = [b"system.posix_acl_access", b"system.posix_acl_default"];

/// Fills the empty file `target` with the first `size` bytes of `source`. Holes stay holes.
pub fn copy_content(mut source: &File, mut target: &File, size: u64) -> io::Result<()> {
    // This shares the blocks, on the file systems that can.
    if size == 0 || rustix::fs::ioctl_ficlone(target, source).is_ok() {
        return Ok(());
    }
    let mut end = 0;
    while let Some(data) = next_data(source, end, size)? {
        source.seek(io::SeekFrom::Start(data.start))?;
        target.seek(io::SeekFrom::Start(data.start))?;
        // Between files, this is `copy_file_range`.
        io::copy(&mut source.take(data.end - data.start), &mut target)?;
        end = data.end;
    }
    target.set_len(size)
}

/// The first stretch between `offset` and `size` that is not a hole.
pub(crate) fn next_data(file: &File, offset: u64, size: u64) -> io::Result<Option<Range<u64>>> {
    if offset >= size {
        return Ok(None);
    }
    let found = rustix::fs::seek(file, SeekFrom::Data(offset))
        .and_then(|start| Ok(start..rustix::fs::seek(file, SeekFrom::Hole(start))?));
    match found {
        Ok(data) if data.start < size => Ok(Some(data.start..data.end.clamp(data.start + 1, size))),
        Ok(_) | Err(Errno::NXIO) => Ok(None),
        // gVisor does not say where holes are.
        Err(Errno::INVAL) => Ok(Some(offset..size)),
        Err(errno) => Err(errno.into()),
    }
}

/// Gives an open file or folder the attributes of `source`, and the owner, mode and times in `status`.
/// The attributes are the `user.` ones, less those of overlayfs, and the ACLs that this process can name.
pub fn copy_metadata(source: impl AsFd, status: &Stat, target: impl AsFd) -> io::Result<()> {
    let (source, target) = (source.as_fd(), target.as_fd());
    // A change of owner clears the set-id bits, so the mode comes after it.
    let (uid, gid) = owner(status);
    where_allowed(rustix::fs::fchown(target, uid, gid))?;
    copy_attributes(source, target)?;
    rustix::fs::fchmod(target, Mode::from_raw_mode(status.st_mode))?;
    Ok(rustix::fs::futimens(target, &times(status))?)
}

/// The same for a link, FIFO or socket that the caller has just made, and that cannot be opened.
pub(crate) fn copy_metadata_at(status: &Stat, folder: BorrowedFd, name: &CStr) -> io::Result<()> {
    let (uid, gid) = owner(status);
    let no_follow = AtFlags::SYMLINK_NOFOLLOW;
    where_allowed(rustix::fs::chownat(folder, name, uid, gid, no_follow))?;
    rustix::fs::utimensat(folder, name, &times(status), no_follow)?;
    if kind(status).is_symlink() {
        return Ok(());
    }
    // `chmod` follows a link, so it is used only where the umask has changed the mode.
    let made = rustix::fs::statat(folder, name, no_follow)?;
    if kind(&made) == kind(status) && made.st_mode != status.st_mode {
        let mode = Mode::from_raw_mode(status.st_mode);
        rustix::fs::chmodat(folder, name, mode, AtFlags::empty())?;
    }
    Ok(())
}

fn owner(status: &Stat) -> (Option<Uid>, Option<Gid>) {
    let uid = Uid::from_raw(status.st_uid);
    let gid = Gid::from_raw(status.st_gid);
    (Some(uid), Some(gid))
}

/// Only root can give a file away, and only to an id that its namespace has.
fn where_allowed(changed: rustix::io::Result<()>) -> io::Result<()> {
    match changed {
        Ok(()) | Err(Errno::PERM | Errno::INVAL) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

fn times(status: &Stat) -> Timestamps {
    Timestamps {
        // Reading the source changes its access time, so that one is not worth keeping.
        last_access: Timespec {
            tv_sec: 0,
            tv_nsec: UTIME_OMIT,
        },
        last_modification: Timespec {
            tv_sec: status.st_mtime as _,
            tv_nsec: status.st_mtime_nsec as _,
        },
    }
}

fn copy_attributes(source: BorrowedFd, target: BorrowedFd) -> io::Result<()> {
    let wanted = attributes(source)?;
    for name in attribute_names(target)? {
        if !wanted.iter().any(|(kept, _)| *kept == name) {
            rustix::fs::fremovexattr(target, name)?;
        }
    }
    for (name, value) in wanted {
        match rustix::fs::fsetxattr(target, &name, &value, XattrFlags::empty()) {
            // It names a user or group for which this user namespace has no id.
            Err(Errno::INVAL) if ACLS.contains(&name.as_slice()) => {}
            set => set?,
        }
    }
    Ok(())
}

/// The name and value of each attribute that a copy keeps.
pub(crate) fn attributes(file: BorrowedFd) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let mut attributes = Vec::new();
    for name in attribute_names(file)? {
        let mut value = vec![0; MAX_ATTRIBUTE_BYTES];
        let length = match rustix::fs::fgetxattr(file, &name, &mut value) {
            Err(Errno::NODATA) => continue,
            length => length?,
        };
        attributes.push((name, value[..length].to_vec()));
    }
    Ok(attributes)
}

/// The names of the attributes that a copy keeps. ACLs are last, since one can take away the right to write the rest.
fn attribute_names(file: BorrowedFd) -> io::Result<Vec<Vec<u8>>> {
    match rustix::fs::flistxattr_query(file) {
        Ok(0) | Err(Errno::OPNOTSUPP) => return Ok(Vec::new()),
        listed => listed?,
    };
    let mut list = vec![0u8; MAX_ATTRIBUTE_BYTES];
    let length = rustix::fs::flistxattr(file, &mut list)?;
    let is_kept = |name: &&[u8]| {
        ACLS.contains(name) || (name.starts_with(b"user.") && !name.starts_with(OVERLAY_ATTRIBUTES))
    };
    let names = list[..length].split(|byte| *byte == 0).filter(is_kept);
    let mut names: Vec<_> = names.map(<[u8]>::to_vec).collect();
    names.sort_by_key(|name| ACLS.contains(&name.as_slice()));
    Ok(names)
}
