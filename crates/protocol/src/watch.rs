//! Watches of a folder for changes. The guest keeps them itself, so a watch is not a process.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::files::FileStatus;

/// Names a watch on the channel. The host chooses it.
pub type WatchId = u32;
/// The most watches that one instance has at a time.
pub const MAX_WATCHES: usize = 32;
/// The most folders that the watches of one instance cover together.
pub const MAX_WATCHED_FOLDERS: usize = 32_768;

#[derive(Debug, Serialize, Deserialize)]
pub enum WatchCommand {
    Begin(WatchTarget),
    End,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct WatchTarget {
    /// The guest takes only an absolute path.
    pub path: OsString,
    pub recursive: bool,
    /// Whether a change comes with the status of its file.
    pub with_status: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum WatchEvent {
    /// Every later change is reported.
    Started,
    Changed(Box<WatchedChange>),
    /// Some changes were lost.
    Overflow,
    /// The watch has ended. `ENOSPC` means that it has too many folders.
    Failed {
        errno: i32,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct WatchedChange {
    /// Relative to the watched folder.
    pub path: OsString,
    pub kind: WatchedChangeKind,
    /// Present if it was asked for, and the file is still there.
    pub status: Option<FileStatus>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WatchedChangeKind {
    Created,
    Modified,
    Removed,
    /// The path is the old name. The new one is reported as created.
    Renamed,
    Attributes,
}
