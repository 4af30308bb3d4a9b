//! Loads a seccomp filter, and answers the calls that a filter passes to its listener.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use crate::result::{check, new_descriptor};

/// The number of a system call that no kernel has, so that only a filter can answer it.
pub const UNASSIGNED_CALL: i64 = 0x5F5F;

/// Puts the calling thread under a filter, for good.
pub fn load(code: &[libc::sock_filter]) -> io::Result<()> {
    check(set_filter(code, 0))?;
    Ok(())
}

/// Loads a filter as [`load`] does, and returns the listener for its notifications.
pub fn load_with_listener(code: &[libc::sock_filter]) -> io::Result<OwnedFd> {
    let result = set_filter(code, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: with this flag the call returns a new descriptor.
    unsafe { new_descriptor(result) }
}

fn set_filter(code: &[libc::sock_filter], flags: libc::c_ulong) -> libc::c_long {
    let program = libc::sock_fprog {
        // The kernel refuses a program of this length, so a longer one is not cut short.
        len: code.len().try_into().unwrap_or(u16::MAX),
        filter: code.as_ptr().cast_mut(),
    };
    // SAFETY: `program` points at `code`, which the kernel only copies.
    unsafe {
        libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            flags,
            &program,
        )
    }
}

/// Makes [`UNASSIGNED_CALL`].
pub fn make_unassigned_call() -> io::Result<()> {
    // SAFETY: the call does not exist.
    check(unsafe { libc::syscall(UNASSIGNED_CALL) })?;
    Ok(())
}

/// A system call that waits for a listener's answer.
pub struct NotifiedCall<'a> {
    listener: BorrowedFd<'a>,
    id: u64,
    pub arguments: [u64; 6],
}

impl<'a> NotifiedCall<'a> {
    /// Waits for the next call. This and each answer give ENOENT if the caller was interrupted or killed.
    pub fn receive(listener: BorrowedFd<'a>) -> io::Result<Self> {
        // SAFETY: all zeroes is a valid `seccomp_notif`, and is what the kernel requires.
        let mut request: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: the request fills this structure.
        check(unsafe {
            libc::ioctl(
                listener.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_RECV,
                &mut request,
            )
        })?;
        Ok(Self {
            listener,
            id: request.id,
            arguments: request.data.args,
        })
    }

    /// Makes the call return a copy of `file`.
    pub fn return_file(&self, file: BorrowedFd, close_on_exec: bool) -> io::Result<()> {
        let flags = if close_on_exec { libc::O_CLOEXEC } else { 0 };
        let answer = libc::seccomp_notif_addfd {
            id: self.id,
            flags: libc::SECCOMP_ADDFD_FLAG_SEND as u32,
            srcfd: file.as_raw_fd() as u32,
            newfd: 0,
            newfd_flags: flags as u32,
        };
        let listener = self.listener.as_raw_fd();
        // SAFETY: the request reads this structure.
        check(unsafe { libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_ADDFD, &answer) })?;
        Ok(())
    }

    /// Makes the call fail.
    pub fn return_error(&self, errno: i32) -> io::Result<()> {
        let answer = libc::seccomp_notif_resp {
            id: self.id,
            val: 0,
            error: -errno,
            flags: 0,
        };
        let listener = self.listener.as_raw_fd();
        // SAFETY: the request reads this structure.
        check(unsafe { libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &answer) })?;
        Ok(())
    }
}
