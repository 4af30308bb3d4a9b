//! The Landlock calls that the `landlock` crate does not expose.

use std::io;

use crate::result::check;

/// The kernel's Landlock ABI, or `None` where Landlock is not built in or is switched off.
pub fn abi_version() -> io::Result<Option<u32>> {
    const ASK_VERSION: u32 = 1;
    // SAFETY: with this flag the call reads no memory.
    match check(unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0, 0, ASK_VERSION) }) {
        Ok(0) => Err(io::Error::other("the kernel gave no version")),
        Ok(abi) => Ok(Some(abi as u32)),
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EOPNOTSUPP)) => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}
