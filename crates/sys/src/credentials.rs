//! Capabilities and ids.

use std::io;

use rustix::fs::{Gid, Uid};
use rustix::io::Errno;

use crate::result::check;

/// Empties the bounding set, whichever capabilities this kernel knows.
pub fn drop_bounding_set() -> io::Result<()> {
    for capability in 0..64 as libc::c_ulong {
        // SAFETY: this prctl takes only numbers.
        match check(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability, 0, 0, 0) }) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) && capability > 0 => break,
            result => result?,
        };
    }
    Ok(())
}

/// Sets the ids with which this thread opens files, and returns those that it had.
pub fn swap_file_ids((uid, gid): (Uid, Gid)) -> io::Result<(Uid, Gid)> {
    // SAFETY: the calls take numbers. Each returns the id that it found, and never an error.
    let swap = || unsafe {
        (
            libc::setfsuid(uid.as_raw()) as u32,
            libc::setfsgid(gid.as_raw()) as u32,
        )
    };
    let (before, after) = (swap(), swap());
    if after != (uid.as_raw(), gid.as_raw()) {
        return Err(Errno::PERM.into());
    }
    Ok((Uid::from_raw(before.0), Gid::from_raw(before.1)))
}
