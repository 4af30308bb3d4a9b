//! One granted host path, and how it is opened as a mount.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::mount::OpenTreeFlags;
use serde::{Deserialize, Serialize};
use shutfast_api::Error;
use shutfast_api::text::quoted;
use shutfast_sys::mounts;

use crate::error::SetupContext;

/// A host path and where the sandbox sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// Free of symbolic links.
    pub source: OsString,
    pub target: OsString,
    pub writable: bool,
}

impl Grant {
    /// A link swapped in since the source was resolved is an error.
    pub fn open_source(&self) -> io::Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        Ok(rustix::fs::openat2(
            CWD,
            &self.source,
            flags,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        )?)
    }

    /// A detached copy of the mounts at the source.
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
        mounts::restrict_mount(mount.as_fd(), c"", self.attributes(), true, None)
            .context(format_args!("restrict the mount of {name}"))?;
        Ok(mount)
    }

    pub(crate) fn attributes(&self) -> u64 {
        let read_only = if self.writable {
            0
        } else {
            libc::MOUNT_ATTR_RDONLY
        };
        libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV | read_only
    }

    pub fn name(&self) -> String {
        quoted(&self.source.to_string_lossy())
    }
}
