//! Changes to a file's mode, owner, times, attributes and length, which Landlock does not see (length,
//! below ABI 3). The caller's own call is never made. Its arguments are copied once, the file is opened,
//! and the tracer changes that open file if it lies in a writable place. The tracer has the workload's ids
//! and no capability, so the kernel still applies the file's own permissions.

use std::os::fd::OwnedFd;

use libc::*;
use rustix::fs::{AtFlags, CWD, Gid, Mode, OFlags, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::{Errno, Result};
use shutfast_guest::calls::CallingThread;
use shutfast_sys::procfs;
use shutfast_sys::ptrace::TracedCall;
use shutfast_sys::seccomp::FCHMODAT2;

use super::lookup::{FileFinder, GivenPath};
use super::tracee::{Answer, Tracee};
use super::view::View;
use super::zones::Zones;

const MAX_ATTRIBUTE_BYTES: u64 = 64 << 10;
const MAX_ACL_BYTES: u64 = 1024;
/// The attributes that may change. Others are labels and capabilities, which mean something to the host.
const ATTRIBUTES: [&[u8]; 2] = [b"user.", b"system.posix_acl_"];

/// How a call names its file.
struct FileArgument {
    folder: i32,
    /// The address of a path. Without one, `folder` is the file.
    path: Option<u64>,
    flags: i32,
}

#[derive(Clone, Copy)]
enum Change {
    Mode,
    Owner,
    Times,
    Length,
    SetAttribute,
    RemoveAttribute,
}

/// The file, the change, and the index of the change's first argument.
#[allow(non_upper_case_globals)]
fn decode(call: &TracedCall) -> Option<(FileArgument, Change, usize)> {
    let path = |flags| FileArgument {
        folder: AT_FDCWD,
        path: Some(call.arguments[0]),
        flags,
    };
    let at = |flags| FileArgument {
        folder: call.int(0),
        path: Some(call.arguments[1]),
        flags,
    };
    // -100 is no descriptor, though it is AT_FDCWD.
    let open = || FileArgument {
        folder: call.int(0).max(-1),
        path: None,
        flags: 0,
    };
    Some(match call.number {
        #[cfg(target_arch = "x86_64")]
        SYS_chmod => (path(0), Change::Mode, 1),
        SYS_fchmod => (open(), Change::Mode, 1),
        SYS_fchmodat => (at(0), Change::Mode, 2),
        FCHMODAT2 => (at(call.int(3)), Change::Mode, 2),
        #[cfg(target_arch = "x86_64")]
        SYS_chown => (path(0), Change::Owner, 1),
        #[cfg(target_arch = "x86_64")]
        SYS_lchown => (path(AT_SYMLINK_NOFOLLOW), Change::Owner, 1),
        SYS_fchown => (open(), Change::Owner, 1),
        SYS_fchownat => (at(call.int(4)), Change::Owner, 2),
        SYS_utimensat if call.arguments[1] == 0 => (open(), Change::Times, 2),
        SYS_utimensat => (at(call.int(3)), Change::Times, 2),
        SYS_truncate => (path(0), Change::Length, 1),
        SYS_setxattr => (path(0), Change::SetAttribute, 1),
        SYS_lsetxattr => (path(AT_SYMLINK_NOFOLLOW), Change::SetAttribute, 1),
        SYS_fsetxattr => (open(), Change::SetAttribute, 1),
        SYS_removexattr => (path(0), Change::RemoveAttribute, 1),
        SYS_lremovexattr => (path(AT_SYMLINK_NOFOLLOW), Change::RemoveAttribute, 1),
        SYS_fremovexattr => (open(), Change::RemoveAttribute, 1),
        _ => return None,
    })
}

/// `None` if the call is of another kind.
pub(super) fn perform(tracee: &Tracee, view: &View, zones: &Zones) -> Option<Result<Answer>> {
    let (name, change, first) = decode(&tracee.call)?;
    let perform = |thread| {
        let file = open(&name, &FileFinder { thread, view })?;
        zones.check_writable(&file).or(Err(Errno::PERM))?;
        apply(change, &file, &tracee.call.arguments[first..], thread)?;
        Ok(Answer::Return(Ok(0)))
    };
    Some(tracee.thread().and_then(perform))
}

fn open(name: &FileArgument, lookup: &FileFinder) -> Result<OwnedFd> {
    if name.flags & !(AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH) != 0 {
        return Err(Errno::INVAL);
    }
    let Some(address) = name.path else {
        return lookup.thread.descriptor(name.folder);
    };
    let path = lookup.thread.read_path(address)?;
    if path.is_empty() && name.flags & AT_EMPTY_PATH != 0 {
        return lookup.thread.descriptor(name.folder);
    }
    let given = GivenPath {
        folder: name.folder,
        path,
    };
    lookup.file(&given, name.flags & AT_SYMLINK_NOFOLLOW == 0)
}

/// A folder may be setgid, which only chooses the group of new files.
fn denied_bits(file: &OwnedFd) -> Result<u32> {
    let is_folder = rustix::fs::FileType::from_raw_mode(rustix::fs::fstat(file)?.st_mode).is_dir();
    Ok(if is_folder {
        S_ISUID
    } else {
        S_ISUID | S_ISGID
    })
}

fn apply(change: Change, file: &OwnedFd, arguments: &[u64], caller: &CallingThread) -> Result<()> {
    let attribute = || {
        let name = caller.read_path(arguments[0])?;
        ATTRIBUTES
            .iter()
            .any(|kind| name.starts_with(kind))
            .then_some(name)
            .ok_or(Errno::PERM)
    };
    match change {
        Change::Mode if arguments[0] as u32 & denied_bits(file)? != 0 => Err(Errno::PERM),
        Change::Mode => rustix::fs::chmod(
            procfs::path_of(file),
            Mode::from_raw_mode(arguments[0] as u32),
        ),
        Change::Owner => {
            let id = |index: usize| Some(arguments[index] as u32).filter(|id| *id != u32::MAX);
            let uid = id(0).map(Uid::from_raw);
            let gid = id(1).map(Gid::from_raw);
            rustix::fs::chownat(file, c"", uid, gid, AtFlags::EMPTY_PATH)
        }
        Change::Times => rustix::fs::utimensat(
            CWD,
            procfs::path_of(file),
            &read_times(caller, arguments[0])?,
            AtFlags::empty(),
        ),
        Change::Length
            if !rustix::fs::FileType::from_raw_mode(rustix::fs::fstat(file)?.st_mode).is_file() =>
        {
            Err(Errno::INVAL)
        }
        Change::Length => {
            let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
            rustix::fs::ftruncate(
                rustix::fs::open(procfs::path_of(file), flags, Mode::empty())?,
                arguments[0],
            )
        }
        Change::SetAttribute => set_attribute(file, &attribute()?, arguments, caller),
        Change::RemoveAttribute => rustix::fs::removexattr(procfs::path_of(file), attribute()?),
    }
}

fn set_attribute(
    file: &OwnedFd,
    name: &[u8],
    arguments: &[u64],
    caller: &CallingThread,
) -> Result<()> {
    let length = arguments[2];
    if length > MAX_ATTRIBUTE_BYTES {
        return Err(Errno::TOOBIG);
    }
    // On a tmpfs, attributes take memory that neither a file's size nor any process shows. A short ACL is harmless.
    let is_on_tmpfs = rustix::fs::fstatfs(file)?.f_type == TMPFS_MAGIC;
    if is_on_tmpfs && (name.starts_with(b"user.") || length > MAX_ACL_BYTES) {
        return Err(Errno::OPNOTSUPP);
    }
    let value = caller.read(arguments[1], length as usize)?;
    let flags = XattrFlags::from_bits_retain(arguments[3] as u32);
    rustix::fs::setxattr(procfs::path_of(file), name, &value, flags)
}

fn read_times(caller: &CallingThread, address: u64) -> Result<Timestamps> {
    let mut words = [0, UTIME_NOW, 0, UTIME_NOW];
    if address != 0 {
        let bytes = caller.read(address, size_of_val(&words))?;
        words = std::array::from_fn(|index| i64::from_ne_bytes(bytes.as_chunks().0[index]));
    }
    let time = |at: usize| Timespec {
        tv_sec: words[at],
        tv_nsec: words[at + 1],
    };
    Ok(Timestamps {
        last_access: time(0),
        last_modification: time(2),
    })
}
