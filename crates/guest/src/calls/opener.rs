//! Opens a workload's memory and descriptors. Landlock keeps a guest out of those of a template's fork, which is
//! in another domain, so the host opens them for the guest of a warm instance.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};
use shutfast_protocol::wire;
use shutfast_sys::{errno_of, procfs};

/// Something that a task holds.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum TaskFile {
    Memory,
    Status,
    /// This and the next are opened with `O_PATH`.
    WorkingFolder,
    Descriptor(i32),
}

impl TaskFile {
    /// `proc` is the /proc in which the task has this id.
    pub fn open(self, proc: BorrowedFd, task: i32) -> io::Result<OwnedFd> {
        let (name, flags) = match self {
            Self::Memory => ("mem".into(), OFlags::RDWR),
            Self::Status => ("status".into(), OFlags::RDONLY),
            Self::WorkingFolder => ("cwd".into(), OFlags::PATH),
            Self::Descriptor(number) => (format!("fd/{number}"), OFlags::PATH),
        };
        procfs::open_at(proc, format!("{task}/{name}"), flags)
    }

    /// Has [`serve_opener`] open it.
    pub fn ask_for(self, opener: &UnixStream, task: i32) -> io::Result<OwnedFd> {
        wire::send(opener, &(task, self), &[])?;
        let (errno, mut files) = wire::receive(opener)?;
        files.pop().ok_or(io::Error::from_raw_os_error(errno))
    }
}

/// Runs on the host until the guest hangs up. `proc` is the sandbox's own, so every task that the guest can name
/// is in the sandbox.
pub fn serve_opener(guest: &UnixStream, proc: BorrowedFd) -> io::Result<()> {
    loop {
        let ((task, wanted), _): ((i32, TaskFile), _) = wire::receive(guest)?;
        match wanted.open(proc, task) {
            Ok(file) => wire::send(guest, &0, &[file.as_fd()])?,
            Err(error) => wire::send(guest, &errno_of(&error).raw_os_error(), &[])?,
        }
    }
}
