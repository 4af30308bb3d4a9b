//! Reads the host's files as any user could. Root gets no more from these functions than anyone else.
//!
//! What cannot be read is treated as absent, which only ever shows a sandbox less.

use std::fs::{self, File, Metadata};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};

pub(crate) const MAX_FILE_BYTES: u64 = 16 << 20;

/// Whether everyone may read this file, or list and enter this folder. The folders above it are not checked.
pub(crate) fn is_public(metadata: &Metadata) -> bool {
    let needed = if metadata.is_dir() { 0o005 } else { 0o004 };
    metadata.mode() & needed == needed
}

/// Whether everyone may reach and read this path. It must be free of symbolic links.
pub(crate) fn is_public_path(path: &Path) -> bool {
    path.ancestors().all(|part| {
        fs::symlink_metadata(part).is_ok_and(|found| !found.is_symlink() && is_public(&found))
    })
}

/// The contents of a regular file that everyone may read. The path must be free of symbolic links.
pub(crate) fn read_public(path: &Path) -> Option<Vec<u8>> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let opened = rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS);
    let file = File::from(opened.ok()?);
    let metadata = file.metadata().ok()?;
    if !metadata.is_file() || !is_public(&metadata) || metadata.len() > MAX_FILE_BYTES {
        return None;
    }
    let mut contents = Vec::with_capacity(metadata.len() as usize);
    file.take(MAX_FILE_BYTES).read_to_end(&mut contents).ok()?;
    Some(contents)
}

/// The entries of a folder in order of name, each with its own metadata and not a link's target's.
pub(crate) fn list(folder: &Path) -> Option<Vec<(PathBuf, Metadata)>> {
    let mut entries = Vec::new();
    for entry in fs::read_dir(folder).ok()? {
        let entry = entry.ok()?;
        // It may have been removed since the folder was read.
        if let Ok(metadata) = entry.metadata() {
            entries.push((entry.path(), metadata));
        }
    }
    entries.sort_by(|one, other| one.0.as_os_str().cmp(other.0.as_os_str()));
    Some(entries)
}
