//! `getpwuid_r` from `/etc/passwd` alone. The standard library calls it to find a home when `HOME` is not set.

use std::ffi::{c_char, c_int};
use std::{io, ptr};

/// # Safety
/// As for `getpwuid_r`.
#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_getpwuid_r(
    uid: libc::uid_t,
    entry: *mut libc::passwd,
    buffer: *mut c_char,
    size: usize,
    found: *mut *mut libc::passwd,
) -> c_int {
    // SAFETY: the caller's pointers go to a function that asks the same of them. The file is closed once.
    unsafe {
        found.write(ptr::null_mut());
        let file = libc::fopen(c"/etc/passwd".as_ptr(), c"re".as_ptr());
        if file.is_null() {
            return io::Error::last_os_error()
                .raw_os_error()
                .unwrap_or(libc::EIO);
        }
        let status = loop {
            match libc::fgetpwent_r(file, entry, buffer, size, found) {
                0 if (*entry).pw_uid != uid => {}
                // The end of the file, which leaves `found` null.
                libc::ENOENT => break 0,
                status => break status,
            }
        };
        libc::fclose(file);
        status
    }
}
