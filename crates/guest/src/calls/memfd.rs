//! Where memory is supervised, `memfd_create` is answered with a deleted file on the sandbox's tmpfs.
//! A real memfd's pages show in no process's size; these are counted with that file system's.

use std::os::fd::OwnedFd;

use libc::{MFD_ALLOW_SEALING, MFD_CLOEXEC, MFD_EXEC, MFD_NOEXEC_SEAL};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};

use super::caller::CallingThread;

/// A kernel without huge pages refuses `MFD_HUGETLB` too.
const KNOWN_FLAGS: u32 = MFD_CLOEXEC | MFD_ALLOW_SEALING | MFD_NOEXEC_SEAL | MFD_EXEC;
const MAX_NAME_BYTES: usize = 249;
const OPEN_FLAGS: OFlags = OFlags::RDWR.union(OFlags::CLOEXEC);

/// `name` is an address. The file gets no name if the caller is out of reach.
pub(super) fn create(
    caller: Option<&CallingThread>,
    folder: &str,
    name: u64,
    flags: u32,
) -> Result<OwnedFd> {
    let contradiction = MFD_NOEXEC_SEAL | MFD_EXEC;
    if flags & !KNOWN_FLAGS != 0 || flags & contradiction == contradiction {
        return Err(Errno::INVAL);
    }
    let mut named = None;
    if let Some(caller) = caller {
        named = match caller.read_string(name, MAX_NAME_BYTES + 1) {
            Err(Errno::NAMETOOLONG) => return Err(Errno::INVAL),
            name => create_named(folder, &name?),
        };
    }
    let file = match named {
        Some(file) => file,
        None => rustix::fs::open(folder, OPEN_FLAGS | OFlags::TMPFILE, Mode::empty())?,
    };
    let mode = if flags & MFD_NOEXEC_SEAL == 0 {
        0o777
    } else {
        0o666
    };
    rustix::fs::fchmod(&file, Mode::from(mode))?;
    Ok(file)
}

/// /proc shows this file as it shows a real memfd. Returns `None` if no new file can have that name.
fn create_named(folder: &str, name: &[u8]) -> Option<OwnedFd> {
    if name.contains(&b'/') {
        return None;
    }
    let path = [folder.as_bytes(), b"memfd:", name].concat();
    let flags = OPEN_FLAGS | OFlags::CREATE | OFlags::EXCL;
    let file = rustix::fs::open(&*path, flags, Mode::empty()).ok()?;
    rustix::fs::unlink(&*path).ok()?;
    Some(file)
}
