//! Where memory is supervised, `memfd_create` is answered with an unnamed file on the sandbox's root.
//! A real memfd's pages show in no process's size; these are counted with the root's.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use shutfast_sys::seccomp::NotifiedCall;

/// Readable when a workload waits in `memfd_create`.
pub struct MemfdRequests(OwnedFd);

impl MemfdRequests {
    pub fn new(listener: OwnedFd) -> Self {
        Self(listener)
    }

    /// Answers one request. It reads no pointer of the caller's, and never lets the call go on.
    pub fn answer(&self) -> io::Result<()> {
        match self.answer_next() {
            // The caller was interrupted or killed.
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => Ok(()),
            result => result,
        }
    }

    fn answer_next(&self) -> io::Result<()> {
        let call = NotifiedCall::receive(self.0.as_fd())?;
        match give_file(&call) {
            Ok(()) => Ok(()),
            Err(error) => call.return_error(error.raw_os_error().unwrap_or(libc::ENOMEM)),
        }
    }
}

fn give_file(call: &NotifiedCall) -> io::Result<()> {
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    let file = rustix::fs::open("/", flags, Mode::RWXU)?;
    let close_on_exec = call.arguments[1] & u64::from(libc::MFD_CLOEXEC) != 0;
    call.return_file(file.as_fd(), close_on_exec)
}

impl AsFd for MemfdRequests {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
