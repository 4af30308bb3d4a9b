//! What a sandbox is shown of the host's system beyond /usr. The crate `system` chooses it.

use std::ffi::OsString;
use std::os::fd::OwnedFd;

use serde::{Deserialize, Serialize};
use shutfast_api::Error;

use crate::grants::Grant;
use crate::resolved_path::Symlink;

/// One thing to put in the root. Its path is absolute, and the folders above it are made as needed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SystemEntry {
    /// Unlike an operator's grant it is never idmapped, so root's workload has only others' rights in it.
    Mount(Grant),
    /// A mount that comes with the one above it, from a shared root. It is only verified.
    Inherited(OsString),
    Link(Symlink),
    File {
        path: OsString,
        contents: Vec<u8>,
    },
}

/// Entries, with a detached mount for each [`SystemEntry::Mount`], in order.
pub struct OpenedSystem<'a> {
    pub(crate) entries: &'a [SystemEntry],
    pub(crate) mounts: Vec<OwnedFd>,
    /// The host's /usr and the like are shown too.
    pub(crate) shows_host: bool,
}

impl<'a> OpenedSystem<'a> {
    /// This must come before the change of user, since a source may be in a folder that only the launcher's can enter.
    pub fn open(entries: &'a [SystemEntry]) -> Result<Self, Error> {
        let mut mounts = Vec::new();
        for entry in entries {
            if let SystemEntry::Mount(grant) = entry {
                mounts.push(grant.open_restricted_mount()?);
            }
        }
        Ok(Self {
            entries,
            mounts,
            shows_host: true,
        })
    }
}
