//! The host's side of [`serve_opener`]. Few runs need it, so its thread starts at the guest's first request.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::fs::OFlags;
use shutfast_guest::calls::serve_opener;
use shutfast_sys::procfs;

pub(crate) struct IdleOpener {
    line: UnixStream,
    /// The /proc in the sandbox's root.
    proc: OwnedFd,
}

impl IdleOpener {
    /// Returns it with the guest's end of the line. No workload may yet have run in `root`.
    pub fn new(root: BorrowedFd) -> io::Result<(Self, OwnedFd)> {
        let proc = procfs::open_at(root, "proc", OFlags::PATH)?;
        let (line, guests) = UnixStream::pair()?;
        Ok((Self { line, proc }, guests.into()))
    }

    /// Starts the thread, which ends with the guest. Call this once the line is readable.
    pub fn start(self) -> io::Result<()> {
        let has_guest_ended = rustix::io::ioctl_fionread(&self.line)? == 0;
        if !has_guest_ended {
            std::thread::Builder::new()
                .name("opener".into())
                .spawn(move || serve_opener(&self.line, self.proc.as_fd()))?;
        }
        Ok(())
    }
}

impl AsFd for IdleOpener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.line.as_fd()
    }
}
