//! One path that differs between the work and the host's folder.

use std::ffi::OsString;
use std::path::Path;

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use crate::digest::{self, FileDigest};
use crate::inventory::FileStamp;

/// What a change is about. Owners, times and attributes are not.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ComparedFile {
    pub stamp: FileStamp,
    /// Of a file's content or a link's target. It is absent only for a host's file that was not read.
    pub digest: Option<FileDigest>,
}

impl ComparedFile {
    pub fn kind(&self) -> FileType {
        self.stamp.kind()
    }

    pub fn is_folder(&self) -> bool {
        self.stamp.is_folder()
    }

    /// No file is given a set-id bit.
    pub fn permissions(&self) -> u32 {
        self.stamp.mode & if self.is_folder() { 0o7777 } else { 0o1777 }
    }

    pub fn has_content_of(&self, other: &Self) -> bool {
        self.kind() == other.kind() && self.digest.is_some() && self.digest == other.digest
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.has_content_of(other) && self.permissions() == other.permissions()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FileChange {
    /// The host's absolute path.
    pub path: OsString,
    pub old: Option<ComparedFile>,
    pub new: Option<ComparedFile>,
    /// Another name of the same file, which is unchanged or is an earlier change.
    pub same_file_as: Option<OsString>,
    /// Present if the host gets other content than the work's file has. `new` then describes that content.
    pub rewritten: Option<RewrittenFile>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RewrittenFile {
    pub content: Vec<u8>,
    work_stamp: FileStamp,
}

impl FileChange {
    pub fn work_stamp(&self) -> Option<FileStamp> {
        let rewritten = self.rewritten.as_ref().map(|it| it.work_stamp);
        rewritten.or(self.new.map(|new| new.stamp))
    }

    /// Gives the host this content in place of the work's.
    pub fn rewrite(&mut self, content: Vec<u8>) {
        let (Some(work_stamp), Some(new)) = (self.work_stamp(), &mut self.new) else {
            return;
        };
        new.stamp.size = content.len() as u64;
        new.digest = Some(digest::of_bytes(self.path.as_ref(), &content));
        self.rewritten = Some(RewrittenFile {
            content,
            work_stamp,
        });
    }

    /// A rewrite may leave a file as the host has it.
    pub fn is_void(&self) -> bool {
        let both = self.old.zip(self.new);
        both.is_some_and(|(old, new)| old.is_same_as(&new))
    }

    pub fn path(&self) -> &Path {
        Path::new(&self.path)
    }

    pub fn parent(&self) -> &Path {
        self.path().parent().unwrap_or(self.path())
    }

    pub fn was_folder(&self) -> bool {
        self.old.is_some_and(|old| old.is_folder())
    }

    pub fn is_folder(&self) -> bool {
        self.new.is_some_and(|new| new.is_folder())
    }

    pub fn makes_folder(&self) -> bool {
        self.is_folder() && !self.was_folder()
    }

    pub fn removes_folder(&self) -> bool {
        self.was_folder() && !self.is_folder()
    }

    /// Whether a folder takes the place of something else, or the reverse, which no rename can do in one step.
    pub fn swaps_folder(&self) -> bool {
        self.old.is_some() && self.new.is_some() && self.was_folder() != self.is_folder()
    }
}

/// The outcome of a comparison. Each list is in the order of its paths, so a folder precedes what it holds.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct CollectedChanges {
    pub changes: Vec<FileChange>,
    /// Protected or hidden paths, whose changes are never applied.
    pub withheld: Vec<OsString>,
    /// The changes that cannot be applied, because the host's file has changed too.
    pub conflicts: Vec<OsString>,
}

impl CollectedChanges {
    /// Names exactly what applying them would leave.
    pub fn digest(&self) -> String {
        let mut context = ring::digest::Context::new(&ring::digest::SHA256);
        for change in &self.changes {
            let new = change.new.map(|new| (new.stamp.mode, new.digest));
            let fields = (&change.path, new, &change.same_file_as);
            context.update(&postcard::to_stdvec(&fields).expect("it is plain data"));
        }
        hex::encode(context.finish())
    }
}
