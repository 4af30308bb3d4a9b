//! Where memory is supervised, `memfd_create` is answered with an unnamed file on the sandbox's root.
//! A real memfd's pages show in no process's size; these are counted with the root's.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs::{Mode, OFlags};

use crate::sys;

/// Readable when a workload waits in `memfd_create`.
pub struct MemfdRequests(OwnedFd);

impl MemfdRequests {
    pub(crate) fn new(listener: OwnedFd) -> Self {
        Self(listener)
    }

    /// Answers one request. It reads no pointer of the caller's, and never lets the call go on.
    pub fn answer(&self) -> io::Result<()> {
        match self.receive().and_then(|request| {
            self.give_file(&request)
                .or_else(|error| self.fail(&request, &error))
        }) {
            // The caller was interrupted or killed.
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => Ok(()),
            result => result,
        }
    }

    fn receive(&self) -> io::Result<libc::seccomp_notif> {
        // SAFETY: the kernel wants the structure zeroed, and fills it.
        unsafe {
            let mut request: libc::seccomp_notif = std::mem::zeroed();
            sys::check(libc::ioctl(
                self.0.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_RECV,
                &mut request,
            ))?;
            Ok(request)
        }
    }

    fn give_file(&self, request: &libc::seccomp_notif) -> io::Result<()> {
        let file = rustix::fs::open(
            "/",
            OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC,
            Mode::RWXU,
        )?;
        let close_on_exec = request.data.args[1] & u64::from(libc::MFD_CLOEXEC) != 0;
        let gift = libc::seccomp_notif_addfd {
            id: request.id,
            flags: libc::SECCOMP_ADDFD_FLAG_SEND as u32,
            srcfd: file.as_raw_fd() as u32,
            newfd: 0,
            newfd_flags: if close_on_exec {
                libc::O_CLOEXEC as u32
            } else {
                0
            },
        };
        // SAFETY: the request takes this structure.
        sys::check(unsafe {
            libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &gift)
        })
        .map(drop)
    }

    fn fail(&self, request: &libc::seccomp_notif, error: &io::Error) -> io::Result<()> {
        let error = -error.raw_os_error().unwrap_or(libc::ENOMEM);
        let reply = libc::seccomp_notif_resp {
            id: request.id,
            val: 0,
            error,
            flags: 0,
        };
        // SAFETY: the request takes this structure.
        sys::check(unsafe {
            libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &reply)
        })
        .map(drop)
    }
}

impl AsFd for MemfdRequests {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
