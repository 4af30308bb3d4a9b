//! Changes to a file's mode, owner, times, attributes and length, which Landlock does not see (length,
//! below ABI 3). The caller's own call is never made. Its arguments are copied once, the file is opened,
//! and the tracer changes that open file if it lies in a writable place. The tracer has the workload's ids
//! and no capability, so the kernel still applies the file's own permissions.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use libc::*;
use rustix::fs::{
    AtFlags, CWD, Gid, Mode, OFlags, ResolveFlags, Timespec, Timestamps, Uid, XattrFlags,
};
use rustix::io::{Errno, Result};
use shutfast_launcher::seccomp::rules::FCHMODAT2;
use shutfast_sys::ptrace::TracedCall;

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
pub(super) fn perform(call: &TracedCall, writable: &[OwnedFd]) -> Option<Result<()>> {
    let (name, change, first) = decode(call)?;
    let caller = CallingTask(format!("/proc/{}", call.caller.as_raw_pid()));
    Some(caller.open(&name).and_then(|file| {
        // Only the kernel's names for open files are compared, so no link or `..` is left in them.
        let place = place_of(&file)?;
        if !writable
            .iter()
            .any(|root| place_of(root).is_ok_and(|root| place.starts_with(root)))
        {
            return Err(Errno::PERM);
        }
        apply(change, &file, &call.arguments[first..], &caller)
    }))
}

/// A path that leads to this very file, even if it is a symbolic link.
fn handle(file: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

fn place_of(file: &OwnedFd) -> Result<PathBuf> {
    Ok(
        std::ffi::OsStr::from_bytes(rustix::fs::readlink(handle(file), Vec::new())?.as_bytes())
            .into(),
    )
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

fn apply(change: Change, file: &OwnedFd, arguments: &[u64], caller: &CallingTask) -> Result<()> {
    let attribute = || {
        let name = caller.string(arguments[0])?;
        ATTRIBUTES
            .iter()
            .any(|kind| name.as_bytes().starts_with(kind))
            .then_some(name)
            .ok_or(Errno::PERM)
    };
    match change {
        Change::Mode if arguments[0] as u32 & denied_bits(file)? != 0 => Err(Errno::PERM),
        Change::Mode => rustix::fs::chmod(handle(file), Mode::from_raw_mode(arguments[0] as u32)),
        Change::Owner => {
            let id = |index: usize| Some(arguments[index] as u32).filter(|id| *id != u32::MAX);
            let uid = id(0).map(Uid::from_raw);
            let gid = id(1).map(Gid::from_raw);
            rustix::fs::chownat(file, c"", uid, gid, AtFlags::EMPTY_PATH)
        }
        Change::Times => rustix::fs::utimensat(
            CWD,
            handle(file),
            &caller.times(arguments[0])?,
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
                rustix::fs::open(handle(file), flags, Mode::empty())?,
                arguments[0],
            )
        }
        Change::SetAttribute if arguments[2] > MAX_ATTRIBUTE_BYTES => Err(Errno::TOOBIG),
        // On a tmpfs, attributes take memory that neither a file's size nor any process shows. A short ACL is harmless.
        Change::SetAttribute
            if rustix::fs::fstatfs(file)?.f_type == TMPFS_MAGIC
                && (attribute()?.as_bytes().starts_with(b"user.")
                    || arguments[2] > MAX_ACL_BYTES) =>
        {
            Err(Errno::OPNOTSUPP)
        }
        Change::SetAttribute => {
            let value = caller.bytes(arguments[1], arguments[2] as usize)?;
            let flags = arguments[3] as u32;
            rustix::fs::setxattr(
                handle(file),
                attribute()?,
                &value,
                XattrFlags::from_bits_retain(flags),
            )
        }
        Change::RemoveAttribute => rustix::fs::removexattr(handle(file), attribute()?),
    }
}

/// The descriptor that a path such as `/proc/self/fd/3` names. This is how the C library changes a file
/// without following a link.
fn named_descriptor(path: &CString) -> Option<u32> {
    // A path that is not text, or does not end in a number, is an ordinary path.
    let path = path.to_str().ok()?;
    let number = path
        .strip_prefix("/proc/self/fd/")
        .or_else(|| path.strip_prefix("/dev/fd/"))?;
    number.parse().ok()
}

/// The task that made the call, by its folder in /proc.
struct CallingTask(String);

impl CallingTask {
    fn open(&self, name: &FileArgument) -> Result<OwnedFd> {
        if name.flags & !(AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH) != 0 {
            return Err(Errno::INVAL);
        }
        let Some(address) = name.path else {
            return self.descriptor(name.folder);
        };
        let path = self.string(address)?;
        let follow = name.flags & AT_SYMLINK_NOFOLLOW == 0;
        let own = named_descriptor(&path);
        let folder = match (path.as_bytes(), own) {
            (_, Some(own)) if follow => return self.descriptor(own as i32),
            ([], _) if name.flags & AT_EMPTY_PATH != 0 => return self.descriptor(name.folder),
            ([b'/', ..], _) => self.descriptor(AT_FDCWD)?,
            _ => self.descriptor(name.folder)?,
        };
        let flags = OFlags::PATH
            | OFlags::CLOEXEC
            | if follow {
                OFlags::empty()
            } else {
                OFlags::NOFOLLOW
            };
        // The links in /proc lead to other processes' mounts, where the same name is another file.
        rustix::fs::openat2(
            folder,
            &path,
            flags,
            Mode::empty(),
            ResolveFlags::NO_MAGICLINKS,
        )
    }

    fn descriptor(&self, number: i32) -> Result<OwnedFd> {
        let link = if number == AT_FDCWD {
            format!("{}/cwd", self.0)
        } else {
            format!("{}/fd/{number}", self.0)
        };
        let file = rustix::fs::open(link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        file.map_err(|errno| {
            if errno == Errno::NOENT {
                Errno::BADF
            } else {
                errno
            }
        })
    }

    /// Fewer bytes if the memory ends sooner.
    fn read(&self, address: u64, max: usize) -> Result<Vec<u8>> {
        let memory = File::open(format!("{}/mem", self.0))
            .map_err(|error| shutfast_sys::errno_of(&error))?;
        let mut bytes = vec![0; max];
        let count = memory
            .read_at(&mut bytes, address)
            .map_err(|_| Errno::FAULT)?;
        bytes.truncate(count);
        Ok(bytes)
    }

    fn bytes(&self, address: u64, length: usize) -> Result<Vec<u8>> {
        Some(self.read(address, length)?)
            .filter(|bytes| bytes.len() == length)
            .ok_or(Errno::FAULT)
    }

    fn string(&self, address: u64) -> Result<CString> {
        let bytes = self.read(address, PATH_MAX as usize)?;
        std::ffi::CStr::from_bytes_until_nul(&bytes)
            .map(Into::into)
            .map_err(|_| Errno::NAMETOOLONG)
    }

    fn times(&self, address: u64) -> Result<Timestamps> {
        let mut words = [0, UTIME_NOW, 0, UTIME_NOW];
        if address != 0 {
            let bytes = self.bytes(address, size_of_val(&words))?;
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
}
