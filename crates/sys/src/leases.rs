//! Learns from a file lease whether anyone can still write to a file.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::result::check;

const F_SETSIG: c_int = 10;

/// Succeeds only if no process has the file open or mapped for writing. `file` is open for reading alone.
pub fn check_no_writer(file: BorrowedFd) -> io::Result<()> {
    // A writer that comes while the lease is held raises a signal, and this one is ignored by default.
    control(file, F_SETSIG, libc::SIGURG)?;
    control(file, libc::F_SETLEASE, libc::F_RDLCK)?;
    control(file, libc::F_SETLEASE, libc::F_UNLCK)
}

fn control(file: BorrowedFd, command: c_int, argument: c_int) -> io::Result<()> {
    // SAFETY: the descriptor is borrowed, and each command above takes an integer and touches no memory.
    check(unsafe { libc::fcntl(file.as_raw_fd(), command, argument) })?;
    Ok(())
}
