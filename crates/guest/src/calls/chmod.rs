//! A change of mode that has a setuid or setgid bit, where a host folder is writable. A folder may be setgid,
//! which only chooses the group of new files. A file on the sandbox's own root may have either bit. In an
//! image, where packages expect to set them, the rest of the mode is set and those bits are left out.

use std::ffi::CString;
use std::os::fd::OwnedFd;

use libc::{AT_EMPTY_PATH, AT_SYMLINK_NOFOLLOW};
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};
use shutfast_sys::procfs;
use shutfast_sys::seccomp::FCHMODAT2;
use shutfast_sys::{errno_of, keyed};

use super::caller::CallingThread;
use super::resolve::resolve;

/// `private_device` is that of a file system which ends with the sandbox.
pub(super) fn change_mode(
    caller: &CallingThread,
    call: i64,
    arguments: [u64; 6],
    private_device: Option<u64>,
    image_device: Option<u64>,
) -> Result<()> {
    let [first, second, third, fourth, ..] = arguments;
    let (file, mode) = match call {
        // `fchmod` gives EBADF for every negative number, so `AT_FDCWD` must not mean the working folder.
        libc::SYS_fchmod => (caller.descriptor((first as i32).max(-1))?, second),
        libc::SYS_fchmodat => (open(caller, first as i32, second, 0)?, third),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_chmod => (open(caller, libc::AT_FDCWD, first, 0)?, second),
        FCHMODAT2 => (open(caller, first as i32, second, fourth as i32)?, third),
        _ => return Err(Errno::NOSYS),
    };
    let mut mode = mode as u32;
    let found = rustix::fs::fstat(&file)?;
    let is_folder = FileType::from_raw_mode(found.st_mode).is_dir();
    let is_harmless = is_folder && mode & libc::S_ISUID == 0;
    if !is_harmless && Some(found.st_dev) != private_device {
        if Some(found.st_dev) != image_device {
            return Err(Errno::PERM);
        }
        mode &= !(libc::S_ISUID | libc::S_ISGID);
    }
    let link = CString::new(procfs::path_of(&file)).or(Err(Errno::INVAL))?;
    keyed::chmod(&link, mode).map_err(|error| errno_of(&error))
}

fn open(caller: &CallingThread, folder: i32, path: u64, flags: i32) -> Result<OwnedFd> {
    if flags & !(AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH) != 0 {
        return Err(Errno::INVAL);
    }
    let path = caller.read_path(path)?;
    if path.is_empty() && flags & AT_EMPTY_PATH != 0 {
        return caller.descriptor(folder);
    }
    let follow = flags & AT_SYMLINK_NOFOLLOW == 0;
    match resolve(caller, folder, &path, ResolveFlags::empty(), follow) {
        // Every kernel has this call, so no caller expects it to be missing.
        Err(Errno::NOSYS) => Err(Errno::PERM),
        end => end?.open(OFlags::PATH, Mode::empty()),
    }
}
