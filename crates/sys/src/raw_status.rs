//! A file's status as the kernel lays it out, for a tracer to copy into another process.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::result::check;

const STATX_BYTES: usize = 256;

/// The bytes of a `struct stat`.
pub fn stat(file: BorrowedFd) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0u8; size_of::<libc::stat>()];
    // SAFETY: the call only fills the buffer, which is large enough.
    check(unsafe { libc::syscall(libc::SYS_fstat, file.as_raw_fd(), bytes.as_mut_ptr()) })?;
    Ok(bytes)
}

/// The bytes of a `struct statx`, with the fields in `mask`.
pub fn statx(file: BorrowedFd, mask: u32) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0u8; STATX_BYTES];
    // SAFETY: the call reads the empty string, and only fills the buffer, which is large enough.
    check(unsafe {
        libc::syscall(
            libc::SYS_statx,
            file.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            mask,
            bytes.as_mut_ptr(),
        )
    })?;
    Ok(bytes)
}
