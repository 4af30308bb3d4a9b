//! Terminals. The sandbox shares the host's /dev/pts, where a rule for its own would be one for all the others.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::pty::OpenptFlags;
use shutfast_sys::procfs;

use super::lookup::{FileFinder, GivenPath};
use super::tracee::{Answer, Tracee};
use super::zones::inode_of;

/// As under `native`. Terminals come from one pool for the whole host.
const MAX_TERMINALS: usize = 64;

#[derive(Default)]
pub(super) struct Terminals {
    /// The device of each terminal that the sandbox made, opened with `O_PATH`. When the terminal is closed the
    /// kernel unlinks this file, so it never comes to mean a later terminal of the same number.
    devices: Vec<OwnedFd>,
}

impl Terminals {
    /// `None` if the path is neither /dev/ptmx nor one of the sandbox's terminals.
    pub(super) fn open(
        &mut self,
        given: &GivenPath,
        flags: OFlags,
        lookup: &FileFinder,
    ) -> Result<Option<OwnedFd>> {
        let kept = OFlags::WRONLY | OFlags::RDWR | OFlags::NONBLOCK;
        let flags = (flags & kept) | OFlags::NOCTTY | OFlags::CLOEXEC;
        if matches!(&given.path[..], b"/dev/ptmx" | b"/dev/pts/ptmx") {
            return self.create(flags).map(Some);
        }
        if self.devices.is_empty() {
            return Ok(None);
        }
        // The kernel says why a path leads nowhere.
        let Ok(file) = lookup.file(given, true) else {
            return Ok(None);
        };
        let wanted = inode_of(&rustix::fs::fstat(file)?);
        self.forget_closed();
        for device in &self.devices {
            if inode_of(&rustix::fs::fstat(device)?) == wanted {
                return rustix::fs::open(procfs::path_of(device), flags, Mode::empty()).map(Some);
            }
        }
        Ok(None)
    }

    fn create(&mut self, flags: OFlags) -> Result<OwnedFd> {
        self.forget_closed();
        if self.devices.len() >= MAX_TERMINALS {
            return Err(Errno::NOSPC);
        }
        let controller = rustix::fs::open("/dev/ptmx", flags, Mode::empty())?;
        let path_only = OpenptFlags::from_bits_retain((OFlags::PATH | OFlags::CLOEXEC).bits());
        self.devices
            .push(rustix::pty::ioctl_tiocgptpeer(&controller, path_only)?);
        Ok(controller)
    }

    fn forget_closed(&mut self) {
        self.devices
            .retain(|device| rustix::fs::fstat(device).is_ok_and(|status| status.st_nlink > 0));
    }
}

/// Answers `TIOCGPTPEER`, which opens the device of a terminal that the caller controls.
pub(super) fn open_peer(tracee: &mut Tracee) -> Result<Answer> {
    let close_on_exec = tracee.call.int(2) & libc::O_CLOEXEC != 0;
    let controller = tracee.take_file(tracee.call.int(0))?;
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let device = rustix::pty::ioctl_tiocgptpeer(controller, flags)?;
    Ok(Answer::Return(
        tracee.give_file(device.as_fd(), close_on_exec),
    ))
}
