//! Operations on the files and processes of an instance, and their replies.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// An operation that runs as a process. A file's contents are its input or output, and a reply is a frame in its output.
#[derive(Debug, Serialize, Deserialize)]
pub enum FileOp {
    Read(OsString),
    /// Stores all of the input or none of it. Answers with a [`FileStatus`].
    Write {
        path: OsString,
        mode: Option<u32>,
    },
    Stat(OsString),
    /// Answers with a [`FileStatus`] for each name.
    List(OsString),
    MakeFolder(OsString),
    Move {
        from: OsString,
        to: OsString,
    },
    Delete {
        path: OsString,
        recursive: bool,
    },
    /// Packs a folder as a tar archive.
    Pack(OsString),
    /// Unpacks a tar archive, which may be gzipped, into a folder. Answers with the path of its staging folder.
    Unpack(OsString),
    /// Answers with a [`ListedProcess`] for each process of the workloads.
    Processes,
    Kill {
        pid: i32,
    },
    /// Packs the workspace in shutfast's own format, which loses less than tar. `Unpack` reads that too.
    PackWorkspace,
    /// Answers with a [`FileStatus`] for all that is up to `depth` folders down. Each name is a relative path.
    Walk {
        path: OsString,
        depth: u32,
    },
    /// Sets extended attributes. Answers with a [`FileStatus`].
    SetAttributes {
        path: OsString,
        attributes: Vec<FileAttribute>,
    },
    /// Kills the interpreter that has this name, if there is one. Its next cell reports no lost state.
    EndInterpreter(String),
}

impl FileOp {
    /// Whether the operation writes its input to disk.
    pub fn stores_content(&self) -> bool {
        matches!(self, Self::Write { .. } | Self::Unpack(_))
    }
}

/// The metadata of one file. A symbolic link is not followed.
#[derive(Debug, Serialize, Deserialize)]
pub struct FileStatus {
    pub name: OsString,
    pub kind: FileKind,
    pub size: u64,
    pub mode: u32,
    pub modified_ms: i64,
    pub link_target: Option<OsString>,
    /// Absent for a file on another server.
    pub details: Option<FileDetails>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FileDetails {
    pub user: u32,
    pub group: u32,
    /// Whether its owner is the workload's user.
    pub is_own: bool,
    /// What a symbolic link leads to, unless it is broken.
    pub target_kind: Option<FileKind>,
    /// A regular file's extended attributes in the `user.` namespace, as far as they fit in a frame.
    pub attributes: Vec<FileAttribute>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FileAttribute {
    pub name: String,
    #[serde(with = "serde_bytes")]
    pub value: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileKind {
    File,
    Directory,
    Symlink,
    Other,
}

/// One entry in the reply to [`FileOp::Processes`].
#[derive(Debug, Serialize, Deserialize)]
pub struct ListedProcess {
    pub pid: i32,
    pub command: Vec<String>,
}
