//! One granted host path, and how it is opened as a mount.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::mount::OpenTreeFlags;
use serde::{Deserialize, Serialize};
use shutfast_api::Error;
use shutfast_api::text::quoted;
use shutfast_sys::mounts;

use shutfast_setup::error::SetupContext;

/// A host path and where the sandbox sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// This path has no symbolic link in it.
    pub source: OsString,
    pub target: OsString,
    pub writable: bool,
}

impl Grant {
    /// Opens the host path. It fails if a symbolic link was swapped in since the path was resolved.
    pub fn open_source(&self) -> io::Result<OwnedFd> {
        open_without_links(&self.source)
    }

    /// Makes a detached copy of the mounts at the source.
    pub(crate) fn open_mount(&self) -> io::Result<OwnedFd> {
        let source = self.open_source()?;
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_RECURSIVE
            | OpenTreeFlags::AT_EMPTY_PATH;
        Ok(rustix::mount::open_tree(source, "", flags)?)
    }

    /// Opens the mount that shows the grant in a sandbox, with its attributes set.
    pub fn open_restricted_mount(&self) -> Result<OwnedFd, Error> {
        let name = self.name();
        let mount = self.open_mount().context(format_args!("open {name}"))?;
        self.restrict(mount.as_fd(), None)
            .context(format_args!("restrict the mount of {name}"))?;
        Ok(mount)
    }

    /// Sets the attributes of the grant's mount, and of every mount beneath it.
    pub(crate) fn restrict(&self, mount: BorrowedFd, idmap: Option<BorrowedFd>) -> io::Result<()> {
        let mut attributes = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;
        if !self.writable {
            attributes |= libc::MOUNT_ATTR_RDONLY;
        }
        mounts::restrict_mount(mount, c"", attributes, true, idmap)
    }

    /// The host path, quoted for a message.
    pub fn name(&self) -> String {
        quoted(&self.source.to_string_lossy())
    }
}

pub(crate) fn open_without_links(path: &OsString) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let opened = rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
    Ok(opened)
}
