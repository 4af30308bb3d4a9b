//! `rename`, where there is an overlay. Overlayfs answers EXDEV for a folder that a lower layer has a part of, so a
//! fork of the guest moves such a folder. Every other rename is left to the kernel.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::fs::{AtFlags, CWD, FileType, RenameFlags, ResolveFlags};
use rustix::io::{Errno, Result};
use shutfast_sys::{errno_of, exec, is_ready};

use super::caller::CallingThread;
use super::folder_move::{FolderEntry, FolderMove, mount_of};
use super::resolve::{PathEnd, resolve};

/// A rename of a folder within one overlay.
pub(super) struct FolderRename {
    from: (OwnedFd, CString),
    to: (OwnedFd, CString),
    flags: RenameFlags,
}

/// The line to the fork that is moving a folder.
pub(super) struct MovingFork(UnixStream);

impl FolderRename {
    /// Returns `None`, or an error, if the kernel needs no help with the call.
    pub fn of(caller: &CallingThread, call: i64, arguments: [u64; 6]) -> Result<Option<Self>> {
        let [first, second, third, fourth, fifth, _] = arguments;
        let (from, to) = match call {
            #[cfg(target_arch = "x86_64")]
            libc::SYS_rename => ((libc::AT_FDCWD, first), (libc::AT_FDCWD, second)),
            _ => ((first as i32, second), (third as i32, fourth)),
        };
        let flags = match call {
            libc::SYS_renameat2 => RenameFlags::from_bits_retain(fifth as u32),
            _ => RenameFlags::empty(),
        };
        let source = caller.read_path(from.1)?;
        if !flags.contains(RenameFlags::EXCHANGE) && is_plainly_no_folder(caller, from.0, &source)?
        {
            return Ok(None);
        }
        let from = find_entry(caller, from.0, &source)?;
        let to = find_entry(caller, to.0, &caller.read_path(to.1)?)?;
        let is_overlay = rustix::fs::fstatfs(&from.0)?.f_type == libc::OVERLAYFS_SUPER_MAGIC;
        if !is_overlay || mount_of(&from.0)? != mount_of(&to.0)? {
            return Ok(None);
        }
        let rename = Self { from, to, flags };
        let FolderMove { from, to, .. } = rename.as_move();
        let has_folder = from.is_folder() || (flags == RenameFlags::EXCHANGE && to.is_folder());
        Ok(has_folder.then_some(rename))
    }

    fn as_move(&self) -> FolderMove<'_> {
        FolderMove {
            from: FolderEntry::new(&self.from.0, &self.from.1),
            to: FolderEntry::new(&self.to.0, &self.to.1),
            flags: self.flags,
        }
    }

    /// Has the kernel make the rename. EXDEV means that the folder must be moved by a fork.
    pub fn attempt(&self) -> Result<()> {
        // An exchange may copy a large file up, which the guest must not wait for.
        if self.flags == RenameFlags::EXCHANGE {
            return Err(Errno::XDEV);
        }
        self.as_move().rename()
    }

    pub fn start_fork(&self) -> io::Result<MovingFork> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        // With the guest's own tag, the fork is not killed with the caller's run, and so can clean up.
        let tag = rustix::process::getrlimit(exec::tag_resource()).maximum;
        let files = [self.from.0.as_fd(), self.to.0.as_fd(), theirs.as_fd()];
        exec::fork_helper(files, tag.unwrap_or(u64::MAX), |files| {
            self.move_in_fork(files)
        })?;
        Ok(MovingFork(ours))
    }

    fn move_in_fork(&self, [from, to, line]: [File; 3]) -> i32 {
        let folder_move = FolderMove {
            from: FolderEntry::new(&from, &self.from.1),
            to: FolderEntry::new(&to, &self.to.1),
            flags: self.flags,
        };
        let is_wanted = || is_ready(&line, PollFlags::IN, Duration::ZERO).is_ok_and(|ended| !ended);
        let errno = match folder_move.run(&is_wanted) {
            Ok(()) => 0,
            Err(error) => errno_of(&error).raw_os_error(),
        };
        (&line).write_all(&errno.to_ne_bytes()).is_err().into()
    }
}

impl MovingFork {
    /// If the fork is still copying, it gives up and removes its copy.
    pub fn cancel(&self) -> io::Result<()> {
        self.0.shutdown(std::net::Shutdown::Write)
    }

    /// The call's error number, or 0, once the fork has finished.
    pub fn outcome(&self) -> Option<i32> {
        let mut errno = [0; 4];
        match (&self.0).read_exact(&mut errno) {
            Ok(()) => Some(i32::from_ne_bytes(errno)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
            // It was killed. After EXDEV, a program would copy what may be only a part of the folder.
            Err(_) => Some(libc::EIO),
        }
    }
}

/// Spares the usual rename the walk along its path. A path through /proc/self is the guest's here, and is not found.
fn is_plainly_no_folder(caller: &CallingThread, folder: i32, path: &[u8]) -> Result<bool> {
    let found = if path.starts_with(b"/") {
        rustix::fs::statat(CWD, path, AtFlags::SYMLINK_NOFOLLOW)
    } else {
        rustix::fs::statat(caller.descriptor(folder)?, path, AtFlags::SYMLINK_NOFOLLOW)
    };
    Ok(found.is_ok_and(|found| !FileType::from_raw_mode(found.st_mode).is_dir()))
}

fn find_entry(caller: &CallingThread, folder: i32, mut path: &[u8]) -> Result<(OwnedFd, CString)> {
    while let Some(shorter) = path.strip_suffix(b"/") {
        path = shorter;
    }
    match resolve(caller, folder, path, ResolveFlags::empty(), false)? {
        PathEnd::Entry(parent, name) => Ok((parent, CString::new(name).or(Err(Errno::INVAL))?)),
        PathEnd::File(_) => Err(Errno::BUSY),
    }
}
