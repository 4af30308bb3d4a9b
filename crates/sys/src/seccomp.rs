//! Loads a seccomp filter, and answers the calls that a filter passes to its listener.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use rustix::process::Pid;

use crate::result::{check, new_descriptor};

/// The number of a system call that no kernel has, so that only a filter can answer it.
pub const UNASSIGNED_CALL: i64 = 0x5F5F;
/// The `libc` crate lacks this number on some architectures. It is the same on all.
pub const FCHMODAT2: i64 = 452;

/// Puts the calling thread under a filter, for good.
pub fn load(code: &[libc::sock_filter]) -> io::Result<()> {
    check(set_filter(code, 0))?;
    Ok(())
}

/// Loads a filter as [`load`] does. Returns the listener for its notifications, and the flags that made it.
pub fn load_with_listener(code: &[libc::sock_filter]) -> io::Result<(OwnedFd, u64)> {
    let load = |extra| {
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | extra;
        // SAFETY: with this flag the call returns a new descriptor.
        Ok((unsafe { new_descriptor(set_filter(code, flags)) }?, flags))
    };
    // From Linux 5.19, a signal need not interrupt a call that the listener has begun to answer.
    load(libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV).or_else(|error: io::Error| {
        match error.raw_os_error() {
            Some(libc::EINVAL) => load(0),
            _ => Err(error),
        }
    })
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
pub struct NotifiedCall {
    listener: Rc<OwnedFd>,
    id: u64,
    /// The thread, in the listener's PID namespace.
    pub caller: Pid,
    pub number: i64,
    pub arguments: [u64; 6],
}

impl NotifiedCall {
    /// Waits for the next call. This and each answer give ENOENT if the caller was interrupted or killed.
    pub fn receive(listener: &Rc<OwnedFd>) -> io::Result<Self> {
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
            listener: listener.clone(),
            id: request.id,
            caller: Pid::from_raw(request.pid as i32).ok_or(rustix::io::Errno::SRCH)?,
            number: request.data.nr.into(),
            arguments: request.data.args,
        })
    }

    /// Succeeds only while the caller still waits, and so still has its id.
    pub fn confirm_waiting(&self) -> io::Result<()> {
        let listener = self.listener.as_raw_fd();
        // SAFETY: the request reads the number.
        check(unsafe { libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &self.id) })?;
        Ok(())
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
        self.respond(errno, 0)
    }

    pub fn return_zero(&self) -> io::Result<()> {
        self.respond(0, 0)
    }

    /// Lets the kernel make the call. Its memory may have changed since it was read.
    pub fn proceed(&self) -> io::Result<()> {
        self.respond(0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32)
    }

    fn respond(&self, errno: i32, flags: u32) -> io::Result<()> {
        let answer = libc::seccomp_notif_resp {
            id: self.id,
            val: 0,
            error: -errno,
            flags,
        };
        let listener = self.listener.as_raw_fd();
        // SAFETY: the request reads this structure.
        check(unsafe { libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &answer) })?;
        Ok(())
    }
}
