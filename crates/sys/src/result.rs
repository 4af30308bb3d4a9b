//! Turns what a raw system call returned into a `Result`.

use std::ffi::{c_int, c_long};
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

use rustix::io::Errno;

/// Reads the C convention, in which -1 means that `errno` holds an error.
pub(crate) fn check(result: impl Into<c_long>) -> io::Result<c_long> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}

/// The number behind an error, or EIO if it has none.
pub fn errno_of(error: &io::Error) -> Errno {
    Errno::from_io_error(error).unwrap_or(Errno::IO)
}

/// Takes ownership of the descriptor that a call returned.
///
/// # Safety
/// `result` must come straight from a call that makes a new descriptor.
pub(crate) unsafe fn new_descriptor(result: impl Into<c_long>) -> io::Result<OwnedFd> {
    match check(result)? {
        // Standard input is always open, so 0 is a filter's pretence of success.
        0 => Err(Errno::BADF.into()),
        // SAFETY: the caller vouches that nothing else owns it.
        descriptor => Ok(unsafe { OwnedFd::from_raw_fd(descriptor as c_int) }),
    }
}
