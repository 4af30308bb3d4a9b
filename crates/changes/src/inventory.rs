//! What is known of each path in the folders under review.

use std::collections::BTreeMap;
use std::ffi::OsString;

use rustix::fs::{FileType, Stat};
use serde::{Deserialize, Serialize};

use crate::digest::FileDigest;

/// The most names in the folders under review, and in the work.
pub(crate) const MAX_NAMES: usize = 2_000_000;

/// By the host's absolute path.
pub(crate) type Inventory = BTreeMap<OsString, KnownPath>;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct KnownPath {
    /// The host's file at the start, or as the last apply left it.
    pub host: Option<FileStamp>,
    /// What that file held, if it has been read.
    pub digest: Option<FileDigest>,
    /// The work's file, from when it held no change.
    pub work: Option<FileStamp>,
}

/// What `stat` says of a file. Any change to the file alters it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FileStamp {
    pub mode: u32,
    pub size: u64,
    pub owner: (u32, u32),
    pub inode: (u64, u64),
    pub has_other_names: bool,
    pub modified: (i64, i64),
    changed: (i64, i64),
}

impl FileStamp {
    #[allow(clippy::unnecessary_cast, reason = "the types vary by architecture")]
    pub fn of(status: &Stat) -> Self {
        Self {
            mode: status.st_mode,
            size: status.st_size as u64,
            owner: (status.st_uid, status.st_gid),
            inode: (status.st_dev as u64, status.st_ino as u64),
            has_other_names: status.st_nlink > 1,
            modified: (status.st_mtime as i64, status.st_mtime_nsec as i64),
            changed: (status.st_ctime as i64, status.st_ctime_nsec as i64),
        }
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    pub fn is_folder(&self) -> bool {
        self.kind().is_dir()
    }

    /// Whether the host's file is still this one. A folder's names are compared apart from the folder.
    pub fn is_same_on_host(&self, now: &Self) -> bool {
        if self.is_folder() {
            return self.mode == now.mode;
        }
        // Making or removing another name for a file moves its change time too.
        let is_linked = self.has_other_names || now.has_other_names;
        // A device's number may differ after a reboot.
        self.inode.1 == now.inode.1
            && self.looks_like(now)
            && (is_linked || self.changed == now.changed)
    }

    /// Whether one could be a copy of the other that has not been written to.
    pub fn looks_like(&self, other: &Self) -> bool {
        (self.mode, self.size, self.modified) == (other.mode, other.size, other.modified)
    }

    pub fn change_seconds(&self) -> i64 {
        self.changed.0
    }
}
